"""Gives each distinct block an integer key, and records the pool's history by radix node."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

import msgspec

from whymiss.prefix.cache.history import RecordedNode
from whymiss.prefix.cache.radix_tree import RadixNode, RadixTree, breadth_first
from whymiss.prefix.cache.rules import Keys
from whymiss.prefix.cache.scheduler.block_pool import KeyChange
from whymiss.prefix.requests.sharing import backing_bytes


class IndexedNode(RecordedNode):
    """Adds to a radix node the integer keys of its blocks, and their evictions."""

    base: int = 0
    """A block's key is this plus its position."""
    losses: list[tuple[int, int, int]] = msgspec.field(default_factory=list)
    """A request, and the start and end of the blocks that it evicted."""

    @property
    def block_keys(self) -> range:
        return range(self.base + self.start, self.base + self.end)

    def evictions(self, block: int) -> list[int]:
        return [evictor for evictor, start, end in self.losses if start <= block < end]


class BlockIndex(RadixTree):
    """Numbers blocks so that equal prefixes get equal keys, which stand in for vLLM's hashes."""

    _new_node = IndexedNode
    root: IndexedNode

    def __init__(self, ids_per_block: int) -> None:
        super().__init__(ids_per_block)
        self.key_count = 0

    def insert(self, index: int, tokens: bytes, keys: Keys, blocks: int) -> IndexedNode:
        """Number a request's blocks, and return the node in which they end."""
        node: RadixNode = self.root
        tokens = backing_bytes(tokens)
        while node.end < blocks and (child := self.follow(node, tokens, keys, blocks)):
            node = child
        if node.end < blocks:
            node = new = cast("IndexedNode", self.grow(node, blocks, tokens, keys, index))
            new.base = self.new_keys(new.end - new.start).start - new.start
        return cast("IndexedNode", node)

    def new_keys(self, count: int) -> range:
        self.key_count += count
        return range(self.key_count - count, self.key_count)

    def keys_of(self, last_node: IndexedNode) -> list[int]:
        keys: list[int] = []
        for node in reversed(cast("list[IndexedNode]", list(last_node.path_to_root()))):
            keys += node.block_keys
        return keys

    def cut(self, last_node: IndexedNode, end: int) -> IndexedNode:
        """Split a path at block `end`, and return the last node before that point."""
        for node in last_node.path_to_root():
            if node.start < end:
                return cast("IndexedNode", node if node.end <= end else self.split(node, end))
        return self.root

    def count_hit(self, last_node: IndexedNode, end: int) -> None:
        self.cut(last_node, end).hits_ending += 1

    def split(self, node: RadixNode, at: int) -> IndexedNode:
        head, tail = cast("IndexedNode", super().split(node, at)), cast("IndexedNode", node)
        head.base = tail.base
        return head

    def keep_only(self, last_nodes: Iterable[RadixNode]) -> None:
        """Drop the nodes that lie on none of these paths."""
        wanted = {node for last_node in last_nodes for node in last_node.path_to_root()}
        for node in (self.root, *wanted):
            node.children = {key: child for key, child in node.children.items() if child in wanted}

    def nodes(self) -> list[IndexedNode]:
        """List every node but the root, parents first."""
        return breadth_first([self.root])[1:]

    def write_history(self, changes: Iterable[KeyChange]) -> None:
        """Fill in each node's history. Only the tree needs it, so it is done on demand."""
        nodes = sorted(self.nodes(), key=lambda node: node.block_keys.start)
        starts = [node.block_keys.start for node in nodes]
        for node in nodes:
            node.history, node.losses = [], []
        cached = bytearray(self.key_count)
        for step, actor, keys, is_cached in changes:
            for node, start, end in _key_ranges(keys, nodes, starts):
                cached[start:end] = bytes([is_cached]) * (end - start)
                if not is_cached:
                    node.losses.append((actor, start - node.base, end - node.base))
                last = cached.rfind(1, node.base + node.start, node.base + node.end)
                if node.history and node.history[-1][0] == step:
                    node.history.pop()
                node.history.append((step, node.start if last < 0 else last + 1 - node.base))
        for node in nodes:
            # A window may pass over a node and keep none of it.
            node.history = node.history or [(node.owner, node.start)]


def _key_ranges(
    keys: Sequence[int], nodes: list[IndexedNode], starts: list[int]
) -> Iterator[tuple[IndexedNode, int, int]]:
    """Group keys into ranges, each within a node. Keys of unlogged output are skipped."""
    keys, at = sorted(keys), 0
    while at < len(keys):
        first, number = keys[at], bisect_right(starts, keys[at]) - 1
        stop = nodes[number].base + nodes[number].end if number >= 0 else 0
        after = max(bisect_left(keys, stop, at), at + 1)
        while keys[after - 1] - first != after - 1 - at:  # There is a gap, which is rare.
            after -= 1
        if first < stop:
            yield nodes[number], first, first + after - at
        at = after
