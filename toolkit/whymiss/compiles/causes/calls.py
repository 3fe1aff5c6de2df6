"""Charging the calls that no compile explains: those that ran eagerly, or ran a stale graph."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from whymiss.changes import Change
from whymiss.compiles import names
from whymiss.compiles.causes.charges import Charge
from whymiss.compiles.causes.recompiles import nearest
from whymiss.compiles.model import Call, Compile, Trace
from whymiss.findings import Cause, grouped

_EAGER_STANCES = ("force_eager", "eager_on_recompile", "eager_then_compile")


def charges(trace: Trace) -> Iterator[Charge]:
    by_id = {compiled.id: compiled for compiled in trace.compiles}
    yield from _refused(trace.calls, by_id)
    yield from _ignored_hooks(trace.calls, by_id)
    stopped = [compiled for compiled in trace.compiles if compiled.limit]
    past_limit = {id(call) for one in stopped for call in past_the_limit(one, trace)}
    eager = [one for one in trace.calls if one.served_by == "eager" and id(one) not in past_limit]
    for function, calls in grouped(eager, lambda call: call.function).items():
        yield from _eager(function, calls, by_id)


def past_the_limit(stopped: Compile, trace: Trace) -> list[Call]:
    """The calls that the limit left to run eagerly, from the one that met it."""
    later = [call for call in trace.calls if call.start + call.seconds >= stopped.start]
    caller = next((call.function for call in later if stopped.id in call.compiles), None)
    eager = (call for call in later if call.served_by == "eager")
    # Behind a wrapper, other functions meet the same limit.
    met = f"{stopped.function}:{stopped.line}"
    return [call for call in eager if call.function == caller or call.context.get("frame") == met]


def _refused(calls: Sequence[Call], by_id: dict[str, Compile]) -> Iterator[Charge]:
    """What changed in the calls that a stance kept from recompiling."""
    earlier = {compile_id: (compiled, None) for compile_id, compiled in by_id.items()}
    refused = (call for call in calls if call.failed_guards)
    for (function, failed), alike in grouped(refused, _function_and_guards).items():
        attempt = Compile("", function=function, failed_guards=list(failed))
        attempt.context = alike[0].context
        if twin := by_id.get(failed[0].partition(":")[0]):  # It knows the arguments' names.
            attempt.function, attempt.file, attempt.aliases = twin.function, twin.file, twin.aliases
        if recompile := nearest.nearest_recompile(attempt, earlier):
            named = Compile("", function=function)
            yield Charge(recompile.changes[0], named, 0, None, recompile, calls=alike)


def _function_and_guards(call: Call) -> tuple[str, tuple[str, ...]]:
    return call.function, call.failed_guards


def _ignored_hooks(calls: Sequence[Call], by_id: dict[str, Compile]) -> Iterator[Charge]:
    hooked = (call for call in calls if call.ignored_hooks)
    for function, alike in grouped(hooked, lambda call: call.function).items():
        served = by_id.get(next(iter(alike[0].compiles), ""), Compile(""))
        sources = dict.fromkeys(source for call in alike for source in call.ignored_hooks)
        first, *others = (names.of_source(source, served) for source in sources)
        change = Change(Cause.WRONG_HIT, first, aspect="hook", likewise=tuple(others))
        yield Charge(change, Compile(served.id, function=function), 0, calls=alike)


def _eager(function: str, calls: list[Call], by_id: dict[str, Compile]) -> Iterator[Charge]:
    reasons: dict[int, Change] = {}
    lasting = Change(Cause.EAGER, function, aspect="earlier")
    for call in calls:
        caused = [by_id[one] for one in call.compiles if one in by_id]
        reason = _reason(call, caused) or lasting
        reasons[id(call)] = reason
        if reason.aspect != "stance":  # Dynamo remembers that it skipped a frame.
            lasting = reason
    for reason, alike in grouped(calls, lambda call: reasons[id(call)]).items():
        caused = [by_id[one] for call in alike for one in call.compiles if one in by_id]
        seconds = sum(call.seconds for call in alike) - sum(one.seconds for one in caused)
        subject = alike[0].context.get("wraps", function)
        compiled = Compile(caused[0].id if caused else "", function=function)
        yield Charge(replace(reason, subject=subject), compiled, max(seconds, 0), calls=alike)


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
    return because("no_operations") if caused else None
