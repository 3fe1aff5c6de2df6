"""The blocks in a pool, decoded, and what they show about missed reuse."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from whymiss import prose
from whymiss.deployments.events import wire
from whymiss.deployments.events.pools import ObservedPool, Place
from whymiss.deployments.events.wire import Hash, Stored
from whymiss.findings import Cause, Finding

_AGAIN = {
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
_TWINS = {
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


class CachedBlock(NamedTuple):
    place: Place
    hash: str
    parent: str | None
    adapter: str | None
    copies: int
    """0 once it has been evicted."""
    tokens: tuple[int, ...]
    extra_keys: tuple[Any, ...]
    """Media and the salt. vLLM also lists the adapter there, which is left out."""


def decoded(pools: Mapping[Place, ObservedPool]) -> list[CachedBlock]:
    blocks = []
    for place, pool in pools.items():
        held = pool.evicted | pool.live
        for event in {id(event): event for event in held.values()}.values():
            for block, parent, tokens, keys in _blocks_of(event):
                if held.get(block) is event:
                    del held[block]
                    copies = (block in pool.live) + pool.extra_copies[block]
                    blocks.append(
                        CachedBlock(
                            place, wire.as_hex(block), parent, event.adapter, copies, tokens, keys
                        )
                    )
    return blocks


def findings(blocks: Sequence[CachedBlock], recomputed: Mapping[Cause, int]) -> list[Finding]:
    found = [
        Finding(
            cause=cause,
            subject=subject,
            summary=f"At least {prose.count(recomputed[cause], 'token')} {what}.",
            advice=advice,
            cost=recomputed[cause],
            unit="tokens",
        )
        for cause, (subject, what, advice) in _AGAIN.items()
        if recomputed.get(cause)
    ]
    twins = _twin_tokens(blocks)
    found += [
        Finding(
            cause=cause,
            subject=subject,
            summary=f"{prose.count(twins[cause], 'cached token')} repeat a prefix that is also "
            f"cached {where}.",
            advice=advice,
            cost=twins[cause],
            unit="tokens",
        )
        for cause, (subject, where, advice) in _TWINS.items()
        if twins[cause]
    ]
    by_publisher = defaultdict(list)
    for block in blocks:
        by_publisher[block.place.publisher].append(block)
    held = list(by_publisher.values())
    mismatches = (hashed_differently(held[0], other) for other in held[1:])
    return found + [mismatch for mismatch in mismatches if mismatch][:1]


def hashed_differently(
    before: Sequence[CachedBlock], after: Sequence[CachedBlock]
) -> Finding | None:
    """A finding if two servers hash the same first blocks differently. Later keys are not whole."""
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


def _blocks_of(event: Stored) -> Iterator[tuple[Any, ...]]:
    hashes, size = event.block_hashes, event.block_size or 0
    tokens = wire.unpacked(event.token_ids, tuple[int, ...]) or ()
    # Offloading and sliding windows can list fewer blocks than tokens, or no tokens.
    tokens = tokens if len(tokens) == size * len(hashes) else ()
    keys = wire.unpacked(event.extra_keys, list[tuple[Any, ...] | None]) or []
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


def _twin_tokens(blocks: Sequence[CachedBlock]) -> Counter[Cause]:
    """The tokens cached more than once under the same prefix, by what sets the copies apart."""
    children = defaultdict(list)
    for block in blocks:
        if block.copies and block.tokens:
            children[block.place, block.parent].append(block)
    counts = Counter[Cause]()
    pending: list[list[tuple[Place, str | None, str]]] = [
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
