"""One pool and its groups: finding a hit that suits them all, and giving requests their blocks."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter

from whymiss.prefix.cache.history import NearMiss, Reuse
from whymiss.prefix.cache.rules import Keys
from whymiss.prefix.cache.server import FULL, Server
from whymiss.prefix.cache.timed.blocks import NEVER, BlockPool, KeyedBlock
from whymiss.prefix.cache.timed.groups import LayerGroup, Presence, RecurrentGroup, group_of
from whymiss.prefix.cache.timed.job import ServerJob
from whymiss.prefix.cache.timed.ledger import Ledger, NumberedRun
from whymiss.prefix.requests.model import Request

_PROVENANCE = attrgetter("maker", "user")


class CacheManager:
    def __init__(
        self, server: Server, size: int, tokens_per_id: int, *, reuses_unhashed_first: bool
    ) -> None:
        kinds = server.groups
        lead = kinds.index(FULL) if FULL in kinds else 0
        self.size = size
        self.ledger = Ledger(size // tokens_per_id)
        self.pool = BlockPool(
            server.num_blocks, len(kinds), lead, reuses_unhashed_first=reuses_unhashed_first
        )
        self.groups = [group_of(number, self.pool, server, size) for number in range(len(kinds))]
        self.recurrent = [group for group in self.groups if isinstance(group, RecurrentGroup)]
        self._lead = self.groups[lead]
        """The group that the tree draws."""
        self._leading = [group for group in self.groups if group.kind == self._lead.kind]
        self._trailing = [group for group in self.groups if group.kind != self._lead.kind]
        self._makers = array("i")
        """By key, the request that last computed a block, whether or not any group kept it."""
        self._since = 0
        """The first request after the latest reset."""

    def new_job(self, index: int, request: Request, keys: Keys, arrival: int | None) -> ServerJob:
        """A job for a request, already rejected if no hit could make its prompt fit."""
        ledger, size, prompt = self.ledger, self.size, request.prompt_length
        total = request.fed_length + max(request.unseen_output - 1, 0)
        job = ServerJob(index, request, arrival, total, prompt, ledger.root)
        least = sum(-(-prompt // size) if group.kind == FULL else 1 for group in self.groups)
        if least > self.pool.capacity:
            job.status = "rejected"
            return job
        job.last_run = ledger.enter(index, request.tokens, keys, request.fed_length // size)
        job.private_keys = ledger.new_keys(total // size - job.last_run.end)
        added = ledger.key_count - len(self._makers)
        self._makers += array("i", [NEVER]) * added
        self.pool.add_keys(added)
        return job

    def look_up(self, job: ServerJob) -> tuple[int, int]:
        """The blocks that a job would hit, and how many its leading kind of group has."""
        if not job.keys:
            job.keys = [*self.ledger.keys_of(job.last_run), *job.private_keys]
        # The last token is always computed, because its logits are needed.
        limit = (job.known - 1) // self.size if job.request.reads_cache else 0
        matched = _common_point(self._leading, job.keys, limit, _is_cached)
        hit = matched
        if self._trailing:
            # Any point short of a full-attention match suits it too.
            others = self._trailing if self._lead.span is None else self.groups
            hit = _common_point(others, job.keys, matched, _is_cached)
        job.junction = matched if matched > hit else 0
        return hit, matched

    def admit(self, job: ServerJob, hit: int, matched: int, end: int) -> bool:
        """Give a job its hit and blocks for `end` tokens, if there is room for its whole prompt."""
        pool, keys, groups = self.pool, job.keys, self.groups
        if hit and any(keys[hit - 1] in group.unwritten for group in self.recurrent):
            return False
        whole, chunk = -(-job.known // self.size), -(-end // self.size)
        new = max(
            sum(group.new_blocks(hit, whole, is_whole_prompt=True) for group in groups),
            sum(group.new_blocks(hit, chunk, is_whole_prompt=False) for group in groups),
        )
        if new > pool.free:
            return False
        found = [group.hit_blocks(keys, hit) for group in groups]
        idle = len([None for blocks in found for block in blocks if not block.holders])
        if not pool.can_reserve(new + idle):
            return False
        pool.latest = max(pool.latest, job.index)
        if job.hit is None:
            job.hit, job.near_miss = hit, self._near_miss(job, hit, matched)
            job.reused = list(_reuses(found[self._lead.number], hit))
            self.ledger.count_hit(job.last_run, hit)
        for blocks in found:
            pool.hold(blocks, job.index)
        job.tables = [group.open(job, hit, one) for group, one in zip(groups, found, strict=True)]
        job.computed = hit * self.size
        return self.advance(job, end)

    def advance(self, job: ServerJob, end: int) -> bool:
        """Give a running job blocks for `end` tokens, if they are free.

        Full blocks are cached now, so that a request later in the same step can hit them.
        """
        size, computed, wanted = self.size, job.computed, 0
        length, full = -(-end // size), end // size
        for table in job.tables:
            wanted += table.prepare(computed, length)
        if wanted:
            if wanted > self.pool.free:
                return False
            job.evicted += self.pool.take(wanted, job.index)
        for table in job.tables:
            table.fill(length, full)
        if full * size > computed:
            makers, index = self._makers, job.index
            for key in job.keys[computed // size : full]:
                makers[key] = index
        job.computed = end
        return True

    def release(self, job: ServerJob, *, is_finished: bool) -> None:
        for table in job.tables:
            table.close(is_finished=is_finished)
        job.tables, job.keys = [], []

    def reset(self, index: int) -> None:
        self.pool.reset(index)
        self._since = index
        for group in self.recurrent:
            group.turns.clear()

    def blocks_to_run(self, tokens: int) -> int:
        """A `num_blocks` in which a request of this length can run alone."""
        return sum(group.most_held(-(-tokens // self.size)) for group in self.groups) + 1

    def resume_points(self) -> dict[NumberedRun, list[int]]:
        """For each run, the block boundaries in it from which a request could now resume."""
        points: dict[NumberedRun, list[int]] = {}
        # How many blocks in a row each group has cached, up to the end of a run.
        streaks: dict[object, list[int]] = {self.ledger.root: [0] * len(self.groups)}
        for run in self.ledger.runs():
            usable, streaks[run] = set(range(run.start + 1, run.end + 1)), []
            for group, streak in zip(self.groups, streaks[run.parent], strict=True):
                for point, key in enumerate(run.block_keys, run.start + 1):
                    streak = streak + 1 if group.shelf.oldest[key] else 0
                    if streak < min(point, group.span or point):
                        usable.discard(point)
                streaks[run].append(streak)
            points[run] = sorted(usable)
        return points

    def _near_miss(self, job: ServerJob, hit: int, matched: int) -> NearMiss | None:
        keys, makers, since = job.keys, self._makers, self._since
        limit = (job.known - 1) // self.size if job.request.reads_cache else 0
        computed = bisect_left(keys, True, hit, limit, key=lambda key: makers[key] < since)
        if computed == hit:
            return None
        if self._lead.span is not None:
            matched = computed
        kept = _common_point(self.groups, keys, computed, self._was_kept)
        lacking = (
            group.kind
            for group in self.groups
            if group.resume_point(keys, matched, self._was_kept(group)) < matched
        )
        evictors = (
            group.shelf.evictors[key]
            for group in self.groups
            for key in keys[group.needed(kept if kept > hit else computed)]
            if not group.shelf.oldest[key] and group.shelf.evictors[key] >= since
        )
        return NearMiss(
            kept,
            matched,
            computed,
            matched_maker=makers[keys[matched - 1]] if matched else NEVER,
            computed_maker=makers[keys[computed - 1]],
            evictor=next(evictors, None) if kept > hit or computed > matched else None,
            lacking=next(lacking) if matched > kept else None,
        )

    def _was_kept(self, group: LayerGroup) -> Presence:
        oldest, evictors, since = group.shelf.oldest, group.shelf.evictors, self._since
        return lambda key: oldest[key] or evictors[key] >= since


def _is_cached(group: LayerGroup) -> Presence:
    return group.shelf.oldest.__getitem__


def _common_point(
    groups: Sequence[LayerGroup],
    keys: list[int],
    limit: int,
    presence: Callable[[LayerGroup], Presence],
) -> int:
    """The furthest point up to `limit` that suits every group. One's retreat may move another."""
    while True:
        point = limit
        for group in groups:
            point = group.resume_point(keys, point, presence(group))
        if point == limit or len(groups) == 1:
            return point
        limit = point


def _reuses(blocks: list[KeyedBlock], hit: int) -> Iterator[Reuse]:
    """A hit in stretches of one maker and user. A window or a state stands for all before it."""
    start, end = 0, hit - len(blocks)
    for (maker, user), stretch in groupby(blocks, _PROVENANCE):
        end += len(list(stretch))
        yield start, end, _always(maker), user
        start = end


def _always(maker: int) -> Callable[[int], int]:
    return lambda _: maker
