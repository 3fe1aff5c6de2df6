"""vLLM's block pool, serving one request at a time.

vLLM keeps an object per block. Here the free queue holds stretches of whole runs. That is exact
because a request frees its blocks last to first: a stretch is always evicted from its end, and
never before the runs below it. A conversation's history is one stretch, so a turn takes a few
steps however many came before it.
"""

import sys
from typing import Literal, cast

from whymiss.prefix.cache.history import RecordedRun, Reuse, Service
from whymiss.prefix.cache.rules import Keys
from whymiss.prefix.cache.runs import Run, RunTree
from whymiss.prefix.requests.model import Request
from whymiss.prefix.requests.sharing import lent


class PooledRun(RecordedRun):
    __slots__ = ("copies",)

    def __init__(self, parent: Run | None, end: int, tokens: bytes, keys: Keys, owner: int) -> None:
        RecordedRun.__init__(self, parent, end, tokens, keys, owner)
        self.copies: list[_Copy] = []
        """Oldest first. vLLM keeps a recomputed block beside the one it already has."""


class _Copy:
    """Physical blocks that hold a run from `start` up to `end`."""

    __slots__ = ("above", "end", "maker", "run", "start", "stretch")
    stretch: "_Stretch"
    """Its own if that starts with this copy. Otherwise it may be any that starts with another."""

    def __init__(self, run: PooledRun, start: int, end: int, maker: int) -> None:
        self.run, self.start, self.end = run, start, end
        self.maker = maker
        self.above: _Copy | None = None

    def maker_of(self, block: int) -> int:
        """Return the request that computed a block of this copy, or of one above it."""
        copy = self
        while copy.start > block and copy.above:
            copy = copy.above
        return copy.maker


class _Stretch:
    """Copies down one path that the same request used last, as a link in the free queue.

    Where there are several, each is its run's oldest, so whoever hits one has hit those above it.
    """

    __slots__ = ("first", "inputs", "last", "newer", "older", "user")
    older: "_Stretch"
    newer: "_Stretch"

    def __init__(self, first: _Copy, last: _Copy, user: int, inputs: object) -> None:
        self.first, self.last, first.stretch = first, last, self
        self.user = user
        self.inputs = inputs
        """The weights and media that its blocks were computed with."""

    @property
    def blocks(self) -> range:
        return range(self.first.start, self.last.end)

    def link_after(self, older: "_Stretch") -> None:
        self.older, self.newer = older, older.newer
        older.newer.older = older.newer = self

    def unlink(self) -> None:
        self.older.newer, self.newer.older = self.newer, self.older

    def cut_above(self, copy: _Copy) -> "_Stretch":
        """Keep `copy` and those below it, and return a new stretch for the rest."""
        assert copy.above
        upper = _Stretch(self.first, copy.above, self.user, self.inputs)
        upper.link_after(self)
        self.first, copy.stretch = copy, self
        return upper

    def takes_in(self, lower: "_Stretch") -> bool:
        """Join the next stretch of a path to this one, if they can be one."""
        above, below = self.last, lower.first
        are_oldest = above.run.copies[0] is above and below.run.copies[0] is below
        if not are_oldest or self.inputs != lower.inputs:
            return False
        below.above, below.stretch, self.last = above, self, lower.last
        return True


class Pool(RunTree):
    _new_run = PooledRun
    root: PooledRun

    def __init__(
        self,
        block_size: int,
        num_blocks: int | None,
        *,
        reuses_partial_first: bool = True,
        tokens_per_id: int = 1,
    ) -> None:
        super().__init__(block_size // tokens_per_id)
        self._block_size = block_size
        # vLLM never hands out block 0.
        self._capacity = self._empty = num_blocks - 1 if num_blocks else sys.maxsize
        self._reuses_partial_first = reuses_partial_first
        # The queue is a ring. Next to this anchor are its oldest and its newest stretch.
        self._anchor = anchor = self._unhashed(-1)
        anchor.older = anchor.newer = anchor

    def look_up(self, request: Request, keys: Keys) -> list[_Stretch]:
        """Find the blocks that a request hits. This may split runs, but changes nothing else."""
        # The last token is always computed, because its logits are needed.
        limit = (request.prompt_length - 1) // self._block_size
        if not request.reads_cache or limit >= self._capacity:
            return []
        run, found, tokens = self.root, [], lent(request.tokens)
        while run.end < limit:
            child = cast("PooledRun | None", self.child_of(run, tokens, keys))
            if child is None or not child.copies:
                break
            stretch = child.copies[0].stretch
            copy, below = stretch.last, None
            end = self.shared_until(copy.run, tokens, keys, run.end, min(copy.end, limit))
            while copy.start >= end and copy.above:
                copy, below = copy.above, copy
            run = copy.run if end == copy.run.end else self.split(copy.run, end)
            below = copy if end < copy.end else below
            found.append(stretch.cut_above(below) if below else stretch)
        return found

    def serve(self, index: int, request: Request, keys: Keys, wanted: int) -> Service:
        """Run a request until `wanted` of its tokens are computed, then free its blocks."""
        size = self._block_size
        room = self._capacity * size
        if request.prompt_length > room:
            return Service("rejected", 0, 0, 0, self.root, [])
        computed = min(wanted, room)

        held, run = self.look_up(request, keys), self.root
        reused: list[Reuse] = []
        for stretch in held:
            last, run = stretch.last, stretch.last.run
            reused.append((stretch.first.start, last.end, last.maker_of, stretch.user))
            stretch.unlink()
        run.hits_ending += 1
        hit = run.end

        full, partial = divmod(computed, size)
        evicted = self._take(full + bool(partial) - hit, index)
        tokens, inputs = lent(request.tokens), (request.weights, request.media)
        while run.end < full:
            child = self.follow(run, tokens, keys, full)
            run = cast("PooledRun", child or self.grow(run, full, tokens, keys, index))
            run.copies.append(copy := _Copy(run, run.start, run.end, index))
            run.history.append((index, run.end))
            held.append(_Stretch(copy, copy, index, inputs))

        newest, upper = self._anchor.older, None
        for stretch in held:
            if not (upper and upper.takes_in(stretch)):
                upper, stretch.user = stretch, index
                stretch.link_after(newest)
        if partial and self._reuses_partial_first:
            self._empty += 1
        elif partial:
            self._unhashed(index).link_after(newest)
        status: Literal["ok", "truncated"] = "ok" if computed == wanted else "truncated"
        return Service(status, hit, computed, evicted, run, reused)

    def reset(self, index: int) -> None:
        """Drop every block, just before the request with this index."""
        self._take(self._capacity, index)
        self._empty = self._capacity

    def split(self, run: Run, at: int) -> PooledRun:
        head, tail = cast("PooledRun", super().split(run, at)), cast("PooledRun", run)
        head.history = tail.history.copy()
        copies, tail.copies = tail.copies, []
        for age, copy in enumerate(copies):
            if copy.end <= at:
                copy.run = head
                head.copies.append(copy)
                continue
            tail.copies.append(copy)
            head.copies.append(front := _Copy(head, copy.start, at, copy.maker))
            front.above, copy.above, copy.start = copy.above, front, at
            front.stretch = stretch = copy.stretch
            if stretch.first is copy:
                stretch.first = front
            if age:
                stretch.cut_above(copy)
        return head

    def _unhashed(self, index: int) -> _Stretch:
        """Make a partial block, which has no hash, as a one-block copy of the empty root."""
        copy = _Copy(self.root, 0, 1, index)
        return _Stretch(copy, copy, index, None)

    def _take(self, count: int, index: int) -> int:
        """Take blocks from the front of the free queue, and return how many were cached."""
        if count <= self._empty:
            self._empty -= count
            return 0
        count -= self._empty
        self._empty = evicted = 0
        while count and (stretch := self._anchor.newer) is not self._anchor:
            copy = stretch.last
            taken = min(count, copy.end - copy.start)
            count -= taken
            copy.end -= taken
            if copy.end == copy.start and copy is stretch.first:
                stretch.unlink()
            elif copy.end == copy.start and copy.above:
                stretch.last = copy.above
            if copy.run is not self.root:
                evicted += taken
                _record_eviction(copy.run, copy, index)
        return evicted


def _record_eviction(run: PooledRun, copy: _Copy, index: int) -> None:
    if copy.end == run.start:
        run.copies.remove(copy)
    # Only the copy at the front of the queue is ever cut short, so any other is whole.
    if not run.copies:
        run.history.append((index, run.start))
    elif len(run.copies) == 1:
        run.history.append((index, run.copies[0].end))
