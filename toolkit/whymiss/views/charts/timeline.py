"""A server's pool use, hits and preemptions over modelled time."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from whymiss import prose
from whymiss.findings import Cause
from whymiss.prefix.results.replay import Replay
from whymiss.views import palette
from whymiss.views.charts import figures

_IN_USE = palette.CAUSES[Cause.EVICTED]


def timeline(replay: Replay, model: Any = None) -> figures.Chart:
    table, simulation = replay._timeline, replay._simulation
    edges, width = [*table.start, table.end.iloc[-1]], table.end.iloc[0]
    busiest = ", in the busiest pool" if simulation.pool_count > 1 else ""
    chart = figures.Chart(6.2)
    pool, tokens, queue, preempted = chart.subplots(4, sharex=True, height_ratios=[3, 3, 2, 1.5])

    pool.stairs(table.blocks_in_use, edges, fill=True, color=_IN_USE, alpha=0.7, label="in use")
    if blocks := simulation.setup.num_blocks:
        pool.axhline(blocks - 1, color=figures.INK, linewidth=1, linestyle="--", label="whole pool")
    _finish(pool, f"Blocks held by running requests{busiest}. The rest can keep prefixes")

    bars = {"width": width * 0.85, "align": "edge"}
    tokens.bar(table.start, table.hit_tokens, color=palette.HIT, label="hit", **bars)
    missed = {"bottom": table.hit_tokens, "color": palette.MISS, "label": "missed"}
    tokens.bar(table.start, table.missed_tokens, **missed, **bars)
    _finish(tokens, "Prompt tokens admitted")

    queue.stairs(table.running, edges, fill=True, color=palette.NEUTRAL, label="running")
    queue.stairs(table.waiting, edges, color=figures.INK, linewidth=1.2, label="waiting")
    _finish(queue, f"Most requests at once{busiest}")

    preempted.bar(table.start, table.preemptions, color=palette.WRONG, **bars)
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
