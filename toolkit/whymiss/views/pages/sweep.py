"""A sweep's chart and table, and any one of its compiles on request."""

from functools import partial

from whymiss import prose
from whymiss.compiles import names
from whymiss.compiles.recording import Recording
from whymiss.compiles.sweeps.bars import distinct
from whymiss.compiles.sweeps.measurements import STATES
from whymiss.compiles.sweeps.result import Sweep
from whymiss.report import Choice, Fold, Picture, Remark, Sections, Table
from whymiss.views.charts.sweep import plot
from whymiss.views.pages import recording, tables

_MOST_DESCRIBED = 60


def sections(sweep: Sweep) -> Sections:
    return [*overview(sweep), compiles(sweep)]


def overview(sweep: Sweep) -> Sections:
    described = "; ".join(
        f"{bar.shape} {bar.name}: {bar.describe()}"
        for bar in distinct(sweep._compared_bars())[:_MOST_DESCRIBED]
    )
    once = [f"{step} {prose.seconds(spent)}" for step, spent in sweep.one_time.items()]
    meanings = [(state, STATES[state]) for state in sweep._data.states]
    return [
        Picture(partial(plot, sweep), described),
        Remark(f"Paid once, and in no bar: {prose.listing(once)}.") if once else None,
        Fold("What the states mean", [Table(["state", "starts from"], meanings)]),
        Fold("Table", [tables.of_frame(sweep.table.drop(columns="phases"))]),
    ]


def compiles(sweep: Sweep) -> Choice:
    options = [
        (
            f"{bar.shape} {bar.name}: {names.of_piece(compiled)} "
            f"[{compiled.id}], {compiled.outcome}",
            partial(recording.details, Recording(item.trace), position),
        )
        for bar in sweep._bars()
        if (item := bar.measured) and item.trace
        for position, compiled in enumerate(item.trace.compiles)
        if compiled.function
    ]
    return Choice("list", options, "Compile", exported=0)
