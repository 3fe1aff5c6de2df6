"""A sweep as bars, grouped by shape and stacked by phase."""

from itertools import groupby

from matplotlib.axes import Axes

from whymiss.compiles.sweeps.result import Bar, Sweep, describe
from whymiss.views.charts import figures, phases

MOST_SHAPES = 12
_ROW_INCHES = 0.24
_ROOM_FOR_LABELS = 1.4


def plot(sweep: Sweep) -> figures.Chart:
    """The chart, at its full height even for a sweep under way, so that the page does not jump."""
    groups = [list(bars) for _, bars in groupby(sweep._bars(), key=lambda bar: bar.shape)]
    shown = groups[:MOST_SHAPES]
    rows = sum(len(bars) + 1 for bars in shown)
    figure = figures.Chart(height=rows * _ROW_INCHES + 1.1)
    axes = figures.tidy(figure.add_subplot())
    ticks = {}
    for number, bars in enumerate(shown):
        top = number * (len(bars) + 1)
        ticks[top] = f"shape {bars[0].shape}"
        for row, bar in enumerate(bars, top + 1):
            ticks[row] = bar.state
            _draw(axes, row, bar)
    axes.set_yticks(list(ticks), list(ticks.values()))
    for label in axes.get_yticklabels():
        label.set_fontweight("bold" if label.get_text().startswith("shape") else "normal")
    axes.tick_params(axis="y", length=0)
    measured = [bar.measured for bars in shown for bar in bars if bar.measured]
    longest = max((item.seconds or 0 for item in measured), default=0)
    axes.set(xlim=(0, longest * _ROOM_FOR_LABELS or 1), ylim=(rows - 0.3, -0.6))
    cut = f". First {len(shown)} of {len(groups)} shapes" if len(groups) > len(shown) else ""
    axes.set_xlabel(f"Seconds for the first call (× is the speed-up over cold){cut}", fontsize=9)
    if keys := phases.keys(item.phases for item in measured):
        figures.legend(figure, keys)
    return figure


def _draw(axes: Axes, row: int, bar: Bar) -> None:
    spent = bar.measured.phases if bar.measured else {}
    axes.annotate(
        figures.literal(describe(bar.measured, bar.speedup)),
        (phases.draw_bar(axes, row, spent), row),
        xytext=(5, 0),
        textcoords="offset points",
        va="center",
        fontsize=9,
        color=figures.INK if spent else figures.FAINT,
        style="normal" if spent else "italic",
    )
