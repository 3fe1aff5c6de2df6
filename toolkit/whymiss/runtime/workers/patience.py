"""Telling a worker that hangs from one that is slow."""

import time
from contextlib import suppress
from typing import NamedTuple

import psutil

from whymiss import prose

# Threads that only poll use less of a processor than this.
_BUSY_SHARE = 0.02
_SAMPLE_SECONDS = 1


class Patience(NamedTuple):
    seconds: float
    """How long a worker may run."""
    idle_seconds: float
    """How long it and its children may go without using the processor, as in a deadlock."""


class Watch:
    def __init__(self, pid: int, patience: Patience) -> None:
        self._pid, self._patience = pid, patience
        self._began = self._sampled_at = self._busy_at = time.monotonic()
        self._used = 0.0

    def complaint(self) -> str:
        """Why the worker should be stopped now, if it should."""
        now = time.monotonic()
        if now - self._began > self._patience.seconds:
            return f"it had not finished after {prose.seconds(self._patience.seconds)}"
        if now - self._sampled_at < _SAMPLE_SECONDS:
            return ""
        used = self._processor_seconds()
        # The total falls when a child ends, which is a sign of life too.
        if abs(used - self._used) > _BUSY_SHARE * (now - self._sampled_at):
            self._busy_at = now
        self._used, self._sampled_at = used, now
        if now - self._busy_at > self._patience.idle_seconds:
            return f"it did nothing for {prose.seconds(self._patience.idle_seconds)}"
        return ""

    def _processor_seconds(self) -> float:
        total = 0.0
        with suppress(psutil.Error):
            worker = psutil.Process(self._pid)
            for process in (worker, *worker.children(recursive=True)):
                with suppress(psutil.Error):
                    total += sum(process.cpu_times()[:4])  # Its own, and its ended children's.
        return total
