"""A log's requests through the schedulers of its pools."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence

from whymiss.errors import WhymissError
from whymiss.findings import grouped
from whymiss.prefix.cache.history import Scheduling, Service
from whymiss.prefix.cache.rules import Keyer
from whymiss.prefix.cache.timed.job import ServerJob
from whymiss.prefix.cache.timed.manager import CacheManager
from whymiss.prefix.cache.timed.scheduler import NANOS, Scheduler
from whymiss.prefix.requests.model import Log, Request

_LATEST_SECONDS = 1e18
_MOST_UNSEEN_BLOCKS = 1 << 25


def serve(
    log: Log, schedulers: Sequence[Scheduler], pool_of: Callable[[int], int], keyer: Keyer
) -> list[Service]:
    """What became of each request. A reset waits until the requests before it have ended."""
    _check_outputs(log, schedulers[0].cache.size)
    arrivals, resets = list(_arrivals(log.requests)), sorted(log.resets)
    by_pool = grouped(range(len(log.requests)), pool_of)
    services: dict[int, Service] = {}
    for number, indexes in by_pool.items():
        scheduler, cache = schedulers[number], schedulers[number].cache
        jobs = [
            cache.new_job(index, log.requests[index], keyer(log.requests[index]), arrivals[index])
            for index in indexes
        ]
        for era, batch in grouped(jobs, lambda job: bisect_right(resets, job.index)).items():
            scheduler.serve(batch)
            if era < len(resets) and resets[era] < len(log.requests):
                cache.reset(resets[era])
        services |= {job.index: _service(job, cache) for job in jobs}
        if any(job.status != "ok" for job in jobs):
            cache.ledger.keep_only(services[index].last_run for index in indexes)
    return [services[index] for index in range(len(log.requests))]


def _check_outputs(log: Log, size: int) -> None:
    """A few bytes of a trace can ask for any amount of decoding."""
    blocks = sum(request.unseen_output for request in log.requests) // size
    if blocks > _MOST_UNSEEN_BLOCKS:
        raise WhymissError(
            f"This trace's outputs fill {blocks:,} blocks, and the limit with a server is "
            f"{_MOST_UNSEEN_BLOCKS:,}. Use larger blocks, or replay a part of it."
        )


def _arrivals(requests: Sequence[Request]) -> Iterator[int | None]:
    """Nanoseconds from the earliest time. A request without one comes with its neighbour."""
    times = [_nanos(request.start) for request in requests if request.start is not None]
    origin, latest = min(times, default=0), times[0] if times else None
    for request in requests:
        latest = latest if request.start is None else _nanos(request.start)
        yield None if latest is None else latest - origin


def _nanos(seconds: float) -> int:
    return round(max(-_LATEST_SECONDS, min(seconds, _LATEST_SECONDS)) * NANOS)


def _service(job: ServerJob, cache: CacheManager) -> Service:
    if job.status == "rejected":
        scheduling = Scheduling(job.preemptions, None, None)
        return Service("rejected", 0, 0, job.evicted, cache.ledger.root, [], scheduling)
    computed = min(job.furthest, job.request.fed_length)
    return Service(
        job.status,
        job.hit or 0,
        computed,
        job.evicted,
        cache.ledger.cut(job.last_run, computed // cache.size),
        job.reused,
        Scheduling(job.preemptions, (job.first_token or 0) / NANOS, job.near_miss),
    )
