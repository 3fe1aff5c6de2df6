"""A sweep inside its host: try the model, then start a worker for each variant and state."""

import shutil
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from itertools import product
from pathlib import Path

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
from whymiss.runtime import devices
from whymiss.runtime.internals import inductor
from whymiss.runtime.sweep import states
from whymiss.runtime.sweep.bench import Bench
from whymiss.runtime.sweep.crews import ForkedCrew, SpawnedCrew, Steps
from whymiss.runtime.sweep.messages import Activity, Notice, OneTime, SweepRequest
from whymiss.runtime.sweep.states import Chain
from whymiss.runtime.sweep.survey import Tried, Trying, survey
from whymiss.runtime.workers.processes import WorkerError

Crew = ForkedCrew | SpawnedCrew

# Disk comes before the AOT artifact is saved, so that it finds only what the cold start left.
# Portable comes last, since it removes that folder.
_WORKERS: list[tuple[State, Steps]] = [
    ("cold", states.cold),
    ("disk", states.disk),
    ("aot", states.save_aot),
    ("aot", states.load_aot),
    ("portable", states.portable),
]


def measure(request: SweepRequest, shapes: Sequence[Shape]) -> Iterator[object]:
    yield OneTime("importing torch", time.time() - psutil.Process().create_time())
    if request.device == "auto" and (passed_over := devices.unusable_gpu()):
        yield Notice(passed_over)
    yield from _on_device(Bench(request), shapes)


def _on_device(bench: Bench, shapes: Sequence[Shape]) -> Iterator[object]:
    request = bench.request
    if request.compiles and request.may_use_inductor:
        inductor.require_compiler(bench.device)
    crew = ForkedCrew(bench) if _forks(bench) else SpawnedCrew(bench)
    tried = yield from _surveyed(crew, shapes)
    runnable = [eager.shape for eager, _ in tried if not eager.gap]
    if not runnable and request.device == "auto" and bench.device != "cpu":
        yield Notice(
            f"The model does not run on {bench.device} as it stands, so the CPU was used. A "
            "function's own tensors are not moved: make them on its inputs' device."
        )
        yield from _on_device(Bench(request._replace(device="cpu")), shapes)
        return
    yield from _take_as_it_is(bench, [part for _, parts in tried for part in parts])
    for eager, _ in tried:
        if eager.gap:
            yield from _gaps(_cells(request, [eager.shape], request.variants), eager.gap)
        if "eager" in request.states:
            yield eager
    if not (runnable and request.compiles):
        return
    groups = [runnable] if request.dynamic else [[shape] for shape in runnable]
    each = sum(state in request.states for state, _ in _WORKERS)
    yield from crew.prepare(each * len(groups) * len(request.variants))
    for together, variant in product(groups, request.variants):
        chain = Chain(together, variant, Path(tempfile.mkdtemp()))
        yield from _every_state(request, crew, chain)
        shutil.rmtree(chain.folder, ignore_errors=True)


def _forks(bench: Bench) -> bool:
    """Whether workers can be forked. Where there is a GPU, even a CPU's compile starts CUDA."""
    return sys.platform == "linux" and not torch.cuda.is_available()


def _surveyed(crew: Crew, shapes: Sequence[Shape]) -> Generator[object, None, list[Tried]]:
    """Try every shape uncompiled, in as few workers as survive it."""
    tried: list[Tried] = []
    while len(tried) < len(shapes):
        trying = None
        try:
            for item in crew.first(survey, shapes[len(tried) :]):
                if isinstance(item, Trying):
                    trying = item.shape
                    yield Activity(f"{trying}: uncompiled")
                elif isinstance(item, Tried):
                    trying = None
                    tried.append(item)
                else:
                    yield item
        except WorkerError as error:
            if trying is None:
                raise
            tried.append(Tried(Measurement(trying, "eager", gap=Gap("crashed", str(error))), []))
    return tried


def _take_as_it_is(bench: Bench, compiled_parts: Sequence[str]) -> Iterator[Notice]:
    """Compiling a model again would override the way in which it is compiled already."""
    if not compiled_parts:
        return
    parts = prose.listing(dict.fromkeys(compiled_parts), most=3)
    if bench.request.has_variants:
        raise WhymissError(
            f"The model is already compiled ({parts}), and a variant would override that. Pass "
            "the uncompiled model, or leave variants out to measure it as it is."
        )
    bench.request = bench.request._replace(is_compiled=True)
    yield Notice(f"The model is already compiled ({parts}), and was measured as it is.")


def _every_state(request: SweepRequest, crew: Crew, chain: Chain) -> Iterator[object]:
    """One measurement or one gap for each shape and state, whatever goes wrong."""
    waiting = _cells(request, chain.shapes, [chain.variant])
    cold_gaps: dict[Shape, Gap] = {}
    for state, steps in _WORKERS:
        if not (cells := [cell for cell in waiting if cell.state == state]):
            continue
        if len(cold_gaps) == len(chain.shapes):
            break
        shapes = prose.listing([cell.shape for cell in cells], most=3)
        yield Activity(f"{shapes}: {name_of(cells[0])}")
        for item in _or_gaps(crew, steps, chain, cells):
            item = msgspec.structs.replace(item, variant=chain.variant)
            if item.cell in waiting:
                waiting.remove(item.cell)
                if item.gap and item.state == "cold":
                    cold_gaps[item.shape] = item.gap
                yield item
    for cell in waiting:
        yield from _gaps([cell], Gap(cold_gaps.get(cell.shape, Gap("crashed")).kind))


def _or_gaps(
    crew: Crew, steps: Steps, chain: Chain, cells: Sequence[Cell]
) -> Iterator[Measurement]:
    try:
        yield from crew.run(steps, chain)
    except WorkerError as error:
        later = [cell._replace(state="memory") for cell in cells if cell.state == "cold"]
        yield from _gaps([*cells, *later], Gap("crashed", str(error)))


def _cells(request: SweepRequest, shapes: Sequence[Shape], variants: Sequence[str]) -> list[Cell]:
    """The cells of the compiled states."""
    cells = product(shapes, variants, request.states)
    return [Cell(*cell) for cell in cells if cell[2] != "eager"]


def _gaps(cells: Sequence[Cell], gap: Gap) -> Iterator[Measurement]:
    return (Measurement(shape, state, gap=gap, variant=variant) for shape, variant, state in cells)
