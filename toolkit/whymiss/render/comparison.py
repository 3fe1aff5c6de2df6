"""Chart the times of two results side by side."""

from collections.abc import Mapping

from whymiss import prose
from whymiss.render import figures, palette
from whymiss.report import Picture

_MOST_ROWS = 10
_SIDES = {"before": palette.NEUTRAL, "after": palette.PHASES["dynamo"]}


def picture(before: Mapping[str, float], after: Mapping[str, float]) -> Picture:
    """Pair the seconds that have one name, with the largest change first."""
    pairs = {name: (before.get(name, 0), after.get(name, 0)) for name in {**before, **after}}
    names = sorted(pairs, key=lambda name: -abs(pairs[name][1] - pairs[name][0]))[:_MOST_ROWS]
    title = "Before and after, with the largest change first"
    if len(names) < len(pairs):
        title += f": {len(names)} of {len(pairs):,}"

    def draw() -> figures.Chart:
        chart = figures.Chart(height=0.6 + 0.42 * len(names))
        axes = figures.tidy(chart.subplots())
        for side, (label, colour) in enumerate(_SIDES.items()):
            seconds = [pairs[name][side] for name in names]
            rows = [row + 0.4 * side - 0.2 for row in range(len(names))]
            bars = axes.barh(rows, seconds, height=0.38, color=colour)
            labels = [f"{prose.seconds(one) if one else 'none'} {label}" for one in seconds]
            axes.bar_label(bars, labels, padding=4, size=8.5)
        axes.set_yticks(range(len(names)), [figures.literal(name) for name in names])
        axes.set_title(title, loc="left", size=9)
        axes.invert_yaxis()
        axes.margins(x=0.2, y=0.02)
        axes.xaxis.set_visible(False)
        axes.spines["bottom"].set_visible(False)
        return chart

    return Picture(draw, title)
