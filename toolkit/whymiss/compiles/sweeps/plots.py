"""Draw a sweep: as bars stacked by phase or, with many shapes, as time against size."""

import math
from collections.abc import Callable, Sequence
from itertools import cycle

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, NullFormatter

from whymiss import prose
from whymiss.compiles import charts
from whymiss.compiles.sweeps.analysis import SweepAnalysis
from whymiss.compiles.sweeps.bars import Bar, distinct
from whymiss.compiles.sweeps.measurements import FIRST_CALL_STATES, Shape
from whymiss.findings import grouped
from whymiss.render import figures, palette

_MOST_SHAPES = 6
_MOST_ROWS = 48
_ROW_INCHES = 0.24
_AXIS_ROWS = 2
_INCHES_A_LETTER = 0.068
_AXES_INCHES = 6.3
_SHARE_FOR_A_TIME = 0.11
_EAGER_MARK = "#cc79a7"
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#332288", "#999933")
_MARKS = {"portable": ("^", "-."), "disk": ("s", "--"), "aot": ("v", ":")}
_PANEL_INCHES = 2.2
_MOST_MARKERS = 60

Value = Callable[[Bar], float | None]


def plot(sweep: SweepAnalysis) -> figures.Chart:
    """Draw the chart. A sweep under way gets its full height, so that the page does not jump."""
    data = sweep.data
    bars = distinct(sweep.compared_bars())
    if len(data.shapes) > _MOST_SHAPES or (len(bars) > _MOST_ROWS and len(data.shapes) > 2):
        return _plot_lines(bars, data.shapes)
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
    # Eager's own bar was timed earlier, and could contradict the interleaved marks.
    interleaved = {bar.shape for bar in bars if bar.over_eager}
    bars = [bar for bar in bars if not (bar.state == "eager" and bar.shape in interleaved)]
    ticks: list[str] = []
    for shape, own in grouped(bars, lambda bar: bar.shape).items():
        ticks.append(f"shape {shape}")
        # The variants of a state stand side by side.
        for bar in sorted(own, key=lambda bar: states.index(bar.state)):
            _draw(axes, len(ticks), bar, scale, _room_for_labels(bars))
            ticks.append(figures.literal(bar.name))
    axes.set_yticks(range(len(ticks)), ticks)
    for label in axes.get_yticklabels():
        label.set_fontweight("bold" if label.get_text().startswith("shape") else "normal")
    axes.tick_params(axis="y", length=0)
    axes.set(xlim=(0, _room_for_labels(bars) * scale or 1), ylim=(len(ticks) - 0.3, -0.6))
    if is_later:
        marks = " (| marks eager, timed in turns with it)" * bool(interleaved)
        axes.set_xlabel(f"Milliseconds for each later {step}{marks}", fontsize=9)
    else:
        ratios = " (× is the speed-up over cold)" * any(
            bar.shown_speedup or bar.over_eager for bar in bars
        )
        axes.set_xlabel(f"Seconds for the first {step}{ratios}", fontsize=9)


def _room_for_labels(bars: Sequence[Bar]) -> float:
    """Return the shortest axis on which each bar's label fits after it."""
    return max(
        max(bar.seconds or 0, bar.eager_seconds or 0)
        / max(1 - (len(_label(bar)) + 3) * _INCHES_A_LETTER / _AXES_INCHES, 0.3)
        for bar in bars
    )


def _label(bar: Bar, has_own_time: bool = False) -> str:
    """Return what follows a bar and eager's mark. The time at the further of them comes first."""
    own, eager = bar.seconds or 0, bar.eager_seconds or 0
    if eager <= own:
        return bar.describe(f"{prose.seconds(own)}, eager {prose.seconds(eager)}" if eager else "")
    compiled = "" if has_own_time else f", compiled {prose.seconds(own)}"
    return bar.describe(f"eager {prose.seconds(eager)}{compiled}")


def _draw(axes: Axes, row: int, bar: Bar, scale: float, width: float) -> None:
    spent = bar.measured.phases if bar.measured else {}
    end = charts.draw_bar(axes, row, {name: part * scale for name, part in spent.items()})
    phases = (f"{charts.PHASES[name][0]}: {prose.seconds(part)}" for name, part in spent.items())
    tooltip = "\n".join([bar.title, *phases, *["Click to explore it."] * bar.compiled])
    figures.add_hotspot(axes, row, tooltip, bar.title if bar.compiled else None)
    has_room = (bar.eager_seconds or 0) - (bar.seconds or 0) > _SHARE_FOR_A_TIME * width
    if has_room:
        axes.annotate(
            prose.seconds(bar.seconds or 0),
            (end, row),
            xytext=(5, 0),
            textcoords="offset points",
            va="center",
            fontsize=9,
            color=figures.INK,
        )
    if bar.eager_seconds:
        axes.vlines(bar.eager_seconds * scale, row - 0.45, row + 0.45, color=_EAGER_MARK)
        end = max(end, bar.eager_seconds * scale)
    axes.annotate(
        figures.literal(_label(bar, has_room)),
        (end, row),
        xytext=(5, 0),
        textcoords="offset points",
        va="center",
        fontsize=9,
        color=figures.INK if spent else figures.FAINT,
        style="normal" if spent else "italic",
    )


def _plot_lines(bars: Sequence[Bar], shapes: Sequence[Shape]) -> figures.Chart:
    first = [bar for bar in bars if bar.state in FIRST_CALL_STATES]
    later = [bar for bar in bars if bar.state not in FIRST_CALL_STATES]
    paying = first if any(bar.state == "eager" for bar in bars) else []
    candidates: list[tuple[str, list[Bar], Value, Callable[[float], str]]] = [
        ("The first call", first, _seconds, prose.seconds),
        ("Each later call", later, _seconds, prose.seconds),
        (
            "Calls until compiling pays off (no point: never, or no clear gain)",
            paying,
            _calls,
            _whole,
        ),
    ]
    panels = [panel for panel in candidates if panel[1]]
    figure = figures.Chart(height=len(panels) * _PANEL_INCHES + 0.5)
    size_name, size_of = _sizes(shapes)
    variants = dict.fromkeys(bar.variant for bar in bars if bar.state != "eager")
    colours = dict(zip(variants, cycle(_COLOURS), strict=False))
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for axes, (title, own, value, text) in zip(column, panels, strict=True):
        figures.tidy(axes).set_title(title, loc="left", fontsize=10, color=figures.INK)
        _draw_lines(axes, sorted(own, key=lambda bar: size_of(bar.shape)), size_of, value, colours)
        axes.yaxis.set_major_formatter(FuncFormatter(lambda number, _, text=text: text(number)))
    _label_sizes(column[-1], size_name, [size_of(shape) for shape in shapes])
    return figure


def _draw_lines(
    axes: Axes,
    bars: Sequence[Bar],
    size_of: Callable[[Shape], int],
    value: Value,
    colours: dict[str, str],
) -> None:
    keys: list[Line2D] = []
    for name, own in grouped(bars, lambda bar: bar.name).items():
        marker, dashes = _MARKS.get(own[0].state, ("o", "-"))
        sizes = [size_of(bar.shape) for bar in own]
        keys += axes.plot(
            sizes,
            [value(bar) or math.nan for bar in own],
            # A line through shapes of equal size would zigzag.
            linestyle=dashes if len(set(sizes)) == len(sizes) else "none",
            color=palette.NEUTRAL if own[0].state == "eager" else colours[own[0].variant],
            marker=marker,
            markersize=3 if len(own) <= _MOST_MARKERS else 1,
            label=figures.literal(name),
        )
    if busy := [bar for bar in bars if bar.measured and bar.measured.busy and value(bar)]:
        places = [size_of(bar.shape) for bar in busy], [value(bar) or 0 for bar in busy]
        keys += axes.plot(*places, "x", color=palette.WRONG, label="machine busy")
    values = [number for bar in bars if (number := value(bar))]
    if values and max(values) > 20 * min(values):
        axes.set_yscale("log")
        axes.yaxis.set_minor_formatter(NullFormatter())
    else:
        axes.set_ylim(0, 1.1 * max(values, default=1))
    axes.legend(handles=keys, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8.5)


def _sizes(shapes: Sequence[Shape]) -> tuple[str, Callable[[Shape], int]]:
    """Choose the x axis: the one dimension that varies, or else the number of elements."""
    if len({len(shape) for shape in shapes}) == 1:
        varying = [
            dim for dim, sizes in enumerate(zip(*shapes, strict=True)) if len(set(sizes)) > 1
        ]
        if len(varying) == 1:
            pattern = ("n" if dim in varying else str(size) for dim, size in enumerate(shapes[0]))
            return f"n, in the shape ({', '.join(pattern)})", lambda shape: shape[varying[0]]
    return "Elements in the shape", math.prod


def _label_sizes(axes: Axes, name: str, sizes: Sequence[int]) -> None:
    axes.set_xlabel(name, fontsize=9)
    # Sizes that double would crowd at the left.
    if sorted(sizes)[len(sizes) // 2] < max(sizes) / 4:
        axes.set_xscale("log", base=2)
        axes.set_xlim(min(sizes) / 1.2, max(sizes) * 1.2)
    else:
        axes.set_xlim(0, max(sizes) * 1.05)
    axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: "" if size % 1 else _whole(size)))


def _seconds(bar: Bar) -> float | None:
    return bar.seconds


def _calls(bar: Bar) -> float | None:
    pays = bar.payoff and bar.payoff.is_clear and math.isfinite(bar.payoff.calls)
    return bar.payoff.calls if bar.payoff and pays else None


def _whole(number: float) -> str:
    return f"{number:,.0f}"
