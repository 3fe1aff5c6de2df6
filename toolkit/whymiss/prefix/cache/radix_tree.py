"""A radix tree of blocks. A node is a run of blocks with no branch, so a prompt costs a few steps
and a few comparisons of bytes, however long it is."""

from collections.abc import Iterator
from typing import cast

from whymiss.prefix.cache.rules import NO_KEYS, Keys
from whymiss.prefix.requests.model import ID_BYTES, common_length
from whymiss.prefix.requests.sharing import lent


class RadixNode:
    """Blocks `start` to `end` of the request that first stored them, whose bytes it borrows."""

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
        """The latest request to pass through, and the deepest run that no later one has reached.

        `RunTree.add` keeps this only in the first run of such a stretch, and skips the others.
        """
        self.children: dict[object, RadixNode] = {}

    def path_to_root(self) -> Iterator["RadixNode"]:
        """This run and those above it, short of the root."""
        node = self
        while node.parent:
            yield node
            node = node.parent


class RadixTree:
    def __init__(self, ids_per_block: int) -> None:
        self._stride = ids_per_block * ID_BYTES
        self._ids_per_block = ids_per_block
        self.root = self._new_node(None, 0, b"", NO_KEYS, -1)

    def add(
        self, index: int, tokens: bytes, keys: Keys, asked: int, blocks: int
    ) -> tuple[int, int]:
        """Store `blocks` blocks. Return how many of the first `asked` were known, and from whom."""
        node, known, last_user, tokens = self.root, 0, -1, lent(tokens)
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
        """Free the runs at once. Each refers to its parent, so they would wait for a collection."""
        waiting = [self.root]
        while waiting:
            node = waiting.pop()
            waiting += node.children.values()
            node.children.clear()
            node.visit = None

    def follow(self, node: RadixNode, tokens: bytes, keys: Keys, limit: int) -> RadixNode | None:
        """The child that a request goes on into, split so that the request covers all of it."""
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
        """Return the first block from `start` at which a request leaves the path to a run."""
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
        """Return a new run for the blocks before `at`. References to the old one keep its end."""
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
