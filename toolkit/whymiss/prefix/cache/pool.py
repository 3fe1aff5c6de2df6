"""vLLM's block pool, serving one request at a time.

vLLM keeps an object per block. Here the free queue holds copies of whole runs. That is exact
because a request frees its blocks last to first: a run is always evicted from its end, and never
before the runs below it.
"""

import sys
from typing import Literal, cast

from whymiss.prefix.cache.history import RecordedRun, Service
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
    """Physical blocks that hold a run up to `end`, as a link in the free queue."""

    __slots__ = ("end", "maker", "newer", "older", "run", "user")
    older: "_Copy"
    newer: "_Copy"

    def __init__(self, run: PooledRun, end: int, maker: int, user: int) -> None:
        self.run = run
        self.end = end
        self.maker = maker
        self.user = user

    def link_after(self, older: "_Copy") -> None:
        self.older, self.newer = older, older.newer
        older.newer.older = older.newer = self

    def unlink(self) -> None:
        self.older.newer, self.newer.older = self.newer, self.older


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
        # The queue is a ring. Next to this anchor are its oldest and its newest copy.
        self._anchor = anchor = _Copy(self.root, 0, -1, -1)
        anchor.older = anchor.newer = anchor

    def look_up(self, request: Request, keys: Keys) -> list[_Copy]:
        """The copies that a request hits. This may split runs, but changes nothing else."""
        # The last token is always computed, because its logits are needed.
        limit = (request.prompt_length - 1) // self._block_size
        if not request.reads_cache or limit >= self._capacity:
            return []
        run, found, tokens = self.root, [], lent(request.tokens)
        while run.end < limit:
            child = cast("PooledRun | None", self.follow(run, tokens, keys, limit))
            if child is None or not child.copies:
                break
            cached_end = child.copies[0].end
            run = child if cached_end == child.end else self.split(child, cached_end)
            found.append(run.copies[0])
        return found

    def serve(self, index: int, request: Request, keys: Keys, wanted: int) -> Service:
        """Run a request until `wanted` of its tokens are computed, then free its blocks."""
        size = self._block_size
        room = self._capacity * size
        if request.prompt_length > room:
            return Service("rejected", 0, 0, 0, self.root, [])
        computed = min(wanted, room)

        held, reused, run = self.look_up(request, keys), [], self.root
        for copy in held:
            run = copy.run
            run.hits += 1
            reused.append((run.start, run.end, copy.maker, copy.user))
            copy.user = index
            copy.unlink()
        hit = run.end

        full, partial = divmod(computed, size)
        evicted = self._take(full + bool(partial) - hit, index)
        tokens = lent(request.tokens)
        while run.end < full:
            child = self.follow(run, tokens, keys, full)
            run = cast("PooledRun", child or self.grow(run, full, tokens, keys, index))
            held.append(copy := _Copy(run, run.end, index, index))
            run.copies.append(copy)
            run.history.append((index, run.end))

        if partial and self._reuses_partial_first:
            self._empty += 1
        elif partial:
            # A partial block has no hash, so it is queued as a one-block copy of the empty root.
            held.append(_Copy(self.root, 1, index, index))
        newest = self._anchor.older
        for copy in held:
            copy.link_after(newest)
        status: Literal["ok", "truncated"] = "ok" if computed == wanted else "truncated"
        return Service(status, hit, computed, evicted, run, reused)

    def reset(self, index: int) -> None:
        """Drop every block, just before the request with this index."""
        self._take(self._capacity, index)
        self._empty = self._capacity

    def split(self, run: Run, at: int) -> PooledRun:
        head, tail = cast("PooledRun", super().split(run, at)), cast("PooledRun", run)
        head.hits, head.history = tail.hits, tail.history.copy()
        copies, tail.copies = tail.copies, []
        for copy in copies:
            if copy.end <= at:
                copy.run = head
                head.copies.append(copy)
            else:
                tail.copies.append(copy)
                head.copies.append(front := _Copy(head, at, copy.maker, copy.user))
                front.link_after(copy)
        return head

    def _take(self, count: int, index: int) -> int:
        """Take blocks from the front of the free queue, and return how many were cached."""
        if count <= self._empty:
            self._empty -= count
            return 0
        count -= self._empty
        self._empty = evicted = 0
        while count and (copy := self._anchor.newer) is not self._anchor:
            run = copy.run
            taken = min(count, copy.end - run.start)
            count -= taken
            copy.end -= taken
            if copy.end == run.start:
                copy.unlink()
            if run is not self.root:
                evicted += taken
                _record_eviction(run, copy, index)
        return evicted


def _record_eviction(run: PooledRun, copy: _Copy, index: int) -> None:
    if copy.end == run.start:
        run.copies.remove(copy)
    # Only the copy at the front of the queue is ever cut short, so any other is whole.
    if not run.copies:
        run.history.append((index, run.start))
    elif len(run.copies) == 1:
        run.history.append((index, run.copies[0].end))
