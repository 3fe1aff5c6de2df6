"""Start a new process for each measurement, with its one-time costs already paid."""

import multiprocessing
import os
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from whymiss.errors import WhymissError
from whymiss.runtime.sweep.context import SweepContext
from whymiss.runtime.sweep.request import Activity, SetupCost
from whymiss.runtime.workers import forking
from whymiss.runtime.workers.processes import reason, run_in_child

Steps = Callable[..., Iterator[Any]]

_MOST_IDLE = 4


class ForkLauncher:
    """Loads the model and warms up the compiler once, then forks each worker from that."""

    def __init__(self, context: SweepContext) -> None:
        self._context = context

    def run_uncompiled(self, steps: Steps, *arguments: object) -> Iterator[Any]:
        """Run steps that need the model, but no compiler."""
        with forking.on_one_thread():
            yield from _load(self._context)
        yield from run_in_child(steps, self._context, *arguments, fork=True)

    def prepare(self, workers: int) -> Iterator[object]:
        with forking.on_one_thread():
            # After a backward pass, a CUDA build of torch refuses another in any fork.
            yield from _warm_compiler(self._context, backward=False)

    def run(self, steps: Steps, *arguments: object) -> Iterator[Any]:
        return run_in_child(_run_forked, self._context, steps, arguments, fork=True)


class _IdleWorker(NamedTuple):
    pipe: Connection
    items: Generator[Any]


class SpawnLauncher:
    """Spawns workers, each of which warms up for itself.

    Several warm up in parallel and then wait their turn. None warms up while another is being
    measured, which would slow that one.
    """

    def __init__(self, context: SweepContext) -> None:
        self._context = context
        self._idle: list[_IdleWorker] = []
        self._remaining = 0

    def run_uncompiled(self, steps: Steps, *arguments: object) -> Iterator[Any]:
        return run_in_child(_load_and_run, self._context, steps, arguments, fork=False)

    def prepare(self, workers: int) -> Iterator[object]:
        self._remaining = workers
        yield Activity("Once only: starting the compiler")
        yield from self._start_batch()

    def run(self, steps: Steps, *arguments: object) -> Iterator[Any]:
        if not self._idle:
            self._start_batch()
        pipe, items = self._idle.pop()
        with pipe, closing(items):
            pipe.send((steps, arguments))
            yield from items

    def _start_batch(self) -> list[SetupCost]:
        count = max(min(self._remaining, os.cpu_count() or 1, _MOST_IDLE), 1)
        self._remaining -= count
        pipes = [multiprocessing.Pipe(duplex=False) for _ in range(count)]
        started = [
            _IdleWorker(pipe, run_in_child(_wait_for_steps, self._context, receiver, fork=False))
            for receiver, pipe in pipes
        ]
        with ThreadPoolExecutor(count) as threads:
            costs = list(threads.map(lambda worker: next(worker.items), started))
        self._idle = started
        return [cost for paid in costs for cost in paid]


def _run_forked(
    context: SweepContext, steps: Steps, arguments: tuple[object, ...]
) -> Iterator[object]:
    if context.request.backward:
        context.warm_up(backward=True)
    yield from steps(context, *arguments)


def _wait_for_steps(context: SweepContext, receiver: Connection) -> Iterator[object]:
    yield [
        step
        for step in _warm_compiler(context, context.request.backward)
        if isinstance(step, SetupCost)
    ]
    steps, arguments = receiver.recv()
    yield from steps(context, *arguments)


def _load_and_run(
    context: SweepContext, steps: Steps, arguments: tuple[object, ...]
) -> Iterator[object]:
    yield from _load(context)
    yield from steps(context, *arguments)


def _load(context: SweepContext) -> Iterator[object]:
    yield from _time_setup("loading the model", lambda: context.model)


def _warm_compiler(context: SweepContext, backward: bool) -> Iterator[object]:
    try:
        yield from _time_setup("probing the device", context.probe_device)
        yield from _time_setup("starting the compiler", lambda: context.warm_up(backward))
    except Exception as error:
        raise WhymissError(
            f"torch.compile does not work on {context.device} here, even for sin(x) + 1: "
            f"{reason(error)}. Check the C++ compiler (CXX) or, for a GPU, Triton and its "
            "C compiler (CC)."
        ) from None


def _time_setup(step: str, work: Callable[[], object]) -> Iterator[object]:
    yield Activity(f"Once only: {step}")
    began = time.perf_counter()
    work()
    yield SetupCost(step, time.perf_counter() - began)
