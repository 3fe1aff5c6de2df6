"""The blocks that each pool holds, kept up to date event by event.

This is the hot path. A block is only an entry that points at the event that stored it, so whole
events go in with one `dict.update`.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from whymiss.deployments.events.wire import Event, Hash, Removed, Stored
from whymiss.findings import Cause

MAX_BLOCKS = 2_000_000
REMEMBERED_EVICTIONS = 50_000
MAX_POOLS = 4_096


class Publisher(NamedTuple):
    """One sender of events, with its own sequence numbers."""

    topic: bytes
    rank: int


class Place(NamedTuple):
    """Which pool a block is in. The same hash in two pools is two blocks."""

    publisher: Publisher
    group: int
    medium: str | None


@dataclass
class ObservedPool:
    live: dict[Hash, Stored] = field(default_factory=dict)
    extra_copies: Counter[Hash] = field(default_factory=Counter)
    evicted: dict[Hash, Stored] = field(default_factory=dict)
    """The latest to go."""
    cleared: set[Hash] = field(default_factory=set)
    """What the last reset dropped."""
    reports_hits: bool | None = None
    """Whether a request with kv_cache_report_mode="full" has had its hits sent as stored."""
    reported: set[Hash] = field(default_factory=set)

    def copy(self, evicted: int) -> "ObservedPool":
        latest = dict(islice(reversed(self.evicted.items()), evicted))
        return ObservedPool(self.live.copy(), self.extra_copies.copy(), latest)


class ObservedPools:
    def __init__(self) -> None:
        self.by_place: dict[Place, ObservedPool] = {}
        self.recomputed = Counter[Cause]()
        """Tokens that were stored again after an eviction or a reset."""
        self.unknown_removals = 0
        self.overflowed = False

    def apply(self, events: Iterable[Event], publisher: Publisher) -> None:
        pool, group, medium = None, None, None
        for event in events:
            if not isinstance(event, (Removed, Stored)):
                self.clear(publisher)
                continue
            if pool is None or event.group_idx != group or event.medium != medium:
                group, medium = event.group_idx, event.medium
                pool = self._pool(Place(publisher, group or 0, medium))
            if isinstance(event, Stored):
                self._store(pool, event)
                continue
            for block in event.block_hashes:
                if pool.extra_copies and block in pool.extra_copies:
                    pool.extra_copies[block] -= 1
                    if not pool.extra_copies[block]:
                        del pool.extra_copies[block]
                elif (stored := pool.live.pop(block, None)) is not None:
                    pool.evicted[block] = stored
                elif block in pool.reported:
                    # It was a copy after all, so this server repeats prompts for another reason.
                    pool.reported.discard(block)
                    pool.reports_hits = False
                else:
                    self.unknown_removals += 1
        if pool is not None:
            self._stay_within_bounds()

    def clear(self, publisher: Publisher) -> None:
        for place, pool in self.by_place.items():
            if place.publisher == publisher:
                pool.cleared = set(pool.live) or pool.cleared
                pool.live, pool.extra_copies, pool.evicted = {}, Counter(), {}

    def _pool(self, place: Place) -> ObservedPool:
        if place not in self.by_place and len(self.by_place) >= MAX_POOLS:
            self.overflowed = True
            return ObservedPool()
        return self.by_place.get(place) or self.by_place.setdefault(place, ObservedPool())

    def _store(self, pool: ObservedPool, event: Stored) -> None:
        # Otherwise they would keep the whole payload alive.
        event.token_ids, event.extra_keys = event.token_ids.copy(), event.extra_keys.copy()
        blocks = dict.fromkeys(event.block_hashes, event)
        if not pool.live.keys().isdisjoint(blocks):
            if _is_a_hit(pool, event):
                pool.reports_hits = True
                if len(pool.reported) > REMEMBERED_EVICTIONS:
                    pool.reported.clear()
                pool.reported.update(blocks)
                return
            pool.extra_copies.update(pool.live.keys() & blocks)
        if not pool.evicted.keys().isdisjoint(blocks):
            again = [block for block in blocks if pool.evicted.pop(block, None) is not None]
            self.recomputed[Cause.EVICTED] += len(again) * (event.block_size or 0)
        if pool.cleared and (dropped := pool.cleared.intersection(blocks)):
            pool.cleared -= dropped
            self.recomputed[Cause.RESET] += len(dropped) * (event.block_size or 0)
        pool.live.update(blocks)

    def _stay_within_bounds(self) -> None:
        """Forget the oldest blocks past the limits, by halves, so that the cost stays constant."""
        pools = self.by_place.values()
        if sum(len(pool.evicted) for pool in pools) > 2 * REMEMBERED_EVICTIONS:
            for pool in pools:
                pool.evicted = _latest_half(pool.evicted)
        if sum(len(pool.live) + len(pool.cleared) for pool in pools) > MAX_BLOCKS:
            for pool in pools:
                if pool.cleared:
                    pool.cleared = set()
                    return
            self.overflowed = True
            for pool in pools:
                pool.live = _latest_half(pool.live)
                kept = pool.extra_copies.keys() & pool.live.keys()
                pool.extra_copies = Counter({block: pool.extra_copies[block] for block in kept})


def _is_a_hit(pool: ObservedPool, event: Stored) -> bool:
    """Whether an event reports blocks that were reused. It looks just like one for new blocks.

    A prompt whose first blocks are all cached would hit them, and store no copy. The exception is
    its last block, which is always computed, so one block alone settles nothing.
    """
    is_cached = event.parent_block_hash is None and all(
        map(pool.live.__contains__, event.block_hashes)
    )
    may_be = pool.reports_hits or (pool.reports_hits is None and len(event.block_hashes) > 1)
    return is_cached and may_be


def _latest_half(items: dict[Hash, Any]) -> dict[Hash, Any]:
    return dict(islice(items.items(), len(items) // 2, None))
