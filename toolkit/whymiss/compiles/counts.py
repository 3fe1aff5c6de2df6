"""What a run is judged by. Ranks work side by side, so each count is that of the worst one."""

from collections.abc import Iterable
from typing import TypeVar

from whymiss.compiles.model import Call, Compile, Trace
from whymiss.findings import grouped

Event = TypeVar("Event", Call, Compile)


def compiles(trace: Trace) -> list[Compile]:
    """The compiles, without the attempts that the recompile limit turned away."""
    return _of_worst_rank(one for one in trace.compiles if not one.limit)


def graphs(trace: Trace) -> list[Compile]:
    return _of_worst_rank(one for one in trace.compiles if one.graph and not one.error)


def frames_given_up(trace: Trace) -> list[Compile]:
    """The attempts after which a frame ran uncompiled, even if the rest of its call did not."""
    return _of_worst_rank(one for one in trace.compiles if one.limit or one.error)


def eager_calls(trace: Trace) -> list[Call]:
    return _of_worst_rank(call for call in trace.calls if call.served_by == "eager")


def _of_worst_rank(events: Iterable[Event]) -> list[Event]:
    return max(grouped(events, lambda event: event.rank).values(), key=len, default=[])
