"""A pool of counted blocks, from which every group of layers draws.

A block with no hash is like any other, so it is only counted, and stands as None in a table.
"""

import sys
from collections import OrderedDict
from collections.abc import Iterable

import msgspec

NEVER = -1
_NO_GROUP = -1


class CachedBlock(msgspec.Struct, gc=False, eq=False):
    group: int
    key: int
    """Stands for vLLM's hash: equal prefixes have equal keys."""
    holders: int
    maker: int
    user: int


class Shelf:
    """One group's cached blocks, by key."""

    def __init__(self) -> None:
        self.oldest: list[CachedBlock | None] = []
        """The copy that a look-up finds."""
        self.spares: dict[int, list[CachedBlock]] = {}
        """Later copies. vLLM keeps a recomputed block beside the one that it already has."""
        self.evictors: list[int] = []
        """The request that last pushed out a key's only copy."""


KeyChange = tuple[int, int, list[int], bool]
"""The latest request admitted, the request that acted, some keys, and whether they are cached."""


class BlockPool:
    def __init__(
        self, num_blocks: int | None, groups: int, recorded: int, *, reuses_unhashed_first: bool
    ) -> None:
        """`recorded` is the group whose gains and losses go into `changes`."""
        # vLLM never hands out block 0.
        self.capacity = self.free = num_blocks - 1 if num_blocks else sys.maxsize
        self.shelves = [Shelf() for _ in range(groups)]
        self.changes: list[KeyChange] = []
        self.latest = 0
        """The highest index among the requests admitted so far."""
        self.most_needed = 0
        """The most blocks that were ever in use or cached, or in use and asked for."""
        self._recorded = recorded
        self._reuses_unhashed_first = reuses_unhashed_first
        self._empty = self.capacity
        self._queue: OrderedDict[CachedBlock, None] = OrderedDict()

    def add_keys(self, count: int) -> None:
        for shelf in self.shelves:
            shelf.oldest += [None] * count
            shelf.evictors += [NEVER] * count

    def can_reserve(self, count: int) -> bool:
        self.most_needed = max(self.most_needed, self.capacity - self.free + count)
        return count <= self.free

    def take(self, count: int, taker: int) -> int:
        """Take free blocks, empty ones first, and return how many cached ones that evicted."""
        self.free -= count
        self._empty -= count
        if self.capacity - self._empty > self.most_needed:
            self.most_needed = self.capacity - self._empty
        if self._empty >= 0:
            return 0
        evicted, self._empty = -self._empty, 0
        pop, shelves, recorded, lost = self._queue.popitem, self.shelves, self._recorded, []
        for _ in range(evicted):
            block = pop(False)[0]
            group, key = block.group, block.key
            if group == _NO_GROUP:
                evicted -= 1
            elif key in (shelf := shelves[group]).spares:
                _drop_one_copy(shelf, block)
            else:
                shelf.oldest[key] = None
                shelf.evictors[key] = taker
                if group == recorded:
                    lost.append(key)
        if lost:
            self.changes.append((self.latest, taker, lost, False))
        return evicted

    def store(self, group: int, keys: list[int], maker: int) -> list[CachedBlock]:
        """Give keys to blocks that a request holds, so that others can hit them."""
        shelf = self.shelves[group]
        oldest, blocks = shelf.oldest, []
        for key in keys:
            blocks.append(block := CachedBlock(group, key, 1, maker, maker))
            if oldest[key] is None:
                oldest[key] = block
            else:
                shelf.spares.setdefault(key, []).append(block)
        if group == self._recorded:
            self.changes.append((self.latest, maker, keys, True))
        return blocks

    def hold(self, blocks: Iterable[CachedBlock], user: int) -> None:
        queue, before = self._queue, len(self._queue)
        for block in blocks:
            if not block.holders:
                del queue[block]
            block.holders += 1
            block.user = user
        self.free -= before - len(queue)

    def release(self, blocks: Iterable[CachedBlock | None]) -> None:
        """Let go of blocks. Those that come first will be evicted first."""
        queue = self._queue
        for block in blocks:
            if block is not None:
                block.holders -= 1
                if not block.holders:
                    queue[block] = None
            elif self._reuses_unhashed_first:
                self._empty += 1
            else:
                queue[CachedBlock(_NO_GROUP, 0, 0, NEVER, NEVER)] = None
        self.free = self._empty + len(queue)

    def evict_next(self, block: CachedBlock) -> None:
        """Move a block to the front of the queue, unless it is in use."""
        if not block.holders:
            self._queue.move_to_end(block, last=False)

    def reset(self, index: int) -> None:
        """Drop every block, just before the request with this index. None may be in use."""
        self.latest, most_needed, dropped = index, self.most_needed, list(self._queue)
        self.take(self.capacity, index)
        self.free = self._empty = self.capacity
        self.most_needed = most_needed
        for block in dropped:
            if block.group != _NO_GROUP:
                self.shelves[block.group].evictors[block.key] = NEVER


def _drop_one_copy(shelf: Shelf, block: CachedBlock) -> None:
    spares = shelf.spares[block.key]
    if shelf.oldest[block.key] is block:
        shelf.oldest[block.key] = spares.pop(0)
    else:
        spares.remove(block)
    if not spares:
        del shelf.spares[block.key]
