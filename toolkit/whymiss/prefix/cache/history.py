"""Defines what a pool records as it serves a log. Diagnosis reads these, and never a pool."""

from collections.abc import Callable
from itertools import pairwise
from typing import Literal, NamedTuple

import msgspec

from whymiss.prefix.cache.radix_tree import RadixNode

Status = Literal["ok", "truncated", "rejected"]

Reuse = tuple[int, int, Callable[[int], int], int]
"""Blocks that hit: start, end, a function giving each block's producer, and their last user.

A producer is the request that computed a block. Those of one range share weights and media.
"""


class RecordedNode(RadixNode):
    """Adds to a radix node the history of when its blocks were cached, and its hits."""

    history: list[tuple[int, int]] = msgspec.field(default_factory=list)
    """Pairs of a request's index and the block up to which the node was cached after it.

    Where requests overlap, "after it" lasts until the next one is admitted.
    """
    hits_ending: int = 0
    """How many hits ended at this node. Those that ended below it passed through it too."""

    def evictions(self, block: int) -> list[int]:
        """List the requests that evicted a block. A reset counts as the request after it."""
        changes = pairwise(self.history)
        return [step for (_, before), (step, after) in changes if after <= block < before]


class NearMiss(NamedTuple):
    """Records how many blocks of a prompt, beyond its hit, the pool had once computed."""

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
    """Holds the part of a request's outcome that only a scheduler knows."""

    preemptions: int
    first_token_seconds: float | None
    near_miss: NearMiss | None
    offloaded_blocks: int = 0
    """The part of its hit that came from the CPU tier."""
    redrafted_until: int = 0
    """The block at which its match ended before drafting cut it short, or 0."""


class RequestOutcome(msgspec.Struct, gc=False):
    """Records what the pool did for one request."""

    status: Status
    hit_blocks: int
    computed_length: int
    """The tokens of prompt and output that were in the pool when the request ended."""
    evicted_blocks: int
    last_node: RecordedNode
    reused: list[Reuse]
    scheduling: Scheduling | None = None


class PoolSnapshot(NamedTuple):
    """Records a pool's load after a scheduler step that changed it."""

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
