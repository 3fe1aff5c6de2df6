"""Count a run's compiles, graphs and eager calls. Ranks run in parallel, so the worst counts."""

from collections.abc import Iterable
from typing import TypeVar

from whymiss.compiles.model import Call, Compile, Trace
from whymiss.findings import grouped

Event = TypeVar("Event", Call, Compile)


def compiles(trace: Trace) -> list[Compile]:
    """List the compiles, without the attempts that the recompile limit stopped."""
    return _on_worst_rank(one for one in trace.compiles if not one.limit)


def graphs(trace: Trace) -> list[Compile]:
    return _on_worst_rank(one for one in trace.compiles if one.graph and not one.error)


def frames_given_up(trace: Trace) -> list[Compile]:
    """List the attempts that left a frame uncompiled, even if the rest of its call was compiled."""
    return _on_worst_rank(one for one in trace.compiles if one.limit or one.error)


def bypasses(trace: Trace) -> list[Compile]:
    return _on_worst_rank(
        one for one in trace.compiles if "bypass" in (one.aot_cache, one.fx_cache)
    )


def eager_calls(trace: Trace) -> list[Call]:
    return _on_worst_rank(call for call in trace.calls if call.served_by == "eager")


def _on_worst_rank(events: Iterable[Event]) -> list[Event]:
    return max(grouped(events, lambda event: event.rank).values(), key=len, default=[])
