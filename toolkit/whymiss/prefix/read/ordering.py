"""The order in which a log's requests reached the server."""

import math
from itertools import pairwise

from whymiss import prose
from whymiss.prefix.read.exchange import Exchange, Occurrence

_SPREADSHEET_DAYS = (43_831, 51_136)
"""2020 and 2040, as a spreadsheet numbers them."""


def settle_vague_times(exchanges: list[Exchange]) -> list[str]:
    """Decide whether a time that comes with a duration is the start or the end, and say so.

    A turn cannot start before the turn that it continues has ended.
    """
    spans = sorted(
        (
            (each.start, each.end - each.start, each.body.get("messages") or [None])
            for each in exchanges
            if each.time_is_vague and each.start is not None and each.end is not None
        ),
        key=lambda span: span[0],
    )
    ending_in: dict[int, tuple[float, float]] = {}
    against_start = against_end = 0
    for time, seconds, messages in spans:
        earlier = (ending_in.get(id(message)) for message in reversed(messages[:-1]))
        if before := next(filter(None, earlier), None):
            against_start += time < before[0] + before[1]
            against_end += time - seconds < before[0]
        ending_in[id(messages[-1])] = time, seconds
    if against_start <= against_end:
        return ["Took each row's time for the start of its call."] if spans else []
    for each in exchanges:
        if each.time_is_vague and each.start is not None and each.end is not None:
            each.start, each.end = 2 * each.start - each.end, each.start
    return ["Took each row's time for the end of its call, because turns would otherwise overlap."]


def in_order(entries: list[Occurrence], order: str) -> tuple[list[int], list[str]]:
    """The indexes of the entries as they are to be served, and what to say about that."""
    indexes = list(range(len(entries)))
    times = [entry.start for entry in entries if entry.start is not None]
    if not times:
        return indexes, []
    is_sorted = all(one <= other for one, other in pairwise(times))
    notes = []
    if _SPREADSHEET_DAYS[0] < min(times) and max(times) < _SPREADSHEET_DAYS[1]:
        notes.append("Took the times for seconds. If a spreadsheet made days of them, write dates.")
    if order == "file":
        note = "The log is not in time order, and was served in the order of the file."
        return indexes, notes if is_sorted else [*notes, note]
    if untimed := sum(isinstance(each, Exchange) and each.start is None for each in entries):
        count = prose.count(untimed, "request")
        notes.append(
            f"There is no time for {count}, so each stays beside its neighbour in the log."
        )
    if is_sorted:
        return indexes, notes
    # What has no time comes just after its earlier neighbour, which is below it if newest is first.
    is_reversed = all(one >= other for one, other in pairwise(times))
    keys, latest = {}, -math.inf
    for step, index in enumerate(reversed(indexes) if is_reversed else indexes):
        start = entries[index].start
        latest = latest if start is None else start
        keys[index] = latest, step + 1 if is_reversed and start is None else 0
    notes.append(
        'The log is not in time order, so it was sorted. Pass order="file" to serve it as it is.'
    )
    return sorted(indexes, key=keys.__getitem__), notes
