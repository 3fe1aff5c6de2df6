"""A radix tree of blocks. A node is a run of blocks with no branch, so a prompt costs a few steps
and a few comparisons of bytes, however long it is."""

from collections.abc import Iterator
from typing import cast

from whymiss.prefix.cache.rules import NO_KEYS, Keys
from whymiss.prefix.requests.model import ID_BYTES, common_length
from whymiss.prefix.requests.sharing import lent


class Run:
    """Blocks `start` to `end` of the request that first stored them, whose bytes it borrows."""

    __slots__ = ("children", "end", "keys", "owner", "parent", "start", "tokens", "visit")

    def __init__(
        self, parent: "Run | None", end: int, tokens: bytes, keys: Keys, owner: int
    ) -> None:
        self.parent = parent
        self.start: int = parent.end if parent else 0
        self.end: int = end
        self.tokens = tokens
        self.keys = keys
        self.owner = owner
        self.visit: tuple[int, Run] | None = None
        """The latest request to pass through, and the deepest run that no later one has reached.

        `RunTree.add` keeps this only in the first run of such a stretch, and skips the others.
        """
        self.children: dict[object, Run] = {}

    def lineage(self) -> Iterator["Run"]:
        """This run and those above it, short of the root."""
        run = self
        while run.parent:
            yield run
            run = run.parent


class RunTree:
    def __init__(self, ids_per_block: int) -> None:
        self._stride = ids_per_block * ID_BYTES
        self._ids_per_block = ids_per_block
        self.root = self._new_run(None, 0, b"", NO_KEYS, -1)

    def add(
        self, index: int, tokens: bytes, keys: Keys, asked: int, blocks: int
    ) -> tuple[int, int]:
        """Store `blocks` blocks. Return how many of the first `asked` were known, and from whom."""
        run, known, user, tokens = self.root, 0, -1, lent(tokens)
        while run.end < blocks and (child := self.child_of(run, tokens, keys)):
            visit, start = child.visit, run.end
            assert visit
            run, below = visit[1], None
            end = self.shared_until(run, tokens, keys, start, min(run.end, blocks))
            while run.start >= end and run.parent:
                run, below = run.parent, run
            if end < run.end:
                run, below = self.split(run, end), run
            if below:
                below.visit = visit
            if start < asked:
                known, user = min(end, asked), visit[0]
        if run.end < blocks:
            run = self.grow(run, blocks, tokens, keys, index)
        if blocks and (first := self.child_of(self.root, tokens, keys)):
            first.visit = index, run
        return known, user

    def clear(self) -> None:
        """Free the runs at once. Each refers to its parent, so they would wait for a collection."""
        waiting = [self.root]
        while waiting:
            run = waiting.pop()
            waiting += run.children.values()
            run.children.clear()
            run.visit = None

    def follow(self, run: Run, tokens: bytes, keys: Keys, limit: int) -> Run | None:
        """The child that a request goes on into, split so that the request covers all of it."""
        if (child := self.child_of(run, tokens, keys)) is None:
            return None
        end = self.shared_until(child, tokens, keys, run.end, min(child.end, limit))
        return child if end == child.end else self.split(child, end)

    def child_of(self, run: Run, tokens: bytes, keys: Keys) -> Run | None:
        """Find the child that starts with a request's next block."""
        at = run.end * self._stride
        block = tokens[at : at + self._stride]
        return run.children.get((block, keys.special.get(run.end, keys.usual)))

    def shared_until(self, run: Run, tokens: bytes, keys: Keys, start: int, end: int) -> int:
        """Return the first block from `start` at which a request leaves the path to a run."""
        if tokens is not run.tokens:
            at, stop = start * self._stride, end * self._stride
            theirs = cast("bytes", memoryview(run.tokens)[at:stop])
            if not tokens.startswith(theirs, at):
                end = start + common_length(theirs, tokens[at:stop]) // self._ids_per_block
        return end if keys is run.keys else keys.agree_until(run.keys, start, end)

    def grow(self, run: Run, end: int, tokens: bytes, keys: Keys, owner: int) -> Run:
        child = self._new_run(run, end, tokens, keys, owner)
        self._attach(child, run)
        return child

    def split(self, run: Run, at: int) -> Run:
        """Return a new run for the blocks before `at`. References to the old one keep its end."""
        assert run.parent
        head = self.grow(run.parent, at, run.tokens, run.keys, run.owner)
        head.visit = run.visit
        run.parent, run.start = head, at
        self._attach(run, head)
        return head

    def _attach(self, child: Run, parent: Run) -> None:
        at = child.start * self._stride
        parent.children[child.tokens[at : at + self._stride], child.keys.at(child.start)] = child

    _new_run = Run
