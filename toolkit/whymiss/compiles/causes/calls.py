"""Attribute each call that ran eagerly, was refused or ran a stale graph to its cause."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import dropwhile

from msgspec import structs

from whymiss.changes import Aspect, Change
from whymiss.compiles import guards, names
from whymiss.compiles.causes import recompiles
from whymiss.compiles.causes.attribution import Attribution
from whymiss.compiles.model import Call, Compile, Trace
from whymiss.findings import Cause, grouped

_EAGER_STANCES = ("force_eager", "eager_on_recompile", "eager_then_compile")
_SKIPPED_BY = {"rules": Aspect.SKIP_RULES, "disable": Aspect.DISABLED}


class _CompilesById:
    """One rank's compiles, by id. After a reset, an id refers to another compile."""

    def __init__(self, compiles: Iterable[Compile]) -> None:
        self._by_id = grouped(compiles, lambda compiled: compiled.id)

    def resolve(self, call: Call, ids: Iterable[str]) -> list[Compile]:
        """Return the compiles that these ids referred to when a call ended."""
        end = call.start + call.seconds
        made = ([one for one in self._by_id.get(id_, ()) if one.start <= end] for id_ in ids)
        return [same_id[-1] for same_id in made if same_id]


def attribute(trace: Trace) -> Iterator[Attribution]:
    """Attribute the calls that no compile explains: those that ran eagerly or ran a stale graph."""
    stopped = [compiled for compiled in trace.compiles if compiled.limit]
    explained = {id(call) for one in stopped for call in past_limit(one, trace)}
    for rank, on_rank in grouped(trace.calls, lambda call: call.rank).items():
        compiles = _CompilesById(one for one in trace.compiles if rank in (None, one.rank))
        for function, calls in grouped(on_rank, lambda call: call.function).items():
            placeholder = Compile("", rank=rank, function=function)
            without_graph = (one for one in calls if one.served_by in ("eager", "error"))
            within_limit = [one for one in without_graph if id(one) not in explained]
            yield from _attribute_refused_recompiles(placeholder, calls, compiles)
            yield from _attribute_ignored_hooks(placeholder, calls, compiles)
            yield from _attribute_stale_values(placeholder, calls, compiles)
            yield from _attribute_eager_calls(placeholder, within_limit, compiles)


def past_limit(stopped: Compile, trace: Trace) -> list[Call]:
    """Find the calls that ran eagerly because of the recompile limit, from the one that hit it."""
    own = (call for call in trace.calls if call.rank in (None, stopped.rank))
    later = [call for call in own if call.start + call.seconds >= stopped.start]
    caller = next((call.function for call in later if stopped.id in call.compiles), None)
    eager = (call for call in later if call.served_by == "eager")
    # Behind a wrapper, other functions meet the same limit.
    met = f"{stopped.function}:{stopped.line}"
    return [call for call in eager if call.function == caller or call.context.get("frame") == met]


def frames_compiled_after(stopped: Compile, trace: Trace) -> set[str]:
    """Return the frames that compiled later in the call that met the recompile limit."""
    ids = next((call.compiles for call in trace.calls if stopped.id in call.compiles), ())
    return {one.rpartition("/")[0] for one in dropwhile(stopped.id.__ne__, ids)}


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
            change = recompile.changes[0]
            if alike[0].skipped_failing_guard:
                change = replace(change, cause=Cause.WRONG_HIT, aspect=Aspect.GUARD_SKIPPED)
            yield Attribution(change, placeholder, 0, recompile=recompile, calls=alike)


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
        first, (source, was, now, guard_was_dropped) = pairs[0]
        served = next(iter(compiles.resolve(first, first.compiles)), placeholder)
        aspect = Aspect.GUARD_DROPPED if guard_was_dropped else Aspect.UNGUARDED
        change = Change(Cause.WRONG_HIT, names.source_name(source, served), aspect=aspect)
        if was != now:  # Two functions or modules may have one name.
            change = replace(change, before=was, after=now)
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
