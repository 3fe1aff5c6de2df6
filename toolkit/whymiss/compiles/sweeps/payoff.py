"""Whether compiling pays for itself, and after how many calls."""

import math
from typing import NamedTuple

from whymiss.compiles.sweeps.measurements import Measurement


class Payoff(NamedTuple):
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
    gain = later.seconds * (later.over_eager.median - 1)
    is_clear = not later.over_eager.low <= 1 <= later.over_eager.high
    spent = first.seconds + (later.settling if first.state == "cold" else 0)
    calls = max(spent - later.seconds, 0) / gain if gain > 0 else math.inf
    return Payoff(max(math.ceil(calls), 1) if math.isfinite(calls) else calls, is_clear)
