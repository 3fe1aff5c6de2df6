"""Attributes missed blocks by replaying the log with the cache's limits removed one by one.

The order is the pool's size, the replicas, the resets, and each kind of extra key. The blocks that
a step adds to a request's hit were lost to the limit that it removed.

With a scheduler, a larger pool would move every admission. So the pool itself records what it
evicted or never kept, and the first step assumes that all earlier requests had finished.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

import msgspec

from whymiss.findings import Cause
from whymiss.prefix.cache.radix_tree import RadixTree
from whymiss.prefix.cache.rules import NO_KEYS, KeyBuilder
from whymiss.prefix.cache.simulation import Simulation
from whymiss.prefix.cache.stack_distance import regained_hits
from whymiss.prefix.requests.model import ID_BYTES


class PrefixMatch(msgspec.Struct, frozen=True, gc=False):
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
            self.by_cause[Cause.EVICTED] = self._unbounded()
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
        size, shared = self._simulation.setup.block_size, self.shared[index]
        usable = min(shared.tokens, self._simulation.log.requests[index].prompt_length - 1)
        return PrefixMatch(usable // size * size, shared.earlier)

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

    def _unbounded(self) -> list[PrefixMatch]:
        """List each hit that eviction cut short, as it would have been. The others are empty."""
        matches = [PrefixMatch(0, -1)] * len(self.shared)
        for index, blocks, last_user, num_blocks in regained_hits(self._simulation):
            matches[index] = PrefixMatch(blocks * self._simulation.setup.block_size, last_user)
            self.pool_needed[index] = num_blocks
        return matches
