"""The rows of a block tree, most reused first, with the rest folded away.

A row follows the most reused child from left to right, and the other children branch off below
it. Every row has a fixed place, and belongs to a group. Opening a fold only shows another group.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import msgspec

from whymiss import prose
from whymiss.prefix.results.tree import Branch

MOST_UNFOLDED = 40
_FIRST_ROWS = 14
_PAGE = 10
"""The rows that a click on a fold opens."""


class Row(msgspec.Struct, array_like=True):
    branches: list[int]
    """Empty in a fold."""
    start: int
    parent: int | None
    """The row that it hangs from."""
    group: int
    """Group 0 is open from the start."""
    label: str
    opens: int = 0


def rows_of(branches: Sequence[Branch]) -> list[Row]:
    return _Layout(branches).rows


def reuse_within(branches: Sequence[Branch]) -> list[int]:
    """For each branch, the blocks that hit in it and in all below it."""
    reuse = [branch.hits * (branch.end - branch.start) for branch in branches]
    for number in reversed(range(len(branches))):
        if (parent := branches[number].parent) is not None:
            reuse[parent] += reuse[number]
    return reuse


class _Layout:
    """Lays out the rows. Here a row is the number of its first branch, and None is the top."""

    def __init__(self, branches: Sequence[Branch]) -> None:
        self._branches = branches
        self._groups = count(1)
        self._members: dict[int, list[int]] = {}
        self._below: defaultdict[int | None, list[int]] = defaultdict(list)
        self._rows_within = [0] * len(branches)
        self._reuse = reuse_within(branches)
        self._join_rows()
        few = len(self._members) <= MOST_UNFOLDED
        self._unfolded = set(sorted(self._members, key=self._rank)[: None if few else _FIRST_ROWS])
        self.rows: list[Row] = []
        waiting = self._under(None, None, 0)
        while waiting:
            row = waiting.pop()
            self.rows.append(row)
            if row.branches:
                waiting += self._under(row.branches[0], len(self.rows) - 1, row.group)

    def _rank(self, branch: int) -> tuple[int, int]:
        return -self._reuse[branch], branch

    def _join_rows(self) -> None:
        children: defaultdict[int | None, list[int]] = defaultdict(list)
        for number in reversed(range(len(self._branches))):
            self._rows_within[number] = max(self._rows_within[number], 1)
            parent = self._branches[number].parent
            children[parent].append(number)
            if parent is not None:
                self._rows_within[parent] += self._rows_within[number]
        self._below[None] = children[None]
        firsts = list(children[None])
        for first in firsts:  # Grows as it goes.
            members = self._members[first] = [first]
            while below := children.get(members[-1]):
                next_on_row, *others = sorted(below, key=self._rank)
                members.append(next_on_row)
                self._below[first] += others
                firsts += others

    def _under(self, first: int | None, row: int | None, group: int) -> list[Row]:
        """The rows that hang from one, last first."""
        ranked = sorted(self._below.get(first, ()), key=self._rank)
        shown = sum(child in self._unfolded for child in ranked)
        hidden = sum(self._rows_within[child] for child in ranked[shown:])
        if hidden == 1:
            shown += 1
        rows, folds = [self._row(child, row, group) for child in ranked[:shown]], []
        start = min((self._branches[child].start for child in ranked), default=0)
        for at in range(shown, len(ranked), _PAGE):
            label, page = f"{hidden:,} more", ranked[at : at + _PAGE]
            opens = next(self._groups)
            folds.append(Row([], start, row, group, label, opens))
            group = opens  # Each further fold stands in the page that the one before it opens.
            rows += [self._row(child, row, group) for child in page]
            hidden -= sum(self._rows_within[child] for child in page)
        # The latest branching goes on top, so that no stem crosses a row.
        rows.sort(key=lambda each: -each.start)
        return [*rows, *folds][::-1]

    def _row(self, first: int, parent: int | None, group: int) -> Row:
        branch = self._branches[first]
        words = [prose.count(branch.hits, "hit")] if branch.hits else []
        if parent is None or branch.lora != self._branches[branch.parent or 0].lora:
            words = [branch.lora.name if branch.lora else "base model", branch.remark, *words]
        return Row(
            self._members[first], branch.start, parent, group, ", ".join(filter(None, words))
        )
