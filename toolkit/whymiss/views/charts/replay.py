"""A replay's charts: causes over time, hit rate against capacity, and hit rate by adapter."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from whymiss import credentials
from whymiss.errors import check_choice
from whymiss.findings import Cause
from whymiss.prefix.results import trends
from whymiss.prefix.results.replay import Replay
from whymiss.views import palette
from whymiss.views.charts import figures
from whymiss.views.charts.timeline import timeline
from whymiss.views.tree import names
from whymiss.views.tree.colouring import colours_of

_MOST_ADAPTERS = 20


def causes(replay: Replay, model: Any = None) -> figures.Chart:
    table = trends.causes_over_time(replay.requests, replay.misses)
    chart, axes = _chart("Missed tokens by cause", 3.0)
    width = table.index[1] if len(table) > 1 else 1
    stacked = 0
    for cause in sorted(table, key=lambda cause: (cause == Cause.NEW, -table[cause].sum())):
        colour, middles = palette.TOKENS[cause], table.index + (width - 1) / 2
        axes.bar(middles, table[cause], width * 0.9, stacked, color=colour, label=cause)
        stacked += table[cause]
    axes.set_xlabel("Requests, in order" + (f" ({width:,} to a bar)" if width > 1 else ""))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9, reverse=True)
    return chart


def capacity(replay: Replay, model: Any = None) -> figures.Chart:
    table = replay.capacity(model)
    chart, axes = _chart("Hit rate against capacity", 3.2)
    axes.plot(table.num_blocks, table.hit_rate, "o-", color=palette.HIT, markersize=4)
    setup = replay._simulation.setup
    if setup.num_blocks:
        # A line and a word, since a legend's dot would pass for a measurement.
        axes.axvline(setup.num_blocks, color=figures.FAINT, linewidth=1, linestyle="--")
        label = f" this pool: {replay.hit_rate:.1%}"
        # The curve rises to the right, so the label goes on the side of it that is clear.
        height = 0.04 if replay.hit_rate > table.hit_rate.max() / 4 else 0.9
        axes.text(setup.num_blocks, height, label, size=9, transform=axes.get_xaxis_transform())
    axes.set(xlabel=f"Pool size, in blocks of {setup.block_size} tokens", ylim=(0, None))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    if model is not None:
        each = table.gib.iloc[0] / table.num_blocks.iloc[0]
        memory = axes.secondary_xaxis("top", (lambda n: n * each, lambda gib: gib / each))
        memory.set_xlabel("GiB", fontsize=9)
        memory.tick_params(labelsize=9)
        memory.xaxis.set_major_formatter(StrMethodFormatter("{x:.3g}"))
        memory.xaxis.set_minor_formatter(NullFormatter())
    return chart


def adapters(replay: Replay, model: Any = None) -> figures.Chart:
    table = trends.by_adapter(replay.requests).head(_MOST_ADAPTERS)
    chart, axes = _chart("Hit rate by adapter", 0.9 + 0.3 * len(table))
    by_lora = colours_of(branch.lora for branch in replay.tree()._outline.branches)
    by_name = {lora.name: colour for lora, colour in by_lora.items() if lora}
    colours = [by_name.get(name, palette.NEUTRAL) for name in table.index]
    short = names.distinct(map(credentials.hidden, table.index))
    rows = [figures.literal(short[credentials.hidden(name)]) for name in table.index]
    bars = axes.barh(range(len(rows)), table.hit_rate, color=colours, tick_label=rows)
    labels = [f"{row.hit_rate:.0%} of {row.prompt_tokens:,} tokens" for row in table.itertuples()]
    axes.bar_label(bars, labels, padding=4, fontsize=9, color=figures.INK)
    axes.set(xlim=(0, 1.3), xticks=[0, 0.25, 0.5, 0.75, 1])
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return chart


def plot(replay: Replay, chart: str, model: Any = None) -> figures.Chart:
    charts = {"causes": causes, "capacity": capacity, "adapters": adapters, "timeline": timeline}
    check_choice("chart", chart, charts)
    return charts[chart](replay, model)


def _chart(title: str, height: float) -> tuple[figures.Chart, Axes]:
    chart = figures.Chart(height)
    axes = figures.tidy(chart.subplots())
    axes.set_title(title, loc="left", fontsize=11, color=figures.INK)
    axes.xaxis.label.set(fontsize=9, color=figures.INK)
    return chart, axes
