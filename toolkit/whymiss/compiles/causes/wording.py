"""Turn attributed compiles into findings: one for each cause and subject, with its evidence."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from whymiss import prose, sensitive
from whymiss.changes import Aspect
from whymiss.compiles import graphs, names
from whymiss.compiles.causes import cache_keys, phrases, rules
from whymiss.compiles.causes.attribution import Attribution
from whymiss.compiles.causes.differences import TENSOR_CAUSES
from whymiss.compiles.causes.recompiles import is_part_of
from whymiss.compiles.causes.rules.base import Explanation, MissGroup
from whymiss.compiles.explorer.source_map import SourceMap
from whymiss.compiles.fixes import CompileFix
from whymiss.compiles.model import Compile, Trace
from whymiss.compiles.read import torch_messages
from whymiss.findings import (
    FAILED_GUARD,
    SOURCE_LINE,
    Cause,
    Finding,
    grouped,
    on_slowest_rank,
    ranked,
)
from whymiss.sensitive import fill

_MOST_EXPLANATIONS = 3
# All breaks of one of these kinds are one finding, wherever they occur.
_INTENDED_BREAKS = (Aspect.OPTIMIZER, Aspect.DDP)


def findings(attributions: Iterable[Attribution], trace: Trace) -> list[Finding]:
    return ranked(_build_finding(alike, trace) for alike in _split_into_findings(attributions))


def unwatched(trace: Trace) -> list[Finding]:
    """Make a finding of what a recording could not check, so that no gate passes it."""
    summary = " ".join(trace.unwatched)
    return [Finding(cause=Cause.UNKNOWN, subject="not watched", summary=summary)] if summary else []


def fixes(attributions: Iterable[Attribution], trace: Trace) -> list[CompileFix]:
    """List the fixes that are worth a trial, those for the costliest findings first."""
    by_finding = sorted(_split_into_findings(attributions), key=_cost, reverse=True)
    explained = (pair for alike in by_finding for pair in _explain_groups(alike, trace))
    return list(dict.fromkeys(fix for _, explanation in explained for fix in explanation.fixes))


def _split_into_findings(attributions: Iterable[Attribution]) -> Iterator[list[Attribution]]:
    """Yield the attributions that belong to each finding."""
    for alike in grouped(attributions, _finding_key).values():
        change = alike[0].change
        is_argument = change.cause in (*TENSOR_CAUSES, Cause.VALUE) and "." not in change.subject
        # A method counts as another function in each class, unless the class is what changed.
        is_split = is_argument and change.subject != "self"
        yield from _split_by_function(alike) if is_split else [alike]


def _split_by_function(attributions: list[Attribution]) -> Iterable[list[Attribution]]:
    """Keep apart different functions' arguments of one name, unless they first changed alike."""
    first_changes: dict[tuple[str, str], tuple[Any, Any]] = {}
    first_change_by_id: dict[int, tuple[Any, Any]] = {}
    for attribution in attributions:
        if not attribution.is_consequence:  # A consequence shares its cause's `Change` object.
            change, compiled = attribution.change, attribution.compiled
            function = names.whole_function_name(compiled), names.module_class(compiled)
            first_change_by_id[id(change)] = first_changes.setdefault(
                function, (change.before, change.after)
            )
    first = next(iter(first_changes.values()), None)
    return grouped(attributions, lambda one: first_change_by_id.get(id(one.change), first)).values()


def _finding_key(attribution: Attribution) -> tuple[Cause, Aspect | str | None]:
    change = attribution.change
    # A cache that was lost is one event, however many keys it held.
    if change.cause == Cause.ABSENT or change.aspect in _INTENDED_BREAKS:
        return change.cause, change.aspect
    return change.cause, names.across_layers(change.subject)


def _build_finding(attributions: list[Attribution], trace: Trace) -> Finding:
    explained = _explain_groups(attributions, trace)[:_MOST_EXPLANATIONS]
    group, change = explained[0][0], explained[0][0].change
    values = phrases.list_values([one.change for one in group.attributions])
    last = values[-1] if change.after and len(values) > 2 else change.after
    faults = [explanation for _, explanation in explained if not explanation.is_expected]
    advice = dict.fromkeys(one.advice for one in faults or [explained[0][1]] if one.advice)
    summaries = [_summarize(*pair, is_first=pair is explained[0]) for pair in explained]
    shown = [one for each, _ in explained for one in each.attributions]
    return Finding(
        cause=change.cause,
        subject=phrases.describe_subject(change),
        summary=sensitive.joined(" ", summaries),
        advice=sensitive.joined(" ", advice),
        before=_parse_literal(phrases.hide_credential(change, change.before)),
        after=_parse_literal(phrases.hide_credential(change, last)),
        cost=_cost(attributions),
        where=tuple(dict.fromkeys(one.compiled.id for one in attributions if one.compiled.id)),
        evidence=_collect_evidence(group, shown),
        expected=not faults,
    )


def _explain_groups(
    attributions: list[Attribution], trace: Trace
) -> list[tuple[MissGroup, Explanation]]:
    """Explain each way in which a subject changed, such as in value and in type. Faults first."""
    direct = [one for one in attributions if not one.is_consequence] or attributions
    consequences = [one for one in attributions if one.is_consequence]
    by_kind = grouped(_without_repeated_fills(direct), _group_key).values()
    groups = [MissGroup(alike, consequences, trace) for alike in by_kind]
    explained = [(group, _explain(group)) for group in groups]
    return sorted(explained, key=lambda each: each[1].is_expected)


def _without_repeated_fills(attributions: list[Attribution]) -> Iterator[Attribution]:
    """Count a first filling as any other change if the subject went on changing in that way."""
    aspects = {one.change.aspect for one in attributions}
    for one in attributions:
        filled = one.recompile if one.change.aspect == Aspect.FILLED else None
        is_repeated = filled and filled.guard_change.aspect in aspects
        yield replace(one, change=filled.guard_change) if filled and is_repeated else one


def _explain(group: MissGroup) -> Explanation:
    explanation = rules.apply_rules(group)
    if not all(one.is_in_baseline for one in group.attributions):
        return explanation
    remark = sensitive.joined(
        " ", filter(None, [explanation.remark, "The earlier run had this too."])
    )
    return replace(explanation, remark=remark, is_expected=True)


def _group_key(attribution: Attribution) -> tuple[Aspect | None, int | None, bool]:
    # A graph break gets one explanation, whether or not each frame that met it could resume.
    aspect = None if attribution.graph_break else attribution.change.aspect
    return aspect, attribution.change.dim, bool(attribution.calls)


def _cost(attributions: list[Attribution]) -> float:
    slowest = on_slowest_rank(attributions, lambda one: one.compiled.rank, lambda one: one.seconds)
    return sum((one.seconds for one in slowest), 0.0)


def _summarize(group: MissGroup, explanation: Explanation, is_first: bool) -> str:
    summary = explanation.summary
    if not summary:
        clause = explanation.clause or group.clause
        # Names keep their case, even at the start of a sentence.
        if not clause.startswith((group.subject or "?", "torch", "inference_mode")):
            clause = sensitive.derived(lambda text: text[0].upper() + text[1:], clause)
        link = "which may be why" if group.change.is_uncertain else "so"
        summary = fill("{}, {} {}.", clause, link, _describe_outcome(group))
    summary = sensitive.joined(" ", filter(None, [summary, explanation.remark]))
    if not explanation.is_expected:
        return summary
    return "Expected: " + summary if is_first else summary + " That one is expected."


def _describe_outcome(group: MissGroup) -> str:
    function, times = group.function, group.times
    if calls := group.calls:
        outcome = "raised" if calls[0].served_by == "error" else "ran eagerly"
        why = f"under the stance {calls[0].context.get('stance', 'in force')}"
        if "artifact" in calls[0].context:
            why = "as the guards of its AOT artifact refused"
        return f"{prose.count(len(calls), 'call')} of {function} {outcome} {why}"
    if group.first.compiled.error.startswith("RecompileError"):
        return f"{function} raised, as error_on_recompile forbids compiling again"
    if group.first.recompile or group.first.compiled.capture:
        return f"{function} compiled " + ("again" if times == 1 else f"{times} more times")
    cache = "the AOTAutograd cache" if group.first.compiled.fx_cache == "hit" else "the disk cache"
    return f"{function} missed {cache}" + (f" {times} times" if times > 1 else "")


def _parse_literal(text: str | None) -> Any:
    """Parse `2` as an int and `(4, 8)` as a tuple, so that code can compare them."""
    try:
        value = ast.literal_eval(text) if text and len(text) < 200 else text
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    parts = value if isinstance(value, tuple) else (value,)
    return value if all(isinstance(part, int | float | str) for part in parts) else text


def _collect_evidence(group: MissGroup, attributions: Sequence[Attribution]) -> dict[str, str]:
    """Collect labelled excerpts for a finding's first group. `attributions` spans all groups."""
    attribution, trace = group.first, group.trace
    compiled, baseline = attribution.compiled, attribution.baseline
    changed = [one for one in attributions[:100] if one.is_change and one.compiled.id]
    changed.sort(key=lambda one: one.compiled.start)
    each = [f"{one.compiled.id}: " + phrases.describe_changes([one.change]) for one in changed]
    label = "" if attribution.calls and not compiled.limit else _label_compile(compiled, trace)
    evidence = {
        "compile": label if label != compiled.id else "",
        "compared with": _label_compile(baseline, trace) if baseline else "",
        "each compile": "\n".join(each) if len(each) > 1 else "",
        "inputs": "\n".join(attribution.change.other_subjects),
        "changed key components": cache_keys.describe_components(list(attribution.components)),
    }
    if attribution.change.cause == Cause.ABSENT:
        evidence["keys"] = "\n".join(
            dict.fromkeys(one.change.subject for one in attributions[:100])
        )
    if attribution.recompile and not attribution.graph_break:
        evidence |= _recompile_evidence(group)
    if baseline and baseline.graph and compiled.graph:
        evidence["graph diff"] = graphs.diff(baseline, compiled)
    if attribution.graph_break:
        evidence[SOURCE_LINE] = torch_messages.last_line_of_code(attribution.graph_break.message)
        evidence["Dynamo's message"] = attribution.graph_break.message
    if attribution.change.cause in (Cause.COMPILE_ERROR, Cause.LOAD_FAILURE):
        evidence["error"] = compiled.error or compiled.lookups[-1].detail
    return {label: text for label, text in evidence.items() if text}


def _recompile_evidence(group: MissGroup) -> dict[str, str]:
    recompile, specialization = group.first.recompile, group.specialization
    assert recompile
    logged = recompile.failure
    if group.first.compiled.limit:
        return {FAILED_GUARD: names.plain(logged.guard), SOURCE_LINE: logged.source_line}
    failure = group.failure or logged
    others = [one for one in recompile.all_changes if not is_part_of(one, group.change)]
    line = _first_use(group) or group.source_line or failure.source_line
    if specialization and specialization.code:
        place = names.place(specialization.file, specialization.line, specialization.function)
        line = f"{specialization.code}  # {place}"
    guard = names.plain(failure.guard)
    return {
        FAILED_GUARD: guard,
        "guard that torch logged": logged.guard if logged.guard != guard else "",
        SOURCE_LINE: line,
        "torch's hint": failure.hint,
        "also changed": "\n".join(phrases.describe_changes([other]) for other in others[:20]),
    }


def _first_use(group: MissGroup) -> str:
    """Quote the line of the model's own code that first operates on a tensor that changed."""
    compiled = group.first.compiled
    if group.change.cause not in TENSOR_CAUSES or not compiled.profile:
        return ""
    source = SourceMap(compiled)
    for tensor, at in source.first_uses.items():
        code, frame = source.text.get(source.place(at), "").strip(), source.frames[at]
        if code and names.source_name(tensor, compiled) == group.change.subject:
            return f"{code}  # {PurePath(frame.file).name}:{frame.line} in {frame.function}"
    return ""


def _label_compile(compiled: Compile, trace: Trace) -> str:
    """Return a compile's id, with whatever tells it from others of the same id."""
    same_id = [one for one in trace.compiles if one.id == compiled.id]
    position = next((n for n, one in enumerate(same_id, 1) if one is compiled), None)
    if position is None:
        return f"{compiled.id} of the earlier run"
    if compiled.rank is not None:
        return f"{compiled.id} on rank {compiled.rank}"
    uses = len(same_id)
    return f"{compiled.id}, use {position} of {uses} of that id" if uses > 1 else compiled.id
