"""Computes the data behind a replay's charts."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from whymiss import credentials
from whymiss.errors import WhymissError
from whymiss.findings import Cause, Finding, grouped
from whymiss.prefix.analysis import summary
from whymiss.prefix.analysis.summary import HIT, Shares
from whymiss.prefix.cache.adapters import AdapterCosts
from whymiss.prefix.cache.history import PoolSnapshot
from whymiss.prefix.cache.simulation import Setup, Simulation
from whymiss.prefix.cache.sizing import Sizer
from whymiss.prefix.causes.diagnosis import Diagnosis
from whymiss.prefix.causes.observed_misses import reported_tokens

BASE_MODEL = "base model"

_PERIODS = 40

_TIMELINE_PERIODS = 80
_LEVELS = ["blocks_in_use", "running", "waiting"]
_COUNTS = ["hit_tokens", "missed_tokens", "preemptions"]

_MOST_CONVERSATIONS = 4
_FEWEST_CONVERSATIONS = 2


def by_capacity(sizer: Sizer) -> pd.DataFrame:
    """Tabulate the hit rate, from a pool that holds a typical request to one that never evicts."""
    simulation, own = sizer.simulation, sizer.own.num_blocks
    typical = int(np.median([request.fed_length for request in simulation.log.requests]))
    sizes = sorted({*sizer.sizes(simulation.blocks_to_run(typical)), *([own] if own else [])})
    rates = [sizer.trial(sizer.with_pool(size)).hit_rate for size in sizes]
    return pd.DataFrame({"num_blocks": sizes, "hit_rate": rates})


def with_memory(capacity: pd.DataFrame, setup: Setup, model: Any) -> pd.DataFrame:
    each = None if model is None else setup.block_gib(model)
    return capacity.assign(gib=capacity.num_blocks * each) if each else capacity.copy()


def causes_over_time(requests: pd.DataFrame, misses: pd.DataFrame) -> pd.DataFrame:
    """Sum missed tokens by cause, in periods labelled by the index of their first request."""
    period = -(-len(requests) // _PERIODS)
    starts = pd.Series(np.arange(len(requests)) // period * period, index=requests.id)
    return misses.groupby([misses.id.map(starts), "cause"]).tokens.sum().unstack(fill_value=0)


def by_adapter(requests: pd.DataFrame) -> pd.DataFrame:
    groups = requests.groupby(requests.adapter.fillna(BASE_MODEL))
    totals = groups[["prompt_tokens", "cached_tokens"]].sum()
    totals.insert(0, "requests", groups.size())
    totals["hit_rate"] = totals.cached_tokens / totals.prompt_tokens
    return totals.sort_values("prompt_tokens", ascending=False)


def with_costs(totals: pd.DataFrame, costs: AdapterCosts, most: int) -> pd.DataFrame:
    """Add `cost_to_others` to `by_adapter`'s table, for the `most` adapters that evicted most."""
    measured = costs.evicted_blocks.most_common(most if costs.compete else None)
    names = credentials.each_hidden_with_digest(name for name, _ in measured)
    cost = {
        BASE_MODEL if shown is None else shown: costs.cost_to_others(name)
        for shown, (name, _) in zip(names, measured, strict=True)
    }
    table = totals.drop(columns="cached_tokens").assign(
        cost_to_others=pd.array([cost.get(name) for name in totals.index], dtype="Int64")
    )
    return table.reset_index(names="adapter")


def pool_timeline(simulation: Simulation) -> pd.DataFrame:
    """Tabulate the pools' load in equal periods, each from `start` to `end` in seconds.

    Tokens and preemptions are summed over the period and the pools. Blocks and requests are the
    most that any one pool had at once, since one full pool preempts however empty the others are.
    """
    if not simulation.setup.server:
        raise WhymissError("Only a replay with a server has a clock. Pass server=wm.Server(...).")
    pools = [
        pd.DataFrame(one, columns=PoolSnapshot._fields) for one in simulation.timelines() if one
    ]
    end = max((pool.seconds.iloc[-1] for pool in pools), default=0) or 1
    edges = np.linspace(0, end, _TIMELINE_PERIODS + 1)
    levels = np.zeros((_TIMELINE_PERIODS, len(_LEVELS)), int)
    counts = np.zeros((_TIMELINE_PERIODS, len(_COUNTS)), int)
    for pool in pools:
        period = (np.searchsorted(edges, pool.seconds, "right") - 1).clip(0, _TIMELINE_PERIODS - 1)
        held = pool[_LEVELS].to_numpy()
        np.add.at(counts, period, pool[_COUNTS].to_numpy())
        np.maximum.at(levels, period, held)
        # A level lasts until the next snapshot, which may be periods later.
        earlier = np.searchsorted(pool.seconds, edges[:-1], "right") - 1
        levels = np.maximum(levels, held[earlier] * (earlier >= 0)[:, None])
    table = pd.DataFrame(np.hstack([levels, counts]), columns=_LEVELS + _COUNTS)
    return table.assign(start=edges[:-1], end=edges[1:])


class ConversationTurns(NamedTuple):
    """Holds each turn of a conversation, split into its hit and the causes of its miss."""

    ids: list[str]
    turns: list[Shares]

    @property
    def broken(self) -> list[int]:
        """The turns that lost tokens to a fault. The first counts if the second shares one."""
        faults = [summary.faults(turn).keys() for turn in self.turns]
        return [at for at, own in enumerate(faults) if (own if at else own & faults[1])]

    @property
    def losses(self) -> Counter[str]:
        lost = Counter[str]()
        for turn in self.turns[1:]:
            lost.update(summary.faults(turn))
        return lost


class ConversationSample(NamedTuple):
    """Holds the conversations to chart, and counts of all that have two turns or more."""

    strips: list[ConversationTurns]
    total: int
    broken: int


def select_conversations(
    diagnosis: Diagnosis, observed_misses: Sequence[Finding]
) -> ConversationSample:
    """Choose the worst conversation for each cause, then the next worst or the longest."""
    requests = diagnosis.log.requests
    observed_causes = {name: found.cause for found in observed_misses for name in found.where}

    def conversation(index: int) -> Hashable:
        request = requests[index]
        by_history = request.chat or not request.session
        return diagnosis.conversations.first[index] if by_history else request.session

    strips = [
        ConversationTurns(
            [requests[index].id for index in own],
            [
                _turn_shares(diagnosis, index, observed_causes.get(requests[index].id))
                for index in own
            ],
        )
        for own in grouped(range(len(requests)), conversation).values()
        if len(own) > 1
    ]
    strips.sort(key=lambda strip: (-strip.losses.total(), -len(strip.turns)))
    by_cause = grouped(
        (strip for strip in strips if strip.losses), lambda strip: strip.losses.most_common(1)[0][0]
    )
    chosen = [worst for worst, *_ in by_cause.values()][:_MOST_CONVERSATIONS]
    others = [strip for strip in strips[:_FEWEST_CONVERSATIONS] if strip not in chosen]
    chosen += others[: max(_FEWEST_CONVERSATIONS - len(chosen), 0)]
    return ConversationSample(chosen, len(strips), sum(map(len, by_cause.values())))


def _turn_shares(diagnosis: Diagnosis, index: int, observed_cause: Cause | None) -> Shares:
    """Split a turn's tokens as the replay does, but use the server's hit where that was lower."""
    request = diagnosis.log.requests[index]
    tokens = Counter[str](dict[str, int](diagnosis.tokens_by_cause(index).items()))
    wrong = sum(span.end - span.start for span in diagnosis.wrong_hits.get(index, ()))
    hit = request.prompt_length - tokens.total() - wrong
    if observed_cause:
        served = round((request.observed or 0) * request.prompt_length / reported_tokens(request))
        tokens[observed_cause] += max(hit - served, 0)
        hit = min(hit, served)
    return summary.in_drawing_order({HIT: hit, Cause.WRONG_HIT: wrong, **tokens})
