"""Time calls, and detect when other processes may have slowed them."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

from whymiss.compiles.sweeps.measurements import Quartiles
from whymiss.runtime import devices

TimedCall = Callable[[], float]
"""Makes a call, and returns its seconds."""

_FEWEST_CALLS = 5
_FEWEST_PAIRS = 11
_FEWEST_SECONDS = 0.25

_BUSY_SHARE = 1 / 3
# The kernel counts in hundredths of a second, so less than this proves nothing.
_NOTICEABLE_SECONDS = 0.05


class BestTime(NamedTuple):
    seconds: float
    busy: bool


def time_call(call: Callable[[], object], device: str) -> float:
    began = devices.clock(device)
    call()
    return devices.clock(device) - began


def best_time(timed_call: TimedCall) -> BestTime:
    """Return the shortest time of several calls."""
    load = LoadMonitor()
    return BestTime(min(_repeated(timed_call, _FEWEST_CALLS)), load.was_busy())


def interleaved_speedup(baseline: TimedCall, timed_call: TimedCall) -> Quartiles:
    """Return the speed-up over `baseline`. The calls alternate, to cancel any drift."""
    ratios = _repeated(lambda: baseline() / timed_call(), _FEWEST_PAIRS)
    return Quartiles(*statistics.quantiles(ratios))


def _repeated(measure: Callable[[], float], fewest: int) -> list[float]:
    values: list[float] = []
    until = time.perf_counter() + _FEWEST_SECONDS
    while len(values) < fewest or time.perf_counter() < until:
        values.append(measure())
    return values


class LoadMonitor:
    """Measures how much of the machine other processes use, from its creation on."""

    def __init__(self) -> None:
        self._began, self._others = time.perf_counter(), _seconds_of_others()

    def was_busy(self) -> bool:
        return is_busy(
            _seconds_of_others() - self._others,
            time.perf_counter() - self._began,
            psutil.cpu_count() or 1,
        )


def is_busy(seconds_of_others: float, elapsed: float, cores: int) -> bool:
    return seconds_of_others > max(_BUSY_SHARE * elapsed * cores, _NOTICEABLE_SECONDS)


def _seconds_of_others() -> float:
    """Return the CPU time used so far by all but this process and its descendants."""
    own = 0.0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            used = process.cpu_times()
            own += used.user + used.system + used.children_user + used.children_system
    machine = psutil.cpu_times()
    return float(machine.user + machine.nice + machine.system + getattr(machine, "steal", 0) - own)
