"""A radix tree of blocks. A node is a run of blocks with no branch, so a prompt costs a few steps
and a few comparisons of bytes, however long it is."""

from collections.abc import Iterator

from whymiss.prefix.cache.rules import NO_KEYS, Keys
from whymiss.prefix.requests.model import ID_BYTES, common_length
from whymiss.prefix.requests.sharing import lent


class Run:
    """Blocks `start` to `end` of the request that first stored them, whose bytes it borrows."""

    __slots__ = ("children", "end", "keys", "owner", "parent", "start", "tokens", "user")

    def __init__(
        self, parent: "Run | None", end: int, tokens: bytes, keys: Keys, owner: int
    ) -> None:
        self.parent = parent
        self.start: int = parent.end if parent else 0
        self.end: int = end
        self.tokens = tokens
        self.keys = keys
        self.owner = owner
        self.user = owner
        """The latest request to pass through."""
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
        while run.end < blocks and (child := self.follow(run, tokens, keys, blocks)):
            if child.start < asked:
                known, user = min(child.end, asked), child.user
            child.user = index
            run = child
        if run.end < blocks:
            self.grow(run, blocks, tokens, keys, index)
        return known, user

    def clear(self) -> None:
        """Free the runs at once. Each refers to its parent, so they would wait for a collection."""
        waiting = [self.root]
        while waiting:
            run = waiting.pop()
            waiting += run.children.values()
            run.children.clear()

    def follow(self, run: Run, tokens: bytes, keys: Keys, limit: int) -> Run | None:
        """The child that a request goes on into, split so that the request covers all of it."""
        stride = self._stride
        at = run.end * stride
        child = run.children.get((tokens[at : at + stride], keys.special.get(run.end, keys.usual)))
        if child is None:
            return None
        end = min(child.end, limit)
        theirs = child.tokens[at : end * stride]
        if not tokens.startswith(theirs, at):
            end = run.end + common_length(theirs, tokens[at : end * stride]) // self._ids_per_block
        if keys is not child.keys:
            end = keys.agree_until(child.keys, run.end, end)
        return child if end == child.end else self.split(child, end)

    def grow(self, run: Run, end: int, tokens: bytes, keys: Keys, owner: int) -> Run:
        child = self._new_run(run, end, tokens, keys, owner)
        self._attach(child, run)
        return child

    def split(self, run: Run, at: int) -> Run:
        """Return a new run for the blocks before `at`. References to the old one keep its end."""
        assert run.parent
        head = self.grow(run.parent, at, run.tokens, run.keys, run.owner)
        head.user = run.user
        run.parent, run.start = head, at
        self._attach(run, head)
        return head

    def _attach(self, child: Run, parent: Run) -> None:
        at = child.start * self._stride
        parent.children[child.tokens[at : at + self._stride], child.keys.at(child.start)] = child

    _new_run = Run
