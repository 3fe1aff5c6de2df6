"""Attribute each compile of a run to its cause, on its own or against an earlier run."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import pairwise, starmap, takewhile
from operator import or_
from typing import NamedTuple

from whymiss.changes import Aspect, Change
from whymiss.compiles import callees, names
from whymiss.compiles.causes import calls, differences, disk_misses, recompiles
from whymiss.compiles.causes.attribution import Attribution
from whymiss.compiles.causes.differences import TENSOR_CAUSES
from whymiss.compiles.causes.disk_misses import DiskHistory
from whymiss.compiles.causes.recompiles import EXPECTED_ASPECTS, Recompile
from whymiss.compiles.model import AHEAD_OF_TIME, Compile, GraphBreak, Trace
from whymiss.findings import Cause, grouped

_Identity = tuple[Cause, str]
# These explain a slow run, so a diff reports them as expected if the earlier run had them too.
_ALWAYS_REPORTED = (Cause.UNCACHED, Cause.LOAD_FAILURE, Cause.ABSENT)


class _BreakOrigin(NamedTuple):
    """The graph break that created a frame, and the compile of the function that it split."""

    graph_break: GraphBreak
    root: Compile


class _ProcessHistory:
    """What one process has compiled so far."""

    def __init__(self, known: Counter[_Identity]) -> None:
        self._known = known.copy()
        self.in_memory: dict[str, tuple[Compile, Change | None]] = {}
        self._resume_points: dict[tuple[str, int], _BreakOrigin] = {}
        self._split_callees: dict[str, _BreakOrigin] = {}
        self._last_root = Compile("")
        self._last_change: Change | None = None
        self._past_limit: dict[str, Change] = {}
        self.captures: dict[str, tuple[Compile, Change]] = {}
        """Compiled autograd's captures, each with its cause."""

    def drop_known(self, attributions: Iterable[Attribution]) -> list[Attribution]:
        """Drop what the earlier run had too. Each of its recompiles cancels one in this run."""
        new = []
        for attribution in attributions:
            identity = _identity(attribution)
            if identity in self._known and attribution.recompile:
                self._known[identity] -= 1
            if identity not in self._known or self._known[identity] < 0:
                new.append(attribution)
            elif attribution.change.cause in _ALWAYS_REPORTED:
                new.append(replace(attribution, is_in_baseline=True))
        return new

    def most_common_change(self, frame: str) -> Change | None:
        """Return the change that most often made a frame compile again."""
        found = [
            one for compiled, one in self.in_memory.values() if one and compiled.frame == frame
        ]
        alike = grouped(found, lambda one: (one.cause, names.across_layers(one.subject)))
        return max(alike.values(), key=len)[0] if found else None

    def origin(self, compiled: Compile) -> _BreakOrigin | None:
        if split := names.resumed(compiled):
            return self._resume_points.get(split)
        return self._split_callees.get(compiled.function)

    def upstream_change(self, compiled: Compile) -> Change | None:
        """For a frame after a graph break, return what just made the frame before it compile."""
        origin = self.origin(compiled)
        return self._last_change if origin and origin.root.frame == self._last_root.frame else None

    def attribute_capture(self, capture: Compile) -> Attribution:
        """Attribute a capture to what made its forward compile, or else to its own inputs."""
        earlier = [one for one, _ in self.captures.values() if one.inputs]
        alike = [one for one in earlier if len(one.inputs) == len(capture.inputs)]
        found = Attribution(Change(Cause.FIRST_COMPILE, capture.function), capture, capture.seconds)
        if earlier and self._last_change:
            found = replace(found, change=self._last_change, is_consequence=True)
        elif alike and (changes := differences.diff_inputs(alike[-1], capture)):
            change = replace(changes[0], subject="a tensor of the backward pass", other_subjects=())
            found = replace(found, change=change, baseline=alike[-1])
        self.captures[capture.id] = capture, found.change
        return found

    def with_limit_as_cause(
        self, attributions: list[Attribution], compiled: Compile, trace: Trace
    ) -> list[Attribution]:
        """Attribute to a limit the frames that compile only since their caller runs eagerly."""
        if compiled.limit and attributions:
            known = {one.frame for one, _ in self.in_memory.values()} | {compiled.frame}
            inner = calls.frames_compiled_after(compiled, trace) - known
            self._past_limit |= dict.fromkeys(inner, attributions[0].change)
        if limit := self._past_limit.get(compiled.frame):
            return [replace(one, change=limit, is_consequence=True) for one in attributions]
        return attributions

    def add(self, compiled: Compile, change: Change | None) -> None:
        origin = self.origin(compiled)
        self._last_root = origin.root if origin else compiled
        self._last_change = change
        self.in_memory[compiled.id] = (compiled, change)
        own_name = split[0] if (split := names.resumed(compiled)) else compiled.function
        for found in compiled.breaks:
            origin = _BreakOrigin(found, self._last_root)
            self._resume_points |= dict.fromkeys([(own_name, found.line), *found.stack], origin)
            functions = [function for function, _ in found.stack]
            if own_name in functions:
                # Dynamo stops inlining the functions that lead to a break, and compiles each.
                callees = set(functions[functions.index(own_name) :]) - {own_name}
                self._split_callees |= dict.fromkeys(callees, origin)


def within(trace: Trace) -> list[Attribution]:
    """Attribute the compiles and calls of one run."""
    return list(_attribute_trace(trace, earlier_run=[], known=None))


def between(before: Trace, after: Trace) -> list[Attribution]:
    """Attribute what `after` missed of the cache that `before` filled, and its new recompiles."""
    by_process: defaultdict[object, Counter[_Identity]] = defaultdict(Counter)
    for attribution in within(before):
        compiled = attribution.compiled
        by_process[compiled.rank, compiled.process][_identity(attribution)] += 1
    known: Counter[_Identity] = reduce(or_, by_process.values(), Counter())
    # A compile that both runs hold cannot have missed its own entry.
    shared = {(one.process, one.start) for one in before.compiles if one.start}
    found = _attribute_trace(after, before.compiles, known)
    return [one for one in found if (one.compiled.process, one.compiled.start) not in shared]


def _attribute_trace(
    trace: Trace, earlier_run: list[Compile], known: Counter[_Identity] | None
) -> Iterator[Attribution]:
    """Attribute a run. `known` counts the earlier run's causes, and is None if there is none."""
    processes: defaultdict[object, _ProcessHistory] = defaultdict(
        lambda: _ProcessHistory(known or Counter())
    )
    on_disk = DiskHistory(earlier_run, trace.compiles)
    for compiled in sorted(trace.compiles, key=lambda compiled: compiled.start):
        process = processes[compiled.rank, compiled.process]
        own = list(_attribute_from_own_records(compiled, process))
        merged = _with_consequences_merged(own, compiled, process)
        attributions = process.drop_known(merged)
        if not any(one.recompile for one in attributions):
            candidates = on_disk.find_baselines(compiled)
            missed = _attribute_disk_miss(compiled, candidates, process.origin(compiled), known)
            missed = _with_consequences_merged(missed, compiled, process)
            attributions, merged = attributions + missed, merged + missed
        if compiled.capture:
            attributions = _with_capture_as_cause(attributions, compiled, process, known)
        attributions = [_with_calls_past_limit(one, trace) for one in attributions]
        attributions = process.with_limit_as_cause(attributions, compiled, trace)
        # The history is the same whatever an earlier run had, or later causes would differ.
        process.add(compiled, next((one.change for one in merged if one.is_change), None))
        on_disk.add(compiled)
        yield from attributions
    yield from (one for one in calls.attribute(trace) if _identity(one) not in (known or ()))


def _with_capture_as_cause(
    attributions: list[Attribution],
    compiled: Compile,
    process: _ProcessHistory,
    known: Counter[_Identity] | None,
) -> list[Attribution]:
    """Attribute a capture of compiled autograd, and the compile of the graph that it made."""
    if compiled.id == compiled.capture:
        found = process.attribute_capture(compiled)
        return [] if _identity(found) in (known or ()) else [found]
    if compiled.capture not in process.captures:
        return attributions
    _, change = process.captures[compiled.capture]
    return [
        replace(one, change=change, is_consequence=True)
        if one.change.cause == Cause.FIRST_COMPILE
        else one
        for one in attributions
    ]


def _attribute_from_own_records(
    compiled: Compile, process: _ProcessHistory
) -> Iterator[Attribution]:
    """Yield the causes that a compile's own records show, with no other run to compare with."""
    function = names.whole_function_name(compiled)
    recompile = (
        recompiles.explain_recompile(compiled, process.in_memory)
        if compiled.failed_guards
        else None
    )
    if compiled.limit:
        yield _attribute_limit(compiled, recompile, process)
        return
    if recompile:
        for change in recompile.changes:
            yield Attribution(change, compiled, compiled.seconds, recompile.baseline, recompile)
    uncached = disk_misses.find_uncached_reason(compiled)
    if uncached and uncached.cause == Cause.LOAD_FAILURE:
        yield Attribution(uncached, compiled, compiled.seconds)
        return
    is_forbidden = recompile and compiled.error.startswith("RecompileError")
    if compiled.error and not (compiled.abandoned or is_forbidden):
        yield Attribution(Change(Cause.COMPILE_ERROR, function), compiled, compiled.seconds)
    if compiled.rebuilt_kernels:
        key = next((lookup.key for lookup in compiled.lookups if lookup.key), "")
        kernels = Change(Cause.ABSENT, key, aspect=Aspect.KERNELS)
        yield Attribution(kernels, compiled, compiled.phases.get("cpp", 0))
    for found in compiled.breaks:
        wasted = compiled.seconds if compiled.abandoned else _restart_seconds(compiled)
        yield _attribute_break(found, compiled, wasted / len(compiled.breaks))
    if uncached:
        avoidable = _cacheable_seconds(compiled)
        if uncached.aspect == Aspect.AOT_BYPASS:
            avoidable = compiled.phases.get("aot_autograd", 0)
        yield Attribution(uncached, compiled, avoidable)


def _restart_seconds(compiled: Compile) -> float:
    """Return the tracing that a graph break wasted. The code on each side compiles regardless."""
    wasted = min(compiled.restart_seconds, compiled.phases.get("dynamo", 0))
    return wasted if compiled.breaks and not compiled.failed_guards else 0


def _cacheable_seconds(compiled: Compile) -> float:
    """Return the time that a hit on disk would save. Dynamo traces in every process."""
    return compiled.seconds - compiled.phases.get("dynamo", 0)


def _attribute_limit(
    compiled: Compile, recompile: Recompile | None, process: _ProcessHistory
) -> Attribution:
    """Attribute an attempt that hit the recompile limit.

    It has no guards of its own, so the cause is taken from the frame's earlier compiles.
    """
    earlier = [one for one, _ in process.in_memory.values() if one.frame == compiled.frame]
    function = names.whole_function_name(earlier[-1] if earlier else compiled)
    limit = Change(Cause.RECOMPILE_LIMIT, function, after=compiled.limit)
    most_common = process.most_common_change(compiled.frame)
    if recompile and most_common:
        recompile = recompile._replace(changes=[most_common])
    elif len(earlier) > 1 and all(starmap(callees.differ, pairwise(earlier))):
        called = compiled.context.get("called", function)
        limit = replace(limit, subject=called, aspect=Aspect.SHARED_FRAME)
    return Attribution(limit, compiled, compiled.seconds, recompile=recompile)


def _with_calls_past_limit(attribution: Attribution, trace: Trace) -> Attribution:
    if not attribution.compiled.limit:
        return attribution
    eager = calls.past_limit(attribution.compiled, trace)
    return replace(
        attribution, calls=eager, seconds=attribution.seconds + sum(one.seconds for one in eager)
    )


def _attribute_disk_miss(
    compiled: Compile,
    candidates: list[Compile],
    origin: _BreakOrigin | None,
    known: Counter[_Identity] | None,
) -> list[Attribution]:
    if compiled.error or compiled.limit or compiled.id == AHEAD_OF_TIME:
        return []
    missed = disk_misses.has_miss(compiled)
    if missed and (miss := disk_misses.explain_miss(compiled, candidates)):
        return [
            Attribution(
                change,
                compiled,
                _cacheable_seconds(compiled),
                miss.baseline,
                components=miss.components,
            )
            for change in miss.changes
        ]
    found = []
    if origin:
        resume = _attribute_break(origin.graph_break, compiled, 0)
        if _identity(resume) not in (known or ()):
            found.append(replace(resume, is_consequence=True))
    # A backend with no disk cache compiles in every run, so a diff does not call that a miss.
    keeps_nothing = not (compiled.lookups or compiled.used_inductor or compiled.unfinished)
    if missed or (keeps_nothing and compiled.graph and known is None):
        whole = origin.root if origin else compiled
        change = Change(
            Cause.FIRST_COMPILE, names.with_class(names.whole_function_name(whole), whole)
        )
        seconds = compiled.seconds - _restart_seconds(compiled)
        found.append(Attribution(change, compiled, seconds, is_consequence=bool(origin)))
    return found


def _attribute_break(found: GraphBreak, compiled: Compile, seconds: float) -> Attribution:
    place = names.place(found.file, found.line, found.function)
    aspect = _find_break_owner(found) or (Aspect.ABANDONED if compiled.abandoned else None)
    change = Change(Cause.GRAPH_BREAK, place, aspect=aspect)
    return Attribution(change, compiled, seconds, graph_break=found)


def _find_break_owner(found: GraphBreak) -> Aspect | None:
    """Recognise the breaks that an optimizer or DDP makes on purpose around the real work."""
    functions = [function for function, _ in found.stack]
    file = found.file.replace("\\", "/")
    if file.endswith("torch/optim/optimizer.py") or "module: torch.optim." in found.message:
        return Aspect.OPTIMIZER
    around_the_model = takewhile(lambda name: name != "forward", reversed(functions))
    in_ddp = file.endswith("nn/parallel/distributed.py") or "_run_ddp_forward" in around_the_model
    return Aspect.DDP if in_ddp and names.library_of(file) else None


def _with_consequences_merged(
    attributions: list[Attribution], compiled: Compile, process: _ProcessHistory
) -> list[Attribution]:
    """Attribute a change in a resume function's inputs to whatever produced those inputs."""
    first, origin = (
        next((one for one in attributions if one.is_change), None),
        process.origin(compiled),
    )
    if first is None or origin is None:
        return attributions
    change, upstream = first.change, process.upstream_change(compiled)
    others = [one for one in attributions if not one.is_change]
    crosses_break = change.subject.startswith(names.RESULT_OF)
    if upstream:
        reshapes = upstream.cause in (*TENSOR_CAUSES, Cause.GLOBAL_STATE, Cause.GRAPH)
        is_scalar_from_break = upstream.cause == Cause.GRAPH_BREAK and change.cause == Cause.VALUE
        is_alike = change.cause in TENSOR_CAUSES and reshapes
        if crosses_break or is_alike or is_scalar_from_break or upstream.aspect in EXPECTED_ASPECTS:
            return [replace(first, change=upstream, is_consequence=True), *others]
    elif crosses_break and (change.cause == Cause.VALUE or _depends_on_data(origin.graph_break)):
        # Without the break, it would not have been a Python value or a size for a guard to check.
        split = _attribute_break(origin.graph_break, compiled, 0).change
        consequence = replace(
            first, change=split, graph_break=origin.graph_break, is_consequence=True
        )
        return [consequence, *others]
    return attributions


def _depends_on_data(found: GraphBreak) -> bool:
    return "dynamic shape" in found.reason.lower()


def _identity(attribution: Attribution) -> _Identity:
    """Return what identifies a cause across runs."""
    if found := attribution.graph_break:  # Its line moves with any edit above it.
        return Cause.GRAPH_BREAK, f"{found.function}: {found.reason}"
    return attribution.change.cause, names.across_layers(attribution.change.subject)
