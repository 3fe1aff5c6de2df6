"""Where a start's time went, and each process's verdict."""

from functools import partial

import pandas as pd

from whymiss import prose
from whymiss.deployments.startup import sentences
from whymiss.deployments.startup.result import StartupLog
from whymiss.report import Chip, Heading, Picture, Remark, Sections, Table, Value
from whymiss.views import palette
from whymiss.views.charts.startup import plot

VERDICTS = {
    "hit": palette.HIT,
    "miss": palette.MISS,
    "load failure": palette.WRONG,
    "disabled": palette.OUTCOMES["bypass"],
    "cannot tell": palette.NEUTRAL,
}
_MOST_VERDICTS = 32
_MOST_SILENCES = 3


def sections(log: StartupLog) -> Sections:
    picture = Picture(partial(plot, log), "Seconds spent in each phase of the start")
    pauses = [
        Remark(sentences.on_silence(log._start, silence, sentences.by_number) + ".")
        for silence in log._start.silences()[:_MOST_SILENCES]
    ]
    return [
        Heading("Where the time went"),
        Remark("No line of this log gives a time.", "empty") if log.phases.empty else picture,
        Heading("The longest pauses that no line accounts for") if pauses else None,
        *pauses,
        *_verdicts(log.verdicts),
    ]


def _verdicts(verdicts: pd.DataFrame) -> Sections:
    if verdicts.empty:
        return []
    several = verdicts["start"].nunique() > 1
    rows = [
        (
            f"start {row['start']}, {row['process']}" if several else row["process"],
            row["part"],
            Chip(row["verdict"], VERDICTS[row["verdict"]]),
            prose.seconds(row["seconds"]).replace(" ", "\xa0") if row["seconds"] else "–",
            Value(prose.shorten(row["evidence"], 110)),
        )
        for row in verdicts.head(_MOST_VERDICTS).to_dict("records")
    ]
    header = ["process", "part", "verdict", "time", "the line that says so"]
    return [Heading("Verdicts"), Table(header, rows, len(verdicts) - len(rows))]
