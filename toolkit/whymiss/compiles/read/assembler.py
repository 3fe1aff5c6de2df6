"""Assemble torch's structured trace records into compiles, for trace files and live runs alike."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import convert

from whymiss import prose
from whymiss.compiles import names, phases
from whymiss.compiles.model import (
    AHEAD_OF_TIME,
    Compile,
    Input,
    Lookup,
    Specialization,
    Symbol,
    Trace,
)
from whymiss.compiles.phases import TimeSpan
from whymiss.compiles.read import torch_messages, torch_records

_AHEAD_OF_TIME_SPANS = {
    "fullgraph_capture": "aot_compile",
    "AOTAutogradCache.inductor_load": "load_compiled_function",
}
_OPENING_SPANS = ("dynamo", "compiled_autograd")
_CACHE_RECORD = re.compile(r"(aotautograd|fx_graph)(?:_bundled)?_cache_(hit|miss|bypass|hash)")
_EVENT_NAME = re.compile(r'\s*\{\s*"name": "([^"]*)"')
_find_phase = lru_cache(maxsize=1024)(phases.find_phase)


@dataclass
class _Draft:
    """A compile whose records are still arriving."""

    compiled: Compile
    spans: list[TimeSpan] = field(default_factory=list)
    tensors: dict[tuple[int, int], torch_records.DescribedTensor] = field(default_factory=dict)
    sources: set[str] = field(default_factory=set)
    aot_graphs: list[str] = field(default_factory=list)
    """The ATen graphs before Inductor's passes, which are all that another backend has."""
    finished: bool = False
    closing_span: str = "dynamo"


@dataclass
class _TracedProcess:
    """One process's ids and file numbers. Forked processes can share a trace file."""

    id: int
    file_names: dict[int, str]
    drafts: dict[str, _Draft] = field(default_factory=dict)
    latest: _Draft | None = None
    open_spans: defaultdict[str, list[tuple[float, _Draft | None]]] = field(
        default_factory=lambda: defaultdict(list)
    )


def _record_kind(metadata: dict[str, Any]) -> str:
    if isinstance(artifact := metadata.get("artifact"), dict):
        name = str(artifact.get("name"))
        if _CACHE_RECORD.fullmatch(name):
            return "cache"
        return name if name in _READERS else "artifact"
    for key in metadata:
        if key not in torch_records.CONTEXT_FIELDS:
            return key
    return ""


def is_wanted(metadata: dict[str, Any], payload_start: str) -> bool:
    """Tell whether a record is worth parsing. A third of a trace is timing events of no phase."""
    if "chromium_event" in metadata and (named := _EVENT_NAME.match(payload_start)):
        return _find_phase(named[1]) is not None
    return _record_kind(metadata) not in torch_records.IRRELEVANT_KINDS


class Assembler:
    """Takes records one at a time, through `add`, and builds a `Trace` of them in `finish`."""

    def __init__(self) -> None:
        self._drafts: list[_Draft] = []
        self._processes: dict[int, _TracedProcess] = {}
        self._file_names: dict[int, str] = {}
        self._rank: int | None = None
        self._unknown: Counter[str] = Counter()
        # Settings and key components repeat from compile to compile, so hold each once.
        self._texts: dict[str, str] = {}

    def begin_file(self, file_names: dict[int, str] | None = None, rank: int | None = None) -> None:
        """Start on another file. Containers reuse process ids, so those seen so far are dropped."""
        self._processes = {}
        self._file_names = file_names or {}
        self._rank = rank

    def add(self, metadata: dict[str, Any], payload: str, process_id: int) -> bool:
        """Add one record. Return False if it is damaged."""
        kind = _record_kind(metadata)
        if kind in torch_records.IRRELEVANT_KINDS:
            return True
        if process_id not in self._processes:
            self._processes[process_id] = _TracedProcess(process_id, dict(self._file_names))
        try:
            self._read(kind, metadata, payload, self._processes[process_id])
        except (msgspec.DecodeError, RecursionError, OverflowError):
            return False
        return True

    def latest(self, compile_id: str, process_id: int) -> Compile | None:
        """Return the compile that an id stands for after the records so far."""
        process = self._processes.get(process_id)
        draft = process and process.drafts.get(compile_id)
        return draft.compiled if draft else None

    def finish(self) -> Trace:
        compiles = []
        for draft in self._drafts:
            compiled = draft.compiled
            compiled.unfinished = not draft.finished
            compiled.start = min((span.start for span in draft.spans), default=compiled.start)
            compiled.end = max((span.end for span in draft.spans), default=compiled.start)
            stretches = phases.split_by_phase(draft.spans, compiled)
            compiled.phases = phases.sum_by_phase(stretches)
            compiled.spans = [
                (phase, round(start - compiled.start, 4), round(end - compiled.start, 4))
                for phase, start, end in stretches
            ]
            compiled.aten = compiled.aten or draft.aot_graphs
            compiles.append(compiled)
        return Trace(
            compiles,
            notes=list(self._describe_unknown()),
            damage=list(_describe_unfinished(compiles)),
        )

    def _read(
        self, kind: str, metadata: dict[str, Any], payload: str, process: _TracedProcess
    ) -> None:
        context = convert(metadata, torch_records.Context)
        if kind == "str":
            name, number = convert(metadata[kind], tuple[str, int])
            process.file_names[number] = self._file_names[number] = name
        elif kind == "chromium_event":
            self._read_timing_event(
                msgspec.json.decode(payload, type=torch_records.Event), context, process
            )
        elif kind in _READERS:
            opens = kind in ("dynamo_start", "recompile_reasons")
            if draft := self._find_draft(context.compile_id, context, process, opens):
                body = metadata.get(kind, metadata.get("artifact"))
                _READERS[kind](_Record(body, payload, draft, process, self._intern))
        else:
            self._unknown[kind] += 1

    def _find_draft(
        self,
        compile_id: str | None,
        context: torch_records.Context,
        process: _TracedProcess,
        opens: bool,
    ) -> _Draft | None:
        """Find or open the compile that a record belongs to. Ids start again after a reset."""
        in_progress = process.latest if process.latest and not process.latest.finished else None
        if compile_id is None or (in_progress and in_progress.compiled.id == AHEAD_OF_TIME):
            return in_progress
        draft = process.drafts.get(compile_id)
        if draft is None or (opens and draft.finished):
            return self._open_draft(compile_id, context, process)
        return draft

    def _open_draft(
        self, compile_id: str, context: torch_records.Context, process: _TracedProcess
    ) -> _Draft:
        rank = context.rank if self._rank is None else self._rank
        draft = _Draft(Compile(compile_id, process.id, rank))
        self._drafts.append(draft)
        process.drafts[compile_id] = process.latest = draft
        return draft

    def _read_timing_event(
        self, event: torch_records.Event, context: torch_records.Context, process: _TracedProcess
    ) -> None:
        if (phase := _find_phase(event.name)) is None or not 0 <= event.ts < 1e17:
            return
        compile_id = context.compile_id
        if compile_id is None and event.args and event.args.compile_id in process.drafts:
            compile_id = event.args.compile_id  # Autotuning and graph capture come in later calls.
        moment, unclosed = event.ts / 1e6, process.open_spans[event.name]
        if event.ph == "B":
            draft = self._find_draft(
                compile_id, context, process, opens=event.name in _OPENING_SPANS
            )
            if draft is None and event.name in _AHEAD_OF_TIME_SPANS:
                draft = self._open_draft(AHEAD_OF_TIME, context, process)
                draft.closing_span = event.name
                draft.compiled.function = _AHEAD_OF_TIME_SPANS[event.name]
            if draft and event.name == "compiled_autograd":
                draft.closing_span = event.name
                draft.compiled.function = "compiled autograd"
            unclosed.append((moment, draft))
        elif event.ph == "E" and unclosed:
            start, draft = unclosed.pop()
            if draft := draft or _find_late_owner(phase, process):
                draft.finished |= event.name == draft.closing_span
                draft.spans.append(TimeSpan(phase, start, max(start, moment)))
                draft.compiled.used_inductor |= phase == "inductor"
                if phase == "cpp":
                    _count_cpp_run(draft.compiled, context.builds_kernel)

    def _intern(self, text: str) -> str:
        return self._texts.setdefault(text, text)

    def _describe_unknown(self) -> Iterator[str]:
        if self._unknown:
            skipped = prose.count(self._unknown.total(), "unknown record")
            yield f"Skipped {skipped}: {prose.listing(self._unknown)}."


def _describe_unfinished(compiles: list[Compile]) -> Iterator[str]:
    if unfinished := [compiled.id for compiled in compiles if compiled.unfinished]:
        yield (
            f"The trace is truncated, or the process stopped, during compile "
            f"{prose.listing(unfinished)}. Its results and times are incomplete."
        )


def _count_cpp_run(compiled: Compile, builds_kernel: bool | None) -> None:
    compiled.cpp_runs += 1
    if builds_kernel is not None:
        compiled.kernel_builds = (compiled.kernel_builds or 0) + builds_kernel


def _find_late_owner(phase: str, process: _TracedProcess) -> _Draft | None:
    """Find the compile for a span with no id. Autotuning and CUDA graphs belong to the latest."""
    return process.latest if phase in ("autotune", "cuda_graphs") else None


@dataclass
class _Record:
    body: Any
    payload: str
    draft: _Draft
    process: _TracedProcess
    intern: Callable[[str], str]

    @property
    def compiled(self) -> Compile:
        return self.draft.compiled


def _read_start(record: _Record) -> None:
    for frame in convert(record.body, torch_records.DynamoStart).stack[-1:]:
        record.compiled.function, record.compiled.line = frame.name, frame.line or 0
        record.compiled.file = record.process.file_names.get(frame.filename, "")


def _read_tensor(record: _Record) -> None:
    tensor = convert(record.body, torch_records.DescribedTensor)
    record.draft.tensors[tensor.describer_id, tensor.id] = tensor


def _read_source(record: _Record) -> None:
    described = convert(record.body, torch_records.DescribedSource)
    tensor = record.draft.tensors.pop((described.describer_id, described.id), None)
    source = record.intern(described.source)
    # A restarted trace describes its inputs again.
    if tensor is None or source in record.draft.sources:
        return
    record.draft.sources.add(source)
    device = torch_messages.device_name(tensor.device)
    is_weight = tensor.is_parameter or "._buffers[" in source or "._parameters[" in source
    dtype = tensor.dtype.removeprefix("torch.")
    record.compiled.inputs.append(
        Input(
            source, tensor.size, tensor.stride or (), dtype, device, tensor.requires_grad, is_weight
        )
    )


def _read_symbol(record: _Record) -> None:
    created = convert(record.body, torch_records.CreatedSymbol)
    symbol = Symbol(created.symbol, created.source, created.val)
    if symbol not in record.compiled.symbols:
        record.compiled.symbols.append(symbol)


def _read_specialization(record: _Record) -> None:
    logged = convert(record.body, torch_records.SpecializedSymbol)
    # Of the frames that led there, torch's own would say least about what to change.
    frames = [(record.process.file_names.get(f.filename, ""), f) for f in logged.user_stack or ()]
    own = [(file, frame) for file, frame in frames if names.library_of(file) != "torch"]
    for source in logged.sources:
        found = Specialization(source)
        for file, frame in (own or frames)[-1:]:
            found = Specialization(source, frame.loc or "", file, frame.line or 0, frame.name)
        if found not in record.compiled.pins:
            record.compiled.pins.append(found)


def _read_lookup(record: _Record) -> None:
    info = msgspec.json.decode(record.payload, type=torch_records.CacheInfo)
    cache, _, result = record.body["name"].rpartition("_cache_")
    lookup = {
        "cache": "aot" if cache == "aotautograd" else "fx",
        "result": info.cache_state if result == "hash" else result,
        "key": info.key or "",
        "status": info.cache_status_detailed or "",
        "detail": info.cache_bypass_reason or info.cache_status_guard_expr or "",
    }
    checked = convert(lookup, Lookup)
    checked.components = tuple(map(record.intern, info.components))
    record.compiled.lookups.append(checked)


def _read_metrics(record: _Record) -> None:
    metrics, compiled = convert(record.body, torch_records.CompileMetrics), record.compiled
    record.draft.finished = True
    compiled.function = metrics.co_name or compiled.function
    compiled.file = metrics.co_filename or compiled.file
    compiled.line = metrics.co_firstlineno or compiled.line
    if not compiled.function and (first := record.process.drafts.get(f"{compiled.frame}/0")):
        known = first.compiled  # The attempt that meets the limit does not name its frame.
        compiled.function, compiled.file, compiled.line = known.function, known.file, known.line
    for name in ("compiler", "dynamo", "functorch", "inductor"):
        if config := getattr(metrics, f"{name}_config"):
            compiled.configs[name] = record.intern(config)
    versions = {"torch": metrics.pytorch_version, "python": metrics.python_version}
    compiled.versions = {name: text.partition(" ")[0] for name, text in versions.items() if text}
    compiled.limit = torch_messages.recompile_limit(metrics.fail_reason or "")
    if metrics.fail_type and not compiled.limit:
        compiled.error = f"{metrics.fail_type}: {metrics.fail_reason}"
    if metrics.fail_type == "FailOnRecompileLimitHit":
        compiled.limit = "recompile_limit"
    if metrics.fail_type == "RecompileError":  # torch raises it before it logs the reasons.
        compiled.failed_guards = torch_messages.listed_guards(metrics.fail_reason or "")
    compiled.restart_seconds = metrics.dynamo_time_before_restart_s or 0
    if not record.draft.spans:
        record.draft.spans = _spans_from_totals(metrics)


def _spans_from_totals(metrics: torch_records.CompileMetrics) -> list[TimeSpan]:
    """Make spans from three nested totals, which are all there is with timing events turned off."""
    start = metrics.start_time or 0
    totals = {
        "dynamo": metrics.entire_frame_compile_time_s,
        "backend": metrics.backend_compile_time_s,
        "inductor": metrics.inductor_compile_time_s,
    }
    return [TimeSpan(phase, start, start + total) for phase, total in totals.items() if total]


def _read_break(record: _Record) -> None:
    if found := torch_messages.graph_break(record.payload):
        record.compiled.breaks.append(found)


def _read_writes(record: _Record) -> None:
    record.compiled.writes = torch_messages.writes(record.payload)


def _read_failed_guards(record: _Record) -> None:
    # Declared as JSON, but a bare string when there is one reason.
    listed = record.payload.startswith("[")
    reasons = msgspec.json.decode(record.payload, type=list[str]) if listed else [record.payload]
    record.compiled.failed_guards = reasons


def _read_provenance(record: _Record) -> None:
    # A cache hit logs this with no payload unless provenance was tracked.
    logged = msgspec.json.decode(record.payload or "{}", type=torch_records.Provenance)

    for name, nodes in logged.nodes_by_kernel.items():
        kernels = record.compiled.kernel_nodes.setdefault(len(record.compiled.code) - 1, {})
        kernels.setdefault(name.partition(":")[0], []).extend(nodes)


def _read_aot_graph(record: _Record) -> None:
    record.draft.aot_graphs.append(record.payload)


def _read_post_grad_graph(record: _Record) -> None:
    record.compiled.aten.append(record.intern(record.payload))
    record.draft.aot_graphs.clear()


def _keep_as(name: str) -> Callable[[_Record], None]:
    return lambda record: setattr(record.compiled, name, record.intern(record.payload))


_READERS: dict[str, Callable[[_Record], None]] = {
    "after_post_grad_graph": _read_post_grad_graph,
    "aot_backward_graph": _read_aot_graph,
    "aot_forward_graph": _read_aot_graph,
    "aot_inference_graph": _read_aot_graph,
    "cache": _read_lookup,
    "compilation_metrics": _read_metrics,
    "create_symbol": _read_symbol,
    "describe_source": _read_source,
    "describe_tensor": _read_tensor,
    "dynamo_cpp_guards_str": _keep_as("guards"),
    "dynamo_graph_break_reason": _read_break,
    "dynamo_output_graph": _keep_as("graph"),
    "dynamo_side_effects": _read_writes,
    "dynamo_start": _read_start,
    "inductor_output_code": lambda record: record.compiled.code.append(
        record.intern(record.payload)
    ),
    "inductor_post_grad_graph": _read_post_grad_graph,
    "inductor_provenance_tracking_node_mappings": _read_provenance,
    "recompile_reasons": _read_failed_guards,
    "symbolic_shape_specialization": _read_specialization,
}
