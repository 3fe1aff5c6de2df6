"""Simulates vLLM's first-come scheduler, with a modelled clock in place of a model.

A step is planned, and its output is read when it ends. Async scheduling plans one more step between
the two, so it frees blocks and caches replies a step later.

Most steps only decode a token inside a block. A job knows how long that lasts, so such a step costs
one comparison, and consecutive steps in which no job does more are taken at once.

- A request is admitted if its whole prompt has room. If not, those behind it wait too. One whose
  adapter has no place under `max_loras` is passed over, and keeps its turn.
- A prompt takes what is left of a step. With recurrent groups, a chunk ends on a block boundary.
- A block can be hit as soon as it is scheduled, and a state from the next step.
- A preempted request goes to the front of the queue. Its `cached_tokens` stays its first hit.
- A request with no time comes with the one before it, unless none has a time.
"""

from array import array
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

import msgspec

from whymiss.errors import WhymissError
from whymiss.findings import grouped
from whymiss.prefix.cache.history import PoolSnapshot, RequestOutcome, Scheduling
from whymiss.prefix.cache.rules import KeyBuilder
from whymiss.prefix.cache.scheduler.groups import ScheduledRequest
from whymiss.prefix.cache.scheduler.kv_cache_manager import KVCacheManager, Match
from whymiss.prefix.cache.server import Server
from whymiss.prefix.requests.model import Log, Request

NANOS = 10**9
"""The clock counts whole nanoseconds, so that no rounding decides an arrival."""

_MOST_FAILED_RESTARTS = 4
"""A preempted request may get further on its next try. vLLM itself would try for ever."""

_LATEST_SECONDS = 1e18
_MOST_UNSEEN_BLOCKS = 1 << 25


class _Step(msgspec.Struct, gc=False):
    """Lists what reading a step's output will settle."""

    prefilled: list[ScheduledRequest]
    """The jobs that get their first token."""
    ending: list[ScheduledRequest]
    paused: list[ScheduledRequest]
    """The jobs that the next plan passed over, so that it did not cache their newest block."""
    loading: list[ScheduledRequest]
    """The jobs whose hit is copied from the CPU tier meanwhile."""
    end: int = 0
    is_busy: bool = False
    """Whether it did more than decode within blocks."""


class Scheduler:
    """Admits, advances and preempts the requests of one pool, step by step."""

    def __init__(self, server: Server, cache: KVCacheManager) -> None:
        self.cache = cache
        self._server = server
        self._step_nanos = round(server.step_seconds * NANOS)
        self._token_nanos = round(server.token_seconds * NANOS)
        self._lag = int(server.async_scheduling)
        """How many steps are still in flight when one is planned."""
        self._width = 1 + server.speculative_tokens
        """The tokens that a decoding job takes from a step."""
        self._quiet_steps = cache.quiet_steps()
        self._now = 0
        self._in_flight: deque[_Step] = deque()
        self._running: list[ScheduledRequest] = []
        self._waiting: deque[ScheduledRequest] = deque()
        self._skipped: list[ScheduledRequest] = []
        """The front of the queue, which cannot run while other adapters fill `max_loras`."""
        self._parked: deque[ScheduledRequest] = deque()
        """Jobs that hold a hit from the CPU tier. Once it is loaded, they go before the rest."""
        self._loras: set[int] = set()
        self._hit_tokens = self._missed_tokens = self._preemptions = 0
        self._load = [0, 0, 0]
        self._times, self._figures = array("d"), array("q")
        """The timeline, packed: each snapshot's time, and its other fields one after another."""

    def serve(self, jobs: Iterable[ScheduledRequest]) -> None:
        """Run until all these jobs have ended. They join the queue in the order given."""
        coming, in_flight = iter(jobs), self._in_flight
        job = next(coming, None)
        while job or not self._is_idle:
            while job and self._has_arrived(job):
                if job.status == "ok":
                    self._waiting.append(job)
                job = next(coming, None)
            is_quiet = False
            if self._running or self._is_queued:
                in_flight.append(step := self._plan())
                if len(in_flight) <= self._lag:
                    continue
                is_quiet = not (step.is_busy or in_flight[0].loading)
            if in_flight:
                self._read(in_flight.popleft())
            if is_quiet and self._running:
                self._skip_decode_steps(job.arrival if job else None)

    def timeline(self) -> list[PoolSnapshot]:
        width = len(PoolSnapshot._fields) - 1
        columns = (self._figures[at::width] for at in range(width))
        return list(map(PoolSnapshot, self._times, *columns))

    @property
    def _is_idle(self) -> bool:
        return not (self._running or self._in_flight or self._is_queued)

    @property
    def _is_queued(self) -> bool:
        return bool(self._waiting or self._skipped or self._parked)

    def _has_arrived(self, job: ScheduledRequest) -> bool:
        """Tell whether a job has arrived. An idle server first moves its clock to the arrival."""
        if self._is_idle:
            job.arrival = self._now if job.arrival is None else job.arrival
            self._now = max(self._now, job.arrival)
        return job.arrival is not None and job.arrival <= self._now

    def _plan(self) -> _Step:
        budget = most = self._server.max_num_batched_tokens
        running, width, step = self._running, self._width, _Step([], [], [], [])
        for group in self.cache.recurrent:
            group.unwritten.clear()
        count = len(running)
        for job in running:
            if job.computed < job.decode_only_until and budget >= width:
                job.computed += 1
                budget -= width
            else:
                step.is_busy = True
                budget -= self._advance(job, budget, step)
        preemptions = count - len(running)
        self._preemptions += preemptions
        if not preemptions and self._is_queued:
            budget = self._admit(budget, step)
        step.end = self._in_flight[-1].end if self._in_flight else self._now
        if budget < most or preemptions:
            step.end += self._step_nanos + self._token_nanos * (most - budget)
        elif self._waiting and not (running or self._parked):
            self._abort(self._waiting.popleft())  # It cannot fit even in an empty pool.
        return step

    def _advance(self, job: ScheduledRequest, budget: int, step: _Step) -> int:
        """Give a running job its part of a step, and return the tokens that this takes."""
        start, drafts = job.computed, 0
        if not budget or start == job.total:
            end = start
        elif start < job.known:
            end = self._chunk_end(job, start, budget)
        else:
            end, drafts = start + 1, min(self._width, budget) - 1
        if end == start:
            if job.in_flight:
                self._in_flight[-1].paused.append(job)
            job.in_flight = job.decode_only_until = 0
            return 0
        # The drafts of a step in flight have not been rejected yet.
        slots = end + drafts * (1 + self._lag)
        while not self.cache.advance(job, end, slots):
            self._preempt(victim := self._running.pop())
            if victim is job:
                return 0
        is_steady = start >= job.known and job.in_flight == self._lag and budget >= self._width
        quiet = self._quiet_steps[end % self.cache.size] if is_steady else 0
        job.decode_only_until = min(end + quiet, job.total - 1)
        self._note_scheduled(job, start, step)
        return end - start + drafts

    def _note_scheduled(self, job: ScheduledRequest, start: int, step: _Step) -> None:
        end = job.computed
        job.in_flight = (end - start) * self._lag
        if start < job.known == end:
            self.cache.offload(job)
            if job.first_token is None:
                step.prefilled.append(job)
        if end == job.total:
            step.ending.append(job)

    def _read(self, step: _Step) -> None:
        """Move the clock to a step's end, and take its output."""
        self._now = step.end
        for job in step.prefilled:
            job.first_token = self._now - (job.arrival or 0)
        for job in step.loading:
            job.is_loading = False
        for job in step.paused:
            self.cache.cache_computed(job)
        for job in step.ending:
            if job.tables:
                job.furthest = job.computed
                self._running.remove(job)
                self.cache.finish(job)
            else:  # It was preempted while its last token was in flight.
                self._waiting.remove(job)
        self._record()

    def _skip_decode_steps(self, next_arrival: int | None) -> None:
        """Take at once all the steps in which every job only decodes within a block."""
        running = self._running
        steps = min([job.decode_only_until - job.computed for job in running])
        nanos = self._step_nanos + self._token_nanos * self._width * len(running)
        if next_arrival is not None and nanos:
            steps = min(steps, -((self._now - next_arrival) // nanos))
        if steps > 0:
            self._now += steps * nanos
            for step in self._in_flight:
                step.end += steps * nanos
            for job in running:
                job.computed += steps

    def _chunk_end(self, job: ScheduledRequest, start: int, budget: int) -> int:
        """Return where a prefill chunk ends. With recurrent state, it stops at block boundaries."""
        end, size = min(job.known, start + budget), self.cache.size
        prefill_end = max(job.request.prompt_length, job.known - 1)
        if not self.cache.recurrent or start >= prefill_end:
            return end
        if end < prefill_end:
            boundary = end // size * size
            if boundary > start or size <= self._server.max_num_batched_tokens:
                end = boundary
        stops = (-(-start // size), (job.known - 1) // size, job.branch_point)
        return min([end, *(stop * size for stop in stops if stop * size > start)])

    def _preempt(self, job: ScheduledRequest) -> None:
        self.cache.release(job, is_finished=False)
        if job.computed > job.furthest:
            job.furthest, job.failed_restarts = job.computed, 0
        elif not self._running:
            job.failed_restarts += 1
        job.known = max(job.known, job.computed + 1)
        job.computed = job.in_flight = job.decode_only_until = 0
        job.preemptions += 1
        self._requeue_skipped()
        if job.failed_restarts < _MOST_FAILED_RESTARTS:
            self._waiting.appendleft(job)
        else:
            self._abort(job)

    def _admit(self, budget: int, step: _Step) -> int:
        """Start queued jobs in order, until one does not fit. Return the budget that is left."""
        running, waiting, parked, server = self._running, self._waiting, self._parked, self._server
        if not budget or len(running) >= server.max_num_seqs:
            return budget
        if server.max_loras:
            loras = {lora.id for job in running if (lora := job.request.adapter)}
            if loras != self._loras:
                self._loras = loras
                self._requeue_skipped()
        passed_over, cache = [], self.cache
        while budget and len(running) < server.max_num_seqs:
            if parked and not (job := parked[0]).is_loading:
                if self._lacks_a_slot(job) or cache.still_needed(job) > cache.pool.free:
                    break
                budget -= self._start(parked.popleft(), budget, step)
            elif waiting and self._lacks_a_slot(waiting[0]):
                self._skipped.append(waiting.popleft())
            elif not waiting:
                break
            elif self._awaits_a_load(job := waiting[0], match := cache.look_up(job)):
                passed_over.append(waiting.popleft())
            elif not self._take_hit(job, match, budget):
                break
            elif match.offloaded:
                job.is_loading = step.is_busy = True
                parked.append(waiting.popleft())
                step.loading.append(job)
            else:
                budget -= self._start(waiting.popleft(), budget, step)
        waiting.extendleft(reversed(passed_over))
        return budget

    def _lacks_a_slot(self, job: ScheduledRequest) -> bool:
        """Tell whether other adapters fill `max_loras`."""
        lora = job.request.adapter if len(self._loras) == self._server.max_loras else None
        return lora is not None and lora.id not in self._loras

    def _awaits_a_load(self, job: ScheduledRequest, match: Match) -> bool:
        """Tell whether some of a job's hit is still on its way from the CPU tier, for another."""
        return bool(self._parked) and any(
            (at := other.first_offloaded) < match.hit and other.keys[at] == job.keys[at]
            for other in self._parked
            if other.is_loading
        )

    def _start(self, job: ScheduledRequest, budget: int, step: _Step) -> int:
        """Run a job from the end of its hit, and return the tokens that this step takes."""
        start = job.computed
        end = self._chunk_end(job, start, budget)
        self.cache.advance(job, end, end)
        self._running.append(job)
        step.is_busy = True
        self._note_scheduled(job, start, step)
        if self._server.max_loras and (lora := job.request.adapter):
            self._loras.add(lora.id)
        return end - start

    def _take_hit(self, job: ScheduledRequest, match: Match, budget: int) -> bool:
        """Give a waiting job the blocks that it hits, if there is room for it to go on."""
        cache, is_first = self.cache, job.hit is None
        start, reserved = match.hit * cache.size, 0
        if match.offloaded:
            # It cannot be preempted while it waits, so it leaves the others room to finish.
            end, reserved = job.known, sum(map(cache.still_needed, [*self._running, *self._parked]))
        else:
            end = self._chunk_end(job, start, budget)
        if end <= start or not cache.admit(job, match, end, reserved):
            return False
        if is_first:
            self._hit_tokens += start
            self._missed_tokens += job.request.prompt_length - start
        return True

    def _requeue_skipped(self) -> None:
        self._waiting.extendleft(reversed(self._skipped))
        self._skipped.clear()

    def _abort(self, job: ScheduledRequest) -> None:
        job.status = "rejected" if job.first_token is None else "truncated"
        job.keys = []

    def _record(self) -> None:
        pool, waiting = self.cache.pool, len(self._waiting) + len(self._skipped) + len(self._parked)
        load = [pool.capacity - pool.free, len(self._running), waiting]
        if load != self._load or self._missed_tokens or self._preemptions:
            self._load = load
            self._times.append(self._now / NANOS)
            counts = self._hit_tokens, self._missed_tokens, self._preemptions
            self._figures.fromlist([*load, *counts])
            self._hit_tokens = self._missed_tokens = self._preemptions = 0


def serve_log(
    log: Log,
    schedulers: Sequence[Scheduler],
    pool_of: Callable[[int], int],
    key_builder: KeyBuilder,
) -> list[RequestOutcome]:
    """Serve each request on its pool's scheduler. A reset waits for the requests before it."""
    _check_outputs(log, schedulers[0].cache.size)
    arrivals, resets = list(_arrivals(log.requests)), sorted(log.resets)
    by_pool = grouped(range(len(log.requests)), pool_of)
    outcomes: dict[int, RequestOutcome] = {}
    for number, indexes in by_pool.items():
        scheduler, cache = schedulers[number], schedulers[number].cache
        jobs = [
            cache.new_job(
                index, log.requests[index], key_builder(log.requests[index]), arrivals[index]
            )
            for index in indexes
        ]
        for epoch, batch in grouped(jobs, lambda job: bisect_right(resets, job.index)).items():
            scheduler.serve(batch)
            if epoch < len(resets) and resets[epoch] < len(log.requests):
                cache.reset(resets[epoch])
        outcomes |= {job.index: _outcome(job, cache) for job in jobs}
        if any(job.status != "ok" for job in jobs):
            cache.block_index.keep_only(outcomes[index].last_node for index in indexes)
    return [outcomes[index] for index in range(len(log.requests))]


def _check_outputs(log: Log, size: int) -> None:
    """Refuse a trace that asks for too much decoding, which takes only a few bytes to do."""
    blocks = sum(request.unseen_output for request in log.requests) // size
    if blocks > _MOST_UNSEEN_BLOCKS:
        raise WhymissError(
            f"This trace's outputs fill {blocks:,} blocks, and the limit with a server is "
            f"{_MOST_UNSEEN_BLOCKS:,}. Use larger blocks, or replay a part of it."
        )


def _arrivals(requests: Sequence[Request]) -> Iterator[int | None]:
    """Yield each arrival in nanoseconds from the first. An untimed one takes its neighbour's."""
    times = [_nanos(request.start) for request in requests if request.start is not None]
    origin, latest = min(times, default=0), times[0] if times else None
    for request in requests:
        latest = latest if request.start is None else _nanos(request.start)
        yield None if latest is None else latest - origin


def _nanos(seconds: float) -> int:
    return round(max(-_LATEST_SECONDS, min(seconds, _LATEST_SECONDS)) * NANOS)


def _outcome(job: ScheduledRequest, cache: KVCacheManager) -> RequestOutcome:
    if job.status == "rejected":
        scheduling = Scheduling(job.preemptions, None, None)
        return RequestOutcome("rejected", 0, 0, job.evicted, cache.block_index.root, [], scheduling)
    computed, seconds = min(job.furthest, job.request.fed_length), (job.first_token or 0) / NANOS
    return RequestOutcome(
        job.status,
        job.hit or 0,
        computed,
        job.evicted,
        cache.block_index.cut(job.last_node, computed // cache.size),
        job.reused,
        Scheduling(job.preemptions, seconds, job.near_miss, job.offloaded, job.redrafted_until),
    )
