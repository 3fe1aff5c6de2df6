"""The part of a large tree that a report or a widget carries."""

import heapq
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from whymiss.render.tree import layout
from whymiss.render.tree.outline import Branch, Outline, RequestStep

MOST_BRANCHES = 5_000
MOST_STEPS = 2_000
MOST_CHANGES = 50_000
"""In the histories of all branches together."""


class TreeExcerpt:
    """The paths of some requests and the branches that saved or lost most, numbered afresh.

    Requests come in this order: the `wanted` ones, the outline's notable ones, an even sample.
    With `is_narrow` it holds only the wanted ones. The `pinned` branches are kept if they fit.
    """

    def __init__(
        self,
        outline: Outline,
        wanted: Sequence[int],
        pinned: Iterable[int] = (),
        is_narrow: bool = False,
    ) -> None:
        self._outline = outline
        self.branches, self.steps = outline.branches, outline.steps
        self.branch_numbers: Sequence[int] = range(len(self.branches))
        """For each branch here, its number in the whole tree."""
        self.step_numbers: Sequence[int] = range(len(self.steps))
        fits = len(self.branches) <= MOST_BRANCHES and len(self.steps) <= MOST_STEPS
        if fits and not is_narrow and _changes(self.branches) <= MOST_CHANGES:
            return
        kept: set[int] = set()
        if is_narrow:
            ranked = self._add_paths(kept, wanted[:MOST_STEPS])
        else:
            sample = even_sample(len(self.steps))
            ranked = self._add_paths(kept, [*wanted, *outline.notable, *sample])
            for number in pinned:
                if len(kept) + len(needed := self._lacking(kept, number)) <= MOST_BRANCHES:
                    kept |= needed
            self._add_heaviest(kept)
        self.branch_numbers = sorted(kept)
        self._keep_steps(ranked)
        while ranked and _changes(self.branches) > MOST_CHANGES:
            self._keep_steps(ranked := ranked[: len(ranked) // 2])

    def left_out(self, stepping: bool) -> str:
        """Say what is left out. Requests are mentioned only where they can be selected."""
        branches, steps = len(self._outline.branches), len(self._outline.steps)
        sentences = []
        if len(self.branches) < branches:
            sentences.append(
                f"This tree is large, so only {len(self.branches):,} of its {branches:,} runs of "
                "blocks are here. Folds count only these."
            )
        if stepping and len(self.steps) < steps:
            sentences.append(
                f"The slider has {len(self.steps):,} of the {steps:,} requests: the costliest of "
                "each cause, and an even sample. In a notebook, a search reaches them all."
            )
        return " ".join(sentences)

    def _add_paths(self, kept: set[int], requests: Iterable[int]) -> list[int]:
        """Return the requests whose paths fit. Half of the room is left for heavy branches."""
        branches = self._outline.branches
        chosen: list[int] = []
        room = len(branches) if len(branches) <= MOST_BRANCHES else MOST_BRANCHES // 2
        for index in dict.fromkeys(requests):
            step = self._outline.steps[index]
            needed = self._lacking(kept, step.branch) | self._lacking(kept, step.twin)
            if len(kept) + len(needed) <= room and len(chosen) < MOST_STEPS:
                kept |= needed
                chosen.append(index)
        return chosen

    def _lacking(self, kept: set[int], number: int | None) -> set[int]:
        """Return the branches from this one to its root that are not kept, or enough not to fit."""
        needed: set[int] = set()
        while number is not None and number not in kept and len(needed) <= MOST_BRANCHES:
            needed.add(number)
            number = self._outline.branches[number].parent
        return needed

    def _add_heaviest(self, kept: set[int]) -> None:
        # No branch is heavier than its parent, which wins a tie, so none is left hanging.
        weight = layout.weight_within(self._outline.branches, self._outline.block_size)
        others = (number for number in range(len(weight)) if number not in kept)
        kept.update(heapq.nlargest(MOST_BRANCHES - len(kept), others, key=weight.__getitem__))

    def _keep_steps(self, requests: list[int]) -> None:
        self.step_numbers = sorted(requests)
        new: defaultdict[int | None, int | None] = defaultdict(lambda: None)
        new.update((old, number) for number, old in enumerate(self.branch_numbers))
        steps: Iterable[RequestStep] = map(self._outline.steps.__getitem__, self.step_numbers)
        self.steps = [replace(step, branch=new[step.branch], twin=new[step.twin]) for step in steps]
        self.branches = [
            replace(branch, parent=new[branch.parent], history=self._history(branch))
            for branch in map(self._outline.branches.__getitem__, self.branch_numbers)
        ]

    def _history(self, branch: Branch) -> list[tuple[int, int]]:
        """Renumber a block's history by the kept steps. Later changes follow the last of them."""
        seen = {bisect_left(self.step_numbers, step): end for step, end in branch.history}
        return list(seen.items())


def _changes(branches: Iterable[Branch]) -> int:
    return sum(len(branch.history) for branch in branches)


def even_sample(count: int) -> list[int]:
    """List numbers below `count`, in an order that covers the range evenly wherever it stops."""
    bits = (2 * MOST_STEPS).bit_length()
    shares = (int(f"{number:0{bits}b}"[::-1], 2) for number in range(1 << bits if count else 0))
    return list(dict.fromkeys(share * count >> bits for share in shares))
