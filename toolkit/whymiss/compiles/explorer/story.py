"""Tell a function's whole story: its pieces between graph breaks, and a piece's cache entries."""

import math
from collections.abc import Callable, Sequence

from whymiss import prose
from whymiss.compiles import names
from whymiss.compiles.model import AHEAD_OF_TIME, Compile, Trace
from whymiss.findings import grouped
from whymiss.render.explorer.data import Entry, Piece, Story

_MOST_ENTRIES = 16


def story(trace: Trace, position: int, entry: Callable[[int], Entry]) -> Story:
    compiles, chosen = trace.compiles, trace.compiles[position]
    alive, ended = between_resets(compiles, position)
    by_frame = list(grouped(alive, lambda at: frame_key(compiles, at)).values())
    same_frame = [at for one in by_frame if position in one for at in one if compiles[at].guards]
    in_order = sorted(same_frame, key=lambda at: -_last_used(trace, compiles[at], ended))
    about = (
        f"{names.with_class(names.frame_name(chosen), chosen)} has "
        f"{prose.count(len(in_order), 'cache entry', 'cache entries')}. torch runs the first whose "
        "guards hold, and tries first the one that it last compiled or used."
    )
    if ended < math.inf:
        about += " A reset dropped them later."
    if not trace.live:
        about += " A trace shows no calls, so the newest is first here."
    if in_order[_MOST_ENTRIES:]:
        about += f" The first {_MOST_ENTRIES} are shown."
    return Story(
        about, _pieces(compiles, by_frame, position), [*map(entry, in_order[:_MOST_ENTRIES])]
    )


def frames(compiles: Sequence[Compile]) -> dict[object, list[int]]:
    """Group the positions of compiles by the frame that they compiled."""
    return grouped(range(len(compiles)), lambda at: frame_key(compiles, at))


def frame_key(compiles: Sequence[Compile], position: int) -> object:
    one = compiles[position]
    return one.rank, one.process, one.frame, one.function


def between_resets(compiles: Sequence[Compile], position: int) -> tuple[list[int], float]:
    """Return the compiles that shared Dynamo's cache with one, and when a reset showed after them.

    A reset shows only as an id that a process uses again.
    """
    chosen, alive, ids = compiles[position], list[int](), set[str]()
    for at, one in enumerate(compiles):
        if (one.rank, one.process) != (chosen.rank, chosen.process):
            continue
        if one.id in ids and one.id != AHEAD_OF_TIME:
            if at > position:
                return alive, one.start
            alive, ids = [], set()
        alive.append(at)
        ids.add(one.id)
    return alive, math.inf


def _last_used(trace: Trace, compiled: Compile, ended: float) -> float:
    calls = (call for call in reversed(trace.calls) if call.rank in (None, compiled.rank))
    before = (call for call in calls if call.start + call.seconds <= ended)
    last = next((call.start for call in before if compiled.id in call.compiles), 0)
    return max(last, compiled.start)


def _pieces(compiles: Sequence[Compile], by_frame: list[list[int]], position: int) -> list[Piece]:
    def name_of(one: Compile) -> tuple[str, str]:
        return one.file, names.before_breaks(one.function)

    namesakes = [at for at in by_frame if name_of(compiles[at[0]]) == name_of(compiles[position])]
    heads = [compiles[at[0]].line for at in namesakes if not names.resumed(compiles[at[0]])]

    def defined_at(one: Compile) -> int:
        """Tell apart the functions of one name in a file, as each class has its `forward`."""
        return max((line for line in heads if line <= one.line), default=0)

    own = defined_at(compiles[position])
    members = [at for at in namesakes if defined_at(compiles[at[0]]) == own]
    starts = [split[1] if (split := names.resumed(compiles[at[0]])) else None for at in members]
    pieces = []
    for positions in members:
        breaks = {}
        for compiled in map(compiles.__getitem__, positions):
            for found in compiled.breaks:
                lines = [line for function, line in found.stack if function == compiled.function]
                line = lines[-1] if lines else found.line
                onward = [number for number, start in enumerate(starts) if start == line]
                breaks[line] = f"line {line}: {prose.shorten(found.reason, 70)}", onward
        first = compiles[positions[0]]
        title = names.with_class(names.frame_name(first), first)
        pieces.append(Piece(title, positions, list(breaks.values())))
    return pieces
