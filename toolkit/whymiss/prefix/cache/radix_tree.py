"""Stores token sequences in a radix tree of blocks.

A node is a run of blocks with no branch, so a prompt costs a few steps and a few comparisons of
bytes, however long it is.
"""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, cast

from whymiss.prefix.cache.rules import NO_KEYS, Keys
from whymiss.prefix.requests.model import ID_BYTES, common_length
from whymiss.prefix.requests.sharing import backing_bytes


class RadixNode:
    """Covers blocks `start` to `end` of the request that first stored them, sharing its bytes."""

    __slots__ = ("children", "end", "keys", "owner", "parent", "start", "tokens", "visit")

    def __init__(
        self, parent: "RadixNode | None", end: int, tokens: bytes, keys: Keys, owner: int
    ) -> None:
        self.parent = parent
        self.start: int = parent.end if parent else 0
        self.end: int = end
        self.tokens = tokens
        self.keys = keys
        self.owner = owner
        self.visit: tuple[int, RadixNode] | None = None
        """The latest request to pass through, and the deepest node that no later one has reached.

        `RadixTree.add` keeps this only in the first node of such a path, and skips the others.
        """
        self.children: dict[object, RadixNode] = {}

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
        self.root = self._new_node(None, 0, b"", NO_KEYS, -1)

    def add(
        self, index: int, tokens: bytes, keys: Keys, asked: int, blocks: int
    ) -> tuple[int, int]:
        """Store a request's first `blocks` blocks.

        Return how many of its first `asked` were already there, and the last request that had them.
        """
        node, known, last_user, tokens = self.root, 0, -1, backing_bytes(tokens)
        while node.end < blocks and (child := self.child_of(node, tokens, keys)):
            visit, start = child.visit, node.end
            assert visit
            node, below = visit[1], None
            end = self.shared_until(node, tokens, keys, start, min(node.end, blocks))
            while node.start >= end and node.parent:
                node, below = node.parent, node
            if end < node.end:
                node, below = self.split(node, end), node
            if below:
                below.visit = visit
            if start < asked:
                known, last_user = min(end, asked), visit[0]
        if node.end < blocks:
            node = self.grow(node, blocks, tokens, keys, index)
        if blocks and (first := self.child_of(self.root, tokens, keys)):
            first.visit = index, node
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
        end = self.shared_until(child, tokens, keys, node.end, min(child.end, limit))
        return child if end == child.end else self.split(child, end)

    def child_of(self, node: RadixNode, tokens: bytes, keys: Keys) -> RadixNode | None:
        """Find the child that starts with a request's next block."""
        at = node.end * self._stride
        block = tokens[at : at + self._stride]
        return node.children.get((block, keys.special.get(node.end, keys.usual)))

    def shared_until(self, node: RadixNode, tokens: bytes, keys: Keys, start: int, end: int) -> int:
        """Return the first block from `start` at which a request leaves the path to a node."""
        if tokens is not node.tokens:
            at, stop = start * self._stride, end * self._stride
            stored = cast("bytes", memoryview(node.tokens)[at:stop])
            if not tokens.startswith(stored, at):
                end = start + common_length(stored, tokens[at:stop]) // self._ids_per_block
        return end if keys is node.keys else keys.agree_until(node.keys, start, end)

    def grow(self, node: RadixNode, end: int, tokens: bytes, keys: Keys, owner: int) -> RadixNode:
        child = self._new_node(node, end, tokens, keys, owner)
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
        parent.children[child.tokens[at : at + self._stride], child.keys.at(child.start)] = child

    _new_node = RadixNode
