"""A sweep as bars, grouped by shape and stacked by phase. With many shapes, see `line_chart`."""

from collections.abc import Sequence

from matplotlib.axes import Axes

from whymiss.compiles import charts
from whymiss.compiles.sweeps import line_chart
from whymiss.compiles.sweeps.analysis import SweepAnalysis
from whymiss.compiles.sweeps.bars import Bar, distinct
from whymiss.compiles.sweeps.measurements import FIRST_CALL_STATES
from whymiss.findings import grouped
from whymiss.render import figures

_MOST_SHAPES = 6
_MOST_ROWS = 48
_ROW_INCHES = 0.24
_AXIS_ROWS = 2
_INCHES_A_LETTER = 0.068
_AXES_INCHES = 6.3
_EAGER_MARK = "#cc79a7"


def plot(sweep: SweepAnalysis) -> figures.Chart:
    """The chart, at its full height even for a sweep under way, so that the page does not jump."""
    data = sweep.data
    bars = distinct(sweep.compared_bars())
    if len(data.shapes) > _MOST_SHAPES or (len(bars) > _MOST_ROWS and len(data.shapes) > 2):
        return line_chart.plot(bars, data.shapes)
    step = "training step" if data.backward else "call"
    first = [bar for bar in bars if bar.state in FIRST_CALL_STATES]
    later = [bar for bar in bars if bar.state not in FIRST_CALL_STATES]
    # Beside a compile, a later call is too short to see. Comparing such calls takes its own scale.
    if first and later and ("eager" in data.states or len(data.variants) > 1):
        panels = [first, later]
    else:
        panels = [bars]
    heights = [len(panel) + len(data.shapes) + _AXIS_ROWS for panel in panels]
    figure = figures.Chart(height=sum(heights) * _ROW_INCHES + 0.6)
    grid = figure.add_gridspec(len(panels), height_ratios=[rows - _AXIS_ROWS for rows in heights])
    for place, panel in enumerate(panels):
        _draw_panel(figures.tidy(figure.add_subplot(grid[place])), panel, step)
    if keys := charts.legend_keys(bar.measured.phases for bar in bars if bar.measured):
        figures.legend(figure, keys)
    return figure


def _draw_panel(axes: Axes, bars: Sequence[Bar], step: str) -> None:
    is_later = not any(bar.state in FIRST_CALL_STATES for bar in bars)
    scale = 1000 if is_later else 1
    states = list(dict.fromkeys(bar.state for bar in bars))
    # Eager's own bar comes from another minute, and would contradict the marks.
    raced = {bar.shape for bar in bars if bar.over_eager}
    bars = [bar for bar in bars if not (bar.state == "eager" and bar.shape in raced)]
    ticks: list[str] = []
    for shape, own in grouped(bars, lambda bar: bar.shape).items():
        ticks.append(f"shape {shape}")
        # The variants of a state stand side by side.
        for bar in sorted(own, key=lambda bar: states.index(bar.state)):
            _draw(axes, len(ticks), bar, scale)
            ticks.append(figures.literal(bar.name))
    axes.set_yticks(range(len(ticks)), ticks)
    for label in axes.get_yticklabels():
        label.set_fontweight("bold" if label.get_text().startswith("shape") else "normal")
    axes.tick_params(axis="y", length=0)
    axes.set(xlim=(0, _room_for_labels(bars) * scale or 1), ylim=(len(ticks) - 0.3, -0.6))
    if is_later:
        marks = " (| marks eager, timed in turns with it)" * bool(raced)
        axes.set_xlabel(f"Milliseconds for each later {step}{marks}", fontsize=9)
    else:
        ratios = " (× is the speed-up over cold)" * any("×" in bar.describe() for bar in bars)
        axes.set_xlabel(f"Seconds for the first {step}{ratios}", fontsize=9)


def _room_for_labels(bars: Sequence[Bar]) -> float:
    """The shortest axis on which each bar's label fits after it."""
    return max(
        max(bar.seconds or 0, bar.eager_seconds or 0)
        / max(1 - (len(bar.describe()) + 3) * _INCHES_A_LETTER / _AXES_INCHES, 0.3)
        for bar in bars
    )


def _draw(axes: Axes, row: int, bar: Bar, scale: float) -> None:
    spent = bar.measured.phases if bar.measured else {}
    end = charts.draw_bar(axes, row, {name: part * scale for name, part in spent.items()})
    if bar.eager_seconds:
        axes.vlines(bar.eager_seconds * scale, row - 0.45, row + 0.45, color=_EAGER_MARK)
        end = max(end, bar.eager_seconds * scale)
    axes.annotate(
        figures.literal(bar.describe()),
        (end, row),
        xytext=(5, 0),
        textcoords="offset points",
        va="center",
        fontsize=9,
        color=figures.INK if spent else figures.FAINT,
        style="normal" if spent else "italic",
    )
