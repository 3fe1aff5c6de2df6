"""Timing calls, and noticing when other work on the machine may have slowed them."""

import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import psutil

from whymiss.runtime import devices

# CUDA graphs are recorded on the second call, and allocators settle about then too.
_WARM_UP_CALLS = 2
_FEWEST_CALLS = 5
_FEWEST_SECONDS = 0.25

_BUSY_SHARE = 1 / 3
# The kernel counts in hundredths of a second, so less than this proves nothing.
_NOTICEABLE_SECONDS = 0.05


class Steady(NamedTuple):
    seconds: float
    spread: float
    busy: bool


def once(call: Callable[[], object], device: str) -> float:
    began = devices.clock(device)
    call()
    return devices.clock(device) - began


def steady(call: Callable[[], object], device: str) -> Steady:
    """The best of several calls, and how much longer the median took."""
    for _ in range(_WARM_UP_CALLS):
        call()
    load, times = OtherWork(), list[float]()
    until = time.perf_counter() + _FEWEST_SECONDS
    while len(times) < _FEWEST_CALLS or time.perf_counter() < until:
        times.append(once(call, device))
    return Steady(min(times), statistics.median(times) - min(times), load.was_busy())


class OtherWork:
    """What other processes take of the machine, from now on."""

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
    """The CPU time used so far by all but this process and its descendants, such as compilers."""
    own = 0.0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            used = process.cpu_times()
            own += used.user + used.system + used.children_user + used.children_system
    machine = psutil.cpu_times()
    return float(machine.user + machine.nice + machine.system + getattr(machine, "steal", 0) - own)
