"""The tables behind a replay's charts."""

from typing import Any

import numpy as np
import pandas as pd

from whymiss.prefix.cache import sizing
from whymiss.prefix.cache.capacity import hit_rates
from whymiss.prefix.cache.simulation import Setup, Simulation
from whymiss.prefix.models import config

BASE_MODEL = "base model"

_POOL_SIZES = 12
_FEWEST_POOL_SIZES = 5
_PERIODS = 40


def by_capacity(simulation: Simulation) -> pd.DataFrame:
    """From a pool that holds a typical request to one that never evicts."""
    if simulation.setup.server:
        return _by_capacity_of_server(simulation)
    size, own = simulation.setup.block_size, simulation.setup.num_blocks
    unbounded = simulation.varied(num_blocks=None) if own else simulation
    needs = [-(-service.computed_length // size) for service in unbounded.services]
    taken = np.subtract(needs, [service.hit_blocks for service in unbounded.services])
    largest = np.bincount([*map(simulation.pool_of, range(len(taken)))], taken).max() + 1
    spread = np.geomspace(min(np.median(needs) + 1, largest), largest, _POOL_SIZES)
    sizes = sorted({*np.ceil(spread).astype(int).tolist(), *([own] if own else [])})
    rates = list(hit_rates(unbounded, sizes))
    return pd.DataFrame({"num_blocks": sizes, "hit_rate": rates})


def _by_capacity_of_server(simulation: Simulation) -> pd.DataFrame:
    """A pool's size moves every admission, so each size takes a replay of its own."""
    own, largest = simulation.setup.num_blocks, sizing.ample_pool(simulation)
    typical = int(np.median([request.fed_length for request in simulation.log.requests]))
    count = min(max(sizing.affordable_replays(simulation), _FEWEST_POOL_SIZES), _POOL_SIZES)
    spread = np.geomspace(min(simulation.blocks_to_run(typical), largest), largest, count)
    sizes = sorted({*np.ceil(spread).astype(int).tolist(), *([own] if own else [])})
    rates = [(simulation if n == own else simulation.varied(num_blocks=n)).hit_rate for n in sizes]
    return pd.DataFrame({"num_blocks": sizes, "hit_rate": rates})


def with_memory(capacity: pd.DataFrame, setup: Setup, model: Any) -> pd.DataFrame:
    if model is None:
        return capacity.copy()
    # A block holds one group's layers, and vLLM makes its groups equal in size.
    groups = len(setup.server.groups) if setup.server else 1
    block_bytes = setup.block_size * _bytes_per_token(model) / groups
    return capacity.assign(gib=capacity.num_blocks * block_bytes / 2**30)


def causes_over_time(requests: pd.DataFrame, misses: pd.DataFrame) -> pd.DataFrame:
    """Missed tokens by cause, in periods named after the position of their first request."""
    period = -(-len(requests) // _PERIODS)
    starts = pd.Series(np.arange(len(requests)) // period * period, index=requests.id)
    return misses.groupby([misses.id.map(starts), "cause"]).tokens.sum().unstack(fill_value=0)


def by_adapter(requests: pd.DataFrame) -> pd.DataFrame:
    groups = requests.groupby(requests.adapter.fillna(BASE_MODEL))
    totals = groups[["prompt_tokens", "cached_tokens"]].sum()
    totals["hit_rate"] = totals.cached_tokens / totals.prompt_tokens
    return totals.sort_values("prompt_tokens", ascending=False)


def _bytes_per_token(model: Any) -> int:
    """Keys and values of every layer, in the model's own precision."""
    settings = config.read(model)
    layers = config.number(settings, "num_hidden_layers", "n_layer")
    return layers * config.numbers_per_token(settings) * config.precision(settings)
