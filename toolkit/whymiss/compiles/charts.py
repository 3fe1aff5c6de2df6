"""A recording's two charts: its calls in order, and its compiles by phase."""

import re
from collections.abc import Iterable, Mapping, Sequence

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator

from whymiss import prose
from whymiss.compiles import phases
from whymiss.compiles.model import Call, Compile
from whymiss.render import palette
from whymiss.render.figures import FAINT, Chart, legend, literal, tidy

MOST_COMPILES = 24

_MOST_BARS = 300
_MOST_LABELS = 30


def calls_chart(calls: Sequence[Call], compiles: Sequence[Compile], titles: Sequence[str]) -> Chart:
    """Chart each call's time in order, coloured by what served it."""
    chart = Chart(height=2.3)
    axes = tidy(chart.subplots())
    floor = max(min(call.seconds for call in calls), 1e-6) / 3
    # The rarer kinds go last, so that many calls from memory cannot hide them.
    for way in reversed(palette.SERVED_BY):
        numbers = [n for n, call in enumerate(calls, 1) if call.served_by == way]
        seconds = [calls[n - 1].seconds for n in numbers]
        colour = palette.SERVED_BY[way][1]
        if len(calls) <= _MOST_BARS:
            axes.bar(numbers, seconds, width=0.8, color=colour)
        else:
            axes.vlines(numbers, floor, seconds, color=colour, linewidth=1.5)
    named = {compiled.id: title for compiled, title in zip(compiles, titles, strict=True)}
    for number, call in enumerate(calls if len(calls) <= _MOST_LABELS else (), 1):
        # The function's name alone is too long for a bar, and its compile's number says more.
        ordinal = re.search(r"(\w+) compile$", named.get("".join(call.compiles[:1]), ""))
        label = ordinal[1] if ordinal else ""
        axes.text(number, call.seconds * 1.2, label, ha="center", size=8, color=FAINT)
    axes.set_yscale("log")
    axes.set_ylim(floor, max(floor, *(call.seconds for call in calls)) * 8)
    axes.set_xlim(0.4, max(len(calls), 8) + 0.6)
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: prose.seconds(value)))
    axes.yaxis.set_minor_locator(NullLocator())
    ticks = MaxNLocator(12, integer=True).tick_values(1, max(len(calls), 2))
    axes.set_xticks([tick for tick in ticks if 1 <= tick <= len(calls)])
    labelled = ", with which of its function's compiles served it" * any(
        one.get_text() for one in axes.texts
    )
    axes.set_xlabel(f"call{labelled}", size=9)
    axes.set_ylabel("time (log scale)", size=9)
    used = {call.served_by for call in calls}
    legend(chart, [entry for way, entry in palette.SERVED_BY.items() if way in used])
    return chart


def phases_chart(compiles: Sequence[Compile], titles: Sequence[str]) -> Chart:
    """Chart the slowest compiles by phase, in the order that they ran."""
    slowest = sorted(range(len(compiles)), key=lambda at: -compiles[at].seconds)[:MOST_COMPILES]
    slowest.sort(key=lambda at: (compiles[at].rank or 0, compiles[at].start))
    shown = [compiles[at] for at in slowest]
    chart = Chart(height=1.15 + 0.27 * len(shown))
    axes = tidy(chart.subplots())
    rows = range(len(shown))
    ends = [draw_bar(axes, row, compiled.phases) for row, compiled in enumerate(shown)]
    for row, compiled in enumerate(shown):
        said = compiled.lookups or compiled.outcome != "miss"
        label = f" {prose.seconds(compiled.seconds)}" + (f", {compiled.outcome}" if said else "")
        axes.text(ends[row], row, label, va="center", size=8.5)
    axes.set_yticks(rows, [literal(prose.shorten(titles[at], 48)) for at in slowest])
    axes.set_ylim(len(shown) - 0.4, -0.6)
    axes.set_xlim(0, max(ends) * 1.22 or 1)
    axes.set_xlabel("seconds", size=9)
    legend(chart, legend_keys(compiled.phases for compiled in shown))
    return chart


PHASES = {phase: (label, palette.PHASES[phase]) for phase, label in phases.PHASES.items()} | {
    "other": ("Other", "#cfd2d6"),
    "run": ("Running the model", palette.NEUTRAL),
}
"""Each phase's label and colour."""


def draw_bar(axes: Axes, row: int, seconds: Mapping[str, float]) -> float:
    """Draw one bar, and return where it ends."""
    end = 0.0
    for phase, (_, colour) in PHASES.items():
        if phase in seconds:
            axes.barh(row, seconds[phase], left=end, height=0.72, color=colour)
            end += seconds[phase]
    return end


def legend_keys(bars: Iterable[Mapping[str, float]]) -> list[tuple[str, str]]:
    """List the label and colour of each phase that some bar has."""
    used = {phase for bar in bars for phase in bar}
    return [key for phase, key in PHASES.items() if phase in used]
