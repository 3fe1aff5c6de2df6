"""Stores token sequences in a radix tree of blocks.

A node is a run of blocks with no branch, so a prompt costs a few steps and a few comparisons of
bytes, however long it is.
"""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, cast

import msgspec

from whymiss.prefix.cache.rules import NO_KEYS, Keys
from whymiss.prefix.requests.model import ID_BYTES, common_length
from whymiss.prefix.requests.sharing import backing_bytes


class RadixNode(msgspec.Struct, eq=False):
    """Covers blocks `start` to `end` of the request that first stored them, sharing its bytes."""

    parent: "RadixNode | None"
    start: int
    end: int
    tokens: bytes
    keys: Keys
    owner: int
    visit: "tuple[int, RadixNode] | None" = None
    """The latest request to pass through, and the deepest node that no later one has reached.

    `RadixTree.add` keeps this only in the first node of such a path, and skips the others.
    """
    children: "dict[object, RadixNode]" = {}

    def __repr__(self) -> str:
        return f"<blocks {self.start} to {self.end} of request {self.owner}>"

    def path_to_root(self) -> Iterator["RadixNode"]:
        """Yield this node and its ancestors, without the root."""
        node = self
        while node.parent:
            yield node
            node = node.parent


Node = TypeVar("Node", bound=RadixNode)


def breadth_first(roots: Iterable[Node]) -> list[Node]:
    """List the roots and then every node below them, parents before children."""
    nodes: list[Any] = list(roots)
    for node in nodes:  # The list grows as it is read.
        nodes += node.children.values()
    return nodes


class RadixTree:
    """Finds the longest stored prefix of a request, comparing tokens and extra keys."""

    def __init__(self, ids_per_block: int) -> None:
        self._stride = ids_per_block * ID_BYTES
        self._ids_per_block = ids_per_block
        self.root = self._new_node(None, 0, 0, b"", NO_KEYS, -1)

    def add(
        self, index: int, tokens: bytes, keys: Keys, asked: int, blocks: int
    ) -> tuple[int, int]:
        """Store a request's first `blocks` blocks.

        Return how many of its first `asked` were already there, and the last request that had them.
        """
        node, known, last_user, tokens = self.root, 0, -1, backing_bytes(tokens)
        first = None
        while node.end < blocks and (child := self.child_of(node, tokens, keys)):
            first, visit, start = first or child, child.visit, node.end
            assert visit
            node, below = visit[1], None
            end = self.shared_until(child, node, tokens, keys, blocks)
            while node.start >= end and node.parent:
                node, below = node.parent, node
            if end < node.end:
                node, below = self.split(node, end), node
                first = node if first is below else first
            if below:
                below.visit = visit
            if start < asked:
                known, last_user = end if end < asked else asked, visit[0]
        if node.end < blocks:
            node = self.grow(node, blocks, tokens, keys, index)
        if blocks:
            (first or node).visit = index, node
        return known, last_user

    def clear(self) -> None:
        """Free the nodes now. Each refers to its parent, so they would wait for a collection."""
        for node in breadth_first([self.root]):
            node.children.clear()
            node.visit = None

    def follow(self, node: RadixNode, tokens: bytes, keys: Keys, limit: int) -> RadixNode | None:
        """Return the child that a request continues into, split where the request leaves it."""
        if (child := self.child_of(node, tokens, keys)) is None:
            return None
        end = self.shared_until(child, child, tokens, keys, limit)
        return child if end == child.end else self.split(child, end)

    def child_of(self, node: RadixNode, tokens: bytes, keys: Keys) -> RadixNode | None:
        """Find the child that starts with a request's next block."""
        at = node.end * self._stride
        block = tokens[at : at + self._stride]
        extra = keys.special.get(node.end, keys.usual)
        return node.children.get((block, extra) if extra else block)

    def shared_until(
        self, first: RadixNode, node: RadixNode, tokens: bytes, keys: Keys, limit: int
    ) -> int:
        """Return the block, up to `limit`, where a request leaves the path between two nodes."""
        # Most requests leave at the first fork, which spares a search for the place.
        if node is not first and self.child_of(first, tokens, keys) is None:
            node = first
        start, end = first.start, node.end if node.end < limit else limit
        if tokens is not node.tokens:
            at, stop = start * self._stride, end * self._stride
            stored = cast("bytes", memoryview(node.tokens)[at:stop])
            if not tokens.startswith(stored, at):
                end = start + common_length(stored, tokens, at) // self._ids_per_block
        return end if keys is node.keys else keys.agree_until(node.keys, start, end)

    def grow(self, node: RadixNode, end: int, tokens: bytes, keys: Keys, owner: int) -> RadixNode:
        child = self._new_node(node, node.end, end, tokens, keys, owner)
        self._attach(child, node)
        return child

    def split(self, node: RadixNode, at: int) -> RadixNode:
        """Split a node at block `at` and return the new head. The old object becomes the tail."""
        assert node.parent
        head = self.grow(node.parent, at, node.tokens, node.keys, node.owner)
        head.visit = node.visit
        node.parent, node.start = head, at
        self._attach(node, head)
        return head

    def _attach(self, child: RadixNode, parent: RadixNode) -> None:
        at = child.start * self._stride
        block, keys = child.tokens[at : at + self._stride], child.keys
        extra = keys.special.get(child.start, keys.usual)
        parent.children[(block, extra) if extra else block] = child

    _new_node = RadixNode
