"""The result of `sweep`: compile time for each shape and cache state."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from whymiss import files, prose, saved
from whymiss.compiles.recording import Recording
from whymiss.compiles.sweeps import sweep_findings
from whymiss.compiles.sweeps.measurements import Measurement, Measurements, Shape, State
from whymiss.errors import WhymissError
from whymiss.findings import Finding, Note, ranked
from whymiss.results import Comparison, Result

if TYPE_CHECKING:
    from pandas import DataFrame


class Bar(NamedTuple):
    shape: Shape
    state: State
    measured: Measurement | None
    """None while the sweep has yet to reach it."""
    speedup: float | None


class Sweep(Result):
    """How long the first call takes at each shape, from each state of the caches."""

    _noun = "sweep"

    def __init__(self, data: Measurements) -> None:
        self._data = data
        self._by_cell = {(item.shape, item.state): item for item in data.items}

    @property
    def table(self) -> "DataFrame":
        """A row for each shape and state. A gap has no seconds, and its note says why."""
        import pandas as pd

        rows = [
            (shape, state, item.observed, item.seconds, dict(item.phases), speedup, _note(item))
            for shape, state, item, speedup in self._bars()
            if item
        ]
        columns = ["shape", "state", "observed", "seconds", "phases", "speedup", "note"]
        return pd.DataFrame(rows, columns=columns).astype({"seconds": float, "speedup": float})

    @property
    def one_time(self) -> dict[str, float]:
        """Seconds that a process or a machine pays once. No row of the table includes them."""
        return dict(self._data.one_time)

    @property
    def _findings(self) -> list[Finding]:
        return ranked(
            sweep_findings.of_measurements([bar.measured for bar in self._bars() if bar.measured])
        )

    def _notes(self) -> list[Note]:
        machine, notes = self._data.machine, list(self._data.notes)
        if machine:
            notes.append(f"Measured with {'; '.join(map(': '.join, machine.items()))}.")
        if machine.get("device", "").startswith("cuda"):
            notes.append("whymiss's CUDA path has not yet been tested on a GPU.")
        return list(map(Note, notes))

    def plot(self) -> Any:
        """A matplotlib figure: bars by shape, stacked by phase, with the speed-up over cold."""
        return self._plot()

    def recording(self, shape: Sequence[int], state: str = "cold") -> Recording:
        """What torch.compile did in one bar: its guards, graph, code and bytecode."""
        cell: Any = (tuple(shape), state)
        item = self._by_cell.get(cell)
        if item is None or item.trace is None:
            why = f"It is a gap: {_note(item)}." if item else "It was not measured."
            raise WhymissError(f"This sweep has no recording of {state!r} at {tuple(shape)}. {why}")
        return Recording(item.trace)

    def _evidence(self) -> saved.Evidence:
        return saved.Evidence("sweep", self._data)

    def _bars(self) -> Iterator[Bar]:
        for shape in self._data.shapes:
            cold = self._by_cell.get((shape, "cold"))
            baseline = cold.seconds if cold and cold.observed == "cold" else None
            for state in self._data.states:
                item = self._by_cell.get((shape, state))
                speedup = baseline / item.seconds if baseline and item and item.seconds else None
                yield Bar(shape, state, item, speedup)

    def _headline(self) -> str:
        data = self._data
        title = f"{data.model}, {'dynamic' if data.dynamic else 'static'} shapes"
        timed = [bar for bar in self._bars() if bar.measured and not bar.measured.gap]
        if not timed:
            return f"{title}: nothing has been measured."
        times = [
            f"{prose.seconds(bar.measured.seconds or 0)} {bar.measured.observed}"
            for bar in timed
            if bar.shape == timed[0].shape and bar.measured
        ]
        return f"{title}. The first call at {timed[0].shape} takes {prose.listing(times)}."

    def _tables(self) -> Mapping[str, "DataFrame"]:
        import pandas as pd

        one_time = pd.DataFrame(self.one_time.items(), columns=["step", "seconds"])
        return {"table": self.table, "one_time": one_time}

    def _diff(self, after: Self) -> Comparison:
        kept = ["shape", "state", "observed", "seconds"]
        table = self.table[kept].merge(
            after.table[kept], on=["shape", "state"], suffixes=("_before", "_after")
        )
        if table.empty:
            raise WhymissError("The two sweeps have no shape and state in common.")
        table["ratio"] = table.seconds_after / table.seconds_before
        timed = table.dropna(subset="ratio")
        headline = (
            f"The {prose.count(len(timed), 'first call')} that both sweeps timed took "
            f"{prose.seconds(timed.seconds_before.sum())} before, and "
            f"{prose.seconds(timed.seconds_after.sum())} after."
        )
        known = {(found.cause, found.subject) for found in self._findings}
        new = [found for found in after._findings if (found.cause, found.subject) not in known]
        changes = sweep_findings.between(self._data, after._data)
        notes = [Note("Each time comes from one run. Small differences are noise.")]
        return Comparison((self, after), headline, changes + new, table, notes)

    def _printed(self) -> str:
        rows = [
            f"{shape!s:14}{state:10}{describe(item, speedup)}"
            for shape, state, item, speedup in self._bars()
        ]
        one_time = [f"{prose.seconds(spent)} {step}" for step, spent in self.one_time.items()]
        if one_time:
            rows.append(f"Paid once, apart: {prose.listing(one_time)}.")
        return "\n".join(rows)


def reopen(data: object, source: files.Source) -> Sweep:
    return Sweep(saved.convert(data, Measurements, source))


def describe(item: Measurement | None, speedup: float | None) -> str:
    """A bar in a few words."""
    if item is None:
        return "waiting"
    if item.gap:
        return f"no result: {item.gap.kind}"
    words = [prose.seconds(item.seconds or 0)]
    if speedup and item.state != "cold":
        words.append(f"{float(f'{speedup:.2g}'):,.0f}×" if speedup >= 10 else f"{speedup:.1f}×")
    if item.observed != item.state:
        words.append(f"observed: {item.observed}")
    return "   ".join(words)


def _note(item: Measurement) -> str:
    return ": ".join(filter(None, [item.gap.kind, item.gap.reason])) if item.gap else item.note
