"""`record`: run any code under instrumented compile."""

import json
import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

from whymiss import prose
from whymiss.compiles import callees, guards
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.bytecode.frames import FrameCode, snapshot
from whymiss.compiles.model import Call, Compile, CudaGraphEvent, ServedBy, Trace
from whymiss.compiles.read.assembler import Assembler, is_wanted
from whymiss.compiles.results import Recording
from whymiss.runtime import cells
from whymiss.runtime.calls import CallLog, SeenCall
from whymiss.runtime.internals import cuda_graph_log, tracing
from whymiss.runtime.internals.profiling import Observed
from whymiss.runtime.profiles import build_profile

_MOST_CUDA_GRAPH_EVENTS = 10_000


@contextmanager
def record() -> Iterator[Recording]:
    """Record what torch.compile does inside a `with` block, without changing it.

    The recording can be read inside the block too, and holds what happened before an exception.
    """
    recorder = _Recorder()
    recording = RecordingAnalysis(recorder.trace)
    try:
        with (
            tracing.tapping_records(recorder.take_record),
            tracing.tapping_bytecode(recorder.take_bytecode),
            tracing.tapping_compiles(recorder.take_compile),
            tracing.tapping_calls(recorder.calls),
            cuda_graph_log.tapping(recorder.cuda_graphs.append),
        ):
            yield Recording(recording)
    finally:
        recording.finish()


class _Recorder:
    """Collects events and parses them later, since an error in a tap would abort a compile."""

    def __init__(self) -> None:
        self.calls = CallLog()
        self.cuda_graphs: deque[CudaGraphEvent] = deque(maxlen=_MOST_CUDA_GRAPH_EVENTS)
        self._events: list[tuple[dict[str, Any], str] | tuple[str, Observed | FrameCode]] = []
        """torch's records and, under a compile's id, what only a live recording sees."""

    def take_record(self, metadata: dict[str, Any], payload: str) -> None:
        if "chromium_event" in metadata and '"compile_file"' in payload[:40]:
            metadata = {**metadata, "builds_kernel": tracing.is_building_a_kernel()}
        if is_wanted(metadata, payload):
            self._events.append((metadata, payload))
        if isinstance(metrics := metadata.get("compilation_metrics"), dict):
            self.calls.compiled(str(metrics.get("compile_id")))

    def take_bytecode(self, compile_id: str, original: CodeType, transformed: CodeType) -> None:
        self._events.append((compile_id, snapshot(original, transformed)))

    def take_compile(self, compile_id: str, observed: Observed) -> None:
        self._events.append((compile_id, observed))

    def trace(self) -> Trace:
        assembler, process = Assembler(), os.getpid()
        files = tracing.interned_file_names()
        assembler.begin_file({number: cells.name_of(file) for number, file in files.items()})
        traced: list[tuple[Compile, Observed]] = []
        for event in list(self._events):
            match event:
                case dict(metadata), str(payload):
                    # Through JSON, so that the parser sees just what it would in a file.
                    assembler.add(json.loads(json.dumps(metadata, default=repr)), payload, process)
                case str(id), FrameCode() as code if compiled := assembler.latest(id, process):
                    compiled.bytecode = code
                case str(id), Observed() as seen if compiled := assembler.latest(id, process):
                    traced.append((compiled, seen))
        trace = assembler.finish()
        _add_profiles(traced)
        for compiled in trace.compiles:
            _name_cells(compiled)
        trace.live, trace.cuda_graphs = True, list(self.cuda_graphs)
        trace.calls = [_call(seen, trace.compiles) for seen in list(self.calls.calls)]
        if dropped := sum(map(self.calls.dropped, self.calls.outcomes)):
            calls = prose.count(dropped, "later call")
            trace.notes.append(f"{calls} that compiled nothing went unrecorded, to save memory.")
        if unchecked := prose.listing(sorted(self.calls.unchecked)):
            trace.unwatched.append(
                f"{unchecked} was compiled with a guard_filter_fn before any recording began, so "
                "what its dropped guards assumed went unchecked. Warm it up inside `wm.record()`."
            )
        trace.unrecorded_eager_calls = self.calls.dropped("eager")
        return trace


def _add_profiles(traced: list[tuple[Compile, Observed]]) -> None:
    first_ids = {id(observed.code): compiled.id for compiled, observed in reversed(traced)}
    for compiled, observed in traced:
        compiled.bytecode = compiled.bytecode or snapshot(observed.code, None)
        compiled.profile = build_profile(observed, compiled)
        compiled.profile.resumes = {
            name: first_ids[id(code)]
            for name, code in observed.resume_functions.items()
            if id(code) in first_ids
        }


def _name_cells(compiled: Compile) -> None:
    """Rename the files of a notebook's cells wherever a compile shows one. Its keys stay whole."""
    rename = cells.with_cell_names
    compiled.file, compiled.guards = cells.name_of(compiled.file), rename(compiled.guards)
    compiled.graph, compiled.aten = rename(compiled.graph), [*map(rename, compiled.aten)]
    compiled.failed_guards = [*map(rename, compiled.failed_guards)]
    for found in compiled.breaks:
        found.file, found.message = cells.name_of(found.file), rename(found.message)


def _call(seen: SeenCall, compiles: list[Compile]) -> Call:
    caused = [
        compiled
        for compiled in (compiles if seen.compile_ids else ())
        if compiled.id in seen.compile_ids and 0 <= compiled.start - seen.start <= seen.seconds
    ]
    for compiled in caused[:1]:
        _name_wrapped_arguments(compiled, seen)
    for position, compiled in enumerate(caused):
        # Only the first frame is the one that was called.
        compiled.context = {k: v for k, v in seen.context.items() if k != "called" or not position}
    ids = [compiled.id for compiled in caused] or filter(None, [seen.served_from])
    return Call(
        seen.function,
        seen.start,
        seen.seconds,
        _served_by(seen, caused),
        seen.shapes,
        seen.values,
        tuple(ids),
        context={} if seen.ran_graph else seen.context,
        failed_guards=seen.failed_guards,
        ignored_hooks=seen.ignored_hooks,
        stale_values=seen.stale_values,
    )


def _served_by(seen: SeenCall, caused: list[Compile]) -> ServedBy:
    if seen.raised:
        return "error"
    built = [one for one in caused if one.outcome not in ("eager", "error")]
    if graphs := [one for one in built if one.graph]:
        return "disk" if all(one.outcome == "hit" for one in graphs) else "compile"
    if seen.ran_graph and any(one.guards for one in built):
        return "compile"
    # Past the limit a frame runs eagerly, even if a piece before it ran its graph.
    return "memory" if seen.ran_graph and not seen.failed_guard else "eager"


def _name_wrapped_arguments(compiled: Compile, seen: SeenCall) -> None:
    """Give inputs that a decorator's frame calls `args[0]` their names from the call."""
    callee = callees.find_callee(compiled)
    first = 1 if callee.owner == "args[0]" else 0
    sources = guards.types(compiled.guards)
    shapes = {tensor.source: tensor.shape for tensor in compiled.inputs}
    if callee.starred != "args" and not callees.is_decorators_wrapper(compiled):
        return
    for position, name in enumerate(seen.positional_names, first):
        source = f"L['{callee.starred}'][{position}]"
        if source in sources and shapes.get(source) == seen.shapes.get(name):
            compiled.aliases[f"{callee.starred}[{position}]"] = name
