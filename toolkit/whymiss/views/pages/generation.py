"""A generation: how wrong and how fast each request was, and then its replay."""

from functools import partial

import pandas as pd

from whymiss.prefix.results.generation import Generation
from whymiss.report import Chip, Picture, Remark, Sections, Table, Value
from whymiss.views import palette
from whymiss.views.charts.generation import errors_and_times
from whymiss.views.pages import replay

_MOST_ROWS = 20


def sections(generation: Generation) -> Sections:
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
