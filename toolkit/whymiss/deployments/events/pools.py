"""Tracks the blocks in each of a server's pools from its events, and finds missed reuse in them.

Applying events is the hot path. A block is only an entry that points at the event that stored it,
so whole events go in with one `dict.update`, and tokens are decoded later.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

from whymiss import prose
from whymiss.deployments.events import wire
from whymiss.deployments.events.wire import Event, Hash, Removed, Stored
from whymiss.findings import Cause, Finding, grouped

MAX_BLOCKS = 2_000_000
REMEMBERED_EVICTIONS = 50_000
MAX_POOLS = 4_096

_RECOMPUTED = {
    Cause.EVICTED: (
        "the pool",
        "were evicted and then computed again",
        "A larger pool would have kept them. Replay the requests to see how large.",
    ),
    Cause.RESET: (
        "AllBlocksCleared",
        "were dropped by a reset or a restart and then computed again",
        "Reset the cache only when the weights change.",
    ),
}
_DUPLICATED = {
    Cause.ADAPTER: (
        "lora_name",
        "under another adapter",
        "Adapters cannot share blocks. Allow room for a copy of each shared prompt.",
    ),
    Cause.SALT: (
        "cache_salt",
        "under another salt",
        "Use one salt for all the requests that may share a cache.",
    ),
    Cause.OTHER_REPLICA: (
        "routing",
        "on another rank or server",
        "Send requests that share a prefix to the same rank and server.",
    ),
}


class Publisher(NamedTuple):
    """Identifies one sender of events, which has its own sequence numbers."""

    topic: bytes
    rank: int


class PoolId(NamedTuple):
    """Identifies a pool. The same hash in two pools is two blocks."""

    publisher: Publisher
    group: int
    medium: str | None


@dataclass
class ObservedPool:
    """Holds one pool's cached and recently evicted blocks."""

    live: dict[Hash, Stored] = field(default_factory=dict)
    extra_copies: Counter[Hash] = field(default_factory=Counter)
    evicted: dict[Hash, Stored] = field(default_factory=dict)
    """The most recently evicted blocks."""
    cleared: set[Hash] = field(default_factory=set)
    """What the last reset dropped."""
    reports_hits: bool | None = None
    """Whether a request with kv_cache_report_mode="full" has had its hits sent as stored."""
    reported: set[Hash] = field(default_factory=set)

    def copy(self, evicted: int) -> "ObservedPool":
        latest = dict(islice(reversed(self.evicted.items()), evicted))
        return ObservedPool(self.live.copy(), self.extra_copies.copy(), latest)


class ObservedPools:
    """Applies events to the pools that they name."""

    def __init__(self) -> None:
        self.by_id: dict[PoolId, ObservedPool] = {}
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
                pool = self._pool(PoolId(publisher, group or 0, medium))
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
        for place, pool in self.by_id.items():
            if place.publisher == publisher:
                pool.cleared = set(pool.live) or pool.cleared
                pool.live, pool.extra_copies, pool.evicted = {}, Counter(), {}

    def _pool(self, place: PoolId) -> ObservedPool:
        if place not in self.by_id and len(self.by_id) >= MAX_POOLS:
            self.overflowed = True
            return ObservedPool()
        return self.by_id.get(place) or self.by_id.setdefault(place, ObservedPool())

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
        pools = self.by_id.values()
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
    """Tell whether a BlockStored event reports reused blocks rather than new copies.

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


class CachedBlock(NamedTuple):
    """Describes one block, with its tokens and extra keys decoded."""

    place: PoolId
    hash: str
    parent: str | None
    adapter: str | None
    copies: int
    """0 once it has been evicted."""
    tokens: tuple[int, ...]
    extra_keys: tuple[Any, ...]
    """Media and the salt. vLLM also lists the adapter there, which is left out."""


def decode_blocks(pools: Mapping[PoolId, ObservedPool]) -> list[CachedBlock]:
    blocks = []
    for place, pool in pools.items():
        held = pool.evicted | pool.live
        for event in {id(event): event for event in held.values()}.values():
            for block, parent, tokens, keys in _split_event(event):
                if held.get(block) is event:
                    del held[block]
                    copies = (block in pool.live) + pool.extra_copies[block]
                    blocks.append(
                        CachedBlock(
                            place, wire.as_hex(block), parent, event.adapter, copies, tokens, keys
                        )
                    )
    return blocks


def block_findings(blocks: Sequence[CachedBlock], recomputed: Mapping[Cause, int]) -> list[Finding]:
    found = [
        Finding(
            cause=cause,
            subject=subject,
            summary=f"At least {prose.count(recomputed[cause], 'token')} {what}.",
            advice=advice,
            cost=recomputed[cause],
            unit="tokens",
        )
        for cause, (subject, what, advice) in _RECOMPUTED.items()
        if recomputed.get(cause)
    ]
    duplicated = _duplicated_tokens(blocks)
    found += [
        Finding(
            cause=cause,
            subject=subject,
            summary=f"{prose.count(duplicated[cause], 'cached token')} repeat a prefix that is "
            f"also cached {where}.",
            advice=advice,
            cost=duplicated[cause],
            unit="tokens",
        )
        for cause, (subject, where, advice) in _DUPLICATED.items()
        if duplicated[cause]
    ]
    held = list(grouped(blocks, lambda block: block.place.publisher).values())
    mismatches = (hashed_differently(held[0], other) for other in held[1:])
    return found + [mismatch for mismatch in mismatches if mismatch][:1]


def hashed_differently(
    before: Sequence[CachedBlock], after: Sequence[CachedBlock]
) -> Finding | None:
    """Return a finding if two servers give the same first blocks different hashes."""
    old, new = _first_blocks(before), _first_blocks(after)
    shared = sorted(old.keys() & new.keys())
    if not shared or any(old[tokens] & new[tokens] for tokens in shared):
        return None
    return Finding(
        cause=Cause.SETTING,
        subject="PYTHONHASHSEED or prefix_caching_hash_algo",
        summary="Tokens and extra keys match, but the hashes of block 0 differ: the seed or the "
        "algorithm differs. Nothing that looks blocks up by hash can share them.",
        advice="Give every server the same PYTHONHASHSEED and --prefix-caching-hash-algo.",
        before=min(old[shared[0]]),
        after=min(new[shared[0]]),
        unit="tokens",
    )


def _split_event(event: Stored) -> Iterator[tuple[Any, ...]]:
    hashes, size = event.block_hashes, event.block_size or 0
    tokens = wire.decode_field(event.token_ids, tuple[int, ...]) or ()
    # Offloading and sliding windows can list fewer blocks than tokens, or no tokens.
    tokens = tokens if len(tokens) == size * len(hashes) else ()
    keys = wire.decode_field(event.extra_keys, list[tuple[Any, ...] | None]) or []
    parent: Hash | None = event.parent_block_hash
    for index, block in enumerate(hashes):
        own = (keys[index] or ()) if len(keys) == len(hashes) else ()
        names_the_adapter = isinstance(event.lora_name, str) and own[:1] == (event.lora_name,)
        yield (
            block,
            None if parent is None else wire.as_hex(parent),
            tokens[index * size : (index + 1) * size],
            own[1:] if names_the_adapter else own,
        )
        parent = block


def _first_blocks(blocks: Sequence[CachedBlock]) -> dict[tuple[int, ...], set[str]]:
    hashes = defaultdict(set)
    for block in blocks:
        if block.tokens and not (block.parent or block.adapter or block.extra_keys):
            hashes[block.tokens].add(block.hash[-16:])  # The part that both forms have.
    return hashes


def _duplicated_tokens(blocks: Sequence[CachedBlock]) -> Counter[Cause]:
    """Count the tokens cached more than once under one prefix, by what separates the copies."""
    children = defaultdict(list)
    for block in blocks:
        if block.copies and block.tokens:
            children[block.place, block.parent].append(block)
    counts = Counter[Cause]()
    pending: list[list[tuple[PoolId, str | None, str]]] = [
        [(place, parent, "") for place, parent in children if parent is None]
    ]
    while pending:
        alike = defaultdict(list)
        for place, parent, salt in pending.pop():
            for block in children.pop((place, parent), ()):
                media = repr([key for key in block.extra_keys if not isinstance(key, str)])
                own_salt = "".join(key for key in block.extra_keys if isinstance(key, str))
                alike[place[1:], block.tokens, media].append((block, salt or own_salt))
        for group in (group for group in alike.values() if len(group) > 1):
            adapters = {block.adapter for block, _ in group}
            keys = {(block.adapter, salt) for block, salt in group}
            held = {(block.adapter, salt, block.place.publisher) for block, salt in group}
            size = len(group[0][0].tokens)
            counts[Cause.ADAPTER] += (len(adapters) - 1) * size
            counts[Cause.SALT] += (len(keys) - len(adapters)) * size
            counts[Cause.OTHER_REPLICA] += (len(held) - len(keys)) * size
            pending.append([(block.place, block.hash, salt) for block, salt in group])
    return counts
