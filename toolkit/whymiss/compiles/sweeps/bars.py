"""Compare each measurement with its cold and eager baselines, and find the break-even."""

import math
from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

from whymiss import credentials, prose
from whymiss.compiles.sweeps.measurements import (
    DEFAULT_VARIANT,
    FIRST_CALL_STATES,
    Cell,
    Measurement,
    Measurements,
    Shape,
    State,
)


class Payoff(NamedTuple):
    """Says after how many calls compiling pays for itself."""

    calls: float
    """The fewest calls that take no longer in all than eager's. Infinite if none do."""
    is_clear: bool
    """Whether the same side won three quarters of the turns that compiled and eager calls took."""

    def __str__(self) -> str:
        if not self.is_clear:
            return "no clear gain over eager"
        if math.isinf(self.calls):
            return "never pays off"
        if self.calls == 1:
            return "pays off at once"
        return f"pays off after {float(f'{self.calls:.2g}'):,.0f} calls"


def payoff(first: Measurement | None, later: Measurement | None) -> Payoff | None:
    """Solve first + (n - 1) * later <= n * eager for n. None if one of them has no time."""
    if not (first and later and first.seconds and later.seconds and later.over_eager):
        return None
    if first.observed == "memory":  # Another shape's compile served it, and has the break-even.
        return None
    gain = later.seconds * (later.over_eager.median - 1)
    is_clear = not later.over_eager.low <= 1 <= later.over_eager.high
    spent = first.seconds + (later.settling if first.state == "cold" else 0)
    calls = max(spent - later.seconds, 0) / gain if gain > 0 else math.inf
    return Payoff(max(math.ceil(calls), 1) if math.isfinite(calls) else calls, is_clear)


class Bar(NamedTuple):
    """Holds one measurement with its comparisons, for a table row or a bar of the chart."""

    shape: Shape
    variant: str
    state: State
    measured: Measurement | None
    over_cold: float | None
    over_eager: float | None
    """For a later call, how many times as fast as eager it is."""
    payoff: Payoff | None
    absence: str
    """Why nothing is measured, if so."""

    @property
    def seconds(self) -> float | None:
        return self.measured.seconds if self.measured else None

    @property
    def eager_seconds(self) -> float | None:
        """For a later call, what eager takes on the machine as it was then."""
        return self.seconds * self.over_eager if self.seconds and self.over_eager else None

    @property
    def name(self) -> str:
        """The state, and the variant if it has one."""
        return name_of(Cell.create(self.shape, self.variant, self.state))

    @property
    def title(self) -> str:
        return f"{self.shape} {self.name}"

    @property
    def compiled(self) -> bool:
        """Whether the measured call compiled something, so that there is a recording to explore."""
        return bool(self.measured and self.measured.trace and self.measured.trace.compiles)

    @property
    def note(self) -> str:
        if not (item := self.measured):
            return ""
        if item.gap:
            return ": ".join(filter(None, [item.gap.kind, credentials.hidden(item.gap.reason)]))
        return "; ".join(filter(None, [item.note, str(self.payoff or ""), self._warning]))

    @property
    def against_eager(self) -> str:
        if not (self.measured and (ratio := self.measured.over_eager)):
            return ""
        if ratio.low <= 1 <= ratio.high:  # Neither side won, which the median would hide.
            return f"{ratio.low:.2f}× to {ratio.high:.2f}× eager's speed"
        return f"{ratio.median:.2f}× eager's speed"

    def describe(self, time: str = "") -> str:
        """Summarise the bar in a few words. `time` stands in place of its own."""
        if not (item := self.measured):
            return self.absence
        if item.gap:
            return f"no result: {item.gap.kind}"
        surprise = f"observed: {item.observed}" if item.observed != item.state else ""
        words = [
            time or prose.seconds(item.seconds or 0),
            self._comparison,
            surprise,
            self._warning,
        ]
        return "   ".join(filter(None, words))

    @property
    def shown_speedup(self) -> float | None:
        """The speed-up over cold, for a warm first call that has no comparison with eager."""
        is_shown = self.state in FIRST_CALL_STATES[1:] and not (self.payoff or self.over_eager)
        return self.over_cold if is_shown else None

    @property
    def _comparison(self) -> str:
        if self.payoff:
            return str(self.payoff)
        if self.over_eager:
            return self.against_eager
        if ratio := self.shown_speedup:
            return f"{float(f'{ratio:.2g}'):,.0f}×" if ratio >= 10 else f"{ratio:.1f}×"
        return ""

    @property
    def _warning(self) -> str:
        return "machine busy" if self.measured and self.measured.busy else ""


def name_of(cell: Cell) -> str:
    return cell.state if cell.variant == DEFAULT_VARIANT else f"{cell.state}, {cell.variant}"


def bars(data: Measurements, states: Iterable[State], absence: str) -> Iterator[Bar]:
    """Yield a bar for each shape, variant and state, in that order."""
    by_cell = {item.cell: item for item in data.items}
    for shape, variant, state in product(data.shapes, data.variants, states):
        item, cold, later = (
            by_cell.get(Cell.create(shape, variant, one)) for one in (state, "cold", "memory")
        )
        compiled_cold = cold if cold and cold.observed == "cold" and state != "eager" else None
        yield Bar(
            shape,
            variant,
            state,
            item,
            _ratio(compiled_cold, item),
            item.over_eager.median if item and item.over_eager else None,
            payoff(item, later) if state in FIRST_CALL_STATES else None,
            absence,
        )


def distinct(rows: Iterable[Bar]) -> list[Bar]:
    """Drop the eager bars that are repeated for each variant."""
    return list({Cell.create(bar.shape, bar.variant, bar.state): bar for bar in rows}.values())


def _ratio(slower: Measurement | None, faster: Measurement | None) -> float | None:
    if slower and faster and slower.seconds and faster.seconds:
        return slower.seconds / faster.seconds
    return None
