"""Bars stacked by the phases of a compile, and their legend."""

from collections.abc import Iterable, Mapping

from matplotlib.axes import Axes

from whymiss.views import palette


def draw_bar(axes: Axes, row: int, phases: Mapping[str, float]) -> float:
    """Draw one bar, and return where it ends."""
    end = 0.0
    for phase, (_, colour) in palette.PHASES.items():
        if phase in phases:
            axes.barh(row, phases[phase], left=end, height=0.72, color=colour)
            end += phases[phase]
    return end


def keys(bars: Iterable[Mapping[str, float]]) -> list[tuple[str, str]]:
    """The label and colour of each phase that some bar has."""
    used = {phase for phases in bars for phase in phases}
    return [key for phase, key in palette.PHASES.items() if phase in used]
