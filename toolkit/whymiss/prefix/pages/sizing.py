"""Lays out a sizing: the recommendation, one chart, sliders and the table."""

import textwrap
from functools import partial

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator, PercentFormatter

from whymiss.findings import grouped
from whymiss.prefix.analysis.sizing import Sizing
from whymiss.prefix.cache.server import MAX_NUM_BLOCKS
from whymiss.prefix.cache.sizing import Settings
from whymiss.render import figures, palette
from whymiss.report import Picture, Remark, Report, Sections, Sliders, Table

_ROUTINGS = {
    "round_robin": (palette.MISS, "s"),
    "prefix": ("#0072b2", "o"),
    "conversation": ("#aa4499", "^"),
    "adapter": ("#999933", "D"),
    "logged": (figures.INK, "X"),
}
"""A colour and a marker."""


def report(sizing: Sizing) -> Report:
    headline, *others = sizing.advice()
    return Report("sizing", headline, sections=lambda: [*map(Remark, others), *_figures(sizing)])


def sections(sizing: Sizing) -> Sections:
    return [*map(Remark, sizing.advice()), *_figures(sizing)]


def _figures(sizing: Sizing) -> Sections:
    table = sizing.described()
    description = "Hit rate against GPU memory, CPU memory and replicas"
    return [
        Picture(partial(chart, sizing, has_advice=False), description),
        _sliders(sizing),
        Table(list(table), table.to_numpy().tolist()),
    ]


def _sliders(sizing: Sizing) -> Sliders:
    points, table = sizing.points, sizing.described()
    fields = {"GPU pool": "num_blocks", "CPU tier": "offload_blocks", "Replicas": "replicas"}
    fields["Routing"] = "routing"
    values = {
        name: sorted({getattr(one, field) for one in points}) for name, field in fields.items()
    }
    stops = {
        name: [sizing.memory(one) if "blocks" in fields[name] else str(one) for one in listed]
        for name, listed in values.items()
    }
    places = [
        [values[name].index(getattr(one, field)) for name, field in fields.items()]
        for one in points
    ]
    readings = [
        f"Hit rate: {rate}." + f" Load on each replica, in %: {load}." * (one.replicas > 1)
        for one, rate, load in zip(points, table["hit rate"], table["load, in %"], strict=True)
    ]
    return Sliders(stops, places, readings, points.index(sizing.recommended))


def chart(sizing: Sizing, *, has_advice: bool = True) -> figures.Chart:
    figure = figures.Chart(6.6 if has_advice else 6.2)
    (pool, tier), (replicas, loads) = figure.subplots(2, 2)
    fixed = f"GPU pool: {sizing.memory(sizing.base.num_blocks)}"
    _draw_memory(_titled(pool, "More GPU memory"), sizing, sizing.by_pool, "num_blocks")
    _draw_tier(_titled(tier, f"More CPU memory ({fixed})"), sizing)
    _draw_replicas(_titled(replicas, f"More replicas ({fixed} each)"), sizing)
    _draw_loads(loads, sizing)
    top = max(sizing.sizer.ceiling, *map(sizing.hit_rate, sizing.points), 0.01)
    for axes in (pool, tier, replicas):
        axes.set_ylim(0, 1.18 * top)
        figures.in_percent(axes.yaxis)
        axes.set_yticks([tick for tick in axes.get_yticks() if tick <= min(1.18 * top, 1)])
        axes.set_ylabel("Hit rate", fontsize=9)
    if has_advice:
        advice = textwrap.fill(next(sizing.advice()), 105, break_on_hyphens=False) + "\n"
        figure.suptitle(advice, x=0.01, ha="left", fontsize=9.5)
    return figure


def _titled(axes: Axes, title: str) -> Axes:
    figures.tidy(axes).set_title(title, loc="left", fontsize=9.5, color=figures.INK)
    return axes


def _draw_tier(axes: Axes, sizing: Sizing) -> None:
    points = [one for one in sizing.by_tier if 0 < one.offload_blocks < MAX_NUM_BLOCKS]
    if not points:
        axes.text(0.5, 0.5, "None for this model or release", ha="center", transform=axes.transAxes)
        axes.set_xticks([])
        return
    _draw_memory(axes, sizing, points, "offload_blocks")
    _draw_level(axes, sizing.hit_rate(sizing.by_tier[0]), "no CPU tier", ":", is_left=False)


def _draw_memory(axes: Axes, sizing: Sizing, points: list[Settings], field: str) -> None:
    sizes = [getattr(one, field) * (sizing.block_gib or 1) for one in points]
    rates = list(map(sizing.hit_rate, points))
    axes.plot(sizes, rates, "o-", color=palette.HIT, markersize=4)
    _draw_level(axes, sizing.sizer.ceiling, "nothing evicted", "--", is_left=True)
    marks = {sizing.recommended: ("recommended", "*", 13), sizing.sizer.own: ("now", "o", 9)}
    for one, size, rate in zip(points, sizes, rates, strict=True):
        if one in marks:
            word, marker, width = marks[one]
            label = f"{word}: {sizing.memory(getattr(one, field))}, hitting {rate:.0%}"
            face = "none" if word == "now" else palette.WRONG
            axes.plot(size, rate, marker, ms=width, mec=palette.WRONG, mfc=face, label=label)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper left", bbox_to_anchor=(0, -0.2), frameon=False, fontsize=8.5)
    axes.set_xscale("log")
    steps = (1, 2, 5) if sizes[-1] < 50 * sizes[0] else (1,)
    axes.xaxis.set_major_locator(LogLocator(subs=steps))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: f"{size:,.10g}"))
    if sizes[-1] < 4 * sizes[0]:
        axes.set_xscale("linear")
    blocks = f"blocks of {sizing.sizer.simulation.setup.block_size:,} tokens"
    memory = "GPU pool" if field == "num_blocks" else "CPU tier"
    axes.set_xlabel(f"{memory}, in {'GiB' if sizing.block_gib else blocks}", fontsize=9)


def _draw_level(axes: Axes, rate: float, words: str, style: str, *, is_left: bool) -> None:
    axes.axhline(rate, color=figures.FAINT, linewidth=0.8, linestyle=style)
    axes.annotate(
        f"{words}: {rate:.0%}",
        (0.02 if is_left else 0.98, rate),
        xycoords=axes.get_yaxis_transform(),
        xytext=(0, 3 if is_left or rate <= 0.1 * axes.dataLim.y1 else -11),
        textcoords="offset points",
        ha="left" if is_left else "right",
        fontsize=8.5,
    )


def _draw_replicas(axes: Axes, sizing: Sizing) -> None:
    single = [one for one in sizing.by_replicas if one.replicas == 1]
    several = (one for one in sizing.by_replicas if one.replicas > 1)
    for routing, own in grouped(several, lambda one: one.routing).items():
        (colour, marker), points = _ROUTINGS[routing], sorted(single + own)
        counts, rates = [one.replicas for one in points], list(map(sizing.hit_rate, points))
        # Two routings often hit alike, so each line lets another show through it.
        dashes = (len(axes.lines) * 2, (4, 3)) if axes.lines else "-"
        axes.plot(counts, rates, color=colour, marker=marker, mfc="none", ls=dashes, label=routing)
    counts = sorted({one.replicas for one in sizing.by_replicas})
    axes.set_xscale("log", base=2)
    axes.set_xticks(counts, map(str, counts))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_xlabel("Replicas, by routing", fontsize=9)
    axes.legend(loc="upper left", bbox_to_anchor=(0, -0.2), ncols=2, frameon=False, fontsize=8.5)


def _draw_loads(axes: Axes, sizing: Sizing) -> None:
    count = sizing.base.replicas if sizing.base.replicas > 1 else 4
    points = [one for one in sizing.by_replicas if one.replicas == count]
    _titled(axes, f"How {count} replicas share the load")
    for row, one in enumerate(points):
        shares = sorted(sizing.sizer.trial(one).loads, reverse=True)
        starts = [sum(shares[:at]) for at in range(count)]
        colour = _ROUTINGS[one.routing][0]
        axes.barh(row, shares, 0.6, starts, color=colour, edgecolor="white")
        for start, share in zip(starts, shares, strict=True):
            if share > 0.09:
                x, ink = start + share / 2, palette.ink_on(colour)
                axes.text(x, row, f"{share:.0%}", color=ink, ha="center", va="center", size=8)
    axes.set_yticks(range(len(points)), [one.routing for one in points])
    axes.invert_yaxis()
    axes.set_xlim(0, 1)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("Share of prompt tokens, a piece for each replica", fontsize=9)
