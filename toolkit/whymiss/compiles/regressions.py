"""Find whether a run compiled more, or ran eagerly more often, than an earlier one."""

from collections import Counter
from collections.abc import Iterator, Sequence

from whymiss import prose
from whymiss.compiles import counts, names
from whymiss.compiles.causes import cuda_graphs, wording
from whymiss.compiles.model import Trace
from whymiss.findings import Cause, Finding

_EXPLAIN_EAGER_CALLS = {Cause.EAGER, Cause.RECOMPILE_LIMIT, Cause.COMPILE_ERROR}


def opening(before: Trace, after: Trace) -> str:
    """Say which counts rose, to start a comparison's headline. Empty if none did."""
    pairs = {"compile": [len(counts.compiles(trace)) for trace in (before, after)]}
    if before.live:  # A trace file shows no calls.
        pairs["eager call"] = [len(counts.eager_calls(trace)) for trace in (before, after)]
    return "".join(
        f"{prose.count(now - was, f'more {noun}')} than before ({now:,} against {was:,}). "
        for noun, (was, now) in pairs.items()
        if now > was
    )


def unexplained(before: Trace, after: Trace, findings: Sequence[Finding]) -> Iterator[Finding]:
    """Yield what got worse for a reason that `findings` lack, such as a function's compiles."""
    yield from _more_compiles(before, after, findings)
    known = {found.subject for found in (*cuda_graphs.findings(before), *wording.unwatched(before))}
    for found in (*cuda_graphs.findings(after), *wording.unwatched(after)):
        if found.subject not in known:
            yield found
    if before.live and _EXPLAIN_EAGER_CALLS.isdisjoint(found.cause for found in findings):
        yield from _more_eager_calls(before, after)


def _more_compiles(before: Trace, after: Trace, findings: Sequence[Finding]) -> Iterator[Finding]:
    # `first_compile` does not explain why the earlier run did not need that compile.
    explained = {
        place for found in findings if found.cause != Cause.FIRST_COMPILE for place in found.where
    }
    earlier, later = counts.compiles(before), counts.compiles(after)
    remaining = [one for one in later if one.id not in explained]
    if len(remaining) <= len(earlier):  # A function that was only renamed is no regression.
        return
    was = Counter(map(names.whole_function_name, earlier))
    now = Counter(map(names.whole_function_name, later))
    for function, extra in (Counter(map(names.whole_function_name, remaining)) - was).items():
        added = [one for one in remaining if names.whole_function_name(one) == function][-extra:]
        yield Finding(
            cause=Cause.UNKNOWN,
            subject=function,
            summary=_describe_increase(function, "compiled", was[function], now[function]),
            advice=(
                "Look for a function that is new, defined again or reset between calls. If that is "
                "meant, keep this run as the one to compare with."
            ),
            before=was[function],
            after=now[function],
            cost=sum(one.seconds for one in added),
            where=tuple(dict.fromkeys(one.id for one in added)),
        )


def _more_eager_calls(before: Trace, after: Trace) -> Iterator[Finding]:
    was, now = (
        Counter(call.function for call in counts.eager_calls(trace)) for trace in (before, after)
    )
    if now.total() <= was.total():
        return
    for function in now - was:
        yield Finding(
            cause=Cause.EAGER,
            subject=function,
            summary=_describe_increase(function, "ran eagerly", was[function], now[function]),
            advice="The later run's own findings say why: open it with `whymiss explain`.",
            before=was[function],
            after=now[function],
        )


def _describe_increase(function: str, did: str, was: int, now: int) -> str:
    earlier = prose.count(was, "time") if was else "never"
    return f"{function} {did} {prose.count(now, 'time')}, and {earlier} in the earlier run."
