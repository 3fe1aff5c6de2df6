"""How wrong and how fast each request of a generation was."""

import pandas as pd

from whymiss import prose
from whymiss.views import palette
from whymiss.views.charts.figures import Chart, literal, tidy


def errors_and_times(shown: pd.DataFrame) -> Chart:
    chart = Chart(height=1.1 + 0.32 * len(shown))
    errors, times = map(tidy, chart.subplots(1, 2, sharey=True))
    rows = pd.RangeIndex(len(shown))
    colours = [palette.HIT if matches else palette.WRONG for matches in shown.matches]
    bars = errors.barh(rows, shown.logit_error, height=0.7, color=colours)
    labels = [
        f" {row.logit_error:.1g}, matches" if row.matches else f" {row.logit_error:.2g}, wrong"
        for row in shown.itertuples()
    ]
    errors.bar_label(bars, labels, size=8.5)
    errors.set_xlim(0, max(1, shown.logit_error.max()) * 1.4)
    errors.set_xlabel("largest error in a logit, against no cache", size=9)
    errors.set_yticks(rows, [literal(prose.shorten(name, 28)) for name in shown.id])
    errors.invert_yaxis()
    for offset, column, label, colour in (
        (-0.18, shown.uncached_ttft, "no cache", palette.NEUTRAL),
        (0.18, shown.ttft, "with the cache", palette.OUTCOMES["memory"]),
    ):
        times.barh(rows + offset, column * 1000, height=0.36, color=colour, label=label)
    times.set_xlabel("time to first token (ms)", size=9)
    chart.legend(loc="outside upper right", ncols=2, frameon=False, fontsize=8.5)
    return chart
