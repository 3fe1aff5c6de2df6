"""Analyse a sweep: its table, findings and headline, and its comparison with another."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

from whymiss import prose
from whymiss.analysis import ComparisonAnalysis, DataAnalysis
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.sweeps import bars
from whymiss.compiles.sweeps.bars import Bar
from whymiss.compiles.sweeps.findings import findings_for, setup_differences
from whymiss.compiles.sweeps.measurements import FIRST_CALL_STATES, Measurements, State
from whymiss.errors import WhymissError, check_choice
from whymiss.findings import Cause, Finding, Note, grouped, ranked

if TYPE_CHECKING:
    from pandas import DataFrame

_MOST_VARIANTS = 4


class SweepAnalysis(DataAnalysis[Measurements]):
    """Reports how long a call takes for each shape, variant and cache state."""

    kind = noun = "sweep"
    data_type = Measurements

    def __init__(self, data: Measurements, is_running: bool = False) -> None:
        super().__init__(data)
        self._is_running = is_running

    @property
    def table(self) -> "DataFrame":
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
            for bar in self.bars()
            if (item := bar.measured)
        ]
        columns = "shape state observed seconds phases speedup note variant break_even busy"
        numbers = dict.fromkeys(["seconds", "speedup", "break_even"], float)
        return pd.DataFrame(rows, columns=columns.split()).astype(numbers)

    @property
    def one_time(self) -> dict[str, float]:
        return dict(self.data.one_time)

    @property
    def findings(self) -> list[Finding]:
        asked, later = bars.distinct(self.bars()), self.bars(["memory"])
        return ranked(findings_for(asked, later, self.data.dynamic))

    def notes(self) -> list[Note]:
        machine, notes = self.data.machine, list(self.data.notes)
        shown = bars.distinct(self.bars())
        if not self._is_running and (missing := sum(not bar.measured for bar in shown)):
            notes.append(f"It was saved before it finished, with {missing:,} left to measure.")
        made = [item for item in self.data.items if not item.gap]
        if busy := [item for item in made if item.busy]:
            notes.append(
                f"Other processes kept the machine busy during {len(busy):,} of "
                f"{prose.count(len(made), 'measurement')}, which may be too slow. "
                "Run it again on a quiet machine before you rely on them."
            )
        if any(item.over_eager for item in self.data.items):
            notes.append(
                "Each speed against eager, and each break-even, comes from compiled and eager "
                "calls that took turns. Eager's own row was timed earlier."
            )
        if once := [f"{step} {prose.seconds(spent)}" for step, spent in self.one_time.items()]:
            notes.append(f"Paid once, and in no bar: {prose.listing(once)}.")
        if machine:
            notes.append(f"Measured with {'; '.join(map(': '.join, machine.items()))}.")
        if machine.get("device", "").startswith("cuda"):
            notes.append("whymiss's CUDA path has not yet been tested on a GPU.")
        return list(map(Note, notes))

    def recording(
        self, shape: Sequence[int], state: str = "cold", variant: str | None = None
    ) -> RecordingAnalysis:
        variant = self.data.variants[0] if variant is None else variant
        check_choice("variant", variant, self.data.variants)
        wanted: Any = [state]
        found = (b for b in self.bars(wanted) if (b.shape, b.variant) == (tuple(shape), variant))
        bar = next(found, None)
        if bar and bar.measured and bar.measured.trace:
            return RecordingAnalysis(bar.measured.trace)
        why = "It was not measured."
        if bar and bar.measured:
            why = f"It is a gap: {bar.note}." if bar.measured.gap else "It compiled nothing."
        raise WhymissError(f"This sweep has no recording of {state!r} at {tuple(shape)}. {why}")

    def bars(self, states: Iterable[State] | None = None) -> list[Bar]:
        absence = "waiting" if self._is_running else "not measured"
        return list(bars.bars(self.data, self.data.states if states is None else states, absence))

    def compared_bars(self) -> list[Bar]:
        """Return the bars that were asked for, plus the memory bars that a break-even needs."""
        states = self.data.states
        needed: list[State] = ["memory"] if "eager" in states and len(states) > 1 else []
        return self.bars(dict.fromkeys([*states, *needed]))

    def headline(self) -> str:
        return _headline(self.data, self.compared_bars())

    def answered_causes(self) -> list[str]:
        # Copying the whole folder is the `disk` state.
        return [Cause.ABSENT] if "disk" in self.data.states else []

    def times(self) -> dict[str, float]:
        return {bar.title: bar.seconds for bar in bars.distinct(self.bars()) if bar.seconds}

    def tables(self) -> Mapping[str, "DataFrame"]:
        import pandas as pd

        one_time = pd.DataFrame(self.one_time.items(), columns=["step", "seconds"])
        return {"table": self.table, "one_time": one_time}

    def diff(self, after: Self) -> ComparisonAnalysis:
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
        known = {(found.cause, found.subject) for found in self.findings}
        new = [found for found in after.findings if (found.cause, found.subject) not in known]
        changes = setup_differences(self.data, after.data)
        notes = [Note("Each time comes from one run. Small differences are noise.")]
        return ComparisonAnalysis((self, after), summary, changes + new, table, notes)

    def printed(self) -> str:
        shown = bars.distinct(self.compared_bars())
        width = max([8, *(len(bar.name) for bar in shown)]) + 2
        rows = [f"{bar.shape!s:14}{bar.name:{width}}{bar.describe()}" for bar in shown]
        return "\n".join(rows)


def _headline(data: Measurements, bars: Sequence[Bar]) -> str:
    """State each variant's times, at the first shape that has any."""
    title = f"{data.model}, {'dynamic' if data.dynamic else 'static'} shapes"
    title += ", forward and backward" if data.backward else ""
    timed = [bar for bar in bars if bar.seconds is not None]
    if not timed:
        return f"{title}: nothing has been measured."
    shape = timed[0].shape
    by_variant = grouped([bar for bar in timed if bar.shape == shape], lambda bar: bar.variant)
    if len(data.variants) == 1:
        times = _times(by_variant[data.variants[0]], f" at {shape}")
        return f"{title}. {times[0].upper()}{times[1:]}"
    compiled = [
        (name, own) for name, own in by_variant.items() if own[0].state != "eager" or own[1:]
    ]
    if not compiled:
        return f"{title}. Only eager has a time: {prose.seconds(timed[0].seconds or 0)} at {shape}."
    shown = compiled[:_MOST_VARIANTS]
    return f"{title}, at {shape}. " + " ".join(f"With {name}, {_times(own)}" for name, own in shown)


def _times(bars: Sequence[Bar], where: str = "") -> str:
    took = {bar.state: prose.seconds(bar.seconds or 0) for bar in bars}
    first = [bar for bar in bars if bar.state in FIRST_CALL_STATES]
    clauses = []
    if first:
        starts = [f"{took[bar.state]} {_observed(bar)}" for bar in first]
        clauses.append(f"the first call{where} takes {prose.listing(starts)}")
        where = ""
    if "memory" in took:
        against = "".join(f" ({bar.against_eager})" for bar in bars if bar.over_eager)
        clauses.append(f"a later call{where} takes {took['memory']}{against}")
    elif "eager" in took:
        clauses.append(f"an eager call{where} takes {took['eager']}")
    verdict = next((f": {_verdict(bar)}" for bar in first if bar.payoff), "")
    return f"{', and '.join(clauses)}{verdict}."


def _observed(bar: Bar) -> str:
    observed = bar.measured and bar.measured.observed
    return bar.state if observed == bar.state else f"{bar.state} (observed: {observed})"


def _verdict(bar: Bar) -> str:
    if bar.payoff and not bar.payoff.is_clear:
        return str(bar.payoff)
    return f"{'a cold start' if bar.state == 'cold' else f'starting from {bar.state}'} {bar.payoff}"
