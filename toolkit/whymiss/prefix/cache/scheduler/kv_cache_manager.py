"""Finds the hit that all KV cache groups can use, and gives requests their blocks."""

from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from whymiss.prefix.cache.history import NearMiss, Reuse
from whymiss.prefix.cache.model_config import FULL
from whymiss.prefix.cache.rules import Keys, Release
from whymiss.prefix.cache.scheduler.block_index import BlockIndex, IndexedNode
from whymiss.prefix.cache.scheduler.block_pool import NEVER, BlockPool, CachedBlock
from whymiss.prefix.cache.scheduler.cpu_tier import CpuTier
from whymiss.prefix.cache.scheduler.groups import (
    IsCached,
    LayerGroup,
    RecurrentGroup,
    ScheduledRequest,
    make_group,
)
from whymiss.prefix.cache.server import Server, is_hybrid
from whymiss.prefix.requests.model import ID_BYTES, Request

_PRODUCER_AND_USER = attrgetter("producer", "last_user")


class Match(NamedTuple):
    """Holds what a look-up found, in blocks."""

    hit: int
    matched: int
    """How far the primary groups match, whatever the others have kept."""
    offloaded: int
    """The end of the hit that has to be loaded from the CPU tier."""
    redrafted_until: int
    """How far the match went before drafting cut it short, or 0."""


class KVCacheManager:
    """Coordinates the groups that share one block pool, like vLLM's class of this name."""

    def __init__(self, server: Server, size: int, tokens_per_id: int, release: Release) -> None:
        kinds = server.groups
        # Hybrid models follow 0.35's rules, whichever release makes the keys.
        reuses_unhashed_first = is_hybrid(server) or release.reuses_partial_first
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
        self._cpu = CpuTier(server.offload_blocks // len(kinds)) if server.offload_blocks else None
        self._lag, self._drafts = int(server.async_scheduling), server.speculative_tokens
        self._lookahead = int(bool(self._drafts) and release.hashes_next_token)
        """The tokens after a block that its hash covers."""
        self._is_hash_only = tokens_per_id > 1
        self._requests: dict[int, Request] = {}
        if self._drafts and not release.hashes_next_token:
            for group in self.groups:
                group.dropped_tokens = size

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
        self._requests[index] = request
        job.private_keys = block_index.new_keys(total // size - job.last_node.end)
        added = block_index.key_count - len(self._producers)
        self._producers += array("i", [NEVER]) * added
        self.pool.add_keys(added)
        return job

    def look_up(self, job: ScheduledRequest) -> Match:
        if not job.keys:
            job.keys = [*self.block_index.keys_of(job.last_node), *job.private_keys]
        # The last token is always computed, because its logits are needed.
        limit = (job.known - 1) // self.size if job.request.reads_cache else 0
        found = matched = _common_resume_point(self._primary_groups, job.keys, limit, _is_cached)
        on_gpu = matched
        if self._cpu:
            found = matched = matched + self._cpu.match(job.keys[matched:limit])
        if self._drafts and matched and self._drafter_needs_last_block(job, matched):
            matched -= 1
            if self._primary.span is not None:
                matched = _common_resume_point(self._primary_groups, job.keys, matched, _is_cached)
        hit = matched
        if self._other_groups:
            # Any point short of a full-attention match suits it too.
            others = self._other_groups if self._primary.span is None else self.groups
            hit = _common_resume_point(others, job.keys, matched, _is_cached)
        job.branch_point = matched if matched > hit else 0
        return Match(hit, matched, max(hit - on_gpu, 0), found * (found > matched))

    def admit(self, job: ScheduledRequest, match: Match, end: int, reserved: int) -> bool:
        """Give a job its hit, if there is room for its whole prompt and for a step up to `end`.

        What it loads from the CPU tier must also leave `reserved` blocks free.
        """
        pool, keys, groups, hit = self.pool, job.keys, self.groups, match.hit
        if hit and any(keys[hit - 1] in group.unwritten for group in self.recurrent):
            return False
        on_gpu, whole, chunk = (
            hit - match.offloaded,
            -(-job.known // self.size),
            -(-end // self.size),
        )
        new = max(
            sum(group.new_blocks(on_gpu, whole, is_whole_prompt=True) for group in groups),
            sum(group.new_blocks(on_gpu, chunk, is_whole_prompt=False) for group in groups)
            + self._draft_blocks(chunk, end),
        )
        if new > pool.free:
            return False
        found = [group.hit_blocks(keys, on_gpu) for group in groups]
        idle = len([None for blocks in found for block in blocks if not block.ref_count])
        if not pool.can_reserve(max(new, match.offloaded * len(groups) + reserved) + idle):
            return False
        pool.latest = max(pool.latest, job.index)
        if is_first := job.hit is None:
            job.hit, job.near_miss = hit, self._near_miss(job, match)
            job.offloaded, job.redrafted_until = match.offloaded, match.redrafted_until
            job.reused = list(_reused_ranges(found[self._primary.number], on_gpu))
            self.block_index.count_hit(job.last_node, hit)
        for blocks in found:
            pool.touch(blocks, job.index)
        job.first_offloaded = on_gpu if match.offloaded else 0
        if match.offloaded:
            self._load(job, keys[on_gpu:hit], found)
            job.reused += _reused_ranges(found[0][on_gpu:], hit, on_gpu) if is_first else ()
        job.tables = [group.open(job, hit, one) for group, one in zip(groups, found, strict=True)]
        job.computed, job.full_blocks = hit * self.size, hit
        return True

    def advance(self, job: ScheduledRequest, end: int, slots: int) -> bool:
        """Give a running job blocks for `end` tokens, if they are free. `slots` counts drafts too.

        Full blocks are cached now, so that a request later in the same step can hit them.
        """
        settled, length, wanted = job.computed - job.in_flight, -(-end // self.size), 0
        for table in job.tables:
            wanted += table.prepare(settled, length)
        if self._drafts:
            slots = max(slots, job.most_slots)
            wanted += (more := self._draft_blocks(length, slots) - job.draft_blocks)
        if wanted:
            if wanted > self.pool.free:
                return False
            job.evicted += self.pool.allocate(wanted, job.index)
        if self._drafts:
            job.most_slots, job.draft_blocks = slots, job.draft_blocks + more
        # A block has no hash until the tokens that it covers have been sampled.
        hashed = (job.known if settled < job.known else settled + 1) - self._lookahead
        self._fill(job, length, (end if end < hashed else hashed) // self.size)
        job.computed = end
        return True

    def still_needed(self, job: ScheduledRequest) -> int:
        """Count the blocks that a job with full attention has yet to take for its prompt."""
        if job.computed >= job.known:
            return 0
        whole, held = -(-job.known // self.size), -(-job.computed // self.size)
        drafts = self._draft_blocks(whole, job.known) - job.draft_blocks
        return (whole - held) * len(self.groups) + drafts

    def cache_computed(self, job: ScheduledRequest) -> None:
        """Cache a job's full blocks, once the output of its latest step has been read."""
        self._fill(job, -(-job.computed // self.size), job.computed // self.size)

    def offload(self, job: ScheduledRequest) -> None:
        """Copy a prompt's blocks to the CPU tier. A reply gets there as part of a later prompt."""
        if self._cpu:
            self._cpu.store(self._offloaded_keys(job), job.index)

    def finish(self, job: ScheduledRequest) -> None:
        self.cache_computed(job)
        if self._cpu:
            self._cpu.touch(self._offloaded_keys(job))
        self.release(job, is_finished=True)

    def release(self, job: ScheduledRequest, *, is_finished: bool) -> None:
        if job.draft_blocks:
            self.pool.release([None] * job.draft_blocks)
        for table in job.tables:
            table.close(is_finished=is_finished)
        job.tables, job.keys, job.most_slots, job.draft_blocks = [], [], 0, 0

    def reset(self, index: int) -> None:
        self.pool.reset(index)
        self._since = index
        for group in self.recurrent:
            group.turns.clear()
        if self._cpu:
            self._cpu.producers.clear()

    def quiet_steps(self) -> list[int]:
        """Count, from each place in a block, the decode steps that touch no block."""
        lag, size = self._lag, self.size
        takes = {0, -self._drafts * (2 + lag)}
        frees = {at + lag for group in self.groups for at in group.busy_offsets}
        busy = {at % size for at in (*takes, *frees, lag + self._lookahead - 1)}
        steps = [0] * (size + 1)
        for at in reversed(range(size)):
            steps[at] = 0 if at in busy else steps[at + 1] + 1
        return steps

    def blocks_to_run(self, tokens: int) -> int:
        """Return a `num_blocks` in which a request of this length can run alone."""
        length = -(-tokens // self.size)
        drafts = self._draft_blocks(length, tokens + self._drafts * (1 + self._lag))
        return sum(group.most_held(length) for group in self.groups) + drafts + 1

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

    def _fill(self, job: ScheduledRequest, length: int, full: int) -> None:
        for table in job.tables:
            table.fill(length, full)
        if full > job.full_blocks:
            producers, index = self._producers, job.index
            for key in job.keys[job.full_blocks : full]:
                producers[key] = index
            job.full_blocks = full

    def _draft_blocks(self, length: int, slots: int) -> int:
        """Count what drafting adds to `length` blocks: room past `slots`, and a state a draft."""
        states, beyond = len(self.recurrent), -(-(slots + self._drafts) // self.size) - length
        return (len(self.groups) - states) * beyond + states * self._drafts

    def _drafter_needs_last_block(self, job: ScheduledRequest, matched: int) -> bool:
        """Tell whether a match's last block is of no use, since a drafter reads one token ahead."""
        if not self._lookahead or self._is_hash_only:
            return not self._lookahead
        key, block_map = job.keys[matched - 1], self._primary.block_map
        copies = filter(None, [block_map.oldest[key], *block_map.duplicates.get(key, ())])
        producers = [block.producer for block in copies]
        if self._cpu and key in self._cpu.producers:
            producers.append(self._cpu.producers[key])
        at = matched * self.size * ID_BYTES
        following = job.request.tokens[at : at + ID_BYTES]
        return all(self._requests[one].tokens[at : at + ID_BYTES] != following for one in producers)

    def _load(self, job: ScheduledRequest, keys: list[int], found: list[list[CachedBlock]]) -> None:
        """Copy blocks from the CPU tier into the pool, and add them to each group's hit."""
        assert self._cpu
        job.evicted += self.pool.allocate(len(keys) * len(found), job.index)
        for number, blocks in enumerate(found):
            blocks += (loaded := self.pool.cache_blocks(number, keys, job.index))
            for block in loaded:
                block.producer = block.last_user = self._cpu.producers[block.key]

    def _offloaded_keys(self, job: ScheduledRequest) -> list[int]:
        return job.keys[job.first_offloaded : job.request.prompt_length // self.size]

    def _near_miss(self, job: ScheduledRequest, match: Match) -> NearMiss | None:
        hit, matched = match.hit, match.matched
        keys, producers, since = job.keys, self._producers, self._since
        limit = (job.known - 1) // self.size if job.request.reads_cache else 0
        computed = bisect_left(keys, True, hit, limit, key=lambda key: producers[key] < since)
        if computed == match.redrafted_until:
            computed = matched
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


def _reused_ranges(blocks: list[CachedBlock], hit: int, start: int = 0) -> Iterator[Reuse]:
    """Split a hit by producer and last user. A window or a state covers all before it."""
    end = hit - len(blocks)
    for (producer, last_user), stretch in groupby(blocks, _PRODUCER_AND_USER):
        end += len(list(stretch))
        yield start, end, _constant(producer), last_user
        start = end


def _constant(producer: int) -> Callable[[int], int]:
    return lambda _: producer
