"""Simulates vLLM's block pool, serving one request at a time.

vLLM keeps an object per block. Here the free queue holds segments of whole radix nodes. That is
exact because a request frees its blocks last to first: a segment is always evicted from its end,
and never before the nodes below it. A conversation's history is one segment, so a turn takes a few
steps however many came before it.
"""

import sys
from typing import Literal, cast

import msgspec

from whymiss.prefix.cache.history import RecordedNode, RequestOutcome, Reuse
from whymiss.prefix.cache.radix_tree import RadixNode, RadixTree
from whymiss.prefix.cache.rules import Keys
from whymiss.prefix.requests.model import Request
from whymiss.prefix.requests.sharing import backing_bytes


class PoolNode(RecordedNode):
    """Adds to a radix node the physical copies that hold its blocks."""

    copies: "list[_Copy]" = msgspec.field(default_factory=list)
    """Oldest first. vLLM keeps a recomputed block beside the one it already has."""


class _Copy(msgspec.Struct, eq=False):
    """Stands for the physical blocks that hold a node from `start` up to `end`."""

    node: PoolNode
    start: int
    end: int
    producer: int
    above: "_Copy | None" = None
    segment: "_Segment" = cast("_Segment", None)
    """The segment that starts with this copy. It is stale if no segment does."""

    def producer_of(self, block: int) -> int:
        """Return the request that computed a block of this copy, or of one above it."""
        copy = self
        while copy.start > block and copy.above:
            copy = copy.above
        return copy.producer


class _Segment:
    """Links into the free queue the copies along one path that one request used last.

    Where there are several, each is its node's oldest, so a hit on one also hits those above it.
    """

    __slots__ = ("first", "inputs", "last", "last_user", "newer", "older")
    older: "_Segment"
    newer: "_Segment"

    def __init__(self, first: _Copy, last: _Copy, last_user: int, inputs: object) -> None:
        self.first, self.last, first.segment = first, last, self
        self.last_user = last_user
        self.inputs = inputs
        """The weights and media that its blocks were computed with."""

    @property
    def blocks(self) -> range:
        return range(self.first.start, self.last.end)

    def link_after(self, older: "_Segment") -> None:
        self.older, self.newer = older, older.newer
        older.newer.older = older.newer = self

    def unlink(self) -> None:
        self.older.newer, self.newer.older = self.newer, self.older
        del self.older, self.newer  # Or each stale segment would keep a chain of others alive.

    def cut_above(self, copy: _Copy) -> "_Segment":
        """Keep `copy` and those below it, and return a new segment for the rest."""
        assert copy.above
        upper = _Segment(self.first, copy.above, self.last_user, self.inputs)
        upper.link_after(self)
        self.first, copy.segment = copy, self
        return upper

    def try_merge(self, lower: "_Segment") -> bool:
        """Join the next segment of a path to this one if possible, and tell whether it was."""
        above, below = self.last, lower.first
        are_oldest = above.node.copies[0] is above and below.node.copies[0] is below
        if not are_oldest or self.inputs != lower.inputs:
            return False
        below.above, below.segment, self.last = above, self, lower.last
        return True


class Pool(RadixTree):
    """Serves requests one at a time from an LRU pool of blocks."""

    _new_node = PoolNode
    root: PoolNode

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
        # The queue is a ring. Next to this anchor are its oldest and its newest segment.
        self._anchor = anchor = self._unhashed(-1)
        anchor.older = anchor.newer = anchor

    def look_up(self, request: Request, keys: Keys) -> list[_Segment]:
        """Find the blocks that a request hits. This may split nodes, but changes nothing else."""
        # The last token is always computed, because its logits are needed.
        limit = (request.prompt_length - 1) // self._block_size
        if not request.reads_cache or limit >= self._capacity:
            return []
        node, found, tokens = self.root, [], backing_bytes(request.tokens)
        while node.end < limit:
            child = cast("PoolNode | None", self.child_of(node, tokens, keys))
            if child is None or not child.copies:
                break
            segment = child.copies[0].segment
            copy, below = segment.last, None
            end = self.shared_until(child, copy.node, tokens, keys, min(copy.end, limit))
            while copy.start >= end and copy.above:
                copy, below = copy.above, copy
            node = copy.node if end == copy.node.end else self.split(copy.node, end)
            below = copy if end < copy.end else below
            found.append(segment.cut_above(below) if below else segment)
        return found

    def serve(self, index: int, request: Request, keys: Keys, wanted: int) -> RequestOutcome:
        """Run a request until `wanted` of its tokens are computed, then free its blocks."""
        size = self._block_size
        room = self._capacity * size
        if request.prompt_length > room:
            return RequestOutcome("rejected", 0, 0, 0, self.root, [])
        computed = min(wanted, room)

        held, node = self.look_up(request, keys), self.root
        reused: list[Reuse] = []
        for segment in held:
            last, node = segment.last, segment.last.node
            reused.append((segment.first.start, last.end, last.producer_of, segment.last_user))
            segment.unlink()
        node.hits_ending += 1
        hit = node.end

        full, partial = divmod(computed, size)
        evicted = self._take(full + bool(partial) - hit, index)
        tokens, inputs = backing_bytes(request.tokens), (request.weights, request.media)
        while node.end < full:
            child = self.follow(node, tokens, keys, full)
            node = cast("PoolNode", child or self.grow(node, full, tokens, keys, index))
            node.copies.append(copy := _Copy(node, node.start, node.end, index))
            node.history.append((index, node.end))
            held.append(_Segment(copy, copy, index, inputs))

        newest, upper = self._anchor.older, None
        for segment in held:
            if not (upper and upper.try_merge(segment)):
                upper, segment.last_user = segment, index
                segment.link_after(newest)
        if partial and self._reuses_partial_first:
            self._empty += 1
        elif partial:
            self._unhashed(index).link_after(newest)
        status: Literal["ok", "truncated"] = "ok" if computed == wanted else "truncated"
        return RequestOutcome(status, hit, computed, evicted, node, reused)

    def reset(self, index: int) -> None:
        """Drop every block, just before the request with this index."""
        self._take(self._capacity, index)
        self._empty = self._capacity

    def split(self, node: RadixNode, at: int) -> PoolNode:
        head, tail = cast("PoolNode", super().split(node, at)), cast("PoolNode", node)
        head.history = tail.history.copy()
        copies, tail.copies = tail.copies, []
        for age, copy in enumerate(copies):
            if copy.end <= at:
                copy.node = head
                head.copies.append(copy)
                continue
            tail.copies.append(copy)
            head.copies.append(front := _Copy(head, copy.start, at, copy.producer))
            front.above, copy.above, copy.start = copy.above, front, at
            front.segment = segment = copy.segment
            if segment.first is copy:
                segment.first = front
            if age:
                segment.cut_above(copy)
        return head

    def _unhashed(self, index: int) -> _Segment:
        """Make a partial block, which has no hash, as a one-block copy of the empty root."""
        copy = _Copy(self.root, 0, 1, index)
        return _Segment(copy, copy, index, None)

    def _take(self, count: int, index: int) -> int:
        """Take blocks from the front of the free queue, and return how many were cached."""
        if count <= self._empty:
            self._empty -= count
            return 0
        count -= self._empty
        self._empty = evicted = 0
        while count and (segment := self._anchor.newer) is not self._anchor:
            copy = segment.last
            taken = min(count, copy.end - copy.start)
            count -= taken
            copy.end -= taken
            if copy.end == copy.start and copy is segment.first:
                segment.unlink()
                del copy.segment
            elif copy.end == copy.start and copy.above:
                segment.last = copy.above
            if copy.node is not self.root:
                evicted += taken
                _record_eviction(copy.node, copy, index)
        return evicted


def _record_eviction(node: PoolNode, copy: _Copy, index: int) -> None:
    if copy.end == node.start:
        node.copies.remove(copy)
    # Only the copy at the front of the queue is ever cut short, so any other is whole.
    if not node.copies:
        node.history.append((index, node.start))
    elif len(node.copies) == 1:
        node.history.append((index, node.copies[0].end))
