"""Blocks as a tree to draw, whether they come from a replay or from a server's events."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import msgspec
import pandas as pd

from whymiss import prose
from whymiss.findings import Cause, Note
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
