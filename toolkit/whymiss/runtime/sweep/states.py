"""Each cache state, measured. Every function here runs in a new worker process."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from whymiss.compiles.model import Trace
from whymiss.compiles.sweeps.measurements import Gap, Measurement, Shape, State
from whymiss.runtime import devices
from whymiss.runtime.internals import aot, inductor
from whymiss.runtime.internals.inputs import Dims, Inputs, Model, varying_dims
from whymiss.runtime.recorder import record
from whymiss.runtime.sweep.bench import Bench
from whymiss.runtime.workers.processes import reason

_STEADY_CALLS = 5


@dataclass(frozen=True)
class Chain:
    """Shapes that run in one process, in order, and the files that their states pass on."""

    shapes: Sequence[Shape]
    folder: Path

    @property
    def warm(self) -> Path:
        return self.folder / "warm"

    @property
    def portable_file(self) -> Path:
        return self.folder / "portable.bin"

    def aot_file(self, shape: Shape) -> Path:
        return self.folder / f"{self.shapes.index(shape)}.aot"


def try_uncompiled(bench: Bench, shape: Shape) -> Iterator[Gap]:
    model = bench.model
    try:
        with torch.no_grad():
            bench.inputs(shape).fed_to(model)
    except Exception as error:
        yield Gap("bad input", reason(error))


def cold(bench: Bench, chain: Chain) -> Iterator[Measurement]:
    """Measure `cold`, and `memory`, which is the same process a moment later."""
    with _ready(bench, chain, chain.warm) as (samples, dynamic):
        compiled = torch.compile(bench.model, dynamic=None if bench.request.dynamic else False)
        for shape, inputs in samples.items():
            call = partial(inputs.marked(dynamic).fed_to, compiled)
            first = _first_call(bench, shape, "cold", call, chain.warm)
            yield first
            if "memory" in bench.request.states and not first.gap:
                yield _later_call(bench, shape, call)
        if "portable" in bench.request.states and (saved := torch.compiler.save_cache_artifacts()):
            chain.portable_file.write_bytes(saved[0])


def disk(bench: Bench, chain: Chain) -> Iterator[Measurement]:
    yield from _restart(bench, chain, "disk", chain.warm)


def portable(bench: Bench, chain: Chain) -> Iterator[Measurement]:
    if chain.portable_file.exists():
        yield from _restart(bench, chain, "portable", chain.folder / "empty")
    else:
        gap = Gap("unsupported", "torch.compiler.save_cache_artifacts had nothing to save")
        yield from (Measurement(shape, "portable", gap=gap) for shape in chain.shapes)


def save_aot(bench: Bench, chain: Chain) -> Iterator[Measurement]:
    """An artifact for each shape that no earlier one accepts. It yields only gaps."""
    with _ready(bench, chain, chain.warm) as (samples, dynamic):
        artifacts: list[aot.Artifact] = []
        for shape, inputs in samples.items():
            if any(artifact.objection(bench.model, inputs) is None for artifact in artifacts):
                continue
            try:
                built = aot.build(bench.model, inputs, dynamic)
                # With no guards, nothing could tell which other shapes it suits.
                artifacts += [aot.Artifact(built.data)] if built.guards_kept else []
            except Exception as error:
                yield Measurement(shape, "aot", gap=Gap("unsupported", reason(error)))
                continue
            chain.aot_file(shape).write_bytes(built.data)
            note = f"{built.guards_kept:,} of {built.guards_total:,} guards were saved"
            chain.aot_file(shape).with_suffix(".note").write_text(note)


def load_aot(bench: Bench, chain: Chain) -> Iterator[Measurement]:
    with _ready(bench, chain, chain.warm) as (samples, _):
        loaded: list[aot.Artifact] = []
        for shape, inputs in samples.items():
            try:
                yield _aot_call(bench, chain, shape, inputs, loaded)
            except Exception as error:
                yield Measurement(shape, "aot", gap=Gap("load failed", reason(error)))


@contextmanager
def _ready(bench: Bench, chain: Chain, folder: Path) -> Iterator[tuple[dict[Shape, Inputs], Dims]]:
    """Inputs for each shape, and their dynamic dimensions."""
    bench.prime()
    with inductor.cache_folder(folder), torch.no_grad():
        samples = {shape: bench.inputs(shape) for shape in chain.shapes}
        # The first pass of any kind pages in the weights and starts the threads.
        bench.inputs(chain.shapes[0]).fed_to(bench.model)
        first, *others = samples.values()
        dynamic: Dims = varying_dims([first, *others])
        if bench.request.dynamic and not others:
            dynamic = [range(tensor.ndim) for tensor in first.tensors()]
        yield samples, dynamic


def _restart(bench: Bench, chain: Chain, state: State, folder: Path) -> Iterator[Measurement]:
    with _ready(bench, chain, folder) as (samples, dynamic):
        compiled = torch.compile(bench.model, dynamic=None if bench.request.dynamic else False)
        began = devices.clock(bench.device)
        if state == "portable":
            torch.compiler.load_cache_artifacts(chain.portable_file.read_bytes())
        loading = devices.clock(bench.device) - began if state == "portable" else 0
        for shape, inputs in samples.items():
            call = partial(inputs.marked(dynamic).fed_to, compiled)
            item = _first_call(bench, shape, state, call, folder)
            if loading and not item.gap:
                item.phases["cache_load"] = item.phases.get("cache_load", 0) + loading
                loading = 0
            yield item


def _first_call(
    bench: Bench, shape: Shape, state: State, call: Callable[[], object], folder: Path
) -> Measurement:
    libraries = set(folder.rglob("*.so"))
    try:
        with record() as recording:
            seconds = _timed(bench, call)
    except Exception as error:
        gap = Gap("compile failed", reason(error))
        return Measurement(shape, state, trace=recording._trace, gap=gap)
    trace = recording._trace
    phases: Counter[str] = Counter()
    for compiled in trace.compiles:
        phases.update(compiled.phases)
    rest = max(seconds - phases.total(), 0)
    # No span covers running the model, so a second call says how much of the rest that was.
    run = min(rest, _timed(bench, call)) if trace.compiles else rest
    return Measurement(
        shape,
        state,
        _observed(trace, "portable" if state == "portable" else "disk"),
        {
            name: spent
            for name, spent in {**phases, "other": rest - run, "run": run}.items()
            if spent
        },
        trace,
        built_kernels=bool(set(folder.rglob("*.so")) - libraries),
    )


def _later_call(bench: Bench, shape: Shape, call: Callable[[], object]) -> Measurement:
    """The best of a few, timed without the recorder, which would weigh on a call this short."""
    seconds = min(_timed(bench, call) for _ in range(_STEADY_CALLS))
    with record() as recording:
        call()
    trace = recording._trace
    return Measurement(shape, "memory", _observed(trace, "disk"), {"run": seconds}, trace)


def _aot_call(
    bench: Bench, chain: Chain, shape: Shape, inputs: Inputs, loaded: list[aot.Artifact]
) -> Measurement:
    file, model, phases = chain.aot_file(shape), bench.model, {}
    with record() as recording:
        if file.exists():
            phases["cache_load"] = _timed(
                bench, lambda: loaded.insert(0, aot.Artifact(file.read_bytes()))
            )
        phases["run"] = _timed(bench, partial(_run_first_to_accept, loaded, model, inputs))
    if not file.exists():
        return Measurement(shape, "aot", "memory", phases, recording._trace)
    note = file.with_suffix(".note").read_text()
    hit = all(compiled.outcome == "hit" for compiled in recording._trace.compiles)
    return Measurement(shape, "aot", "aot" if hit else "cold", phases, recording._trace, note=note)


def _run_first_to_accept(artifacts: list[aot.Artifact], model: Model, inputs: Inputs) -> object:
    objection = None
    for artifact in artifacts:
        if (objection := artifact.objection(model, inputs)) is None:
            return artifact(model, inputs)
    raise RuntimeError(f"a guard failed: {objection and objection.guard}")


def _observed(trace: Trace, hits_come_from: State) -> str:
    hits = [compiled.outcome == "hit" for compiled in trace.compiles if compiled.graph]
    if not hits:
        return "memory" if [call.served_by for call in trace.calls[:1]] == ["memory"] else "eager"
    return hits_come_from if all(hits) else "partial" if any(hits) else "cold"


def _timed(bench: Bench, call: Callable[[], object]) -> float:
    began = devices.clock(bench.device)
    call()
    return devices.clock(bench.device) - began
