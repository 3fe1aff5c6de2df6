"""What a pool records as it serves a log. Causes and the tree read this, and never a pool."""

from collections.abc import Callable
from itertools import pairwise
from typing import Literal, NamedTuple

from whymiss.prefix.cache.radix_tree import RadixNode
from whymiss.prefix.cache.rules import Keys

Status = Literal["ok", "truncated", "rejected"]

Reuse = tuple[int, int, Callable[[int], int], int]
"""Blocks that hit: start, end, the request that computed each, and the last that used them.

Those that computed them had the same weights and media.
"""


class RecordedNode(RadixNode):
    __slots__ = ("history", "hits_ending")

    def __init__(
        self, parent: RadixNode | None, end: int, tokens: bytes, keys: Keys, owner: int
    ) -> None:
        RadixNode.__init__(self, parent, end, tokens, keys, owner)
        self.history: list[tuple[int, int]] = []
        """Pairs of a request's index and the block up to which the run was cached after it.

        Where requests overlap, "after it" lasts until the next one is admitted.
        """
        self.hits_ending = 0
        """How many hits ended with this run. Those below it passed through it too."""

    def evictions(self, block: int) -> list[int]:
        """The requests that pushed a block out. A reset counts as the request that follows it."""
        changes = pairwise(self.history)
        return [step for (_, before), (step, after) in changes if after <= block < before]


class NearMiss(NamedTuple):
    """What a pool had computed of a prompt, past its hit, when it admitted it. In blocks."""

    kept: int
    """The furthest point at which every group had kept what it needs, evicted since or not."""
    matched: int
    """How far the full-attention blocks matched. With no such group, the same as `computed`."""
    computed: int
    matched_producer: int
    """The request that last computed the block before `matched`."""
    computed_producer: int
    evictor: int | None
    lacking: str | None
    """The kind of a group that never kept anything at `matched`, if that lies past `kept`."""


class Scheduling(NamedTuple):
    """What a scheduler adds to a `Service`."""

    preemptions: int
    first_token_seconds: float | None
    near_miss: NearMiss | None


class RequestOutcome(NamedTuple):
    """What the pool did for one request."""

    status: Status
    hit_blocks: int
    computed_length: int
    """The tokens of prompt and output that were in the pool when the request ended."""
    evicted_blocks: int
    last_node: RecordedNode
    reused: list[Reuse]
    scheduling: Scheduling | None = None


class PoolSnapshot(NamedTuple):
    """One pool at the end of a step that changed something. Nothing changes until the next."""

    seconds: float
    """On the modelled clock, from the log's first request."""
    blocks_in_use: int
    """Held by running requests. The rest are empty, or cached and free to evict."""
    running: int
    waiting: int
    hit_tokens: int
    """Of the prompts first admitted in this step."""
    missed_tokens: int
    preemptions: int
