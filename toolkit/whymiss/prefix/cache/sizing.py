"""Measures how much memory a log needs, by replaying it with other settings."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from whymiss.prefix.cache.routing import Router
from whymiss.prefix.cache.server import Server
from whymiss.prefix.cache.simulation import Simulation
from whymiss.prefix.cache.stack_distance import regained_hits

SHARE_OF_THE_GAIN = 0.95

_CLOSE_ENOUGH = 1.02
_NEAR_ENOUGH = 1.3
"""For a log whose replays take long."""
_MARGIN, _FIRST_STEP = 1.1, 1.2
"""A prediction leaves out that requests overlap, so it errs on the small side."""
_FEWEST_SERIAL_TRIALS, _MOST_TRIALS = 4, 10
_REPLAYS_FOR_A_TRIAL = 32
_FEWEST_SIZES, _MOST_SIZES = 5, 12
_MOST_WORK = 12_000_000
"""The prompt blocks and output tokens that one question's replays should serve in all."""
_WORK_OF_A_REQUEST = 100
"""Without a scheduler, a replay's time follows its requests and not their lengths."""
_ONE_AT_A_TIME = Server(max_num_seqs=1, async_scheduling=False)


def affordable_replays(simulation: Simulation) -> int:
    """Return how many replays one search may take. A large log gets fewer."""
    requests, work = simulation.log.requests, 1
    if simulation.setup.server:
        outputs = sum(one.output_length + one.unseen_output for one in requests)
        work += simulation.prompt_tokens // simulation.setup.block_size + outputs
    else:
        work += _WORK_OF_A_REQUEST * len(requests)
    return max(_MOST_WORK // work, 1)


class Settings(NamedTuple):
    """Holds what sizing varies. The blocks are those of each replica."""

    replicas: int
    routing: str
    num_blocks: int | None
    offload_blocks: int


class Trial(NamedTuple):
    """Holds what one replay measured."""

    hit_rate: float
    loads: list[float]
    """Each replica's share of the prompt tokens."""


class _Unbounded(NamedTuple):
    """Holds what is kept of a replay with no eviction."""

    num_blocks: int
    hit_blocks: list[int]
    spread: float
    """The blocks that it took for each block of tokens, which is 1 with one full group."""


class Sizer:
    """Replays a log once with each setting that is asked for, and searches among them."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation, setup = simulation, simulation.setup
        tier = setup.server.offload_blocks if setup.server else 0
        self.own = Settings(setup.replicas, setup.routing, setup.num_blocks, tier)
        self._router = Router(simulation.log, setup.block_size)
        self._trials: dict[Settings, Trial] = {}
        self._kept: dict[Settings, Simulation] = {}
        """The search's answer, until the plan takes it. Other replays are too large to keep."""

    def replayed(self, settings: Settings) -> Simulation:
        if settings == self.own:
            return self.simulation
        if settings in self._kept:
            return self._kept.pop(settings)
        setup, changes = self.simulation.setup, settings._asdict()
        server = setup.server
        if (tier := changes.pop("offload_blocks")) or server:
            server = replace(server or _ONE_AT_A_TIME, offload_blocks=tier)
        placed = self.simulation.replica_of.copy()
        if (settings.replicas, settings.routing) != (setup.replicas, setup.routing):
            placed = self._router.route(settings.replicas, settings.routing)
        return Simulation(self.simulation.log, replace(setup, server=server, **changes), placed)

    def trial(self, settings: Settings) -> Trial:
        if settings not in self._trials:
            self._trials[settings] = _trial_of(self.replayed(settings))
        return self._trials[settings]

    def with_pool(self, num_blocks: int | None) -> Settings:
        return self.own._replace(num_blocks=num_blocks)

    def with_tier(self, offload_blocks: int) -> Settings:
        return self.own._replace(offload_blocks=offload_blocks)

    @property
    def largest_pool(self) -> int:
        """A `num_blocks` that never evicts, and so behaves as an unbounded pool."""
        return self._unbounded.num_blocks

    @cached_property
    def _unbounded(self) -> _Unbounded:
        unbounded, size = self.replayed(self.with_pool(None)), self.simulation.setup.block_size
        hits = [one.hit_blocks for one in unbounded.outcomes]
        taken = [-(-one.computed_length // size) - one.hit_blocks for one in unbounded.outcomes]
        most = plain = int(np.bincount([*map(unbounded.pool_of, range(len(taken)))], taken).max())
        if unbounded.schedulers:
            most = max(scheduler.cache.pool.most_needed for scheduler in unbounded.schedulers)
        self._trials[self.with_pool(most + 1)] = _trial_of(unbounded)
        return _Unbounded(most + 1, hits, most / max(plain, 1))

    @cached_property
    def smallest_pool(self) -> int:
        """The least `num_blocks` in which every request can run."""
        longest = max(request.fed_length for request in self.simulation.log.requests)
        return self.simulation.blocks_to_run(longest)

    @property
    def fits(self) -> bool:
        """Whether the pool in hand is bounded, and has room for every request."""
        return (self.own.num_blocks or 0) >= self.smallest_pool

    @property
    def ceiling(self) -> float:
        """The hit rate if nothing were evicted."""
        return self.trial(self.with_pool(self.largest_pool)).hit_rate

    @cached_property
    def target(self) -> float:
        """The hit rate with most of the gain: from the pool in hand, or from none if unbounded."""
        now = self.simulation.hit_rate if self.own.num_blocks else 0
        return now + SHARE_OF_THE_GAIN * (self.ceiling - now)

    @cached_property
    def knee(self) -> Settings:
        """The least memory that reaches the target. A server with a CPU tier grows that."""
        has_tier = self.own.offload_blocks and self.fits
        if has_tier and self.trial(self.with_tier(self.largest_pool)).hit_rate >= self.target:
            return self._least(self.with_tier, self.own.offload_blocks)
        return self._least(self.with_pool, max(self.own.num_blocks or 0, self.smallest_pool))

    def sizes(self, smallest: int, most: int = _MOST_SIZES) -> list[int]:
        """Spread sizes from `smallest` up to one that never evicts. A large log gets fewer."""
        count = min(max(affordable_replays(self.simulation), _FEWEST_SIZES), most)
        spread = np.geomspace(min(smallest, self.largest_pool), self.largest_pool, count)
        return sorted({*np.ceil(spread).astype(int).tolist()})

    def _least(self, settings_of: Callable[[int], Settings], least: int) -> Settings:
        """Search for the least size, from `least` up, that reaches the target.

        It starts at a prediction, widens its steps until it has passed the answer, and bisects.
        """
        enough = self.largest_pool
        if enough <= least or self.trial(settings_of(least)).hit_rate >= self.target:
            return settings_of(least)
        fewest = 1 if self.simulation.setup.server else _FEWEST_SERIAL_TRIALS
        afforded = max(affordable_replays(self.simulation) // _REPLAYS_FOR_A_TRIAL, fewest)
        predicted = size = round(self._predicted() * _MARGIN)
        step = _FIRST_STEP
        for number in range(_MOST_TRIALS):
            is_near = enough == predicted or enough <= least * _NEAR_ENOUGH
            if enough <= max(least * _CLOSE_ENOUGH, least + 1) or (is_near and number >= afforded):
                break
            if not least < size < enough:
                size, step = max(math.isqrt(least * enough), least + 1), 1
            tried = self.replayed(settings := settings_of(size))
            self._trials[settings] = _trial_of(tried)
            if tried.hit_rate < self.target:
                least, size = size, round(size * step)
            else:
                enough, size, self._kept = size, round(size / step), {settings: tried}
            step *= step
        return settings_of(enough)

    def _predicted(self) -> float:
        """Predict the knee from the stack distance of each lost hit. It is 0 if none was lost."""
        now, most = self.simulation.outcomes, self._unbounded.hit_blocks
        regained = sorted(
            (one.num_blocks, max(most[one.request] - now[one.request].hit_blocks, 0))
            for one in regained_hits(self.simulation)
        )
        sizes, gains = np.array([(0, 0), *regained]).T
        at = gains.cumsum().searchsorted(SHARE_OF_THE_GAIN * gains.sum())
        return float(sizes[at]) * self._unbounded.spread


def _trial_of(simulation: Simulation) -> Trial:
    lengths = [request.prompt_length for request in simulation.log.requests]
    loads = np.bincount(simulation.replica_of, lengths, simulation.setup.replicas)
    return Trial(simulation.hit_rate, (loads / max(loads.sum(), 1)).tolist())
