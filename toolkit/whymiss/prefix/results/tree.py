"""Blocks as a tree to draw, whether they come from a replay or from a server's events."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import accumulate, chain
from typing import NamedTuple

import msgspec
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from whymiss import prose
from whymiss.findings import Cause, Note
from whymiss.prefix.requests import showing
from whymiss.prefix.requests.packing import pack
from whymiss.prefix.requests.tokenizers import Tokenizer
from whymiss.results import Result


class Lora(NamedTuple):
    name: str
    path: str = ""

    @property
    def digest(self) -> str:
        return hashlib.sha256(ascii(tuple(self)).encode()).hexdigest()[:6]


class Branch(msgspec.Struct):
    """A run of blocks, `start` to `end`, that have one history. Parents come before children."""

    parent: int | None
    start: int
    end: int
    lora: Lora | None
    hits: int
    history: Sequence[tuple[int, int]]
    """After this step, it was cached up to this block."""
    wrong_from: int | None = None
    """From this block on, it was served to a request that it was not computed for."""
    remark: str = ""
    """What sets a root apart besides its adapter, such as its replica."""
    resumes: Sequence[int] | None = None
    """For a hybrid model, the boundaries in (start, end] that it could resume from at the end."""
    losses: Sequence[tuple[int, int, Cause]] = ()
    """The blocks that were computed because of a fault, unless their hits far outnumber that."""
    breaks: Sequence[float] = ()
    """Where a prompt diverged from an earlier one that it went on to repeat."""

    @property
    def hit_blocks(self) -> int:
        return self.hits * (self.end - self.start)

    @property
    def lost_blocks(self) -> dict[Cause, int]:
        """By fault, the blocks that it touched."""
        lost: dict[Cause, int] = {}
        for start, end, cause in self.losses:
            lost[cause] = lost.get(cause, 0) + end - start
        if self.wrong_from is not None:
            lost[Cause.WRONG_HIT] = self.end - self.wrong_from
        return lost

    @property
    def cached_end(self) -> int:
        return min(max(self.history[-1][1], self.start), self.end)


class RequestStep(msgspec.Struct):
    """A request's path through the tree. Positions are in blocks."""

    id: str
    branch: int | None
    """The last on its path."""
    hit: int
    prompt: float
    divergence: float | None
    twin: int | None
    """The last branch of a request that holds the same tokens under another key."""
    twin_blocks: int
    caption: str


class TreeBlock(NamedTuple):
    """One block, for `from_blocks`."""

    hash: str
    parent: str | None
    adapter: str | None
    tokens: Sequence[int]
    cached: bool = True
    facts: Mapping[str, str] = {}
    """More to show on a click, such as extra keys and evictions."""


class Outline(msgspec.Struct):
    """A tree's shape, with no text in it but the names of adapters and requests."""

    block_size: int
    branches: list[Branch]
    steps: list[RequestStep]
    notable: Sequence[int] = ()
    """The steps that a view should keep, if it cannot keep all."""


class BlockTree(Result):
    """The blocks that a cache has stored, with a branch wherever two prompts part."""

    _noun = "block tree"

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
    ) -> None:
        """`text` and `facts` describe a block, given its branch and its position.

        `facts` may also be given a step, to describe the block as that request left it.
        """
        self._why_empty = why_empty
        self._outline = Outline(block_size, branches, steps, notable)
        self._text = text
        self._facts = facts
        self._remarks = list(notes)

    def _notes(self) -> list[Note]:
        return list(map(Note, self._remarks))

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each run of blocks. `parent` is another row, and `start` is in blocks."""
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
            for branch in self._outline.branches
        ]
        columns = ["parent", "start", "blocks", "cached_blocks", "adapter", "hits", "wrong_hit"]
        return pd.DataFrame(rows, columns=columns).astype({"parent": "Int64"})

    def _headline(self) -> str:
        blocks, cached = int(self.table.blocks.sum()), int(self.table.cached_blocks.sum())
        loras = len({branch.lora for branch in self._outline.branches} - {None})
        return (
            f"{prose.count(blocks, 'block')} of {self._outline.block_size} tokens"
            + (f" under {prose.count(loras, 'adapter')}" if loras else "")
            + (", all still cached." if cached == blocks else f", {cached:,} still cached.")
        )

    def _tables(self) -> Mapping[str, pd.DataFrame]:
        return {"runs": self.table}


def from_blocks(
    blocks: Iterable[TreeBlock],
    block_size: int,
    tokenizer: Tokenizer | None = None,
    notes: Sequence[str] = (),
) -> BlockTree:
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
        return np.frombuffer(pack(list(chain.from_iterable(tokens))), "<u4"), starts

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

    return BlockTree(block_size, branches, [], text, facts, notes)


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
