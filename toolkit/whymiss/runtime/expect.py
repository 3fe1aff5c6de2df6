"""Provide `expect`, which fails a test that compiles or runs eagerly too often."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from numbers import Integral

from whymiss import prose
from whymiss.compiles import counts, names
from whymiss.compiles.results import Recording
from whymiss.errors import WhymissError
from whymiss.results import analysis_of
from whymiss.runtime.children import add_children, recording_children
from whymiss.runtime.recorder import record


def expect(
    compiles: int | None = 0, eager_calls: int | None = 0
) -> AbstractContextManager[Recording]:
    """Raise AssertionError, with the findings, if a `with` block passes either limit.

    A wrong hit always fails it, and the compiles of child processes count. None lifts a limit. The
    block gets the recording, and its own exception passes through.
    """
    for name, limit in {"compiles": compiles, "eager_calls": eager_calls}.items():
        is_count = isinstance(limit, Integral) and not isinstance(limit, bool) and limit >= 0
        if limit is not None and not is_count:
            raise WhymissError(f"{name} must be a whole number from 0, or None, not {limit!r:.60}.")
    return _enforce_limits(compiles, eager_calls)


@contextmanager
def _enforce_limits(compiles: int | None, eager_calls: int | None) -> Iterator[Recording]:
    __tracebackhide__ = True  # pytest then shows the user's block, and not this one.
    with recording_children() as children, record() as recording:
        yield recording
    add_children(trace := analysis_of(recording).trace, children)
    compiled = Counter(map(names.whole_function_name, counts.compiles(trace)))
    eager = Counter(call.function for call in counts.eager_calls(trace))
    eager += Counter({"functions that went unrecorded": trace.unrecorded_eager_calls})
    excesses = [
        _describe_excess("compile", compiles, compiled),
        _describe_excess("eager call", eager_calls, eager),
        *trace.unwatched,
    ]
    if any(call.ignored_hooks for call in trace.calls):
        excesses.append("A graph ran without a hook, so its results may be wrong.")
    if any(call.stale_values or call.skipped_failing_guard for call in trace.calls):
        excesses.append("A graph ran with an old value, so its results may be wrong.")
    if any(excesses):
        raise AssertionError(" ".join(filter(None, excesses)) + f"\n\n{recording!r}")


def _describe_excess(noun: str, limit: int | None, functions: Counter[str]) -> str:
    if limit is None or functions.total() <= limit:
        return ""
    allowed = f"at most {prose.count(limit, noun)}" if limit else f"no {noun}"
    shares = prose.listing(f"{n:,} of {name}" for name, n in functions.most_common())
    return prose.printable(f"Expected {allowed}, and saw {functions.total():,}: {shares}.")
