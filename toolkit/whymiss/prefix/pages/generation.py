"""A generation: how wrong and how fast each request was, and then its replay."""

from functools import partial

import pandas as pd

from whymiss import prose
from whymiss.prefix.analysis.generation import GenerationAnalysis
from whymiss.prefix.pages import replay
from whymiss.render import palette
from whymiss.render.figures import Chart, literal, tidy
from whymiss.report import Chip, Picture, Remark, Sections, Table, Value

_MOST_ROWS = 20


def sections(generation: GenerationAnalysis) -> Sections:
    return [*_outputs(generation.requests.dropna(subset="matches")), *replay.sections(generation)]


def _outputs(served: pd.DataFrame) -> Sections:
    if served.empty:
        return [Remark("No request fitted the pool.", "empty")]
    # The wrong ones are kept in sight, in the order that they were served.
    shown = served.sort_values("matches", kind="stable").head(_MOST_ROWS).sort_index()
    rows = [
        (
            row.id,
            row.adapter or "base",
            f"{row.cached_tokens:,} of {row.prompt_tokens:,}",
            Chip("matches", palette.HIT) if row.matches else Chip("wrong", palette.WRONG),
            Value(repr(row.text)),
            Value(repr(row.uncached_text)),
        )
        for row in shown.itertuples()
    ]
    header = ["request", "adapter", "cached", "logits", "reply", "with no cache"]
    return [
        Picture(
            partial(errors_and_times, shown),
            "Each request's error in logits and time to first token",
        ),
        Table(header, rows, len(served) - len(shown)),
    ]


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
