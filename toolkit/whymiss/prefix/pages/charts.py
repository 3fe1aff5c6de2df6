"""Draws a replay's charts: causes, capacity, adapters, the timeline and conversations."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from whymiss import credentials, prose
from whymiss.errors import check_choice
from whymiss.findings import Cause
from whymiss.prefix.analysis import chart_data, summary
from whymiss.prefix.analysis.chart_data import ConversationTurns
from whymiss.prefix.analysis.replay import ReplayAnalysis
from whymiss.prefix.pages import sizing
from whymiss.render import figures, palette
from whymiss.render.tree import labels
from whymiss.render.tree.colouring import colours_of

_MOST_ADAPTERS = 20

_FEWEST_SLOTS = 8


def causes(replay: ReplayAnalysis, model: Any = None) -> figures.Chart:
    table = chart_data.causes_over_time(replay.requests, replay.misses)
    chart, axes = _chart("Missed tokens by cause", 3.0)
    width = table.index[1] if len(table) > 1 else 1
    stacked = 0
    for cause in sorted(table, key=lambda cause: (cause == Cause.NEW, -table[cause].sum())):
        colour, lefts = palette.TOKENS[cause], table.index + width * 0.05 - 0.5
        figures.bars(axes, lefts, width * 0.9, table[cause], stacked, color=colour, label=cause)
        stacked += table[cause]
    axes.set_xlabel("Requests, in order" + (f" ({width:,} to a bar)" if width > 1 else ""))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9, reverse=True)
    return chart


def capacity(replay: ReplayAnalysis, model: Any = None) -> figures.Chart:
    table = replay.capacity(model)
    chart, axes = _chart("Hit rate against capacity", 3.2)
    axes.plot(table.num_blocks, table.hit_rate, "o-", color=palette.HIT, markersize=4)
    setup = replay.simulation.setup
    if setup.num_blocks:
        # A line and a word, since a legend's dot would pass for a measurement.
        axes.axvline(setup.num_blocks, color=figures.FAINT, linewidth=1, linestyle="--")
        label = f" this pool: {replay.hit_rate:.1%}"
        # The curve rises to the right, so the label goes on the side of it that is clear.
        height = 0.04 if replay.hit_rate > table.hit_rate.max() / 4 else 0.9
        axes.text(setup.num_blocks, height, label, size=9, transform=axes.get_xaxis_transform())
    axes.set(xlabel=f"Pool size, in blocks of {setup.block_size} tokens", ylim=(0, None))
    if table.num_blocks.max() > 8 * table.num_blocks.min():
        axes.set_xscale("log", base=2)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    figures.in_percent(axes.yaxis)
    if model is not None:
        each = table.gib.iloc[0] / table.num_blocks.iloc[0]
        memory = axes.secondary_xaxis("top", (lambda n: n * each, lambda gib: gib / each))
        memory.set_xlabel("GiB", fontsize=9)
        memory.tick_params(labelsize=9)
        memory.xaxis.set_major_formatter(StrMethodFormatter("{x:.3g}"))
        memory.xaxis.set_minor_formatter(NullFormatter())
    return chart


def adapters(replay: ReplayAnalysis, model: Any = None) -> figures.Chart:
    whole = chart_data.by_adapter(replay.requests).sort_values("hit_rate", kind="stable")
    table, title = whole.head(_MOST_ADAPTERS), "Hit rate by adapter"
    if len(table) < len(whole):
        title += f": the lowest {len(table)} of {len(whole):,}"
    chart, axes = _chart(title, 0.9 + 0.3 * len(table))
    by_lora = colours_of(branch.lora for branch in replay.tree.outline.branches)
    by_name = {lora.name: colour for lora, colour in by_lora.items() if lora}
    colours = [by_name.get(name, palette.NEUTRAL) for name in table.index]
    short = labels.distinct(map(credentials.hidden, table.index))
    rows = [figures.literal(short[credentials.hidden(name)]) for name in table.index]
    bars = axes.barh(range(len(rows)), table.hit_rate, color=colours, tick_label=rows)
    texts = [f"{row.hit_rate:.0%} of {row.prompt_tokens:,} tokens" for row in table.itertuples()]
    axes.bar_label(bars, texts, padding=4, fontsize=9, color=figures.INK)
    axes.set(xlim=(0, 1.3), xticks=[0, 0.25, 0.5, 0.75, 1])
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return chart


def sizes(replay: ReplayAnalysis, model: Any = None) -> figures.Chart:
    return sizing.chart(replay.sizing(model))


def plot(replay: ReplayAnalysis, chart: str, model: Any = None) -> figures.Chart:
    charts = {"causes": causes, "capacity": capacity, "adapters": adapters, "timeline": timeline}
    charts["sizing"] = sizes
    check_choice("chart", chart, charts)
    return charts[chart](replay, model)


def _chart(title: str, height: float) -> tuple[figures.Chart, Axes]:
    chart = figures.Chart(height)
    axes = figures.tidy(chart.subplots())
    axes.set_title(title, loc="left", fontsize=11, color=figures.INK)
    axes.xaxis.label.set(fontsize=9, color=figures.INK)
    return chart, axes


_IN_USE = palette.CAUSES[Cause.EVICTED]


def timeline(replay: ReplayAnalysis, model: Any = None) -> figures.Chart:
    table, simulation = replay.timeline, replay.simulation
    edges, width = [*table.start, table.end.iloc[-1]], table.end.iloc[0]
    busiest = ", in the busiest pool" if simulation.pool_count > 1 else ""
    chart = figures.Chart(6.2)
    pool, tokens, queue, preempted = chart.subplots(4, sharex=True, height_ratios=[3, 3, 2, 1.5])

    pool.stairs(table.blocks_in_use, edges, fill=True, color=_IN_USE, alpha=0.7, label="in use")
    if blocks := simulation.setup.num_blocks:
        pool.axhline(blocks - 1, color=figures.INK, linewidth=1, linestyle="--", label="whole pool")
    _finish(pool, f"Blocks held by running requests{busiest}. The rest can keep prefixes")

    slots, hit = (table.start, width * 0.85), table.hit_tokens
    figures.bars(tokens, *slots, hit, color=palette.HIT, label="hit")
    figures.bars(tokens, *slots, table.missed_tokens, hit, color=palette.MISS, label="missed")
    _finish(tokens, "Prompt tokens admitted")

    queue.stairs(table.running, edges, fill=True, color=palette.NEUTRAL, label="running")
    queue.stairs(table.waiting, edges, color=figures.INK, linewidth=1.2, label="waiting")
    _finish(queue, f"Most requests at once{busiest}")

    figures.bars(preempted, *slots, table.preemptions, color=palette.WRONG)
    if table.preemptions.any():
        _finish(preempted, "Preemptions: the pool was full, so a request had to give up its blocks")
    else:
        _finish(preempted, "No preemptions")
    serial = ". The log has no times, so requests ran one at a time" * simulation.is_serial
    label = f"Modelled time, in seconds ({prose.seconds(width)} to a bar){serial}"
    preempted.set_xlabel(label, fontsize=9, color=figures.INK)
    preempted.set_xlim(0, edges[-1])
    return chart


def _finish(axes: Axes, title: str) -> None:
    figures.tidy(axes).set_title(title, loc="left", fontsize=10, color=figures.INK)
    axes.set_ylim(0, max(axes.dataLim.y1, 1) * 1.1)
    axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    if axes.get_legend_handles_labels()[0]:
        axes.legend(
            loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9, reverse=True
        )


def conversations(strips: list[ConversationTurns]) -> figures.Chart:
    chart = figures.Chart(0.5 + 1.15 * len(strips))
    slots = max(_FEWEST_SLOTS, *(len(strip.turns) for strip in strips))
    rows = chart.subplots(len(strips), squeeze=False)[:, 0]
    for axes, strip in zip(rows, strips, strict=True):
        _draw_conversation(figures.tidy(axes), strip, slots)
    rows[-1].set_xlabel("Turn", fontsize=9, color=figures.INK, labelpad=1, loc="left")
    outcomes = summary.in_drawing_order(
        {name: 1 for one in strips for turn in one.turns for name in turn}
    )
    figures.legend(chart, [(name, palette.TOKENS[name]) for name in outcomes])
    return chart


def describe_conversation(strip: ConversationTurns) -> str:
    first, count = prose.shorten(strip.ids[0], 24), len(strip.turns)
    if not strip.broken:
        return f"{count:,} turns, from request {first}: none broke"
    at, *later = strip.broken
    cause = next(iter(summary.faults(strip.turns[at])))
    return (
        f"Turn {at + 1:,} of {count:,} broke (request {prose.shorten(strip.ids[at], 24)}): {cause}"
        + (f". So did {prose.count(len(later), 'later turn')}" if later else "")
    )


def _draw_conversation(axes: Axes, strip: ConversationTurns, slots: int) -> None:
    boxes, colours, half = [], [], 0.42 if slots < 150 else 0.5
    for x, turn in enumerate(strip.turns, 1):
        low = 0
        for outcome, tokens in turn.items():
            high = low + tokens
            boxes.append([(x - half, low), (x + half, low), (x + half, high), (x - half, high)])
            colours.append(palette.TOKENS[outcome])
            low = high
    axes.add_collection(PolyCollection(boxes, facecolors=colours, linewidths=0))
    heights = [sum(turn.values()) for turn in strip.turns]
    for at in strip.broken[:1]:
        axes.plot(
            at + 1, heights[at] + 0.13 * max(heights), "v", color=palette.WRONG, clip_on=False
        )
    axes.set(xlim=(0.4, slots + 0.6), ylim=(0, 1.25 * max(heights)))
    turns = MaxNLocator(20, integer=True, steps=[1, 2, 5, 10]).tick_values(1, len(heights))
    axes.spines["bottom"].set_bounds(0.4, len(heights) + 0.6)
    axes.set_xticks([turn for turn in turns if 1 <= turn <= len(heights)])
    axes.yaxis.set_major_locator(MaxNLocator(2, integer=True))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.set_ylabel("Tokens", fontsize=9, color=figures.INK)
    axes.set_title(
        figures.literal(describe_conversation(strip)), loc="left", fontsize=9.5, color=figures.INK
    )
