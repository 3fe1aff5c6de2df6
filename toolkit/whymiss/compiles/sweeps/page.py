"""Lay out a sweep's page: its chart, its table, and the explorer for any bar."""

from functools import partial

from whymiss.compiles import page as recording
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.model import Trace
from whymiss.compiles.sweeps.analysis import SweepAnalysis
from whymiss.compiles.sweeps.bars import distinct
from whymiss.compiles.sweeps.measurements import STATES
from whymiss.compiles.sweeps.plots import plot
from whymiss.render import tables
from whymiss.report import Choice, Fold, Picture, Sections, Table

_MOST_DESCRIBED = 60
_MOST_EXPORTED = 12


def overview(sweep: SweepAnalysis) -> Sections:
    described = "; ".join(
        f"{bar.shape} {bar.name}: {bar.describe()}"
        for bar in distinct(sweep.compared_bars())[:_MOST_DESCRIBED]
    )
    meanings = [(state, STATES[state]) for state in sweep.data.states]
    return [
        Picture(partial(plot, sweep), described),
        Fold("What the states mean", [Table(["state", "starts from"], meanings)]),
        Fold("Table", [tables.from_frame(sweep.table.drop(columns="phases"))]),
    ]


def compiles(sweep: SweepAnalysis) -> Choice:
    """Offer the explorer for each bar that compiled something. A click on the bar chooses it."""
    traces = {
        bar.title: bar.measured.trace for bar in sweep.bars() if bar.compiled and bar.measured
    }

    def explorer(trace: Trace) -> Sections:
        opened = RecordingAnalysis(trace).explore()
        return recording.explorer(
            opened, recording.ROOM_IN_A_REPORT // min(len(traces), _MOST_EXPORTED)
        )

    options = [(title, partial(explorer, trace)) for title, trace in traces.items() if trace]
    return Choice("list", options, "Explore", _MOST_EXPORTED)
