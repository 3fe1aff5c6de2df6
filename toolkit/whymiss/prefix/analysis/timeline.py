"""A server's pools over modelled time, in periods of equal length."""

import numpy as np
import pandas as pd

from whymiss.errors import WhymissError
from whymiss.prefix.cache.history import Moment
from whymiss.prefix.cache.simulation import Simulation

_PERIODS = 80
_LEVELS = ["blocks_in_use", "running", "waiting"]
_COUNTS = ["hit_tokens", "missed_tokens", "preemptions"]


def periods(simulation: Simulation) -> pd.DataFrame:
    """A row a period, from `start` to `end` in seconds.

    Tokens and preemptions are summed over the period and the pools. Blocks and requests are the
    most that any one pool had at once, since one full pool preempts however empty the others are.
    """
    if not simulation.setup.server:
        raise WhymissError("Only a replay with a server has a clock. Pass server=wm.Server(...).")
    pools = [pd.DataFrame(one, columns=Moment._fields) for one in simulation.timelines() if one]
    end = max((pool.seconds.iloc[-1] for pool in pools), default=0) or 1
    edges = np.linspace(0, end, _PERIODS + 1)
    levels, counts = (
        np.zeros((_PERIODS, len(_LEVELS)), int),
        np.zeros((_PERIODS, len(_COUNTS)), int),
    )
    for pool in pools:
        period = (np.searchsorted(edges, pool.seconds, "right") - 1).clip(0, _PERIODS - 1)
        held = pool[_LEVELS].to_numpy()
        np.add.at(counts, period, pool[_COUNTS].to_numpy())
        np.maximum.at(levels, period, held)
        # A level lasts until the next moment, which may be periods later.
        earlier = np.searchsorted(pool.seconds, edges[:-1], "right") - 1
        levels = np.maximum(levels, held[earlier] * (earlier >= 0)[:, None])
    table = pd.DataFrame(np.hstack([levels, counts]), columns=_LEVELS + _COUNTS)
    return table.assign(start=edges[:-1], end=edges[1:])
