"""Simulates vLLM's synchronous, first-come scheduler, with a modelled clock in place of a model.

Most steps only decode a token inside a block. A job knows how long that lasts, so such a step costs
one comparison, and consecutive steps in which no job does more are taken at once.
"""

from array import array
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from whymiss.errors import WhymissError
from whymiss.findings import grouped
from whymiss.prefix.cache.history import PoolSnapshot, RequestOutcome, Scheduling
from whymiss.prefix.cache.rules import KeyBuilder
from whymiss.prefix.cache.scheduler.groups import ScheduledRequest
from whymiss.prefix.cache.scheduler.kv_cache_manager import KVCacheManager
from whymiss.prefix.cache.server import Server
from whymiss.prefix.requests.model import Log, Request

NANOS = 10**9
"""The clock counts whole nanoseconds, so that no rounding decides an arrival."""

_MOST_FAILED_RESTARTS = 4
"""A preempted request may get further on its next try. vLLM itself would try for ever."""

_LATEST_SECONDS = 1e18
_MOST_UNSEEN_BLOCKS = 1 << 25


class Scheduler:
    """Admits, advances and preempts the requests of one pool, step by step."""

    def __init__(self, server: Server, cache: KVCacheManager) -> None:
        self.cache = cache
        self._server = server
        self._step_nanos = round(server.step_seconds * NANOS)
        self._token_nanos = round(server.token_seconds * NANOS)
        size = cache.size
        offsets = {0, size - 1, *(at for group in cache.groups for at in group.busy_offsets)}
        self._busy_offsets = sorted(offsets)
        self._now = 0
        self._running: list[ScheduledRequest] = []
        self._waiting: deque[ScheduledRequest] = deque()
        self._skipped: list[ScheduledRequest] = []
        """The front of the queue, which cannot run while other adapters fill `max_loras`."""
        self._loras: set[int] = set()
        self._at_prompt_end: list[ScheduledRequest] = []
        self._hit_tokens = self._missed_tokens = 0
        self._load = [0, 0, 0]
        self._times, self._figures = array("d"), array("q")
        """The timeline, packed: each snapshot's time, and its other fields one after another."""

    def serve(self, jobs: Iterable[ScheduledRequest]) -> None:
        """Run until all these jobs have ended. They join the queue in the order given."""
        coming = iter(jobs)
        job = next(coming, None)
        while job or not self._is_idle:
            while job and self._has_arrived(job):
                if job.status == "ok":
                    self._waiting.append(job)
                job = next(coming, None)
            if not self._step() and self._running:
                self._skip_decode_steps(job.arrival if job else None)

    def timeline(self) -> list[PoolSnapshot]:
        width = len(PoolSnapshot._fields) - 1
        columns = (self._figures[at::width] for at in range(width))
        return list(map(PoolSnapshot, self._times, *columns))

    @property
    def _is_idle(self) -> bool:
        return not (self._running or self._waiting or self._skipped)

    def _has_arrived(self, job: ScheduledRequest) -> bool:
        """Tell whether a job has arrived. An idle server first moves its clock to the arrival."""
        if self._is_idle:
            job.arrival = self._now if job.arrival is None else job.arrival
            self._now = max(self._now, job.arrival)
        return job.arrival is not None and job.arrival <= self._now

    def _step(self) -> bool:
        """Take a step, and return whether it did more than decode within blocks."""
        budget = most = self._server.max_num_batched_tokens
        running, advance = self._running, self.cache.advance
        for group in self.cache.recurrent:
            group.unwritten.clear()
        is_busy, count = False, len(running)
        ending: list[ScheduledRequest] = []
        for job in running:
            if not budget:
                is_busy = True
                break
            start = job.computed
            if start < job.decode_only_until:
                job.computed = start + 1
                budget -= 1
                continue
            is_busy = True
            end = start + 1 if start >= job.known else self._chunk_end(job, start, budget)
            if end > start and (advance(job, end) or self._make_room(job, end)):
                budget -= end - start
                self._after_advance(job, start, ending)
        preemptions = count - len(running)
        if not preemptions and (self._waiting or self._skipped):
            left = self._admit(budget, ending)
            is_busy, budget = is_busy or left < budget, left
        if budget == most and not preemptions:
            if self._waiting:
                self._abort(self._waiting.popleft())  # It cannot fit even in an empty pool.
                self._record(0)
            return True
        self._now += self._step_nanos + self._token_nanos * (most - budget)
        if ending or self._at_prompt_end:
            self._finish_step(ending)
        self._record(preemptions)
        return is_busy

    def _skip_decode_steps(self, next_arrival: int | None) -> None:
        """Take at once all the steps in which every job only decodes within a block."""
        running = self._running
        steps = min([job.decode_only_until - job.computed for job in running])
        nanos = self._step_nanos + self._token_nanos * len(running)
        if next_arrival is not None and nanos:
            steps = min(steps, -((self._now - next_arrival) // nanos))
        if steps > 0:
            self._now += steps * nanos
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

    def _after_advance(
        self, job: ScheduledRequest, start: int, ending: list[ScheduledRequest]
    ) -> None:
        end = job.computed
        if end < job.known:
            return
        if start < job.request.prompt_length == end and job.first_token is None:
            self._at_prompt_end.append(job)
        if end == job.total:
            ending.append(job)
        elif end == start + 1:  # After a longer chunk, the next step may free blocks.
            offset, offsets = end % self.cache.size, self._busy_offsets
            busy = end - offset + offsets[bisect_left(offsets, offset)]
            job.decode_only_until = busy if busy < job.total else job.total - 1

    def _make_room(self, job: ScheduledRequest, end: int) -> bool:
        """Preempt the newest jobs until this one can advance, or is preempted itself."""
        while True:
            victim = self._running.pop()
            self._preempt(victim)
            if victim is job:
                return False
            if self.cache.advance(job, end):
                return True

    def _preempt(self, job: ScheduledRequest) -> None:
        self.cache.release(job, is_finished=False)
        if job.computed > job.furthest:
            job.furthest, job.failed_restarts = job.computed, 0
        elif not self._running:
            job.failed_restarts += 1
        job.known = max(job.known, job.computed + 1)
        job.computed = job.decode_only_until = 0
        job.preemptions += 1
        self._requeue_skipped()
        if job.failed_restarts < _MOST_FAILED_RESTARTS:
            self._waiting.appendleft(job)
        else:
            self._abort(job)

    def _admit(self, budget: int, ending: list[ScheduledRequest]) -> int:
        """Start waiting jobs in order, until one does not fit. Return the budget that is left."""
        running, waiting, cache, server = self._running, self._waiting, self.cache, self._server
        if not budget or len(running) >= server.max_num_seqs:
            return budget
        if server.max_loras:
            loras = {lora.id for job in running if (lora := job.request.adapter)}
            if loras != self._loras:
                self._loras = loras
                self._requeue_skipped()
        while waiting and budget and len(running) < server.max_num_seqs:
            job = waiting[0]
            lora = job.request.adapter if server.max_loras else None
            if lora and len(self._loras) == server.max_loras and lora.id not in self._loras:
                self._skipped.append(waiting.popleft())
                continue
            is_first = job.hit is None
            hit, matched = cache.look_up(job)
            start = hit * cache.size
            end = self._chunk_end(job, start, budget)
            if end <= start or not cache.admit(job, hit, matched, end):
                break
            running.append(waiting.popleft())
            budget -= end - start
            self._after_advance(job, start, ending)
            if lora:
                self._loras.add(lora.id)
            if is_first:
                self._hit_tokens += start
                self._missed_tokens += job.request.prompt_length - start
        return budget

    def _requeue_skipped(self) -> None:
        self._waiting.extendleft(reversed(self._skipped))
        self._skipped.clear()

    def _finish_step(self, ending: list[ScheduledRequest]) -> None:
        for job in self._at_prompt_end:
            job.first_token = self._now - (job.arrival or 0)
        self._at_prompt_end.clear()
        for job in ending:
            job.furthest = job.computed
            self._running.remove(job)
            self.cache.release(job, is_finished=True)

    def _abort(self, job: ScheduledRequest) -> None:
        job.status = "rejected" if job.first_token is None else "truncated"
        job.keys = []

    def _record(self, preemptions: int) -> None:
        pool, waiting = self.cache.pool, len(self._waiting) + len(self._skipped)
        load = [pool.capacity - pool.free, len(self._running), waiting]
        if load != self._load or self._missed_tokens or preemptions:
            self._load = load
            self._times.append(self._now / NANOS)
            self._figures.fromlist([*load, self._hit_tokens, self._missed_tokens, preemptions])
            self._hit_tokens = self._missed_tokens = 0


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
    computed = min(job.furthest, job.request.fed_length)
    return RequestOutcome(
        job.status,
        job.hit or 0,
        computed,
        job.evicted,
        cache.block_index.cut(job.last_node, computed // cache.size),
        job.reused,
        Scheduling(job.preemptions, (job.first_token or 0) / NANOS, job.near_miss),
    )
