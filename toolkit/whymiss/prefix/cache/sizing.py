"""Measures how large a scheduled server's pool has to be, by replaying the log."""

import math

from whymiss.prefix.cache.simulation import Simulation

_CLOSE_ENOUGH = 1.1
_MOST_TRIALS = 6
_MOST_WORK = 12_000_000
"""The prompt blocks and output tokens that one question's replays should serve in all."""


def affordable_replays(simulation: Simulation) -> int:
    """Return how many replays one search may take. A large log gets fewer."""
    outputs = sum(one.output_length + one.unseen_output for one in simulation.log.requests)
    work = simulation.prompt_tokens // simulation.setup.block_size + outputs + 1
    return max(_MOST_WORK // work, 1)


def non_evicting_pool_size(simulation: Simulation) -> int:
    """Return a `num_blocks` with which the server behaves as with an unbounded pool."""
    unbounded = simulation.rerun(num_blocks=None) if simulation.setup.num_blocks else simulation
    return max(scheduler.cache.pool.most_needed for scheduler in unbounded.schedulers) + 1


def smallest_lossless_pool(simulation: Simulation) -> int:
    """Search for a small `num_blocks` that loses no hit to eviction. 0 if none was lost."""
    too_few = simulation.setup.num_blocks
    if not too_few or not _loses_to_eviction(simulation):
        return 0
    enough = max(non_evicting_pool_size(simulation), too_few + 1)
    for _ in range(min(affordable_replays(simulation), _MOST_TRIALS)):
        if enough <= max(too_few * _CLOSE_ENOUGH, too_few + 1):
            break
        middle = max(math.isqrt(too_few * enough), too_few + 1)
        if _is_too_small(simulation.rerun(num_blocks=middle)):
            too_few = middle
        else:
            enough = middle
    return enough


def _is_too_small(trial: Simulation) -> bool:
    return _loses_to_eviction(trial) or any(one.status != "ok" for one in trial.outcomes)


def _loses_to_eviction(simulation: Simulation) -> bool:
    return any(
        near.kept > outcome.hit_blocks or near.computed > near.matched
        for outcome in simulation.outcomes
        if outcome.scheduling and (near := outcome.scheduling.near_miss)
    )
