"""Measure each cache state. Every public function here runs in a new worker process."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch

from whymiss.compiles.model import Trace
from whymiss.compiles.sweeps.measurements import Gap, Measurement, Shape, State
from whymiss.results import analysis_of
from whymiss.runtime import devices
from whymiss.runtime.internals import aot, compiled, inductor
from whymiss.runtime.internals.inputs import Dims, Inputs, Model, varying_dims
from whymiss.runtime.recorder import record
from whymiss.runtime.sweep import timing
from whymiss.runtime.sweep.context import SweepContext
from whymiss.runtime.sweep.timing import TimedCall
from whymiss.runtime.workers.processes import reason

# CUDA graphs are recorded on the second call. The default recompile limit is 8.
_FEWEST_SETTLING_CALLS = 2
_MOST_SETTLING_CALLS = 12


class NextCalls(NamedTuple):
    """Holds the calls after the first, up to one that compiles nothing."""

    seconds: list[float]
    trace: Trace


@dataclass(frozen=True)
class ShapeGroup:
    """Holds the shapes that run in one process, and the files that their states share."""

    shapes: Sequence[Shape]
    variant: str
    folder: Path

    @property
    def warm(self) -> Path:
        return self.folder / "warm"

    @property
    def portable_file(self) -> Path:
        return self.folder / "portable.bin"

    def aot_file(self, shape: Shape) -> Path:
        return self.folder / f"{self.shapes.index(shape)}.aot"


def cold(context: SweepContext, group: ShapeGroup) -> Iterator[Measurement]:
    """Measure `cold`, and then `memory`, which is a later call in the same process."""
    compares_eager = "eager" in context.request.states
    with _prepare(context, group, group.warm) as (samples, dynamic):
        for shape, call, eager in _calls(context, group, samples, dynamic):
            first, next_calls = _measure_first_call(shape, "cold", call, group.warm)
            yield first
            if "memory" in context.request.states and next_calls:
                yield _measure_later_call(
                    shape, call, next_calls, eager if compares_eager else None
                )
        if "portable" in context.request.states and (
            saved := torch.compiler.save_cache_artifacts()
        ):
            group.portable_file.write_bytes(saved[0])


def disk(context: SweepContext, group: ShapeGroup) -> Iterator[Measurement]:
    yield from _measure_restart(context, group, "disk", group.warm)


def portable(context: SweepContext, group: ShapeGroup) -> Iterator[Measurement]:
    # A GPU kernel records its original folder, and would load its autotuning results from there.
    shutil.rmtree(group.warm, ignore_errors=True)
    if group.portable_file.exists():
        yield from _measure_restart(context, group, "portable", group.folder / "empty")
    else:
        gap = Gap("unsupported", "torch.compiler.save_cache_artifacts had nothing to save")
        yield from (Measurement(shape, "portable", gap=gap) for shape in group.shapes)


def save_aot(context: SweepContext, group: ShapeGroup) -> Iterator[Measurement]:
    """Build an AOT artifact for each shape that no earlier one accepts. Yield only the gaps."""
    if obstacle := _why_no_aot(context, group):
        gap = Gap("not applicable", f"an artifact is built {obstacle}")
        yield from (Measurement(shape, "aot", gap=gap) for shape in group.shapes)
        return
    model = inductor.uncompiled(context.model)
    with _prepare(context, group, group.warm) as (samples, dynamic):
        artifacts: list[aot.Artifact] = []
        for shape, inputs in samples.items():
            if any(artifact.failed_guard(model, inputs) is None for artifact in artifacts):
                continue
            try:
                built = aot.build(model, inputs, dynamic)
                # With no guards, nothing could tell which other shapes it suits.
                artifacts += [aot.Artifact(built.data)] if built.guards_kept else []
            except Exception as error:
                yield Measurement(shape, "aot", gap=Gap("unsupported", reason(error)))
                continue
            group.aot_file(shape).write_bytes(built.data)
            note = f"{built.guards_kept:,} of {built.guards_total:,} guards were saved"
            group.aot_file(shape).with_suffix(".note").write_text(note)


def load_aot(context: SweepContext, group: ShapeGroup) -> Iterator[Measurement]:
    with _prepare(context, group, group.warm) as (samples, _):
        loaded: list[aot.Artifact] = []
        for shape, inputs in samples.items():
            try:
                yield _measure_aot_call(context, group, shape, inputs, loaded)
            except Exception as error:
                yield Measurement(shape, "aot", gap=Gap("load failed", reason(error)))


@contextmanager
def _prepare(
    context: SweepContext, group: ShapeGroup, folder: Path
) -> Iterator[tuple[dict[Shape, Inputs], Dims]]:
    """Enter a cache folder, and give the inputs for each shape with their dynamic dimensions."""
    with inductor.cache_folder(folder), torch.no_grad():
        inductor.start_compile_workers(context.device)
        samples = {shape: context.inputs(shape) for shape in group.shapes}
        # The first pass of any kind pages in the weights and starts the threads.
        _time_eager(context, context.model, context.inputs(group.shapes[0]))
        first, *others = samples.values()
        dynamic: Dims = varying_dims([first, *others])
        if context.request.dynamic and not others:
            dynamic = [range(tensor.ndim) for tensor in first.tensors()]
        yield samples, dynamic


def _calls(
    context: SweepContext, group: ShapeGroup, samples: dict[Shape, Inputs], dynamic: Dims
) -> Iterator[tuple[Shape, TimedCall, TimedCall]]:
    """Yield a compiled and an eager call for each shape.

    The first call applies the variant too, since that may compile at once.
    """
    model = cache(partial(context.compiled, group.variant))

    def call(*args: object, **kwargs: object) -> object:
        return model()(*args, **kwargs)

    # A function may have changed the model, so that only what it returned still takes the inputs.
    plain = call if callable(context.variants[group.variant]) else context.model
    for shape, inputs in samples.items():
        compiled_call = partial(context.time, call, inputs.marked(dynamic))
        yield shape, compiled_call, partial(_time_eager, context, plain, inputs)


def _time_eager(context: SweepContext, model: Model, inputs: Inputs) -> float:
    with torch.compiler.set_stance("force_eager"):
        return context.time(model, inputs)


def _why_no_aot(context: SweepContext, group: ShapeGroup) -> str | None:
    if context.request.backward:
        return "for inference alone"
    is_otherwise = context.request.is_compiled and not compiled.with_default_options(context.model)
    if is_otherwise or context.variants[group.variant]:
        return "from the whole model, with default options"
    return None


def _measure_restart(
    context: SweepContext, group: ShapeGroup, state: State, folder: Path
) -> Iterator[Measurement]:
    with _prepare(context, group, folder) as (samples, dynamic):
        began = devices.clock(context.device)
        if state == "portable":
            torch.compiler.load_cache_artifacts(group.portable_file.read_bytes())
        loading = devices.clock(context.device) - began if state == "portable" else 0
        for shape, call, _ in _calls(context, group, samples, dynamic):
            item = _measure_first_call(shape, state, call, folder)[0]
            if loading and not item.gap:
                item.phases["cache_load"] = item.phases.get("cache_load", 0) + loading
                loading = 0
            yield item


def _measure_first_call(
    shape: Shape, state: State, call: TimedCall, folder: Path
) -> tuple[Measurement, NextCalls | None]:
    libraries, load = set(folder.rglob("*.so")), timing.LoadMonitor()
    try:
        with record() as recording:
            seconds = call()
        busy, built = load.was_busy(), set(folder.rglob("*.so")) - libraries
        next_calls = _call_until_stable(call)
    except Exception as error:
        gap = Gap("compile failed", reason(error))
        return Measurement(shape, state, trace=analysis_of(recording).trace, gap=gap), None
    trace = analysis_of(recording).trace
    phases: Counter[str] = Counter()
    for one in trace.compiles:
        phases.update(one.phases)
    rest = max(seconds - phases.total(), 0)
    # No span covers running the model, so the next calls say how much of the rest that was.
    run = min(rest, *next_calls.seconds) if trace.compiles else rest
    spent = {**phases, "other": rest - run, "run": run}
    measured = Measurement(
        shape,
        state,
        _observed_state(trace, state),
        {name: part for name, part in spent.items() if part},
        trace,
        built_kernels=bool(built),
        busy=busy,
    )
    return measured, next_calls


def _call_until_stable(call: TimedCall) -> NextCalls:
    seconds: list[float] = []
    with record() as recording:
        for count in range(1, _MOST_SETTLING_CALLS + 1):
            compiles = len(analysis_of(recording).trace.compiles)
            seconds.append(call())
            if (
                count >= _FEWEST_SETTLING_CALLS
                and len(analysis_of(recording).trace.compiles) == compiles
            ):
                break
    return NextCalls(seconds, analysis_of(recording).trace)


def _measure_later_call(
    shape: Shape, call: TimedCall, next_calls: NextCalls, eager: TimedCall | None
) -> Measurement:
    """Take the best of several calls, without the recorder, which would slow them."""
    seconds, busy = timing.best_time(call)
    with record() as recording:
        call()
    observed = _observed_state(analysis_of(recording).trace, "memory")
    return Measurement(
        shape,
        "memory",
        observed,
        {"run": seconds},
        next_calls.trace if next_calls.trace.compiles else analysis_of(recording).trace,
        over_eager=timing.interleaved_speedup(eager, call)
        if eager and observed != "eager"
        else None,
        settling=sum(max(one - seconds, 0) for one in next_calls.seconds),
        busy=busy,
    )


def _measure_aot_call(
    context: SweepContext,
    group: ShapeGroup,
    shape: Shape,
    inputs: Inputs,
    loaded: list[aot.Artifact],
) -> Measurement:
    file, model, phases = group.aot_file(shape), inductor.uncompiled(context.model), {}
    load = timing.LoadMonitor()
    with record() as recording:
        if file.exists():
            phases["cache_load"] = _timed(
                context, lambda: loaded.insert(0, aot.Artifact(file.read_bytes()))
            )
        phases["run"] = _timed(context, partial(_run_first_to_accept, loaded, model, inputs))
    busy, trace = load.was_busy(), analysis_of(recording).trace
    if not file.exists():
        return Measurement(shape, "aot", "memory", phases, trace, busy=busy)
    note = file.with_suffix(".note").read_text()
    hit = all(one.outcome == "hit" for one in trace.compiles)
    return Measurement(shape, "aot", "aot" if hit else "cold", phases, trace, note=note, busy=busy)


def _run_first_to_accept(artifacts: list[aot.Artifact], model: Model, inputs: Inputs) -> object:
    failed_guard = None
    for artifact in artifacts:
        if (failed_guard := artifact.failed_guard(model, inputs)) is None:
            return artifact(model, inputs)
    raise RuntimeError(f"a guard failed: {failed_guard and failed_guard.guard}")


def _observed_state(trace: Trace, state: State) -> str:
    hits = [one.outcome == "hit" for one in trace.compiles if one.graph]
    if not hits:
        return "memory" if any(call.served_by == "memory" for call in trace.calls) else "eager"
    # In an empty folder, a graph can only hit on a like one that this very call compiled.
    if not any(hits) or (state == "cold" and not all(hits)):
        return "cold"
    return "partial" if not all(hits) else "portable" if state == "portable" else "disk"


def _timed(context: SweepContext, call: Callable[[], object]) -> float:
    return timing.time_call(call, context.device)
