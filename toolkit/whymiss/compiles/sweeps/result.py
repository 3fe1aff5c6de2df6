"""The result of `sweep`: compile time for each shape and cache state."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from whymiss import files, prose, provenance, saved
from whymiss.compiles.recording import Recording
from whymiss.compiles.sweeps import bars, headline, sweep_findings
from whymiss.compiles.sweeps.bars import Bar
from whymiss.compiles.sweeps.measurements import Measurements, State
from whymiss.errors import WhymissError, check_choice
from whymiss.findings import Finding, Note, ranked
from whymiss.results import Comparison, Result

if TYPE_CHECKING:
    from pandas import DataFrame


class Sweep(Result):
    """How long a call takes at each shape, for each way of compiling and state of the caches."""

    _noun = "sweep"

    def __init__(self, data: Measurements, is_running: bool = False) -> None:
        self._data = data
        self._is_running = is_running

    @property
    def table(self) -> "DataFrame":
        """A row for each shape, variant and state. A gap has no seconds, and its note says why."""
        import pandas as pd

        rows = [
            (
                bar.shape,
                bar.state,
                item.observed,
                item.seconds,
                dict(item.phases),
                bar.over_cold,
                bar.note,
                bar.variant,
                bar.payoff.calls if bar.payoff else None,
                item.busy,
            )
            for bar in self._bars()
            if (item := bar.measured)
        ]
        columns = "shape state observed seconds phases speedup note variant break_even busy"
        numbers = dict.fromkeys(["seconds", "speedup", "break_even"], float)
        return pd.DataFrame(rows, columns=columns.split()).astype(numbers)

    @property
    def one_time(self) -> dict[str, float]:
        """Seconds that a process or a machine pays once. No row of the table includes them."""
        return dict(self._data.one_time)

    @property
    def _findings(self) -> list[Finding]:
        asked, later = bars.distinct(self._bars()), self._bars(["memory"])
        return ranked(sweep_findings.of_bars(asked, later, self._data.dynamic))

    def _notes(self) -> list[Note]:
        machine, notes = self._data.machine, list(self._data.notes)
        shown = bars.distinct(self._bars())
        if not self._is_running and (missing := sum(not bar.measured for bar in shown)):
            notes.append(f"It was saved before it finished, with {missing:,} left to measure.")
        if busy := [item for item in self._data.items if item.busy]:
            notes.append(
                f"Other processes kept the machine busy during {len(busy):,} of "
                f"{prose.count(len(self._data.items), 'measurement')}, which may be too slow. "
                "Run it again on a quiet machine before you rely on them."
            )
        if any(item.over_eager for item in self._data.items):
            notes.append(
                "Each speed against eager, and each break-even, comes from compiled and eager "
                "calls that took turns. Eager's own row was timed earlier."
            )
        if machine:
            notes.append(f"Measured with {'; '.join(map(': '.join, machine.items()))}.")
        if machine.get("device", "").startswith("cuda"):
            notes.append("whymiss's CUDA path has not yet been tested on a GPU.")
        return list(map(Note, notes))

    def plot(self) -> Any:
        """A matplotlib figure: bars stacked by phase or, for many shapes, time against size."""
        return self._plot()

    @provenance.tracked
    def recording(
        self, shape: Sequence[int], state: str = "cold", variant: str | None = None
    ) -> Recording:
        """What torch.compile did in one bar: its guards, graph, code and bytecode.

        Without a `variant`, it is the first one's.
        """
        variant = self._data.variants[0] if variant is None else variant
        check_choice("variant", variant, self._data.variants)
        wanted: Any = [state]
        found = (b for b in self._bars(wanted) if (b.shape, b.variant) == (tuple(shape), variant))
        bar = next(found, None)
        if bar and bar.measured and bar.measured.trace:
            return Recording(bar.measured.trace)
        why = "It was not measured."
        if bar and bar.measured:
            why = f"It is a gap: {bar.note}." if bar.measured.gap else "It compiled nothing."
        raise WhymissError(f"This sweep has no recording of {state!r} at {tuple(shape)}. {why}")

    def _evidence(self) -> saved.Evidence:
        return saved.Evidence("sweep", self._data)

    def _bars(self, states: Iterable[State] | None = None) -> list[Bar]:
        absence = "waiting" if self._is_running else "not measured"
        return list(bars.bars(self._data, self._data.states if states is None else states, absence))

    def _compared_bars(self) -> list[Bar]:
        """The bars that were asked for, and beside eager's those that its break-even rests on."""
        states = self._data.states
        needed: list[State] = ["memory"] if "eager" in states and len(states) > 1 else []
        return self._bars(dict.fromkeys([*states, *needed]))

    def _headline(self) -> str:
        return headline.of(self._data, self._compared_bars())

    def _tables(self) -> Mapping[str, "DataFrame"]:
        import pandas as pd

        one_time = pd.DataFrame(self.one_time.items(), columns=["step", "seconds"])
        return {"table": self.table, "one_time": one_time}

    def _diff(self, after: Self) -> Comparison:
        on = ["shape", "state", "variant"]
        kept = [*on, "observed", "seconds"]
        table = self.table[kept].merge(after.table[kept], on=on, suffixes=("_before", "_after"))
        if table.empty:
            raise WhymissError("The two sweeps have no shape, variant and state in common.")
        table["ratio"] = table.seconds_after / table.seconds_before
        table["variant"] = table.pop("variant")  # It goes last, as in a sweep's own table.
        timed = table.dropna(subset="ratio")
        summary = (
            f"The {prose.count(len(timed), 'call')} that both sweeps timed took "
            f"{prose.seconds(timed.seconds_before.sum())} before, and "
            f"{prose.seconds(timed.seconds_after.sum())} after."
        )
        known = {(found.cause, found.subject) for found in self._findings}
        new = [found for found in after._findings if (found.cause, found.subject) not in known]
        changes = sweep_findings.between(self._data, after._data)
        notes = [Note("Each time comes from one run. Small differences are noise.")]
        return Comparison((self, after), summary, changes + new, table, notes)

    def _printed(self) -> str:
        shown = bars.distinct(self._compared_bars())
        width = max([8, *(len(bar.name) for bar in shown)]) + 2
        rows = [f"{bar.shape!s:14}{bar.name:{width}}{bar.describe()}" for bar in shown]
        one_time = [f"{prose.seconds(spent)} {step}" for step, spent in self.one_time.items()]
        if one_time:
            rows.append(f"Paid once, apart: {prose.listing(one_time)}.")
        return "\n".join(rows)


def reopen(data: object, source: files.Source) -> Sweep:
    return Sweep(saved.convert(data, Measurements, source))
