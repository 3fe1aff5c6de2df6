"""Measures what each adapter costs the others, by replaying the log without it."""

from bisect import bisect_left
from collections import Counter
from dataclasses import replace

from whymiss.prefix.cache.simulation import Simulation


class AdapterCosts:
    """Replays a log without one adapter at a time. None stands for the base model."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self.names = [one.adapter.name if one.adapter else None for one in simulation.log.requests]
        """By request."""
        self.evicted_blocks = Counter[str | None]()
        """The cached blocks that each adapter's requests pushed out, its own included."""
        for name, outcome in zip(self.names, simulation.outcomes, strict=True):
            self.evicted_blocks[name] += outcome.evicted_blocks
        self._known: dict[str | None, int] = {}

    @property
    def compete(self) -> bool:
        """Whether there are two adapters, and a pool that evicted."""
        return len(self.evicted_blocks) > 1 and self.evicted_blocks.total() > 0

    def cost_to_others(self, name: str | None) -> int:
        """Return how many more tokens the other adapters hit without this one's requests."""
        if name not in self._known:
            self._known[name] = self._replayed_without(name) if self.compete else 0
        return self._known[name]

    def _replayed_without(self, name: str | None) -> int:
        now = self._simulation
        kept = [index for index, own in enumerate(self.names) if own != name]
        log = replace(
            now.log,
            requests=[now.log.requests[index] for index in kept],
            resets={bisect_left(kept, index) for index in now.log.resets},
        )
        # The others stay on their replicas, or the cost would be that of dealing them anew.
        without = Simulation(log, now.setup, [now.replica_of[index] for index in kept])
        before = sum(now.outcomes[index].hit_blocks for index in kept) * now.setup.block_size
        return without.cached_tokens - before
