"""Charging the calls that no compile explains: those that ran eagerly, or ran a stale graph."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from msgspec import structs

from whymiss.changes import Change
from whymiss.compiles import guards, names
from whymiss.compiles.causes.charges import Charge
from whymiss.compiles.causes.recompiles import nearest
from whymiss.compiles.model import Call, Compile, Trace
from whymiss.findings import Cause, grouped

_EAGER_STANCES = ("force_eager", "eager_on_recompile", "eager_then_compile")


class _Memory:
    """One rank's compiles, by id. After a reset, an id stands for another compile."""

    def __init__(self, compiles: Iterable[Compile]) -> None:
        self._by_id = grouped(compiles, lambda compiled: compiled.id)

    def at(self, call: Call, ids: Iterable[str]) -> list[Compile]:
        """The compiles that these ids stood for when a call ended."""
        end = call.start + call.seconds
        made = ([one for one in self._by_id.get(id_, ()) if one.start <= end] for id_ in ids)
        return [twins[-1] for twins in made if twins]


def charges(trace: Trace) -> Iterator[Charge]:
    stopped = [compiled for compiled in trace.compiles if compiled.limit]
    past_limit = {id(call) for one in stopped for call in past_the_limit(one, trace)}
    for rank, on_rank in grouped(trace.calls, lambda call: call.rank).items():
        memory = _Memory(one for one in trace.compiles if rank in (None, one.rank))
        for function, calls in grouped(on_rank, lambda call: call.function).items():
            named = Compile("", rank=rank, function=function)
            unserved = (one for one in calls if one.served_by in ("eager", "error"))
            ran_none = [one for one in unserved if id(one) not in past_limit]
            yield from _refused(named, calls, memory)
            yield from _ignored_hooks(named, calls, memory)
            yield from _eager(named, ran_none, memory)


def past_the_limit(stopped: Compile, trace: Trace) -> list[Call]:
    """The calls that the limit left to run eagerly, from the one that met it."""
    own = (call for call in trace.calls if call.rank in (None, stopped.rank))
    later = [call for call in own if call.start + call.seconds >= stopped.start]
    caller = next((call.function for call in later if stopped.id in call.compiles), None)
    eager = (call for call in later if call.served_by == "eager")
    # Behind a wrapper, other functions meet the same limit.
    met = f"{stopped.function}:{stopped.line}"
    return [call for call in eager if call.function == caller or call.context.get("frame") == met]


def _refused(named: Compile, calls: list[Call], memory: _Memory) -> Iterator[Charge]:
    """What changed in the calls that a stance kept from recompiling."""
    refused = (call for call in calls if call.failed_guards)
    for failed, alike in grouped(refused, lambda call: call.failed_guards).items():
        earlier = memory.at(alike[0], map(guards.compile_named, failed))
        attempt = Compile("", failed_guards=list(failed), context=alike[0].context)
        for twin in earlier[:1]:  # It knows the names of the frame's arguments.
            attempt.function, attempt.file, attempt.aliases = twin.function, twin.file, twin.aliases
        if recompile := nearest.nearest_recompile(
            attempt, {one.id: (one, None) for one in earlier}
        ):
            yield Charge(recompile.changes[0], named, 0, recompile=recompile, calls=alike)


def _ignored_hooks(named: Compile, calls: list[Call], memory: _Memory) -> Iterator[Charge]:
    if hooked := [call for call in calls if call.ignored_hooks]:
        used = memory.at(hooked[0], hooked[0].compiles)
        served = next((one for one in used if one.graph), named)
        sources = dict.fromkeys(source for call in hooked for source in call.ignored_hooks)
        first, *others = (names.of_source(source, served) for source in sources)
        change = Change(Cause.WRONG_HIT, first, aspect="hook", likewise=tuple(others))
        yield Charge(change, structs.replace(named, id=served.id), 0, calls=hooked)


def _eager(named: Compile, calls: list[Call], memory: _Memory) -> Iterator[Charge]:
    reasons: dict[int, Change] = {}
    lasting = Change(Cause.EAGER, named.function, aspect="earlier")
    for call in calls:
        reason = reasons[id(call)] = _reason(call, memory.at(call, call.compiles)) or lasting
        if reason.aspect != "stance":  # Dynamo remembers that it skipped a frame.
            lasting = reason
    eager = (call for call in calls if call.served_by == "eager")
    for reason, alike in grouped(eager, lambda call: reasons[id(call)]).items():
        caused = [one for call in alike for one in memory.at(call, call.compiles)]
        seconds = sum(call.seconds for call in alike) - sum(one.seconds for one in caused)
        change = replace(reason, subject=alike[0].context.get("wraps", named.function))
        place = structs.replace(named, id=caused[0].id) if caused else named
        yield Charge(change, place, max(seconds, 0), calls=alike)


def _reason(call: Call, caused: list[Compile]) -> Change | None:
    """Why a call ran no graph, as far as that call shows."""

    def because(aspect: str, detail: str | None = None) -> Change:
        return Change(Cause.EAGER, call.function, after=detail, aspect=aspect)

    if (stance := call.context.get("stance")) in _EAGER_STANCES and not caused:
        return because("stance", stance)
    for key in ("turned_off", "dispatch_mode"):
        if key in call.context and not caused:
            return because(key, call.context[key])
    if any(compiled.error and not compiled.abandoned for compiled in caused):
        return because("error")
    if breaks := [found for compiled in caused for found in compiled.breaks]:
        is_wrapper = "wraps" in call.context and all(names.library_of(one.file) for one in breaks)
        place = names.place(breaks[0].file, breaks[0].line, breaks[0].function)
        return because("wrapper" if is_wrapper else "broken", place)
    if "skipped" in call.context:
        return because(call.context["skipped"])
    if not caused:
        return None
    return because("empty_path" if caused[0].failed_guards else "no_operations")
