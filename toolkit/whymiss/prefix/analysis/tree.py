"""Holds blocks as a tree to draw, and builds one from blocks that name their parents."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from whymiss import prose
from whymiss.analysis import Analysis
from whymiss.findings import Note
from whymiss.prefix.requests import tokenizers
from whymiss.prefix.requests.tokenizers import PLACEHOLDER_ID, Tokenizer
from whymiss.render.tree.outline import Branch, Lora, Outline, RequestStep
from whymiss.report import Subset


class BlockTreeAnalysis(Analysis):
    """Holds the blocks that a cache has stored, with a branch wherever two prompts diverge."""

    kind = "block_tree"
    noun = "block tree"

    def __init__(
        self,
        block_size: int,
        branches: list[Branch],
        steps: list[RequestStep],
        text: Callable[[int, int], str],
        facts: Callable[..., dict[str, str]],
        notes: Sequence[str] = (),
        notable: Sequence[int] = (),
        why_empty: str = "No block has been stored yet.",
        subsets: Sequence[Subset] = (),
        search: Callable[[str], NDArray[np.int64]] | None = None,
    ) -> None:
        """Make a tree. `text` and `facts` describe a block, given its branch and position.

        `facts` may also be given a step, to describe the block as that request left it.
        """
        self.why_empty, self.subsets, self.search = why_empty, subsets, search
        self.outline = Outline(block_size, branches, steps, notable)
        self.block_text = text
        self.block_facts = facts
        self._remarks = list(notes)

    def notes(self) -> list[Note]:
        return list(map(Note, self._remarks))

    @cached_property
    def table(self) -> pd.DataFrame:
        rows = [
            (
                branch.parent,
                branch.start,
                branch.end - branch.start,
                branch.cached_end - branch.start,
                branch.lora and branch.lora.name,
                branch.hits,
                branch.wrong_from is not None,
            )
            for branch in self.outline.branches
        ]
        columns = ["parent", "start", "blocks", "cached_blocks", "adapter", "hits", "wrong_hit"]
        return pd.DataFrame(rows, columns=columns).astype({"parent": "Int64"})

    def headline(self) -> str:
        blocks, cached = int(self.table.blocks.sum()), int(self.table.cached_blocks.sum())
        loras = len({branch.lora for branch in self.outline.branches} - {None})
        return (
            f"{prose.count(blocks, 'block')} of {self.outline.block_size} tokens"
            + (f" under {prose.count(loras, 'adapter')}" if loras else "")
            + (", all still cached." if cached == blocks else f", {cached:,} still cached.")
        )

    def tables(self) -> Mapping[str, pd.DataFrame]:
        return {"runs": self.table}


class TreeBlock(NamedTuple):
    """Describes one block to `from_blocks`."""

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
    """Build a tree from blocks in any order. One whose parent is missing becomes a root."""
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
        """Return a branch's tokens between its neighbours', and where each block starts."""
        run = members[branch]
        before, after = _neighbours(run[0], above)[::-1], _neighbours(run[-1], first_below)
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
        return tokenizer.masking_decoder.text(ids, starts[index], starts[index + 1])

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


def _neighbours(block: TreeBlock, step: Callable[[TreeBlock], TreeBlock | None]) -> list[TreeBlock]:
    """List the blocks on one side of this one that a credential in it could extend into."""
    found, room = [], tokenizers.MAX_SECRET_TOKENS
    while room > 0 and (further := step(block)):
        found.append(block := further)
        room -= len(block.tokens) or 1
    return found


def _alike(one: TreeBlock, other: TreeBlock) -> bool:
    return (one.adapter, one.cached) == (other.adapter, other.cached)
