"""A sweep's answer in a sentence or two."""

from collections.abc import Sequence

from whymiss import prose
from whymiss.compiles.sweeps.bars import Bar
from whymiss.compiles.sweeps.measurements import FIRST_CALL_STATES, Measurements
from whymiss.findings import grouped

_MOST_VARIANTS = 4


def of(data: Measurements, bars: Sequence[Bar]) -> str:
    """The times at the first shape that has any, for each variant."""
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
        clauses.append(f"the first call takes {prose.listing(starts)}")
    if "memory" in took:
        against = "".join(f" ({bar.against_eager})" for bar in bars if bar.over_eager)
        clauses.append(f"a later call takes {took['memory']}{against}")
    elif "eager" in took:
        clauses.append(f"an eager call takes {took['eager']}")
    verdict = next((f": {_verdict(bar)}" for bar in first if bar.payoff), "")
    return f"{', and '.join(clauses)}{verdict}.".replace(" takes", f"{where} takes", 1)


def _observed(bar: Bar) -> str:
    observed = bar.measured and bar.measured.observed
    return bar.state if observed == bar.state else f"{bar.state} (observed: {observed})"


def _verdict(bar: Bar) -> str:
    if bar.payoff and not bar.payoff.is_clear:
        return str(bar.payoff)
    return f"{'a cold start' if bar.state == 'cold' else f'starting from {bar.state}'} {bar.payoff}"
