"""Tell a function's whole story: its pieces between graph breaks, and a piece's cache entries."""

from collections.abc import Callable, Sequence

from whymiss import prose
from whymiss.compiles import names
from whymiss.compiles.model import Compile, Trace
from whymiss.findings import grouped
from whymiss.render.explorer.data import Entry, Piece, Story

_MOST_ENTRIES = 16


def story(trace: Trace, position: int, entry: Callable[[int], Entry]) -> Story:
    compiles, chosen = trace.compiles, trace.compiles[position]
    same_frame = [
        at for at in frames(compiles)[frame_key(compiles, position)] if compiles[at].guards
    ]
    in_order = sorted(same_frame, key=lambda at: -_last_used(trace, compiles[at]))
    about = (
        f"{names.with_class(names.frame_name(chosen), chosen)} has "
        f"{prose.count(len(in_order), 'cache entry', 'cache entries')}. torch runs the first whose "
        "guards hold, and tries first the one that it last compiled or used."
    )
    if not trace.live:
        about += " A trace shows no calls, so this is the order of compiling."
    if in_order[_MOST_ENTRIES:]:
        about += f" The first {_MOST_ENTRIES} are shown."
    return Story(about, _pieces(compiles, position), [*map(entry, in_order[:_MOST_ENTRIES])])


def frames(compiles: Sequence[Compile]) -> dict[object, list[int]]:
    """Group the positions of compiles by the frame that they compiled."""
    return grouped(range(len(compiles)), lambda at: frame_key(compiles, at))


def frame_key(compiles: Sequence[Compile], position: int) -> object:
    one = compiles[position]
    return one.rank, one.process, one.frame, one.function


def _last_used(trace: Trace, compiled: Compile) -> float:
    calls = (call for call in reversed(trace.calls) if call.rank in (None, compiled.rank))
    last = next((call.start for call in calls if compiled.id in call.compiles), 0)
    return max(last, compiled.start)


def _pieces(compiles: Sequence[Compile], position: int) -> list[Piece]:
    def function_of(one: Compile) -> tuple[object, ...]:
        return one.rank, one.process, one.file, names.before_breaks(one.function)

    own = function_of(compiles[position])
    members = [at for at in frames(compiles).values() if function_of(compiles[at[0]]) == own]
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
