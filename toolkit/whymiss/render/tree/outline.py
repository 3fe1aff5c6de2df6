"""A block tree as plain data: its branches, and each request's path through them."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from whymiss.findings import Cause


class Lora(NamedTuple):
    name: str
    path: str = ""

    @property
    def digest(self) -> str:
        return hashlib.sha256(ascii(tuple(self)).encode()).hexdigest()[:6]


class Waste(NamedTuple):
    """All that one adapter's requests lost to one cause, over however many branches."""

    cause: Cause
    tokens: int
    requests: int
    block: int
    """Where the loss begins, in the branch that stands for it."""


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
    wrong_since: int = 0
    """The first request that was wrongly served from it."""
    wastes: Sequence[Waste] = ()
    """The losses that it stands for, since it has the largest part of each."""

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
