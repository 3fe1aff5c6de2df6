"""Chart the ways to a faster start."""

from collections.abc import Sequence

from whymiss import prose
from whymiss.compiles.trials.model import StartTrial
from whymiss.render import palette
from whymiss.render.figures import INK, Chart, legend, literal, tidy

_KEYS = [
    ("first start", palette.SERVED_BY["compile"][1]),
    ("later starts", palette.SERVED_BY["disk"][1]),
]


def starts_chart(ways: Sequence[StartTrial]) -> Chart:
    """Chart each way's first start above its later ones."""
    chart = Chart(height=0.5 * len(ways) + 0.9)
    axes = tidy(chart.subplots())
    for row, way in enumerate(ways):
        times = way.first_seconds, way.later_seconds
        for offset, seconds, (_, colour) in zip((-0.19, 0.19), times, _KEYS, strict=True):
            bars = axes.barh(row + offset, seconds or 0, height=0.36, color=colour)
            label = prose.seconds(seconds) if seconds else "no result"
            label += ", other values" * (way.agrees is False)
            axes.bar_label(bars, [label], padding=4, size=9, color=INK)
    axes.set_yticks(range(len(ways)), [literal(way.way) for way in ways])
    axes.tick_params(axis="y", length=0)
    axes.invert_yaxis()
    axes.margins(x=0.2)
    axes.set_xlabel("Seconds for the work, in a new process", size=9)
    legend(chart, _KEYS)
    return chart
