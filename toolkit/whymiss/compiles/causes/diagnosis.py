"""Attribute each compile, and each call that ran eagerly or ran a stale graph, to its cause."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import pairwise, starmap, takewhile
from operator import or_
from typing import NamedTuple

from msgspec import structs

from whymiss.changes import Aspect, Change
from whymiss.compiles import callees, guards, names
from whymiss.compiles.causes import differences, disk_misses, recompiles
from whymiss.compiles.causes.cache_keys import KeyComponent
from whymiss.compiles.causes.differences import TENSOR_CAUSES
from whymiss.compiles.causes.disk_misses import DiskHistory
from whymiss.compiles.causes.recompiles import EXPECTED_ASPECTS, Recompile
from whymiss.compiles.model import AHEAD_OF_TIME, Call, Compile, GraphBreak, Trace
from whymiss.findings import Cause, grouped

_Identity = tuple[Cause, str]
# These explain a slow run, so a diff reports them as expected if the earlier run had them too.
_ALWAYS_REPORTED = (Cause.UNCACHED, Cause.LOAD_FAILURE, Cause.ABSENT)

_EAGER_STANCES = ("force_eager", "eager_on_recompile", "eager_then_compile")
_SKIPPED_BY = {"rules": Aspect.SKIP_RULES, "disable": Aspect.DISABLED}


@dataclass(frozen=True)
class Attribution:
    """The time that one compile, or some calls, cost because of one change."""

    change: Change
    compiled: Compile
    """For calls that compiled nothing, a placeholder with only their function's name."""
    seconds: float
    baseline: Compile | None = None
    recompile: Recompile | None = None
    components: Sequence[KeyComponent] = ()
    graph_break: GraphBreak | None = None
    calls: Sequence[Call] = ()
    """The calls that ran eagerly, raised or ran the wrong graph because of the change."""
    is_consequence: bool = False
    """Whether this compile only follows from another, as a resume function's does."""
    is_in_baseline: bool = False
    """Whether the run that this one is compared with had the same fault."""

    @property
    def is_change(self) -> bool:
        """Whether this compile happened because something differed from an earlier one."""
        return not self.compiled.limit and bool(self.recompile or self.baseline)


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
        # The history is the same whatever an earlier run had, or later causes would differ.
        process.add(compiled, next((one.change for one in merged if one.is_change), None))
        on_disk.add(compiled)
        yield from attributions
    yield from (one for one in _attribute_calls(trace) if _identity(one) not in (known or ()))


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
    eager = _calls_past_limit(attribution.compiled, trace)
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


class _CompilesById:
    """One rank's compiles, by id. After a reset, an id refers to another compile."""

    def __init__(self, compiles: Iterable[Compile]) -> None:
        self._by_id = grouped(compiles, lambda compiled: compiled.id)

    def resolve(self, call: Call, ids: Iterable[str]) -> list[Compile]:
        """Return the compiles that these ids referred to when a call ended."""
        end = call.start + call.seconds
        made = ([one for one in self._by_id.get(id_, ()) if one.start <= end] for id_ in ids)
        return [same_id[-1] for same_id in made if same_id]


def _attribute_calls(trace: Trace) -> Iterator[Attribution]:
    """Attribute the calls that no compile explains: those that ran eagerly or ran a stale graph."""
    stopped = [compiled for compiled in trace.compiles if compiled.limit]
    past_limit = {id(call) for one in stopped for call in _calls_past_limit(one, trace)}
    for rank, on_rank in grouped(trace.calls, lambda call: call.rank).items():
        compiles = _CompilesById(one for one in trace.compiles if rank in (None, one.rank))
        for function, calls in grouped(on_rank, lambda call: call.function).items():
            placeholder = Compile("", rank=rank, function=function)
            without_graph = (one for one in calls if one.served_by in ("eager", "error"))
            within_limit = [one for one in without_graph if id(one) not in past_limit]
            yield from _attribute_refused_recompiles(placeholder, calls, compiles)
            yield from _attribute_ignored_hooks(placeholder, calls, compiles)
            yield from _attribute_stale_values(placeholder, calls, compiles)
            yield from _attribute_eager_calls(placeholder, within_limit, compiles)


def _calls_past_limit(stopped: Compile, trace: Trace) -> list[Call]:
    """Find the calls that ran eagerly because of the recompile limit, from the one that hit it."""
    own = (call for call in trace.calls if call.rank in (None, stopped.rank))
    later = [call for call in own if call.start + call.seconds >= stopped.start]
    caller = next((call.function for call in later if stopped.id in call.compiles), None)
    eager = (call for call in later if call.served_by == "eager")
    # Behind a wrapper, other functions meet the same limit.
    met = f"{stopped.function}:{stopped.line}"
    return [call for call in eager if call.function == caller or call.context.get("frame") == met]


def _attribute_refused_recompiles(
    placeholder: Compile, calls: list[Call], compiles: _CompilesById
) -> Iterator[Attribution]:
    """Find what changed in the calls that a stance kept from recompiling."""
    refused = (call for call in calls if call.failed_guards)
    for failed, alike in grouped(refused, lambda call: call.failed_guards).items():
        earlier = compiles.resolve(alike[0], map(guards.compile_named, failed))
        attempt = Compile("", failed_guards=list(failed), context=alike[0].context)
        for known in earlier[:1]:  # Borrow the names of the frame's arguments.
            attempt.function, attempt.file, attempt.aliases = (
                known.function,
                known.file,
                known.aliases,
            )
        if recompile := recompiles.explain_recompile(
            attempt, {one.id: (one, None) for one in earlier}
        ):
            yield Attribution(
                recompile.changes[0], placeholder, 0, recompile=recompile, calls=alike
            )


def _attribute_ignored_hooks(
    placeholder: Compile, calls: list[Call], compiles: _CompilesById
) -> Iterator[Attribution]:
    if hooked := [call for call in calls if call.ignored_hooks]:
        used = compiles.resolve(hooked[0], hooked[0].compiles)
        served = next((one for one in used if one.graph), placeholder)
        sources = dict.fromkeys(source for call in hooked for source in call.ignored_hooks)
        first, *others = (names.source_name(source, served) for source in sources)
        change = Change(Cause.WRONG_HIT, first, aspect=Aspect.HOOK, other_subjects=tuple(others))
        yield Attribution(change, structs.replace(placeholder, id=served.id), 0, calls=hooked)


def _attribute_stale_values(
    placeholder: Compile, calls: list[Call], compiles: _CompilesById
) -> Iterator[Attribution]:
    stale = ((call, value) for call in calls for value in call.stale_values)
    for pairs in grouped(stale, lambda pair: names.across_layers(names.plain(pair[1][0]))).values():
        first, (source, was, now) = pairs[0]
        served = next(iter(compiles.resolve(first, first.compiles)), placeholder)
        change = Change(
            Cause.WRONG_HIT, names.source_name(source, served), was, now, Aspect.UNGUARDED
        )
        distinct = list({id(call): call for call, _ in pairs}.values())
        yield Attribution(change, structs.replace(placeholder, id=served.id), 0, calls=distinct)


def _attribute_eager_calls(
    placeholder: Compile, calls: list[Call], compiles: _CompilesById
) -> Iterator[Attribution]:
    reasons: dict[int, Change] = {}
    remembered = Change(Cause.EAGER, placeholder.function)
    for call in calls:
        reason = reasons[id(call)] = (
            _find_eager_reason(call, compiles.resolve(call, call.compiles)) or remembered
        )
        if reason.aspect != Aspect.STANCE:  # Dynamo remembers that it skipped a frame.
            remembered = reason
    eager = (call for call in calls if call.served_by == "eager")
    for reason, alike in grouped(eager, lambda call: reasons[id(call)]).items():
        caused = [one for call in alike for one in compiles.resolve(call, call.compiles)]
        seconds = sum(call.seconds for call in alike) - sum(one.seconds for one in caused)
        change = replace(reason, subject=alike[0].context.get("wraps", placeholder.function))
        place = structs.replace(placeholder, id=caused[0].id) if caused else placeholder
        yield Attribution(change, place, max(seconds, 0), calls=alike)


def _find_eager_reason(call: Call, caused: list[Compile]) -> Change | None:
    """Find why a call ran no graph, as far as that call shows."""

    def eager_because(aspect: Aspect | None, detail: str | None = None) -> Change:
        return Change(Cause.EAGER, call.function, after=detail, aspect=aspect)

    if (stance := call.context.get("stance")) in _EAGER_STANCES and not caused:
        return eager_because(Aspect.STANCE, stance)
    for key, aspect in (("turned_off", Aspect.TURNED_OFF), ("dispatch_mode", Aspect.DISPATCH_MODE)):
        if key in call.context and not caused:
            return eager_because(aspect, call.context[key])
    if any(compiled.error and not compiled.abandoned for compiled in caused):
        return eager_because(Aspect.SUPPRESSED_ERROR)
    if breaks := [found for compiled in caused for found in compiled.breaks]:
        is_wrapper = "wraps" in call.context and all(names.library_of(one.file) for one in breaks)
        place = names.place(breaks[0].file, breaks[0].line, breaks[0].function)
        return eager_because(Aspect.WRAPPER if is_wrapper else Aspect.GRAPH_BREAK, place)
    if "skipped" in call.context:
        return eager_because(_SKIPPED_BY.get(call.context["skipped"]))
    if not caused:
        return None
    return eager_because(Aspect.EMPTY_PATH if caused[0].failed_guards else Aspect.NO_OPERATIONS)
