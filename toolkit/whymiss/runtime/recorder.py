"""`record`: run any code under instrumented compile."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

from whymiss import prose
from whymiss.compiles import callees, guards
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.bytecode.frames import FrameCode, snapshot
from whymiss.compiles.model import Call, Compile, ServedBy, Trace
from whymiss.compiles.read.assembler import Assembler, is_wanted
from whymiss.compiles.results import Recording
from whymiss.runtime.calls import CallLog, SeenCall
from whymiss.runtime.internals import tracing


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
            tracing.tapping_calls(recorder.calls),
        ):
            yield Recording(recording)
    finally:
        recording.finish()


class _Recorder:
    """Collects records and parses them later, since an error in a tap would abort a compile."""

    def __init__(self) -> None:
        self.calls = CallLog()
        self._records: list[tuple[dict[str, Any], str]] = []
        self._bytecode: list[tuple[str, FrameCode]] = []

    def take_record(self, metadata: dict[str, Any], payload: str) -> None:
        if "chromium_event" in metadata and '"compile_file"' in payload[:40]:
            metadata = {**metadata, "builds_kernel": tracing.is_building_a_kernel()}
        if is_wanted(metadata, payload):
            self._records.append((metadata, payload))
        if isinstance(metrics := metadata.get("compilation_metrics"), dict):
            self.calls.compiled(str(metrics.get("compile_id")))

    def take_bytecode(self, compile_id: str, original: CodeType, transformed: CodeType) -> None:
        self._bytecode.append((compile_id, snapshot(original, transformed)))

    def trace(self) -> Trace:
        assembler = Assembler()
        assembler.begin_file(tracing.interned_file_names())
        for metadata, payload in list(self._records):
            # Through JSON, so that the parser sees just what it would in a file.
            assembler.add(json.loads(json.dumps(metadata, default=repr)), payload, os.getpid())
        trace = assembler.finish()
        self._attach_bytecode(trace.compiles)
        trace.live = True
        trace.calls = [_call(seen, trace.compiles) for seen in list(self.calls.calls)]
        if self.calls.dropped:
            dropped = prose.count(self.calls.dropped, "later call")
            trace.notes.append(f"{dropped} that compiled nothing went unrecorded, to save memory.")
        return trace

    def _attach_bytecode(self, compiles: list[Compile]) -> None:
        for compile_id, code in self._bytecode:
            # After a reset ids come again, in the same order in both lists.
            for compiled in compiles:
                if compiled.id == compile_id and compiled.guards and compiled.bytecode is None:
                    compiled.bytecode = code
                    break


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
