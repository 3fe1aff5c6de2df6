"""Two ways to give each measurement a new process whose one-time costs are already paid."""

import multiprocessing
import os
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from whymiss.errors import WhymissError
from whymiss.runtime.sweep.bench import Bench, on_one_thread
from whymiss.runtime.sweep.messages import Activity, OneTime
from whymiss.runtime.workers.processes import in_child, reason

Steps = Callable[..., Iterator[Any]]

_MOST_WAITING = 4


class ForkedCrew:
    """The host pays each cost once, and every worker inherits the result."""

    def __init__(self, bench: Bench) -> None:
        self._bench = bench

    def first(self, steps: Steps, *arguments: object) -> Iterator[Any]:
        """Run steps that need the model, but no compiler."""
        with on_one_thread():
            yield from _load(self._bench)
        yield from self.run(steps, *arguments)

    def prepare(self, workers: int) -> Iterator[object]:
        with on_one_thread():
            yield from _warm_compiler(self._bench)

    def run(self, steps: Steps, *arguments: object) -> Iterator[Any]:
        return in_child(steps, self._bench, *arguments, fork=True)


class _Waiting(NamedTuple):
    orders: Connection
    items: Generator[Any]


class SpawnedCrew:
    """Every worker pays for itself. Several do so side by side, and then wait their turn.

    None gets ready while another is measured, which would slow that one.
    """

    def __init__(self, bench: Bench) -> None:
        self._bench = bench
        self._waiting: list[_Waiting] = []
        self._to_come = 0

    def first(self, steps: Steps, *arguments: object) -> Iterator[Any]:
        return in_child(_loaded, self._bench, steps, arguments, fork=False)

    def prepare(self, workers: int) -> Iterator[object]:
        self._to_come = workers
        yield Activity("Once only: starting the compiler")
        yield from self._start_some()

    def run(self, steps: Steps, *arguments: object) -> Iterator[Any]:
        if not self._waiting:
            self._start_some()
        orders, items = self._waiting.pop()
        with orders, closing(items):
            orders.send((steps, arguments))
            yield from items

    def _start_some(self) -> list[OneTime]:
        count = max(min(self._to_come, os.cpu_count() or 1, _MOST_WAITING), 1)
        self._to_come -= count
        pipes = [multiprocessing.Pipe(duplex=False) for _ in range(count)]
        started = [
            _Waiting(orders, in_child(_on_call, self._bench, inbox, fork=False))
            for inbox, orders in pipes
        ]
        with ThreadPoolExecutor(count) as threads:
            costs = list(threads.map(lambda worker: next(worker.items), started))
        self._waiting = started
        return [cost for paid in costs for cost in paid]


def _on_call(bench: Bench, inbox: Connection) -> Iterator[object]:
    yield [step for step in _warm_compiler(bench) if isinstance(step, OneTime)]
    steps, arguments = inbox.recv()
    yield from steps(bench, *arguments)


def _loaded(bench: Bench, steps: Steps, arguments: tuple[object, ...]) -> Iterator[object]:
    yield from _load(bench)
    yield from steps(bench, *arguments)


def _load(bench: Bench) -> Iterator[object]:
    yield from _once("loading the model", lambda: bench.model)


def _warm_compiler(bench: Bench) -> Iterator[object]:
    try:
        yield from _once("probing the device", bench.probe)
        yield from _once("starting the compiler", bench.prime)
    except Exception as error:
        raise WhymissError(
            f"torch.compile does not work on {bench.device} here, even for sin(x) + 1: "
            f"{reason(error)}. Check the C++ compiler (CXX) or, for a GPU, Triton and its "
            "C compiler (CC)."
        ) from None


def _once(step: str, work: Callable[[], object]) -> Iterator[object]:
    yield Activity(f"Once only: {step}")
    began = time.perf_counter()
    work()
    yield OneTime(step, time.perf_counter() - began)
