"""Finds the hit that all KV cache groups can use, and gives requests their blocks."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter

from whymiss.prefix.cache.history import NearMiss, Reuse
from whymiss.prefix.cache.model_config import FULL
from whymiss.prefix.cache.rules import Keys
from whymiss.prefix.cache.scheduler.block_index import BlockIndex, IndexedNode
from whymiss.prefix.cache.scheduler.block_pool import NEVER, BlockPool, CachedBlock
from whymiss.prefix.cache.scheduler.groups import (
    IsCached,
    LayerGroup,
    RecurrentGroup,
    ScheduledRequest,
    make_group,
)
from whymiss.prefix.cache.server import Server
from whymiss.prefix.requests.model import Request

_PRODUCER_AND_USER = attrgetter("producer", "last_user")


class KVCacheManager:
    """Coordinates the groups that share one block pool, like vLLM's class of this name."""

    def __init__(
        self, server: Server, size: int, tokens_per_id: int, *, reuses_unhashed_first: bool
    ) -> None:
        kinds = server.groups
        primary = kinds.index(FULL) if FULL in kinds else 0
        self.size = size
        self.block_index = BlockIndex(size // tokens_per_id)
        self.pool = BlockPool(
            server.num_blocks, len(kinds), primary, reuses_unhashed_first=reuses_unhashed_first
        )
        self.groups = [make_group(number, self.pool, server, size) for number in range(len(kinds))]
        self.recurrent = [group for group in self.groups if isinstance(group, RecurrentGroup)]
        self._primary = self.groups[primary]
        """The group that the tree draws."""
        self._primary_groups = [group for group in self.groups if group.kind == self._primary.kind]
        self._other_groups = [group for group in self.groups if group.kind != self._primary.kind]
        self._producers = array("i")
        """By key, the request that last computed a block, whether or not any group kept it."""
        self._since = 0
        """The first request after the latest reset."""

    def new_job(
        self, index: int, request: Request, keys: Keys, arrival: int | None
    ) -> ScheduledRequest:
        """Index a request's blocks. It is rejected at once if no hit could make it fit."""
        block_index, size, prompt = self.block_index, self.size, request.prompt_length
        total = request.fed_length + max(request.unseen_output - 1, 0)
        job = ScheduledRequest(index, request, arrival, total, prompt, block_index.root)
        least = sum(-(-prompt // size) if group.kind == FULL else 1 for group in self.groups)
        if least > self.pool.capacity:
            job.status = "rejected"
            return job
        job.last_node = block_index.insert(index, request.tokens, keys, request.fed_length // size)
        job.private_keys = block_index.new_keys(total // size - job.last_node.end)
        added = block_index.key_count - len(self._producers)
        self._producers += array("i", [NEVER]) * added
        self.pool.add_keys(added)
        return job

    def look_up(self, job: ScheduledRequest) -> tuple[int, int]:
        """Return the blocks that a job would hit, and how many the primary groups match."""
        if not job.keys:
            job.keys = [*self.block_index.keys_of(job.last_node), *job.private_keys]
        # The last token is always computed, because its logits are needed.
        limit = (job.known - 1) // self.size if job.request.reads_cache else 0
        matched = _common_resume_point(self._primary_groups, job.keys, limit, _is_cached)
        hit = matched
        if self._other_groups:
            # Any point short of a full-attention match suits it too.
            others = self._other_groups if self._primary.span is None else self.groups
            hit = _common_resume_point(others, job.keys, matched, _is_cached)
        job.branch_point = matched if matched > hit else 0
        return hit, matched

    def admit(self, job: ScheduledRequest, hit: int, matched: int, end: int) -> bool:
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
        idle = len([None for blocks in found for block in blocks if not block.ref_count])
        if not pool.can_reserve(new + idle):
            return False
        pool.latest = max(pool.latest, job.index)
        if job.hit is None:
            job.hit, job.near_miss = hit, self._near_miss(job, hit, matched)
            job.reused = list(_reused_ranges(found[self._primary.number], hit))
            self.block_index.count_hit(job.last_node, hit)
        for blocks in found:
            pool.touch(blocks, job.index)
        job.tables = [group.open(job, hit, one) for group, one in zip(groups, found, strict=True)]
        job.computed = hit * self.size
        return self.advance(job, end)

    def advance(self, job: ScheduledRequest, end: int) -> bool:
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
            job.evicted += self.pool.allocate(wanted, job.index)
        for table in job.tables:
            table.fill(length, full)
        if full * size > computed:
            producers, index = self._producers, job.index
            for key in job.keys[computed // size : full]:
                producers[key] = index
        job.computed = end
        return True

    def release(self, job: ScheduledRequest, *, is_finished: bool) -> None:
        for table in job.tables:
            table.close(is_finished=is_finished)
        job.tables, job.keys = [], []

    def reset(self, index: int) -> None:
        self.pool.reset(index)
        self._since = index
        for group in self.recurrent:
            group.turns.clear()

    def blocks_to_run(self, tokens: int) -> int:
        """Return a `num_blocks` in which a request of this length can run alone."""
        return sum(group.most_held(-(-tokens // self.size)) for group in self.groups) + 1

    def resume_points(self) -> dict[IndexedNode, list[int]]:
        """List, for each node, the block boundaries from which a request could resume."""
        points: dict[IndexedNode, list[int]] = {}
        # How many blocks in a row each group has cached, up to the end of a node.
        streaks: dict[object, list[int]] = {self.block_index.root: [0] * len(self.groups)}
        for node in self.block_index.nodes():
            usable, streaks[node] = set(range(node.start + 1, node.end + 1)), []
            for group, streak in zip(self.groups, streaks[node.parent], strict=True):
                for point, key in enumerate(node.block_keys, node.start + 1):
                    streak = streak + 1 if group.block_map.oldest[key] else 0
                    if streak < min(point, group.span or point):
                        usable.discard(point)
                streaks[node].append(streak)
            points[node] = sorted(usable)
        return points

    def _near_miss(self, job: ScheduledRequest, hit: int, matched: int) -> NearMiss | None:
        keys, producers, since = job.keys, self._producers, self._since
        limit = (job.known - 1) // self.size if job.request.reads_cache else 0
        computed = bisect_left(keys, True, hit, limit, key=lambda key: producers[key] < since)
        if computed == hit:
            return None
        if self._primary.span is not None:
            matched = computed
        kept = _common_resume_point(self.groups, keys, computed, self._was_kept)
        lacking = (
            group.kind
            for group in self.groups
            if group.resume_point(keys, matched, self._was_kept(group)) < matched
        )
        evictors = (
            group.block_map.evictors[key]
            for group in self.groups
            for key in keys[group.needed(kept if kept > hit else computed)]
            if not group.block_map.oldest[key] and group.block_map.evictors[key] >= since
        )
        return NearMiss(
            kept,
            matched,
            computed,
            matched_producer=producers[keys[matched - 1]] if matched else NEVER,
            computed_producer=producers[keys[computed - 1]],
            evictor=next(evictors, None) if kept > hit or computed > matched else None,
            lacking=next(lacking) if matched > kept else None,
        )

    def _was_kept(self, group: LayerGroup) -> IsCached:
        oldest, evictors, since = group.block_map.oldest, group.block_map.evictors, self._since
        return lambda key: oldest[key] or evictors[key] >= since


def _is_cached(group: LayerGroup) -> IsCached:
    return group.block_map.oldest.__getitem__


def _common_resume_point(
    groups: Sequence[LayerGroup],
    keys: list[int],
    limit: int,
    presence: Callable[[LayerGroup], IsCached],
) -> int:
    """Find the furthest point up to `limit` from which every group can resume.

    One group's shorter match may shorten another's, so this repeats until they agree.
    """
    while True:
        point = limit
        for group in groups:
            point = group.resume_point(keys, point, presence(group))
        if point == limit or len(groups) == 1:
            return point
        limit = point


def _reused_ranges(blocks: list[CachedBlock], hit: int) -> Iterator[Reuse]:
    """Split a hit by producer and last user. A window or a state covers all before it."""
    start, end = 0, hit - len(blocks)
    for (producer, last_user), stretch in groupby(blocks, _PRODUCER_AND_USER):
        end += len(list(stretch))
        yield start, end, _constant(producer), last_user
        start = end


def _constant(producer: int) -> Callable[[int], int]:
    return lambda _: producer
