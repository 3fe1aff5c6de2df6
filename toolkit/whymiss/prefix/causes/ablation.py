"""Attributes missed blocks by replaying the log with the cache's limits removed one by one.

The order is the pool's size, the replicas, the resets, and each kind of extra key. The blocks that
a step adds to a request's hit were lost to the limit that it removed.

With a scheduler, a larger pool would move every admission. So the pool itself records what it
evicted or never kept, and the first step assumes that all earlier requests had finished.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from whymiss.findings import Cause
from whymiss.prefix.cache.radix_tree import RadixTree
from whymiss.prefix.cache.rules import NO_KEYS, RELEASES, KeyBuilder
from whymiss.prefix.cache.simulation import Simulation
from whymiss.prefix.requests.model import ID_BYTES


class PrefixMatch(NamedTuple):
    """Holds how many of a request's tokens were seen before, and the last request with them."""

    tokens: int
    earlier: int


class CacheAblation:
    """Computes each request's hit with each limit removed. `by_cause` has them in order."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        log, setup = simulation.log, simulation.setup
        self.pool_needed: dict[int, int] = {}
        """For each request that lost blocks to eviction, a `num_blocks` that keeps them.

        It is empty with a server, whose pool's size moves every admission.
        """
        self.shared = list(self._match_tokens())
        """The longest start that each request has in common with any earlier one."""

        self.by_cause: dict[Cause, list[PrefixMatch]] = {}
        if setup.server:
            if not simulation.is_serial:
                own_pool = self._match_in_trees(
                    simulation.key_builder, log.resets, simulation.pool_of
                )
                self.by_cause[Cause.CONCURRENT] = list(own_pool)
        elif any(outcome.evicted_blocks for outcome in simulation.outcomes):
            self.by_cause[Cause.EVICTED] = list(self._unbounded())
        if setup.replicas > 1:
            self.by_cause[Cause.OTHER_REPLICA] = list(
                self._match_in_trees(simulation.key_builder, log.resets)
            )
        if log.resets:
            self.by_cause[Cause.RESET] = list(self._match_in_trees(simulation.key_builder, set()))
        if any(request.media for request in log.requests):
            key_builder = KeyBuilder(replace(setup.rules, media=False), setup.block_size)
            self.by_cause[Cause.MEDIA] = list(self._match_in_trees(key_builder, set()))
        if any(request.salt for request in log.requests):
            key_builder = KeyBuilder(
                replace(setup.rules, media=False, salt=False), setup.block_size
            )
            self.by_cause[Cause.SALT] = list(self._match_in_trees(key_builder, set()))
        if any(
            request.adapter or request.prompt_adapter_id is not None for request in log.requests
        ):
            self.by_cause[Cause.ADAPTER] = list(map(self.whole_blocks, range(len(log.requests))))

    def whole_blocks(self, index: int) -> PrefixMatch:
        """Return the hit in a cache with no size limit and no extra keys."""
        size, (tokens, earlier) = self._simulation.setup.block_size, self.shared[index]
        usable = min(tokens, self._simulation.log.requests[index].prompt_length - 1)
        return PrefixMatch(usable // size * size, earlier)

    def _match_tokens(self) -> Iterator[PrefixMatch]:
        log, outcomes = self._simulation.log, self._simulation.outcomes
        trees: defaultdict[str | None, RadixTree] = defaultdict(lambda: RadixTree(1))
        per_id = log.tokens_per_id
        for index, (request, outcome) in enumerate(zip(log.requests, outcomes, strict=True)):
            stored = min(-(-outcome.computed_length // per_id), len(request.tokens) // ID_BYTES)
            asked = -(-request.prompt_length // per_id)
            tree = trees[request.base_model]
            known, earlier = tree.add(index, request.tokens, NO_KEYS, asked, stored)
            # The last id of a hash-only request may stand for fewer tokens than the others.
            most = min(request.prompt_length, outcomes[earlier].computed_length)
            yield PrefixMatch(min(known * per_id, most), earlier)
        for tree in trees.values():
            tree.clear()

    def _match_in_trees(
        self, key_builder: KeyBuilder, resets: set[int], pool_of: Callable[[int], int] | None = None
    ) -> Iterator[PrefixMatch]:
        """Yield each hit in an unbounded cache for each base model, or for each pool."""
        simulation = self._simulation
        log, size = simulation.log, simulation.setup.block_size
        trees: defaultdict[object, RadixTree] = defaultdict(
            lambda: RadixTree(size // log.tokens_per_id)
        )
        for index, request in enumerate(log.requests):
            if index in resets:
                trees.clear()
            tree = trees[pool_of(index) if pool_of else request.base_model]
            asked = (request.prompt_length - 1) // size
            stored = simulation.outcomes[index].computed_length // size
            known, earlier = tree.add(index, request.tokens, key_builder(request), asked, stored)
            yield PrefixMatch(known * size, earlier)

    def _unbounded(self) -> Iterator[PrefixMatch]:
        simulation = self._simulation
        log, setup = simulation.log, simulation.setup
        size = setup.block_size
        queues_partial = not RELEASES[setup.rules.release].reuses_partial_first
        turns = [0] * len(log.requests)
        for index, (request, real) in enumerate(
            zip(log.requests, simulation.outcomes, strict=True)
        ):
            if index == 0 or index in log.resets:
                replicas = {}
            if real.status == "rejected":
                yield PrefixMatch(0, -1)
                continue
            if (replica := simulation.pool_of(index)) not in replicas:
                replicas[replica] = simulation.new_pool(None), _FreeQueue()
            pool, queue = replicas[replica]
            ideal = pool.serve(
                index, request, simulation.key_builder(request), real.computed_length
            )
            last_user = -1
            if ideal.hit_blocks > real.hit_blocks:
                _, end, _, last_user = ideal.reused[-1]
                # Add the null block, and the partial block of whichever request is running.
                needed = queue.depth(turns[last_user], end) + 2
                self.pool_needed[index] = max(needed, -(-request.fed_length // size) + 1)
            for start, end, _, previous in ideal.reused:
                queue.change(turns[previous], start - end)
            full, partial = divmod(real.computed_length, size)
            turns[index] = queue.append(full + (queues_partial and partial > 0))
            yield PrefixMatch(ideal.hit_blocks * size, last_user)


class _FreeQueue:
    """Counts each request's blocks in an unbounded free queue, to give LRU stack distances."""

    _GROUP = 512

    def __init__(self) -> None:
        self._held: list[int] = []
        self._group_totals: list[int] = []

    def append(self, blocks: int) -> int:
        turn = len(self._held)
        self._held.append(0)
        if turn % self._GROUP == 0:
            self._group_totals.append(0)
        self.change(turn, blocks)
        return turn

    def change(self, turn: int, blocks: int) -> None:
        self._held[turn] += blocks
        self._group_totals[turn // self._GROUP] += blocks

    def depth(self, turn: int, position: int) -> int:
        """Return an upper bound on the blocks evicted later than a request's block `position`."""
        next_group = turn // self._GROUP + 1
        later = sum(self._held[turn + 1 : next_group * self._GROUP])
        return min(self._held[turn], position) + later + sum(self._group_totals[next_group:])
