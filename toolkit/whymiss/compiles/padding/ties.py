"""Finding the sizes that vary, and those among them that move together."""

from collections.abc import Mapping

import numpy as np

from whymiss.compiles.padding.demand import Slot, Tie
from whymiss.compiles.padding.ladder import Column

ABSENT = -1
"""In a column, a call that lacks this argument."""


def tied(columns: Mapping[Slot, Column]) -> tuple[list[Slot], dict[Slot, Tie]]:
    """The slot that leads each dimension, and how every slot that varies follows one.

    A plain number can follow a dimension, but not lead one: it cannot be padded.
    """
    present = {slot: column[column != ABSENT] for slot, column in columns.items()}
    varying = [slot for slot, sizes in present.items() if sizes.size and np.ptp(sizes)]
    # A leader is in every call that its followers are in, and moves in the smallest steps.
    varying.sort(key=lambda slot: (slot.dim is None, -present[slot].size, np.ptp(present[slot])))
    leaders: list[Slot] = []
    lines: dict[Slot, tuple[Slot, int, int]] = {}
    for slot in varying:
        for leader in leaders:
            if line := _line(columns[leader], columns[slot]):
                lines[slot] = leader, *line
                break
        else:
            if slot.dim is not None:
                leaders.append(slot)
                lines[slot] = slot, 1, 0
    leaders.sort(key=list(columns).index)
    return leaders, {
        slot: Tie(leaders.index(leader), times, plus)
        for slot, (leader, times, plus) in lines.items()
    }


def _line(leader: Column, follower: Column) -> tuple[int, int] | None:
    """The whole numbers for which `follower` is `times * leader + plus` in every call, if any."""
    xs, ys = leader[follower != ABSENT], follower[follower != ABSENT]
    if xs.min() == ABSENT or not np.ptp(xs):
        return None
    times = int(np.ptp(ys) // np.ptp(xs))
    plus = int(ys[0]) - times * int(xs[0])
    if times < 1 or not np.array_equal(ys - ys[0], times * (xs - xs[0])):
        return None
    # Any two points lie on a line, so all but equality takes a third.
    has_a_third = np.any((xs != xs.min()) & (xs != xs.max()))
    return (times, plus) if (times, plus) == (1, 0) or has_a_third else None
