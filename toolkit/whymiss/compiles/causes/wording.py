"""Putting charges into words: one finding for each cause and subject."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any

from whymiss import prose, quotes
from whymiss.compiles import names
from whymiss.compiles.causes import cases, clauses, evidence
from whymiss.compiles.causes.cases.story import Account, Story
from whymiss.compiles.causes.charges import Charge
from whymiss.compiles.causes.differences import TENSOR_CAUSES
from whymiss.compiles.fixes import CompileFix
from whymiss.compiles.model import Trace
from whymiss.findings import Cause, Finding, grouped, on_slowest_rank, ranked
from whymiss.quotes import say

_MOST_STORIES = 3
# These are one finding, wherever they occur.
_OWN_BREAKS = ("optimizer", "ddp")


def findings(charges: Iterable[Charge], trace: Trace) -> list[Finding]:
    return ranked(_finding(group, trace) for group in _groups(charges))


def fixes(charges: Iterable[Charge], trace: Trace) -> list[CompileFix]:
    """The fixes that are worth a trial, those for the costliest findings first."""
    groups = sorted(_groups(charges), key=_cost, reverse=True)
    told = (account for group in groups for _, account in _stories(group, trace))
    return list(dict.fromkeys(fix for account in told for fix in account.fixes))


def _groups(charges: Iterable[Charge]) -> Iterator[list[Charge]]:
    """The charges of each finding."""
    for group in grouped(charges, _topic).values():
        change = group[0].change
        is_argument = change.cause in (*TENSOR_CAUSES, Cause.VALUE) and "." not in change.subject
        yield from _by_function(group) if is_argument else [group]


def _by_function(group: list[Charge]) -> Iterable[list[Charge]]:
    """Many functions have an `x`. Theirs are one finding only if they first changed alike."""
    openings: dict[tuple[str, str], tuple[Any, Any]] = {}
    opening_of: dict[int, tuple[Any, Any]] = {}
    for charge in group:
        if not charge.is_consequence:  # One that follows shares the `Change` of its cause.
            change, compiled = charge.change, charge.compiled
            function = names.of_whole_function(compiled), names.module_class(compiled)
            opening_of[id(change)] = openings.setdefault(function, (change.before, change.after))
    first = next(iter(openings.values()), None)
    return grouped(group, lambda charge: opening_of.get(id(charge.change), first)).values()


def _topic(charge: Charge) -> tuple[Cause, str]:
    change = charge.change
    # A cache that was lost is one event, however many keys it held.
    if change.cause == Cause.ABSENT or change.aspect in _OWN_BREAKS:
        return change.cause, change.aspect
    return change.cause, names.across_layers(change.subject)


def _finding(group: list[Charge], trace: Trace) -> Finding:
    told = list(_stories(group, trace))[:_MOST_STORIES]
    story, change = told[0][0], told[0][0].change
    values = clauses.values([charge.change for charge in story.charges])
    last = values[-1] if change.after and len(values) > 2 else change.after
    faults = [account for _, account in told if not account.is_expected]
    advice = dict.fromkeys(one.advice for one in faults or [told[0][1]] if one.advice)
    return Finding(
        cause=change.cause,
        subject=clauses.subject(change),
        summary=quotes.joined(" ", [_summary(*each, leads=each is told[0]) for each in told]),
        advice=quotes.joined(" ", advice),
        before=_literal(clauses.without_credential(change, change.before)),
        after=_literal(clauses.without_credential(change, last)),
        cost=_cost(group),
        where=tuple(dict.fromkeys(one.compiled.id for one in group if one.compiled.id)),
        evidence=evidence.of(story, [one for each, _ in told for one in each.charges]),
        expected=not faults,
    )


def _stories(group: list[Charge], trace: Trace) -> Iterator[tuple[Story, Account]]:
    """Each way in which one name changed, such as in value and in type. Faults come first."""
    direct = [charge for charge in group if not charge.is_consequence] or group
    followers = [charge for charge in group if charge.is_consequence]
    ways = grouped(direct, _way).values()
    stories = [Story(charges, followers, trace) for charges in ways]
    told = [(story, cases.explain(story)) for story in stories]
    yield from sorted(told, key=lambda each: each[1].is_expected)


def _way(charge: Charge) -> tuple[str, bool]:
    # A break is one story, whether or not each frame that met it could resume.
    aspect = "" if charge.graph_break else charge.change.aspect
    return aspect, bool(charge.calls)


def _cost(group: list[Charge]) -> float:
    slowest = on_slowest_rank(group, lambda one: one.compiled.rank, lambda one: one.seconds)
    return sum((charge.seconds for charge in slowest), 0.0)


def _summary(story: Story, account: Account, leads: bool) -> str:
    summary = account.summary
    if not summary:
        clause = account.clause or story.clause
        # Names keep their case, even at the start of a sentence.
        if not clause.startswith((story.change.subject or "?", "torch", "inference_mode")):
            clause = quotes.derived(lambda text: text[0].upper() + text[1:], clause)
        link = "which may be why" if story.change.is_suspect else "so"
        summary = say("{}, {} {}.", clause, link, _outcome(story))
    summary = quotes.joined(" ", filter(None, [summary, account.remark]))
    if not account.is_expected:
        return summary
    return "Expected: " + summary if leads else summary + " That one is expected."


def _outcome(story: Story) -> str:
    function, times = story.function, story.times
    if calls := story.calls:
        fate = "raised" if calls[0].served_by == "error" else "ran eagerly"
        stance = calls[0].context.get("stance", "in force")
        return f"{prose.count(len(calls), 'call')} of {function} {fate} under the stance {stance}"
    if story.first.recompile:
        return f"{function} compiled " + ("again" if times == 1 else f"{times} more times")
    cache = "the AOTAutograd cache" if story.first.compiled.fx_cache == "hit" else "the disk cache"
    return f"{function} missed {cache}" + (f" {times} times" if times > 1 else "")


def _literal(text: str | None) -> Any:
    """`2` as an int and `(4, 8)` as a tuple, so that code can compare them."""
    try:
        value = ast.literal_eval(text) if text and len(text) < 200 else text
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
    parts = value if isinstance(value, tuple) else (value,)
    return value if all(isinstance(part, int | float | str) for part in parts) else text
