"""Putting charges into words: one finding for each cause and subject."""

import ast
from collections import Counter
from collections.abc import Iterable
from typing import Any

from whymiss import credentials, prose, quotes
from whymiss.changes import Change
from whymiss.compiles import graphs, names
from whymiss.compiles.causes import advice, key_components
from whymiss.compiles.causes.diagnosis import Charge
from whymiss.compiles.causes.differences import TENSOR_CAUSES
from whymiss.compiles.model import Call, Compile, Trace
from whymiss.findings import Cause, Finding, grouped, on_slowest_rank, ranked
from whymiss.quotes import Quote, say

_NOUNS = {
    "length": "the length of {}",
    "type": "the type of {}",
    "keys": "the keys of {}, or their order,",
    "preset": "torch.compile's {}",
    "backend": "the {} given to torch.compile",
}
_SENTENCES = {
    (Cause.VALUE, "object"): "{subject} is a different object",
    (Cause.VALUE, "aliasing"): "{subject} are the same tensor in one call and not in another",
    (Cause.SHAPE, "size_one"): (
        "{subject} has a dimension of size 0 or 1{shape}, and a dynamic graph covers sizes from 2"
    ),
    (Cause.SHAPE, "range"): (
        "the shape of {subject}{shape_aside} is outside what its dynamic graph covers"
    ),
    (Cause.VERSION, "build"): "torch is another build of the same version",
    (Cause.GRAPH, "edited"): "the code that {subject} runs was edited",
    (Cause.GRAPH, ""): "the traced graph of {subject} changed, and no input, mode or setting did",
    (Cause.GUARD_MISS, ""): "the key matched, but its entry is for other sizes{sizes}",
    (Cause.ABSENT, ""): "the key is the same as before, but no entry was there",
    (Cause.ABSENT, "never_saved"): "the earlier run had caching off and saved nothing",
    (Cause.ABSENT, "no_backward"): (
        "the key is the same as before, but the entry is saved only once backward has run"
    ),
    (Cause.NEEDLESS_KEY, ""): "the graph is the same, but its inputs were renamed ({renamed})",
    (Cause.UNKNOWN, ""): "something changed that the records do not name",
}


def findings(charges: Iterable[Charge], trace: Trace) -> list[Finding]:
    return ranked(_finding(group, trace) for group in grouped(charges, _topic).values())


def _topic(charge: Charge) -> tuple[Cause, str]:
    change = charge.change
    # A cache that was lost is one event, however many keys it held.
    return change.cause, change.aspect if change.cause == Cause.ABSENT else change.subject


def _finding(group: list[Charge], trace: Trace) -> Finding:
    direct = [charge for charge in group if not charge.is_consequence] or group
    first, change = direct[0], direct[0].change
    # One name can change in several ways, such as value and type. The first way tells the story.
    alike = [charge.change for charge in direct if charge.change.aspect == change.aspect]
    values = list(dict.fromkeys(value for one in alike for value in _values(one)))
    eager_calls = _eager_calls(first.compiled, trace) if first.compiled.limit else []
    last = values[-1] if change.after and len(values) > 2 else change.after
    slowest = on_slowest_rank(group, lambda one: one.compiled.rank, lambda one: one.seconds)
    return Finding(
        cause=change.cause,
        subject=_subject(change),
        summary=_summary(direct, group, values, eager_calls, trace.live),
        advice=advice.advise(direct, trace),
        before=_literal(_without_credential(change, change.before)),
        after=_literal(_without_credential(change, last)),
        cost=sum((one.seconds for one in slowest), 0.0) + sum(call.seconds for call in eager_calls),
        where=tuple(dict.fromkeys(charge.compiled.id for charge in group)),
        evidence=_evidence(direct, trace),
    )


def _subject(change: Change) -> str:
    """What changed. torch's reason for a bypass may quote anything, and a name may hold keys."""
    if change.cause == Cause.UNCACHED and change.aspect != "off":
        return Quote(change.subject)
    return quotes.expression(change.subject)


def _shown(change: Change, value: str) -> str:
    """One of a change's values, for a sentence. Shapes, dtypes, modes and lengths are public."""
    text = prose.shorten(_without_credential(change, value), 60)
    if change.cause in (*TENSOR_CAUSES, Cause.GLOBAL_STATE) or change.aspect in ("length", "type"):
        return text
    return quotes.value(text, numbers_are_public=change.cause != Cause.VALUE)


def _without_credential(change: Change, value: str | None) -> Any:
    """A value, hidden if it is a string and its name is that of a credential."""
    is_string = value is not None and value.startswith(("'", '"'))
    return credentials.hidden(value, change.subject) if is_string else value


def _values(change: Change) -> list[str]:
    return [value for value in (change.before, change.after) if value is not None]


def _summary(
    direct: list[Charge], group: list[Charge], values: list[str], eager: list[Call], live: bool
) -> str:
    first, change = direct[0], direct[0].change
    functions = dict.fromkeys(names.of_whole_function(charge.compiled) for charge in direct)
    function = prose.listing(functions, most=3) or "a function"
    match change.cause:
        case Cause.FIRST_COMPILE:
            return _first_compile(function, direct)
        case Cause.COMPILE_ERROR:
            kind = first.compiled.error.partition(":")[0]
            return f"Compiling {function} failed with {kind}."
        case Cause.GRAPH_BREAK:
            return _graph_break(first, group)
        case Cause.RECOMPILE_LIMIT:
            why = ""
            if first.recompile:
                why = say(" as {} kept changing", _subject(first.recompile.change))
            then = f"{prose.count(len(eager), 'call')} then ran" if live else "new cases then ran"
            return say("{} reached {}{}, and {} eagerly.", function, change.after, why, then)
        case Cause.UNCACHED:
            return _uncached(change, function)
    clause = _what_changed(change, values)
    nearest = names.of_whole_function(first.baseline or first.compiled)
    if change.cause == Cause.GRAPH and nearest != change.subject:
        clause = f"the graph of {change.subject} is nearly that of {nearest}, but not the same"
    # Names keep their case, even at the start of a sentence.
    if not clause.startswith(change.subject or "?"):
        clause = quotes.derived(lambda text: text[0].upper() + text[1:], clause)
    link = "which may be why" if change.is_suspect else "so"
    return clause + f", {link} {function} {_outcome(direct)}."


def _what_changed(change: Change, values: list[str]) -> str:
    if change.aspect == "made":
        when = "before, and is not now" if change.before == "True" else "now, and was not before"
        tensor = quotes.expression(change.likewise[0])
        return say("the tensor {} was made or used under inference_mode {}", tensor, when)
    if change.aspect == "partly":
        sentence = "inference_mode covered both the making and the use of {} in only one call"
        return say(sentence, quotes.expression(change.likewise[0]))
    if sentence := _SENTENCES.get((change.cause, change.aspect), ""):
        before, after = quotes.expression(str(change.before)), quotes.expression(str(change.after))
        return say(
            sentence,
            subject=_subject(change),
            shape=f", {change.after}" if change.after else "",
            shape_aside=f", {change.after}," if change.after else "",
            sizes=Quote(f" ({change.before}; now {change.after})", "") if change.after else "",
            renamed=say("{} to {}", before, after),
        )
    shown = [_shown(change, value) for value in values]
    if len(shown) > 2:
        verb = say("took {} values ({})", len(shown), prose.listing(shown, most=10))
    elif change.before and change.after:
        verb = say("changed from {} to {}", shown[0], shown[-1])
    elif change.before:
        verb = "is no longer " + shown[0]
    else:
        verb = "changed to " + shown[0] if shown else "changed"
    others = f", as did {prose.count(len(change.likewise), 'other input')}"
    return say("{} {}{}", _noun(change), verb, others if change.likewise else "")


def _noun(change: Change) -> str:
    subject = _subject(change)
    if change.aspect == "rank" and (change.before or "").isdecimal():  # A log gives no shapes.
        return "the number of dimensions of " + subject
    if change.aspect in _NOUNS:
        return say(_NOUNS[change.aspect], subject)
    if change.aspect.startswith("dim "):
        return f"{change.aspect} of the {change.cause} of " + subject
    if change.cause in TENSOR_CAUSES:
        return f"the {change.cause} of " + subject
    kind = {Cause.GLOBAL_STATE: "the mode ", Cause.SETTING: "the setting "}.get(change.cause, "")
    return kind + subject


def _outcome(direct: list[Charge]) -> str:
    times = max(Counter(charge.compiled.rank for charge in direct).values())
    if direct[0].recompile:
        return "compiled again" if times == 1 else f"compiled {times} more times"
    compiled = direct[0].compiled
    cache = "the AOTAutograd cache" if compiled.fx_cache == "hit" else "the disk cache"
    return f"missed {cache}" + (f" {times} times" if times > 1 else "")


def _first_compile(function: str, direct: list[Charge]) -> str:
    times = max(Counter(charge.compiled.rank for charge in direct).values())
    count = f" {times} times" if times > 1 else ""
    if direct[0].compiled.lookups:
        return f"{function} missed the disk cache{count}, with no earlier compile to compare with."
    return f"{function} compiled from nothing{count}, with a backend that keeps nothing on disk."


def _graph_break(first: Charge, group: list[Charge]) -> str:
    assert first.graph_break
    function, reason = names.of_whole_function(first.compiled), Quote(first.graph_break.reason)
    if first.change.aspect == "abandoned":
        return say(
            "Dynamo cannot resume after this line ({}), so all of {} runs eagerly.",
            reason,
            function,
        )
    pieces = len({charge.compiled.id for charge in group if charge.is_consequence})
    more = f", which took {prose.count(pieces, 'more compile')}" if pieces else ""
    return say("Dynamo split {} at this line ({}){}.", function, reason, more)


def _uncached(change: Change, function: str) -> str:
    if change.aspect == "off":
        return f"The disk caches are off, so {function} will compile again in every process."
    cache = "The AOTAutograd cache" if change.aspect == "aot_bypass" else "The disk cache"
    return f"{cache} was bypassed for {function}: nothing was stored, so the next run will pay too."


def _eager_calls(stopped: Compile, trace: Trace) -> list[Call]:
    """The calls that the limit left to run eagerly, from the one that met it."""
    later = [call for call in trace.calls if call.start + call.seconds >= stopped.start]
    caller = next((call.function for call in later if stopped.id in call.compiles), None)
    return [call for call in later if call.function == caller and call.served_by == "eager"]


def _evidence(direct: list[Charge], trace: Trace) -> dict[str, str]:
    charge = direct[0]
    changed = [one for one in direct[:100] if one.recompile or one.baseline]
    each = [
        f"{one.compiled.id}: " + _what_changed(one.change, _values(one.change)) for one in changed
    ]
    compiled, baseline, recompile = charge.compiled, charge.baseline, charge.recompile
    evidence = {
        "compile": _label(compiled, trace) if _label(compiled, trace) != compiled.id else "",
        "compared with": _label(baseline, trace) if baseline else "",
        "each compile": "\n".join(each) if len(each) > 1 and not charge.compiled.limit else "",
        "inputs": "\n".join(charge.change.likewise),
        "changed key components": key_components.describe(list(charge.components)),
    }
    if charge.change.cause == Cause.ABSENT:
        evidence["keys"] = "\n".join(dict.fromkeys(one.change.subject for one in direct[:100]))
    if recompile:
        evidence["failed guard"] = recompile.failure.guard
        evidence["source line"] = recompile.failure.source_line or _first_use(charge)
        evidence["also changed"] = "\n".join(
            _what_changed(other, _values(other)) for other in recompile.besides[:20]
        )
    if baseline and baseline.graph and compiled.graph:
        evidence["graph diff"] = graphs.diff(baseline, compiled)
    if charge.graph_break:
        evidence["Dynamo's message"] = charge.graph_break.message
    if charge.change.cause == Cause.COMPILE_ERROR:
        evidence["error"] = compiled.error
    return {label: text for label, text in evidence.items() if text}


def _first_use(charge: Charge) -> str:
    """The line on which a tensor was first used. A failure lacks it, but the guard notes it."""
    for line in charge.compiled.guards.splitlines():
        guard, _, comment = line.partition("  # ")
        source = guard.partition("check_tensor(")[2].partition(",")[0]
        if source and names.of_source(source, charge.compiled) == charge.change.subject:
            return comment
    return ""


def _label(compiled: Compile, trace: Trace) -> str:
    """An id, with what tells it from others of the same id."""
    twins = [one for one in trace.compiles if one.id == compiled.id]
    position = next((n for n, one in enumerate(twins, 1) if one is compiled), None)
    if position is None:
        return f"{compiled.id} of the earlier run"
    if compiled.rank is not None:
        return f"{compiled.id} on rank {compiled.rank}"
    return f"{compiled.id}, use {position} of {len(twins)} of that id" if twins[1:] else compiled.id


def _literal(text: str | None) -> Any:
    """`2` as an int and `(4, 8)` as a tuple, so that code can compare them."""
    try:
        value = ast.literal_eval(text) if text and len(text) < 200 else text
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    parts = value if isinstance(value, tuple) else (value,)
    return value if all(isinstance(part, int | float | str) for part in parts) else text
