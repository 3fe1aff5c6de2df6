"""A sweep inside its host: pay the one-time costs, then start a worker for each state."""

import platform
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from whymiss import prose
from whymiss.compiles.sweeps.measurements import Gap, Measurement, Shape, State
from whymiss.runtime.internals import inductor
from whymiss.runtime.sweep import states
from whymiss.runtime.sweep.bench import Bench, on_one_thread
from whymiss.runtime.sweep.messages import Activity, Machine, OneTime, SweepRequest
from whymiss.runtime.sweep.states import Chain
from whymiss.runtime.workers.processes import WorkerError, in_child

# Disk comes before the AOT artifact is saved, so that it finds only what the cold start left.
_WORKERS: list[tuple[State, Callable[..., Iterator[Measurement]]]] = [
    ("cold", states.cold),
    ("portable", states.portable),
    ("disk", states.disk),
    ("aot", states.save_aot),
    ("aot", states.load_aot),
]


def measure(request: SweepRequest, shapes: Sequence[Shape]) -> Iterator[object]:
    yield OneTime("importing torch", time.time() - psutil.Process().create_time())
    bench = Bench(request)
    inductor.require_compiler(bench.device)
    yield from _worker(_describe, bench)
    yield from _in_set_up(_load, bench)
    runnable = []
    for shape in shapes:
        if gap := _gap_uncompiled(bench, shape):
            yield from _gaps([shape], request.states, gap)
        else:
            runnable.append(shape)
    if not runnable:
        return
    yield from _in_set_up(_warm_compiler, bench)
    for together in [runnable] if request.dynamic else [[shape] for shape in runnable]:
        chain = Chain(together, Path(tempfile.mkdtemp()))
        yield from _every_state(bench, chain)
        shutil.rmtree(chain.folder, ignore_errors=True)


def _forks(bench: Bench) -> bool:
    """Whether workers can be forked, which rules out CUDA and macOS."""
    return bench.device == "cpu" and sys.platform == "linux"


def _worker(steps: Callable[..., Iterator[Any]], bench: Bench, *arguments: object) -> Iterator[Any]:
    return in_child(steps, bench, *arguments, fork=_forks(bench))


def _in_set_up(steps: Callable[[Bench], Iterator[object]], bench: Bench) -> Iterator[object]:
    """Run a step of the set-up: here if workers will inherit it, and otherwise in one."""
    if _forks(bench):
        with on_one_thread():
            yield from steps(bench)
    else:
        yield from _worker(steps, bench)


def _describe(bench: Bench) -> Iterator[Machine]:
    facts = {"device": bench.device, "torch": str(torch.__version__)}
    facts["Python"] = platform.python_version()
    if bench.device == "cpu":
        facts["hardware"] = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        facts["threads"] = str(torch.get_num_threads())
    else:
        facts["hardware"] = torch.cuda.get_device_name(bench.device)
    yield Machine(facts)


def _load(bench: Bench) -> Iterator[object]:
    yield from _once("loading the model", lambda: bench.model)


def _warm_compiler(bench: Bench) -> Iterator[object]:
    yield from _once("probing the device", bench.probe)
    yield from _once("starting the compiler", bench.prime)


def _once(step: str, work: Callable[[], object]) -> Iterator[object]:
    yield Activity(f"Once only: {step}")
    began = time.perf_counter()
    work()
    yield OneTime(step, time.perf_counter() - began)


def _gap_uncompiled(bench: Bench, shape: Shape) -> Gap | None:
    try:
        return next(iter(list(_worker(states.try_uncompiled, bench, shape))), None)
    except WorkerError as error:
        return Gap("crashed", str(error))


def _every_state(bench: Bench, chain: Chain) -> Iterator[object]:
    """One measurement or one gap for each shape and state, whatever goes wrong."""
    wanted = dict.fromkeys(["cold", *bench.request.states])
    waiting: list[tuple[Shape, Any]] = [
        (shape, state) for shape in chain.shapes for state in wanted
    ]
    cold_gaps: dict[Shape, Gap] = {}
    for state, steps in _WORKERS:
        if not (shapes := [shape for shape in chain.shapes if (shape, state) in waiting]):
            continue
        if len(cold_gaps) == len(chain.shapes):
            break
        yield Activity(f"{prose.listing(shapes, most=3)}: {state}")
        for item in _or_gaps(_worker(steps, bench, chain), shapes, state):
            if (item.shape, item.state) in waiting:
                waiting.remove((item.shape, item.state))
                if item.gap and item.state == "cold":
                    cold_gaps[item.shape] = item.gap
                yield item
    for shape, state in waiting:
        yield Measurement(shape, state, gap=Gap(cold_gaps.get(shape, Gap("crashed")).kind))


def _or_gaps(
    items: Iterator[Measurement], shapes: Sequence[Shape], state: State
) -> Iterator[Measurement]:
    try:
        yield from items
    except WorkerError as error:
        lost: list[State] = ["cold", "memory"] if state == "cold" else [state]
        yield from _gaps(shapes, lost, Gap("crashed", str(error)))


def _gaps(shapes: Sequence[Shape], wanted: Sequence[State], gap: Gap) -> Iterator[Measurement]:
    return (Measurement(shape, state, gap=gap) for shape in shapes for state in wanted)
