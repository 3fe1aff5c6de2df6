"""Computes a log's hit rate at many pool sizes, much faster than a replay at each.

The finished tree is first cut into chains that follow its heaviest branches, so that a path
crosses few of them. No tokens are compared again, and no history is kept.
"""

import gc
from collections import defaultdict

from whymiss.prefix.cache.radix_tree import RadixNode, breadth_first
from whymiss.prefix.cache.rules import RELEASES
from whymiss.prefix.cache.simulation import Simulation, without_garbage_collection

Path = tuple[tuple[int, int], ...]
"""Each chain that a request crosses, and the block at which it leaves it."""

_ENDLESS = 1 << 62


def hit_rates(unbounded: Simulation, sizes: list[int]) -> list[float]:
    """Return `unbounded.rerun(num_blocks=size).hit_rate` for each size, without rerunning."""
    with without_garbage_collection():
        paths = _paths(unbounded)
        total = max(unbounded.prompt_tokens, 1)
        return [_cached_tokens(unbounded, paths, num_blocks) / total for num_blocks in sizes]


def _cached_tokens(unbounded: Simulation, paths: list[Path], num_blocks: int) -> int:
    log, size = unbounded.log, unbounded.setup.block_size
    release = RELEASES[unbounded.setup.rules.release]
    room, hit_blocks = (num_blocks - 1) * size, 0
    pools: defaultdict[int, _CountingPool] = defaultdict(
        lambda: _CountingPool(num_blocks - 1, release.reuses_partial_first)
    )
    for index, request in enumerate(log.requests):
        if index in log.resets:
            pools.clear()
        if request.prompt_length <= room:
            limit = (request.prompt_length - 1) // size if request.reads_cache else 0
            full, partial = divmod(min(request.fed_length, room), size)
            pool = pools[unbounded.pool_of(index)]
            hit_blocks += pool.serve(paths[index], limit, full, partial > 0)
    # A pool is a ring of references. Only what was made since the last collection is looked at.
    pools.clear()
    gc.collect(0)
    return hit_blocks * size


def _paths(unbounded: Simulation) -> list[Path]:
    nodes: list[RadixNode] = breadth_first(pool.root for pool in unbounded.pools)
    weights: defaultdict[RadixNode | None, int] = defaultdict(int)
    for node in reversed(nodes):
        weights[node] += 1
        weights[node.parent] += weights[node]
    paths: dict[RadixNode, Path] = {}
    for node in nodes:
        path = paths.setdefault(node, ())
        heaviest = max(node.children.values(), key=weights.__getitem__, default=None)
        for child in node.children.values():
            if child is heaviest and path:
                paths[child] = (*path[:-1], (path[-1][0], child.end))
            else:
                paths[child] = (*path, (len(paths), child.end))
    return [paths[outcome.last_node] for outcome in unbounded.outcomes]


class _Stretch:
    """Groups the blocks of a chain that have the same copies. A chain's last one has no end."""

    __slots__ = ("copies", "end", "next", "start")
    next: "_Stretch"

    def __init__(self, start: int, end: int = _ENDLESS) -> None:
        self.start, self.end = start, end
        self.copies: list[_Blocks] = []

    def cut(self, at: int) -> None:
        tail = _Stretch(at, self.end)
        if self.end != _ENDLESS:
            tail.next = self.next
        self.next, self.end = tail, at
        for copy in self.copies:
            if copy.end > at:
                tail.copies.append(back := _Blocks(tail, copy.end))
                back.link_before(copy)
                copy.end = at


class _Blocks:
    """Links the physical blocks that hold a stretch, up to `end`, into the free queue."""

    __slots__ = ("end", "newer", "older", "stretch")
    older: "_Blocks"
    newer: "_Blocks"

    def __init__(self, stretch: _Stretch, end: int) -> None:
        self.stretch, self.end = stretch, end

    def link_before(self, newer: "_Blocks") -> None:
        self.older, self.newer = newer.older, newer
        newer.older.newer = newer.older = self

    def unlink(self) -> None:
        self.older.newer, self.newer.older = self.newer, self.older


class _CountingPool:
    def __init__(self, capacity: int, reuses_partial_first: bool) -> None:
        self._empty = capacity
        self._reuses_partial_first = reuses_partial_first
        self._chains: dict[int, _Stretch] = {}
        self._anchor = anchor = _Blocks(_Stretch(0), 0)
        anchor.older = anchor.newer = anchor

    def serve(self, path: Path, limit: int, full: int, has_partial: bool) -> int:
        """Return the blocks that hit, of the first `limit`. `full` blocks are cached afterwards."""
        held: list[_Blocks] = []
        at, hit = 0, -1
        for chain, leaves_at in path:
            if at >= full:
                break
            stretch = self._chains.get(chain) or self._chains.setdefault(chain, _Stretch(at))
            end, before = min(leaves_at, full), None
            while at < end:
                copies = stretch.copies
                if hit < 0 and not (copies and at < limit):
                    hit = at
                    self._take(full + has_partial - hit)
                at = min(end, stretch.end) if hit >= 0 else min(end, limit, copies[0].end)
                if at < stretch.end:
                    stretch.cut(at)
                if hit < 0:
                    (copy := copies[0]).unlink()
                else:
                    copies.append(copy := _Blocks(stretch, at))
                if before and len(copies) == 1 == len(before.copies):
                    before.end = held[-1].end = at
                    before.next = stretch.next
                else:
                    held.append(copy)
                    before = stretch
                stretch = stretch.next
        if hit < 0:
            hit = at
            self._take(has_partial)
        if has_partial and self._reuses_partial_first:
            self._empty += 1
        elif has_partial:
            held.append(unhashed := _Blocks(_Stretch(0), 1))
            unhashed.stretch.copies.append(unhashed)
        for copy in reversed(held):
            copy.link_before(self._anchor)
        return hit

    def _take(self, count: int) -> None:
        self._empty -= count
        while self._empty < 0:
            copy = self._anchor.newer
            taken = min(-self._empty, copy.end - copy.stretch.start)
            self._empty += taken
            copy.end -= taken
            if copy.end == copy.stretch.start:
                copy.unlink()
                copy.stretch.copies.remove(copy)
