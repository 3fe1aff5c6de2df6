"""The rows of a block tree. Those that saved or lost the most tokens show, and the rest fold away.

A row follows the heaviest child from left to right, and the other children branch off below it.
Every row has a fixed place, and belongs to a group. Opening a fold only shows another group.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import count

import msgspec

from whymiss import prose
from whymiss.findings import Cause, grouped
from whymiss.render.tree import labels
from whymiss.render.tree.colouring import ADAPTER_COLOURS
from whymiss.render.tree.outline import Branch, Lora

MOST_UNFOLDED = 40
_FIRST_ROWS = 14
_PAGE = 10
"""The rows that a click on a fold opens."""
_EXAMPLES = 3
"""The rows that show, among those of one adapter that lost tokens to the same causes."""

_Story = tuple[Lora | None, tuple[Cause, ...]]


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


def rows_of(branches: Sequence[Branch], block_size: int) -> list[Row]:
    return _Layout(branches, block_size).rows


def weight_within(branches: Sequence[Branch], block_size: int) -> list[int]:
    """Count for each branch the tokens that hit or were lost to a fault, in it and below it."""

    def lost(branch: Branch) -> int:
        own = sum(branch.lost_blocks.values()) * block_size
        return max(own, sum(waste.tokens for waste in branch.wastes))

    weight = [branch.hit_blocks * block_size + lost(branch) for branch in branches]
    for number in reversed(range(len(branches))):
        if (parent := branches[number].parent) is not None:
            weight[parent] += weight[number]
    return weight


class _Layout:
    """Lays out the rows. Here a row is the number of its first branch, and None is the top."""

    def __init__(self, branches: Sequence[Branch], block_size: int) -> None:
        self._branches, self._block_size = branches, block_size
        self._names = labels.label_adapters(branch.lora for branch in branches)
        self._groups = count(1)
        self._members: dict[int, list[int]] = {}
        self._above: dict[int, int] = {}
        self._below: defaultdict[int | None, list[int]] = defaultdict(list)
        self._rows_within = [0] * len(branches)
        self._weight = weight_within(branches, block_size)
        self._join_rows()
        self._faults = {first: self._faults_on(first) for first in self._members}
        self._faults_within = {first: Counter(own) for first, own in self._faults.items()}
        for first, above in reversed(self._above.items()):
            self._faults_within[above].update(self._faults_within[first])
        self._unfolded = self._choose_rows()
        self.rows: list[Row] = []
        waiting = self._under(None, None, 0)
        while waiting:
            row = waiting.pop()
            self.rows.append(row)
            if row.branches:
                waiting += self._under(row.branches[0], len(self.rows) - 1, row.group)

    def _rank(self, branch: int) -> tuple[int, int]:
        return -self._weight[branch], branch

    def _story(self, first: int) -> _Story:
        return self._branches[first].lora, tuple(sorted(self._faults[first]))

    def _faults_on(self, first: int) -> list[Cause]:
        lost = Counter[Cause]()
        for number in self._members[first]:
            lost.update(self._branches[number].lost_blocks)
        return [cause for cause, _ in lost.most_common()]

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
                self._above.update(dict.fromkeys(others, first))
                firsts += others

    def _choose_rows(self) -> set[int]:
        """Choose the heaviest rows that are not alike, and one for each cause that they lack."""
        ranked = sorted(self._members, key=self._rank)  # A row comes after the one above it.
        stories = grouped(filter(self._faults.get, ranked), self._story)
        crowds = (alike for alike in stories.values() if len(alike) > _EXAMPLES + 1)
        repeats = {first for alike in crowds for first in alike[_EXAMPLES:]}
        room = MOST_UNFOLDED if len(ranked) - len(repeats) <= MOST_UNFOLDED else _FIRST_ROWS
        chosen = [first for first in ranked if first not in repeats][:room]
        examples = {cause: first for first in reversed(ranked) for cause in self._faults[first]}
        unfolded: set[int] = set()
        for row in (*chosen, *examples.values()):
            while row not in unfolded:
                unfolded.add(row)
                row = self._above.get(row, row)
        return unfolded

    def _under(self, first: int | None, row: int | None, group: int) -> list[Row]:
        """List a row's children, last first."""
        ranked = sorted(self._below.get(first, ()), key=self._rank)
        shown = [child for child in ranked if child in self._unfolded]
        hidden = [child for child in ranked if child not in self._unfolded]
        if sum(self._rows_within[child] for child in hidden) == 1:
            shown, hidden = ranked, []
        rows, folds = [self._row(child, row, group) for child in shown], []
        start = min((self._branches[child].start for child in hidden), default=0)
        for at, label in sorted(self._fold_labels(hidden).items()):
            opens = next(self._groups)
            folds.append(Row([], start, row, group, label, opens))
            group = opens  # Each further fold stands in the page that the one before it opens.
            rows += [self._row(child, row, group) for child in hidden[at : at + _PAGE]]
        # The latest branching goes on top, so that no stem crosses a row.
        rows.sort(key=lambda each: -each.start)
        return [*rows, *folds][::-1]

    def _fold_labels(self, hidden: list[int]) -> dict[int, str]:
        """Label each fold by what it holds: the hidden row at its position, and all after it."""
        labels, rows, faults = {}, 0, Counter[Cause]()
        for at in reversed(range(len(hidden))):
            rows += self._rows_within[hidden[at]]
            faults.update(self._faults_within[hidden[at]])
            if at % _PAGE == 0:
                parts = [
                    f"{'all' if times == rows else f'{times:,}'} missed: {cause}"
                    for cause, times in faults.most_common(2)
                ]
                labels[at] = ", ".join([prose.count(rows, "more row"), *parts])
        return labels

    def _row(self, first: int, parent: int | None, group: int) -> Row:
        branch, members = self._branches[first], self._members[first]
        words: list[str] = []
        if parent is None or branch.lora != self._branches[branch.parent or 0].lora:
            words = [self._names[branch.lora] if len(self._names) > 1 else "", branch.remark]
        elif len(self._names) > len(ADAPTER_COLOURS):  # Colours no longer tell them apart.
            words = [self._names[branch.lora]]
        if faults := self._faults[first]:
            words.append(_in_words(faults))
        if saved := sum(self._branches[number].hit_blocks for number in members):
            words.append(f"{_rounded(saved * self._block_size)} tokens hit in all")
        return Row(members, branch.start, parent, group, " · ".join(filter(None, words)))


def _in_words(faults: list[Cause]) -> str:
    """Word a cause for a label. A bare "adapter" or "evicted" would read as what the row is."""
    missed = [cause for cause in faults if cause != Cause.WRONG_HIT]
    wrong = ["wrong hit"] * (Cause.WRONG_HIT in faults)
    return ", ".join(wrong + [f"missed: {prose.listing(missed, 2)}"] * bool(missed))


def _rounded(number: int) -> str:
    return f"{number / 1e6:,.1f}M" if number >= 1e6 else f"{number:,}"
