"""Models each kind of KV cache group: what a hit needs, what a request holds and what is cached.

Positions are in blocks. A point is a boundary between blocks, so point 3 follows block 2.

To resume at a point, full attention needs every block before it, a window of W needs the blocks of
the W - 1 tokens before it, and a recurrent group needs the state there. No window is kept at the
end of a reply, so a conversation computes each reply again. Free blocks are evicted least recently
used first, but a conversation's states that are older than its last two go before all others.
"""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable
from typing import cast

import msgspec

from whymiss.prefix.cache.history import NearMiss, Reuse, Status
from whymiss.prefix.cache.model_config import FULL, RECURRENT
from whymiss.prefix.cache.scheduler.block_index import IndexedNode
from whymiss.prefix.cache.scheduler.block_pool import BlockPool, CachedBlock, CachedBlockMap
from whymiss.prefix.cache.server import Server, window_of
from whymiss.prefix.requests.model import Request

IsCached = Callable[[int], object]
"""Tells whether a key's block is in the cache."""

_FIRST_TURN = -1
_CONTINUED = -2


class BlockTable(ABC):
    """Tracks the blocks that one request holds in one group."""

    @abstractmethod
    def prepare(self, computed: int, length: int) -> int:
        """Free the blocks that `computed` tokens no longer need. Return how many `length` adds."""

    @abstractmethod
    def fill(self, length: int, full: int) -> None:
        """Grow to `length` blocks, and cache those of the first `full` that are to be kept."""

    @abstractmethod
    def close(self, *, is_finished: bool) -> None:
        """Free every block, last to first."""


class ScheduledRequest(msgspec.Struct, eq=False):
    """Tracks a request's progress through the scheduler."""

    index: int
    request: Request
    arrival: int | None
    """In nanoseconds. None if it waits for the server to be idle."""
    total: int
    """The tokens that the model reads before it ends."""
    known: int
    """The tokens to prefill: its prompt, and after a preemption its output so far."""
    last_node: IndexedNode
    private_keys: range = range(0)
    """For the blocks of an output that the log counts but does not show."""

    keys: list[int] = []
    tables: list[BlockTable] = []
    branch_point: int = 0
    """The block at which it found a shared prefix that some group could not resume from."""
    computed: int = 0
    in_flight: int = 0
    """How many of those tokens are in a step whose output has not been read."""
    full_blocks: int = 0
    """How far its blocks have been offered to the cache."""
    most_slots: int = 0
    draft_blocks: int = 0
    """Blocks that it holds beyond its tables, for drafts. They are never cached."""
    first_offloaded: int = 0
    """The block from which it uses the CPU tier."""
    is_loading: bool = False
    """Whether its hit is on the way from there, which takes a step."""
    decode_only_until: int = 0
    """Until this many tokens are computed, a step decodes one and touches no block."""
    furthest: int = 0
    failed_restarts: int = 0
    """How often in a row it had the pool to itself, and ran out of blocks no further on."""

    status: Status = "ok"
    hit: int | None = None
    """In blocks, at its first admission, which is what a server reports."""
    offloaded: int = 0
    redrafted_until: int = 0
    reused: list[Reuse] = []
    near_miss: NearMiss | None = None
    evicted: int = 0
    preemptions: int = 0
    first_token: int | None = None
    """Nanoseconds from its arrival."""


class LayerGroup(ABC):
    """Defines the caching rules that differ between kinds of KV cache group."""

    span: int | None
    """The blocks before a point that are needed to resume from it. None is all."""
    busy_offsets: tuple[int, ...] = ()
    """The places in a block at which a request's settled tokens may leave a block behind."""

    dropped_tokens = 0
    """What drafting takes off the end of every hit."""

    def __init__(self, number: int, pool: BlockPool, server: Server, size: int) -> None:
        self.number, self.pool, self.size = number, pool, size
        self.kind = server.groups[number]
        self.block_map = pool.block_maps[number]
        self.steps_in_flight = 1 + server.async_scheduling
        interval = server.prefix_cache_retention_interval
        self.period = 1 if interval is None else interval // size
        """Every point that is a multiple of this is kept. 0 for none."""

    def needed(self, point: int) -> slice:
        return slice(0 if self.span is None else max(point - self.span, 0), point)

    def resume_point(self, keys: list[int], limit: int, has: IsCached) -> int:
        """Return the furthest point up to `limit` from which this group can resume."""
        if self.span is None:
            # Blocks are freed last to first, so a block is never evicted after its parent.
            return bisect_left(keys, True, 0, limit, key=lambda key: not has(key))
        point, at = limit, max(limit - self.span, 0)
        while at < point:
            if has(keys[at]):
                at += 1
            else:
                point, at = at, max(at - self.span, 0)
        return point

    def hit_blocks(self, keys: list[int], hit: int) -> list[CachedBlock]:
        found = map(self.block_map.oldest.__getitem__, keys[self.needed(hit)])
        return cast("list[CachedBlock]", list(found))

    def kept_points(self, job: ScheduledRequest) -> tuple[int, ...]:
        """Return the points to cache: for the same prompt, a longer one and a branch point."""
        prompt = job.request.prompt_length - self.dropped_tokens
        return (prompt - 1) // self.size, prompt // self.size, job.branch_point

    @abstractmethod
    def new_blocks(self, hit: int, length: int, *, is_whole_prompt: bool) -> int:
        """Count the blocks that must be free to admit a request and run it to `length`."""

    @abstractmethod
    def most_held(self, length: int) -> int:
        """Return the most blocks that a request of this length holds at once."""

    @abstractmethod
    def open(self, job: ScheduledRequest, hit: int, blocks: list[CachedBlock]) -> BlockTable: ...


def make_group(number: int, pool: BlockPool, server: Server, size: int) -> LayerGroup:
    kinds = {FULL: FullGroup, RECURRENT: RecurrentGroup}
    return kinds.get(server.groups[number], SlidingGroup)(number, pool, server, size)


class FullGroup(LayerGroup):
    """Models full attention, which needs every earlier block."""

    span = None

    def new_blocks(self, hit: int, length: int, *, is_whole_prompt: bool) -> int:
        return length - hit

    def most_held(self, length: int) -> int:
        return length

    def open(self, job: ScheduledRequest, hit: int, blocks: list[CachedBlock]) -> BlockTable:
        return _FullTable(self, job, blocks)


class _FullTable(BlockTable):
    def __init__(self, group: FullGroup, job: ScheduledRequest, blocks: list[CachedBlock]) -> None:
        self._group, self._job = group, job
        self._cached, self._length = blocks, len(blocks)

    def prepare(self, computed: int, length: int) -> int:
        return length - self._length

    def fill(self, length: int, full: int) -> None:
        self._length = length
        if full > (done := len(self._cached)):
            group, job = self._group, self._job
            self._cached += group.pool.cache_blocks(group.number, job.keys[done:full], job.index)

    def close(self, *, is_finished: bool) -> None:
        partial = [None] * (self._length - len(self._cached))
        self._group.pool.release([*partial, *reversed(self._cached)])


class SlidingGroup(LayerGroup):
    """Models sliding-window attention, which needs only the blocks in the window."""

    span: int

    def __init__(self, number: int, pool: BlockPool, server: Server, size: int) -> None:
        super().__init__(number, pool, server, size)
        # A token is in its own window.
        self.lookback = cast("int", window_of(self.kind)) - 1
        self.span = -(-self.lookback // size)
        self.busy_offsets = (self.lookback % size,)
        unsettled = server.max_num_batched_tokens * self.steps_in_flight
        self._most = -(-(self.lookback + unsettled) // size) + 1

    def new_blocks(self, hit: int, length: int, *, is_whole_prompt: bool) -> int:
        # vLLM caps the prompt's length before it takes off the hit, so a long hit reserves none.
        return max((self.most_held(length) if is_whole_prompt else length) - hit, 0)

    def most_held(self, length: int) -> int:
        return min(length, self._most)

    def open(self, job: ScheduledRequest, hit: int, blocks: list[CachedBlock]) -> BlockTable:
        return _SlidingTable(self, job, hit, blocks)


class _SlidingTable(BlockTable):
    def __init__(
        self, group: SlidingGroup, job: ScheduledRequest, hit: int, blocks: list[CachedBlock]
    ) -> None:
        self._group, self._job = group, job
        self._first, self._full = hit - len(blocks), hit
        self._blocks: list[CachedBlock | None] = [*blocks]
        """From position `_first` on."""
        self._points = group.kept_points(job)
        self._last_point = max(self._points)

    def prepare(self, computed: int, length: int) -> int:
        group, blocks = self._group, self._blocks
        if (behind := (computed - group.lookback) // group.size - self._first) > 0:
            group.pool.release(blocks[behind - 1 :: -1])
            del blocks[:behind]
            self._first += behind
        return length - self._first - len(blocks)

    def fill(self, length: int, full: int) -> None:
        blocks, first, group = self._blocks, self._first, self._group
        if (more := length - first - len(blocks)) > 0:
            blocks += [None] * more
        start, self._full = self._full, full
        if start < full and (group.period or start < self._last_point):
            kept, keys = self._kept(start, full), self._job.keys
            stored = group.pool.cache_blocks(
                group.number, [keys[at] for at in kept], self._job.index
            )
            for at, block in zip(kept, stored, strict=True):
                blocks[at - first] = block

    def close(self, *, is_finished: bool) -> None:
        self._group.pool.release(reversed(self._blocks))

    def _kept(self, start: int, end: int) -> range | list[int]:
        """Return the positions in a range that lie in the window of a kept point."""
        span, period = self._group.span, self._group.period
        if 0 < period <= span:
            return range(start, end)
        kept = {at for at in range(start, end) if at % period >= period - span} if period else set()
        for point in self._points:
            kept.update(range(max(start, point - span), min(end, point)))
        return sorted(kept)


class RecurrentGroup(LayerGroup):
    """Models recurrent layers, which need only the state at the resume point."""

    span = 1

    def __init__(self, number: int, pool: BlockPool, server: Server, size: int) -> None:
        super().__init__(number, pool, server, size)
        self.busy_offsets = (0, 1)
        self.keeps_reply_state = server.prefix_cache_retention_interval is not None
        """Whether the last state of an output is held back, to be cached when the request ends."""
        self.turns = _ConversationStates(pool, self.block_map)
        self.unwritten: set[int] = set()
        """The keys cached in this step. The model has yet to compute their states."""

    def new_blocks(self, hit: int, length: int, *, is_whole_prompt: bool) -> int:
        return 1

    def most_held(self, length: int) -> int:
        return min(length, 1 + self.steps_in_flight)

    def open(self, job: ScheduledRequest, hit: int, blocks: list[CachedBlock]) -> BlockTable:
        return _RecurrentTable(self, job, hit, blocks)


class _RecurrentTable(BlockTable):
    """Holds one state a step, in the block where the step ends. Blocks between have none."""

    def __init__(
        self, group: RecurrentGroup, job: ScheduledRequest, hit: int, blocks: list[CachedBlock]
    ) -> None:
        self._group, self._job = group, job
        self._length = self._full = hit
        self._states: dict[int, CachedBlock | None] = {hit - 1: blocks[0]} if blocks else {}
        self._points = group.kept_points(job)
        self._resumed_from = blocks[0].key if blocks else None
        self._last_stored: int | None = None

    def prepare(self, computed: int, length: int) -> int:
        reply_state = self._reply_state(computed)
        oldest = (computed - 1) // self._group.size if reply_state is None else reply_state
        if behind := [at for at in reversed(self._states) if at < oldest]:
            self._group.pool.release([self._states.pop(at) for at in behind])
        return int(length > self._length)

    def fill(self, length: int, full: int) -> None:
        if length > self._length:
            self._length, self._states[length - 1] = length, None
        if full > self._full:
            self._full, period = full, self._group.period
            if full in self._points or (period and full % period == 0):
                self._store(full - 1)

    def close(self, *, is_finished: bool) -> None:
        job, group, states = self._job, self._group, self._states
        at = self._reply_state(job.computed - job.in_flight)
        if at is not None and at in states and states[at] is None:
            self._store(at, is_written=True)
        if is_finished:
            branch_point = job.keys[job.branch_point - 1] if job.branch_point else None
            group.turns.finish(self._resumed_from, self._last_stored, branch_point)
        group.pool.release(reversed(states.values()))

    def _reply_state(self, computed: int) -> int | None:
        """Return the last full block if it holds output and such states are held back."""
        size = self._group.size
        at = computed // size - 1
        is_output = at >= self._job.request.prompt_length // size
        return at if is_output and self._group.keeps_reply_state else None

    def _store(self, at: int, *, is_written: bool = False) -> None:
        group, key = self._group, self._job.keys[at]
        [self._states[at]] = group.pool.cache_blocks(group.number, [key], self._job.index)
        self._last_stored = key
        if not is_written:
            group.unwritten.add(key)


class _ConversationStates:
    """Finds the recurrent states that a conversation has moved past, to evict them first.

    A conversation is a chain of requests that each resume from the last state of the one before.
    Its two newest states stay in the queue as usual, so that its last turn can be retried.
    """

    def __init__(self, pool: BlockPool, block_map: CachedBlockMap) -> None:
        self._pool, self._block_map = pool, block_map
        self._before: dict[int, int] = {}
        """For the key of each turn's last state, that of the turn before it, or a mark."""

    def finish(self, resumed_from: int | None, last: int | None, branch_point: int | None) -> None:
        """Note a finished request, given the keys of the states that it hit and stored."""
        before = self._before
        if branch_point is not None:
            before.pop(branch_point, None)  # A shared prefix belongs to no one conversation.
        if last is None or last in (resumed_from, branch_point):
            return
        if resumed_from is None or resumed_from not in before:
            before[last] = _FIRST_TURN
        elif (superseded := before[resumed_from]) == _CONTINUED:
            del before[resumed_from]  # A second request from one state shows it to be shared.
            before[last] = _FIRST_TURN
        else:
            before[resumed_from], before[last] = _CONTINUED, resumed_from
            is_in_chain = before.pop(superseded, _FIRST_TURN) != _FIRST_TURN
            if is_in_chain and (block := self._block_map.oldest[superseded]):
                self._pool.evict_next(block)
        if len(before) > self._pool.capacity + 1:
            self._before = {key: one for key, one in before.items() if self._block_map.oldest[key]}

    def clear(self) -> None:
        self._before.clear()
