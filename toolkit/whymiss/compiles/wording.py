"""Putting charges into words: one finding for each cause and subject."""

import ast
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from whymiss import prose
from whymiss.compiles import advice, graphs, keys, names
from whymiss.compiles.changes import TENSOR_CAUSES, Change
from whymiss.compiles.diagnosis import Charge
from whymiss.compiles.model import Call, Compile, Trace
from whymiss.findings import Cause, Finding, ranked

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
    (
        Cause.SHAPE,
        "range",
    ): "the shape of {subject}{shape} is outside what its dynamic graph covers",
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
    groups: dict[tuple[Cause, str], list[Charge]] = {}
    for charge in charges:
        change = charge.change
        # A cache that was lost is one event, however many keys it held.
        topic = change.aspect if change.cause == Cause.ABSENT else change.subject
        groups.setdefault((change.cause, topic), []).append(charge)
    return ranked(_finding(group, trace) for group in groups.values())


def _finding(group: list[Charge], trace: Trace) -> Finding:
    direct = [charge for charge in group if not charge.is_consequence] or group
    first, change = direct[0], direct[0].change
    # One name can change in several ways, such as value and type. The first way tells the story.
    alike = [charge.change for charge in direct if charge.change.aspect == change.aspect]
    values = list(dict.fromkeys(value for one in alike for value in _values(one)))
    eager_calls = _eager_calls(first.compiled, trace) if first.compiled.limit else []
    return Finding(
        cause=change.cause,
        subject=change.subject,
        summary=_summary(direct, group, values, eager_calls, trace.live),
        advice=advice.on(direct, trace),
        before=_literal(change.before),
        after=_literal(values[-1] if change.after and len(values) > 2 else change.after),
        cost=_slowest_rank(group) + sum(call.seconds for call in eager_calls),
        where=tuple(dict.fromkeys(charge.compiled.id for charge in group)),
        evidence=_evidence(direct, trace),
    )


def _slowest_rank(group: list[Charge]) -> float:
    """Ranks compile in parallel, so their times do not add up."""
    by_rank: defaultdict[int | None, float] = defaultdict(float)
    for charge in group:
        by_rank[charge.compiled.rank] += charge.seconds
    return max(by_rank.values())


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
            why = f" as {first.recompile.change.subject} kept changing" if first.recompile else ""
            then = f"{prose.count(len(eager), 'call')} then ran" if live else "new cases then ran"
            return f"{function} reached {change.after}{why}, and {then} eagerly."
        case Cause.UNCACHED:
            return _uncached(change, function)
    clause = _what_changed(change, values)
    nearest = names.of_whole_function(first.baseline or first.compiled)
    if change.cause == Cause.GRAPH and nearest != change.subject:
        clause = f"the graph of {change.subject} is nearly that of {nearest}, but not the same"
    # Names keep their case, even at the start of a sentence.
    opening = clause if clause.startswith(change.subject or "?") else clause[0].upper() + clause[1:]
    link = "which may be why" if change.is_suspect else "so"
    return f"{opening}, {link} {function} {_outcome(direct)}."


def _what_changed(change: Change, values: list[str]) -> str:
    if change.aspect == "made":
        when = "before, and is not now" if change.before == "True" else "now, and was not before"
        return f"the tensor {change.likewise[0]} was made or used under inference_mode {when}"
    if change.aspect == "partly":
        tensor = change.likewise[0]
        return f"inference_mode covered both the making and the use of {tensor} in only one call"
    if sentence := _SENTENCES.get((change.cause, change.aspect)):
        return sentence.format(
            subject=change.subject,
            shape=f", {change.after}" * bool(change.after) + "," * (change.aspect == "range"),
            sizes=f" ({change.before}; now {change.after})" if change.after else "",
            renamed=f"{change.before} to {change.after}",
        )
    shown = [prose.shorten(value, 60) for value in values]
    if len(shown) > 2:
        verb = f"took {len(shown)} values ({prose.listing(shown, most=10)})"
    elif change.before and change.after:
        verb = f"changed from {shown[0]} to {shown[-1]}"
    elif change.before:
        verb = f"is no longer {shown[0]}"
    else:
        verb = f"changed to {shown[0]}" if shown else "changed"
    others = f", as did {prose.count(len(change.likewise), 'other input')}"
    return f"{_noun(change)} {verb}{others if change.likewise else ''}"


def _noun(change: Change) -> str:
    if change.aspect == "rank" and (change.before or "").isdecimal():  # A log gives no shapes.
        return f"the number of dimensions of {change.subject}"
    if change.aspect in _NOUNS:
        return _NOUNS[change.aspect].format(change.subject)
    if change.aspect.startswith("dim "):
        return f"{change.aspect} of the {change.cause} of {change.subject}"
    if change.cause in TENSOR_CAUSES:
        return f"the {change.cause} of {change.subject}"
    kind = {Cause.GLOBAL_STATE: "the mode ", Cause.SETTING: "the setting "}.get(change.cause, "")
    return kind + change.subject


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
    function, reason = names.of_whole_function(first.compiled), first.graph_break.reason
    if first.change.aspect == "abandoned":
        return (
            f"Dynamo cannot resume after this line ({reason}), so all of {function} runs eagerly."
        )
    pieces = len({charge.compiled.id for charge in group if charge.is_consequence})
    more = f", which took {prose.count(pieces, 'more compile')}" if pieces else ""
    return f"Dynamo split {function} at this line ({reason}){more}."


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
        f"{one.compiled.id}: {_what_changed(one.change, _values(one.change))}" for one in changed
    ]
    compiled, baseline, recompile = charge.compiled, charge.baseline, charge.recompile
    evidence = {
        "compile": _label(compiled, trace) if _label(compiled, trace) != compiled.id else "",
        "compared with": _label(baseline, trace) if baseline else "",
        "each compile": "\n".join(each) if len(each) > 1 and not charge.compiled.limit else "",
        "inputs": "\n".join(charge.change.likewise),
        "changed key components": keys.describe(list(charge.components)),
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
    """A tensor's failure comes with no line, but its guard notes where it was first used."""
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
