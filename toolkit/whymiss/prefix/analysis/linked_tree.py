"""A tree from blocks that each name their parent, as a server's events do."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from whymiss.prefix.analysis.tree import BlockTreeAnalysis
from whymiss.prefix.requests import showing
from whymiss.prefix.requests.tokenizers import PLACEHOLDER_ID, Tokenizer
from whymiss.render.tree.outline import Branch, Lora


class TreeBlock(NamedTuple):
    """One block, for `from_blocks`."""

    hash: str
    parent: str | None
    adapter: str | None
    tokens: Sequence[int]
    cached: bool = True
    facts: Mapping[str, str] = {}
    """More to show on a click, such as extra keys and evictions."""


def from_blocks(
    blocks: Iterable[TreeBlock],
    block_size: int,
    tokenizer: Tokenizer | None = None,
    notes: Sequence[str] = (),
) -> BlockTreeAnalysis:
    """A tree of blocks in any order. One whose parent is not among them becomes a root."""
    by_hash = {block.hash: block for block in blocks}
    children: defaultdict[str | None, list[TreeBlock]] = defaultdict(list)
    for block in by_hash.values():
        children[block.parent if block.parent in by_hash else None].append(block)

    branches: list[Branch] = []
    members: list[list[TreeBlock]] = []
    waiting: list[tuple[TreeBlock, int | None]] = [
        (root, None) for root in reversed(children[None])
    ]
    while waiting:
        first, parent = waiting.pop()
        run = [first]
        while len(below := children[run[-1].hash]) == 1 and _alike(first, below[0]):
            run.append(below[0])
        start = 0 if parent is None else branches[parent].end
        end = start + len(run)
        lora = Lora(first.adapter) if first.adapter else None
        branch = Branch(parent, start, end, lora, 0, [(0, end if first.cached else start)])
        branch.remark = "start not seen" if parent is None and first.parent else ""
        waiting += [(child, len(branches)) for child in reversed(below)]
        branches.append(branch)
        members.append(run)

    def at(branch: int, position: int) -> TreeBlock:
        return members[branch][position - branches[branch].start]

    def above(block: TreeBlock) -> TreeBlock | None:
        return by_hash.get(block.parent) if block.parent else None

    def first_below(block: TreeBlock) -> TreeBlock | None:
        return next(iter(children[block.hash]), None)

    @lru_cache(16)
    def in_context(branch: int) -> tuple[NDArray[np.uint32], list[int]]:
        """A branch's tokens between its neighbours', and where each of its blocks starts."""
        run = members[branch]
        before, after = _within_reach(run[0], above)[::-1], _within_reach(run[-1], first_below)
        tokens = [block.tokens for block in (*before, *run, *after)]
        starts = list(accumulate(map(len, tokens), initial=0))[len(before) :]
        # Events are not checked against a vocabulary, and one odd id should not cost the tree.
        ids = [n if 0 <= n < 2**32 else PLACEHOLDER_ID for n in chain.from_iterable(tokens)]
        return np.array(ids, "<u4"), starts

    def text(branch: int, position: int) -> str:
        if tokenizer is None:
            return " ".join(map(str, at(branch, position).tokens))
        ids, starts = in_context(branch)
        index = position - branches[branch].start
        return tokenizer.for_showing.text(ids, starts[index], starts[index + 1])

    def facts(branch: int, position: int, _step: int | None = None) -> dict[str, str]:
        block = at(branch, position)
        return {
            "hash": block.hash,
            "parent": block.parent or "none",
            "adapter": block.adapter or "none",
            **block.facts,
            "text": text(branch, position),
        }

    return BlockTreeAnalysis(block_size, branches, [], text, facts, notes)


def _within_reach(
    block: TreeBlock, step: Callable[[TreeBlock], TreeBlock | None]
) -> list[TreeBlock]:
    """The blocks on one side of this one that a credential in it could run into."""
    found, room = [], showing.REACH
    while room > 0 and (further := step(block)):
        found.append(block := further)
        room -= len(block.tokens) or 1
    return found


def _alike(one: TreeBlock, other: TreeBlock) -> bool:
    return (one.adapter, one.cached) == (other.adapter, other.cached)
