"""Simulates vLLM's reference-counted block pool, from which every KV cache group draws.

Blocks with no hash are interchangeable, so they are only counted, and are None in a block table.
"""

import sys
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import msgspec

NEVER = -1
_NO_GROUP = -1


class CachedBlock(msgspec.Struct, gc=False, eq=False):
    """Stands for one physical block that has a hash."""

    group: int
    key: int
    """Stands for vLLM's hash: equal prefixes have equal keys."""
    ref_count: int
    producer: int
    last_user: int
    stale_entries: int = 0
    """How many of its places in the free queue it has left. They are skipped when reached."""


class CachedBlockMap:
    """Maps keys to one group's cached blocks."""

    def __init__(self) -> None:
        self.oldest: list[CachedBlock | None] = []
        """The copy that a look-up finds."""
        self.duplicates: dict[int, list[CachedBlock]] = {}
        """Later copies. vLLM keeps a recomputed block beside the one that it already has."""
        self.evictors = array("i")
        """The request that last pushed out a key's only copy."""


KeyChange = tuple[int, int, Sequence[int], bool]
"""The latest request admitted, the request that acted, some keys, and whether they are cached."""


class ChangeLog:
    """Records the keys that a group gained and lost. It is packed, since there can be millions."""

    def __init__(self) -> None:
        self._headers, self._keys = array("q"), array("I")

    def add(self, latest: int, actor: int, keys: list[int], *, is_cached: bool) -> None:
        self._keys.fromlist(keys)
        self._headers.fromlist([latest, actor, len(self._keys), is_cached])

    def __iter__(self) -> Iterator[KeyChange]:
        start = 0
        for at in range(0, len(self._headers), 4):
            latest, actor, end, is_cached = self._headers[at : at + 4]
            yield latest, actor, self._keys[start:end], bool(is_cached)
            start = end


class BlockPool:
    """Allocates, caches and frees blocks, evicting the least recently used."""

    def __init__(
        self, num_blocks: int | None, groups: int, recorded: int, *, reuses_unhashed_first: bool
    ) -> None:
        """Make an empty pool. The gains and losses of group `recorded` go into `changes`."""
        # vLLM never hands out block 0.
        self.capacity = self.free = num_blocks - 1 if num_blocks else sys.maxsize
        self.block_maps = [CachedBlockMap() for _ in range(groups)]
        self.changes = ChangeLog()
        self.latest = 0
        """The highest index among the requests admitted so far."""
        self.most_needed = 0
        """The most blocks that were ever in use or cached, or in use and asked for."""
        self._recorded = recorded
        self._reuses_unhashed_first = reuses_unhashed_first
        self._empty = self.capacity
        self._queue: deque[CachedBlock] = deque()
        """Free blocks that are cached, the least recently used first."""
        self._evict_first: dict[CachedBlock, None] = {}
        """Free blocks that were moved ahead of the queue. The last added is evicted first."""

    def add_keys(self, count: int) -> None:
        for block_map in self.block_maps:
            block_map.oldest += [None] * count
            block_map.evictors += array("i", [NEVER]) * count

    def can_reserve(self, count: int) -> bool:
        self.most_needed = max(self.most_needed, self.capacity - self.free + count)
        return count <= self.free

    def allocate(self, count: int, request_index: int) -> int:
        """Take free blocks, empty ones first, and return how many cached ones that evicted."""
        self.free -= count
        self._empty -= count
        if self.capacity - self._empty > self.most_needed:
            self.most_needed = self.capacity - self._empty
        if self._empty >= 0:
            return 0
        evicted, self._empty = -self._empty, 0
        block_maps, recorded, lost = self.block_maps, self._recorded, []
        for block in self._pop_lru(evicted):
            group, key = block.group, block.key
            if group == _NO_GROUP:
                evicted -= 1
            elif key in (block_map := block_maps[group]).duplicates:
                _drop_one_copy(block_map, block)
            else:
                block_map.oldest[key] = None
                block_map.evictors[key] = request_index
                if group == recorded:
                    lost.append(key)
        if lost:
            self.changes.add(self.latest, request_index, lost, is_cached=False)
        return evicted

    def cache_blocks(self, group: int, keys: list[int], producer: int) -> list[CachedBlock]:
        """Give keys to blocks that a request holds, so that others can hit them."""
        block_map = self.block_maps[group]
        oldest, blocks = block_map.oldest, []
        for key in keys:
            blocks.append(block := CachedBlock(group, key, 1, producer, producer))
            if oldest[key] is None:
                oldest[key] = block
            else:
                block_map.duplicates.setdefault(key, []).append(block)
        if group == self._recorded:
            self.changes.add(self.latest, producer, keys, is_cached=True)
        return blocks

    def touch(self, blocks: Iterable[CachedBlock], last_user: int) -> None:
        evict_first = self._evict_first
        for block in blocks:
            if not block.ref_count:
                self.free -= 1
                if evict_first and block in evict_first:
                    del evict_first[block]
                else:
                    block.stale_entries += 1
            block.ref_count += 1
            block.last_user = last_user

    def release(self, blocks: Iterable[CachedBlock | None]) -> None:
        """Drop a reference to each block. Those that come first will be evicted first."""
        queue, before, emptied = self._queue, len(self._queue), 0
        for block in blocks:
            if block is not None:
                block.ref_count -= 1
                if not block.ref_count:
                    queue.append(block)
            elif self._reuses_unhashed_first:
                emptied += 1
            else:
                queue.append(CachedBlock(_NO_GROUP, 0, 0, NEVER, NEVER))
        self._empty += emptied
        self.free += emptied + len(queue) - before

    def evict_next(self, block: CachedBlock) -> None:
        """Move a block ahead of the queue, unless it is in use."""
        if block.ref_count:
            return
        if block in self._evict_first:
            del self._evict_first[block]
        else:
            block.stale_entries += 1
        self._evict_first[block] = None

    def reset(self, index: int) -> None:
        """Drop every block, just before the request with this index. None may be in use."""
        self.latest, most_needed = index, self.most_needed
        dropped = [*self._evict_first, *self._queue]
        self.allocate(self.capacity, index)
        self._queue.clear()
        self.free = self._empty = self.capacity
        self.most_needed = most_needed
        for block in dropped:
            if block.group != _NO_GROUP:
                self.block_maps[block.group].evictors[block.key] = NEVER

    def _pop_lru(self, count: int) -> list[CachedBlock]:
        """Take the next blocks to be evicted out of the queue."""
        blocks = []
        while count and self._evict_first:
            blocks.append(self._evict_first.popitem()[0])
            count -= 1
        oldest = self._queue.popleft
        while count:
            block = oldest()
            if block.stale_entries:
                block.stale_entries -= 1
            else:
                blocks.append(block)
                count -= 1
        return blocks


def _drop_one_copy(block_map: CachedBlockMap, block: CachedBlock) -> None:
    duplicates = block_map.duplicates[block.key]
    if block_map.oldest[block.key] is block:
        block_map.oldest[block.key] = duplicates.pop(0)
    else:
        duplicates.remove(block)
    if not duplicates:
        del block_map.duplicates[block.key]
