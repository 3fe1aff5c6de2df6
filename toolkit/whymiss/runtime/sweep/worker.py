"""Run a sweep inside its subprocess.

It first runs the model uncompiled at each shape, and then starts a worker for each variant and
cache state.
"""

import platform
import shutil
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil
import torch

from whymiss import prose
from whymiss.compiles.sweeps.bars import name_of
from whymiss.compiles.sweeps.measurements import (
    Cell,
    Gap,
    Measurement,
    Shape,
    State,
)
from whymiss.errors import WhymissError
from whymiss.runtime import devices, rounding
from whymiss.runtime.internals import compiled, inductor
from whymiss.runtime.sweep import states, timing
from whymiss.runtime.sweep.context import SweepContext
from whymiss.runtime.sweep.launchers import ForkLauncher, SpawnLauncher, Steps
from whymiss.runtime.sweep.request import Activity, Machine, Notice, SetupCost, SweepRequest
from whymiss.runtime.sweep.states import ShapeGroup
from whymiss.runtime.workers import forking
from whymiss.runtime.workers.processes import WorkerError, reason

Launcher = ForkLauncher | SpawnLauncher

# Disk comes before the AOT artifact is saved, so that it finds only what the cold start left.
# Portable comes last, since it removes that folder.
_WORKERS: list[tuple[State, Steps]] = [
    ("cold", states.cold),
    ("disk", states.disk),
    ("aot", states.save_aot),
    ("aot", states.load_aot),
    ("portable", states.portable),
]


class _ShapeStarted(NamedTuple):
    """Names the shape being run, so that a crash can be attributed to it."""

    shape: Shape


class _EagerResult(NamedTuple):
    eager: Measurement
    compiled_parts: list[str]
    """The functions and modules that it met already compiled."""


def measure(request: SweepRequest, shapes: Sequence[Shape]) -> Iterator[object]:
    yield SetupCost("importing torch", time.time() - psutil.Process().create_time())
    if request.device == "auto" and (unused_gpu := devices.unusable_gpu()):
        yield Notice(unused_gpu)
    yield from _measure_on_device(SweepContext(request), shapes)


def _measure_on_device(context: SweepContext, shapes: Sequence[Shape]) -> Iterator[object]:
    request = context.request
    if request.compiles and request.may_use_inductor:
        inductor.require_compiler(context.device)
    launcher = ForkLauncher(context) if forking.can_fork() else SpawnLauncher(context)
    tried = yield from _check_shapes(launcher, shapes)
    runnable = [eager.shape for eager, _ in tried if not eager.gap]
    if not runnable and request.device == "auto" and context.device != "cpu":
        yield Notice(
            f"The model does not run on {context.device} as it stands, so the CPU was used. A "
            "function's own tensors are not moved: make them on its inputs' device."
        )
        yield from _measure_on_device(SweepContext(request._replace(device="cpu")), shapes)
        return
    yield from _handle_precompiled(context, [part for _, parts in tried for part in parts])
    for eager, _ in tried:
        if eager.gap:
            yield from _gaps(_cells(request, [eager.shape], request.variants), eager.gap)
        if "eager" in request.states:
            yield eager
    if not (runnable and request.compiles):
        return
    groups = [runnable] if request.dynamic else [[shape] for shape in runnable]
    each = sum(state in request.states for state, _ in _WORKERS)
    yield from launcher.prepare(each * len(groups) * len(request.variants))
    for together, variant in product(groups, request.variants):
        group = ShapeGroup(together, variant, Path(tempfile.mkdtemp()))
        yield from _measure_states(request, launcher, group)
        shutil.rmtree(group.folder, ignore_errors=True)


def _check_shapes(
    launcher: Launcher, shapes: Sequence[Shape]
) -> Generator[object, None, list[_EagerResult]]:
    """Run every shape uncompiled, and start a new worker after each crash."""
    tried: list[_EagerResult] = []
    while len(tried) < len(shapes):
        current = None
        try:
            for item in launcher.run_uncompiled(_run_eagerly, shapes[len(tried) :]):
                if isinstance(item, _ShapeStarted):
                    current = item.shape
                    yield Activity(f"{current}: uncompiled")
                elif isinstance(item, _EagerResult):
                    current = None
                    tried.append(item)
                else:
                    yield item
        except WorkerError as error:
            if current is None:
                raise
            tried.append(
                _EagerResult(Measurement(current, "eager", gap=Gap("crashed", str(error))), [])
            )
    return tried


def _handle_precompiled(context: SweepContext, compiled_parts: Sequence[str]) -> Iterator[Notice]:
    """Measure an already compiled model as it is, and refuse variants for it."""
    if not compiled_parts:
        return
    parts = prose.listing(dict.fromkeys(compiled_parts), most=3)
    if context.request.has_variants:
        raise WhymissError(
            f"The model is already compiled ({parts}), and a variant would override that. Pass "
            "the uncompiled model, or leave variants out to measure it as it is."
        )
    context.request = context.request._replace(is_compiled=True)
    yield Notice(f"The model is already compiled ({parts}), and was measured as it is.")


def _measure_states(
    request: SweepRequest, launcher: Launcher, group: ShapeGroup
) -> Iterator[object]:
    """Yield exactly one measurement or gap for each shape and state, whatever fails."""
    waiting = _cells(request, group.shapes, [group.variant])
    cold_gaps: dict[Shape, Gap] = {}
    for state, steps in _WORKERS:
        if not (cells := [cell for cell in waiting if cell.state == state]):
            continue
        if len(cold_gaps) == len(group.shapes):
            break
        shapes = prose.listing([cell.shape for cell in cells], most=3)
        yield Activity(f"{shapes}: {name_of(cells[0])}")
        for item in _run_or_record_crash(launcher, steps, group, cells):
            item = msgspec.structs.replace(item, variant=group.variant)
            if item.cell in waiting:
                waiting.remove(item.cell)
                if item.gap and item.state == "cold":
                    cold_gaps[item.shape] = item.gap
                yield item
    for cell in waiting:
        yield from _gaps([cell], Gap(cold_gaps.get(cell.shape, Gap("crashed")).kind))


def _run_or_record_crash(
    launcher: Launcher, steps: Steps, group: ShapeGroup, cells: Sequence[Cell]
) -> Iterator[Measurement]:
    try:
        yield from launcher.run(steps, group)
    except WorkerError as error:
        later = [cell._replace(state="memory") for cell in cells if cell.state == "cold"]
        yield from _gaps([*cells, *later], Gap("crashed", str(error)))


def _cells(request: SweepRequest, shapes: Sequence[Shape], variants: Sequence[str]) -> list[Cell]:
    """List the cells to measure, without the eager ones."""
    cells = product(shapes, variants, request.states)
    return [Cell(*cell) for cell in cells if cell[2] != "eager"]


def _gaps(cells: Sequence[Cell], gap: Gap) -> Iterator[Measurement]:
    return (Measurement(shape, state, gap=gap, variant=variant) for shape, variant, state in cells)


def _run_eagerly(
    context: SweepContext, shapes: Sequence[Shape]
) -> Iterator[Machine | _ShapeStarted | _EagerResult]:
    """Run the model uncompiled at each shape. If it stops early, a new worker does the rest."""
    yield _describe_machine(context.device)
    _check_options(context)
    for shape in shapes:
        yield _ShapeStarted(shape)
        tried = _measure_eager(context, shape)
        yield tried
        if tried.eager.gap and context.device != "cpu":
            return  # After a failed kernel, every CUDA call in the process fails.


def _measure_eager(context: SweepContext, shape: Shape) -> _EagerResult:
    try:
        with torch.compiler.set_stance("force_eager"):
            call = partial(context.time, context.model, context.inputs(shape))
            with compiled.logging_calls() as parts:
                call()
            if "eager" not in context.request.states:
                return _EagerResult(Measurement(shape, "eager"), parts)
            seconds, busy = timing.best_time(call)
    except Exception as error:
        return _EagerResult(Measurement(shape, "eager", gap=Gap("bad input", reason(error))), [])
    eager = Measurement(shape, "eager", "eager", {"run": seconds}, busy=busy)
    return _EagerResult(eager, parts)


def _check_options(context: SweepContext) -> None:
    for name, variant in context.variants.items():
        if variant and not callable(variant):
            try:
                torch.compile(lambda: None, **variant)
            except Exception as error:
                nested = " Inductor's settings go under 'options'." * isinstance(error, TypeError)
                raise WhymissError(
                    f"torch.compile refuses the variant {name!r}: {reason(error)}.{nested}"
                ) from None


def _describe_machine(device: str) -> Machine:
    facts = {"device": device, "torch": str(torch.__version__), "Python": platform.python_version()}
    if device == "cpu":
        facts["hardware"] = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        facts["threads"] = str(torch.get_num_threads())
    else:
        facts["hardware"] = torch.cuda.get_device_name(device)
    if (precision := rounding.matmul_precision()) != "highest":
        facts["matmul precision"] = precision
    return Machine(facts)
