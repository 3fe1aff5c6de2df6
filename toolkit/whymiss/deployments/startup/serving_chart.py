"""Draws a running server's hit rates, KV cache usage and queues over time."""

from collections.abc import Sequence
from itertools import cycle

import pandas as pd
from matplotlib.dates import AutoDateLocator, DateFormatter
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, PercentFormatter

from whymiss.deployments.startup.serving import Fall
from whymiss.render import figures, palette

_SHARES = {
    "hit_rate": "Prefix cache hit rate, over the last 1,000 requests",
    "external_hit_rate": "External hit rate: of the tokens that the GPU missed",
    "kv_usage": "KV cache usage: the blocks that running requests hold",
}
_QUEUES = {"running": "Running requests", "waiting": "Waiting requests"}
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#aa4499", "#56b4e9", "#999933", "#882255", "#8c613c")
_FEW_LINES = 60


def chart(table: pd.DataFrame, falls: Sequence[Fall]) -> figures.Chart:
    panels = {
        name: title for name, title in (_SHARES | _QUEUES).items() if table[name].notna().any()
    }
    figure = figures.Chart(0.9 + 1.15 * len(panels))
    rows = figure.subplots(max(len(panels), 1), sharex=True, squeeze=False)[:, 0]
    is_timed = table.time.notna().all()
    table = table.assign(x=table.time if is_timed else table.groupby("engine").cumcount() + 1)
    keys = []
    for (engine, lines), colour in zip(table.groupby("engine"), cycle(_COLOURS), strict=False):
        keys.append(Patch(color=colour, label=figures.literal(f"engine {engine}")))
        marker = "." if len(lines) < _FEW_LINES else ""
        for axes, name in zip(rows, panels, strict=False):
            for _, run in lines.groupby("start"):  # No line is drawn across a restart.
                axes.plot(run.x, run[name].astype(float), marker=marker, color=colour, lw=1.2)
    keys = keys if 1 < len(keys) <= len(_COLOURS) else []
    for axes, (name, title) in zip(rows, panels.items(), strict=False):
        figures.tidy(axes).set_title(title, loc="left", fontsize=9.5, color=figures.INK)
        top = 1 if name in _SHARES else max(axes.dataLim.y1, 1)
        axes.set_ylim(-0.04 * top, 1.06 * top)
        if name in _SHARES:
            axes.set_yticks([0, 0.5, 1])
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        else:
            axes.yaxis.set_major_locator(MaxNLocator(3, integer=True))
        for fall in falls[:1] if is_timed else ():
            span = fall.before.time.iloc[-1], fall.during.time.iloc[-1]
            shade = axes.axvspan(*span, color=palette.WRONG, alpha=0.13, lw=0, label="deepest fall")
            keys += [shade] * (axes is rows[0])
    engines = table.engine.nunique()
    each = f". A line for each of {engines:,} engines" * (engines > len(_COLOURS))
    rows[-1].set_xlabel(("Time in the log" if is_timed else "Line of statistics") + each, size=9)
    if is_timed:
        seconds = (table.time.max() - table.time.min()).total_seconds()
        form = "%H:%M:%S" if seconds < 600 else "%H:%M" if seconds < 86_400 else "%m-%d %H:%M"
        rows[-1].xaxis.set_major_locator(AutoDateLocator(minticks=3, maxticks=8))
        rows[-1].xaxis.set_major_formatter(DateFormatter(form))
    if keys:
        figure.legend(handles=keys, loc="outside upper left", ncols=5, frameon=False, fontsize=8.5)
    return figure
