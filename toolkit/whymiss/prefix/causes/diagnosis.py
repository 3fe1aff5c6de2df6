"""Splits every prompt into spans, each of which hit or has exactly one cause."""

from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from typing import cast

import msgspec
import numpy as np
import pandas as pd

from whymiss.findings import Cause
from whymiss.prefix.cache.adapters import AdapterCosts
from whymiss.prefix.cache.history import NearMiss, RecordedNode
from whymiss.prefix.cache.simulation import Simulation, without_garbage_collection
from whymiss.prefix.cache.sizing import Sizer
from whymiss.prefix.causes import patterns
from whymiss.prefix.causes.ablation import CacheAblation
from whymiss.prefix.causes.conversations import Conversations
from whymiss.prefix.causes.divergence import Divergence, Kind
from whymiss.prefix.causes.divergence_finder import DivergenceFinder
from whymiss.prefix.requests.model import Request, common_length


class Span(msgspec.Struct, gc=False):
    """Assigns a cause to a range of a prompt's tokens."""

    start: int
    end: int
    cause: Cause
    earlier: int = -1
    """The request that had these tokens before."""


class Diagnosis:
    """Explains every missed or wrongly hit token of a simulation. Each stage runs on first use."""

    def __init__(self, simulation: Simulation) -> None:
        self.simulation = simulation
        self.log = simulation.log

    @cached_property
    @without_garbage_collection()
    def ablation(self) -> CacheAblation:
        return CacheAblation(self.simulation)

    @cached_property
    @without_garbage_collection()
    def conversations(self) -> Conversations:
        return Conversations(self.log.requests)

    @cached_property
    def divergences(self) -> dict[int, Divergence]:
        """By request."""
        return {one.request: one for one in self._classified[0] if one.kind != Kind.INCIDENTAL}

    @property
    def volatile_sites(self) -> list[patterns.ChangeSite]:
        return self._classified[1]

    @cached_property
    @without_garbage_collection()
    def misses(self) -> list[list[Span]]:
        """For each request, spans that cover all that follows its hit."""
        return list(map(self._misses, range(len(self.log.requests))))

    @cached_property
    def wrong_hits(self) -> dict[int, list[Span]]:
        return dict(wrong_hits(self.simulation))

    @cached_property
    def may_be_hosted(self) -> bool:
        """Whether the log has marks of a hosted API, and nothing says that the server is vLLM.

        Those marks are counts of cache writes, `cache_control`, and prompts counted another way.
        """
        log, setup = self.log, self.simulation.setup
        if log.release or setup.server or any(one.adapter or one.salt for one in log.requests):
            return False
        return any(one.observed_written for one in log.requests) or (
            setup.num_blocks is None
            and any(
                one.asks_for_caching or one.observed_prompt not in (None, one.prompt_length)
                for one in log.requests
            )
        )

    @cached_property
    def adapter_costs(self) -> AdapterCosts:
        return AdapterCosts(self.simulation)

    @cached_property
    def sizer(self) -> Sizer:
        return Sizer(self.simulation)

    def table(self) -> pd.DataFrame:
        totals = list(map(self.tokens_by_cause, range(len(self.misses))))
        ids = [one.id for one, own in zip(self.log.requests, totals, strict=True) for _ in own]
        causes = list(map(str, chain.from_iterable(totals)))
        tokens = np.fromiter(chain.from_iterable(map(dict.values, totals)), np.int64)
        return pd.DataFrame({"id": ids, "cause": causes, "tokens": tokens})

    def tokens_by_cause(self, index: int) -> dict[Cause, int]:
        totals: dict[Cause, int] = {}
        for span in self.misses[index]:
            totals[span.cause] = totals.get(span.cause, 0) + span.end - span.start
        return totals

    def closest(self, index: int) -> int | None:
        """Choose the earlier request to show beside this one."""
        if wrong := self.wrong_hits.get(index):
            return wrong[0].earlier
        if found := self.divergences.get(index):
            return found.earlier
        earlier = self.ablation.shared[index].earlier
        return self._under_own_key(index, earlier) if earlier >= 0 else None

    def _under_own_key(self, index: int, earlier: int) -> int:
        """Prefer to `earlier` a request with the same extra keys, if one shares as much."""
        requests, per_id = self.log.requests, self.log.tokens_per_id

        def key(at: int) -> tuple[object, ...]:
            one = requests[at]
            return one.adapter, one.prompt_adapter_id, one.salt, self.simulation.pool_of(at)

        def shared(at: int) -> int:
            tokens = common_length(requests[index].tokens, requests[at].tokens) * per_id
            return min(tokens, requests[index].prompt_length)

        own = key(index)
        if key(earlier) == own:
            return earlier
        best = max((at for at in reversed(range(index)) if key(at) == own), key=shared, default=-1)
        enough = max(self.ablation.whole_blocks(index).tokens, 1)
        return best if best >= 0 and shared(best) >= enough else earlier

    def near_miss(self, index: int) -> NearMiss | None:
        scheduling = self.simulation.outcomes[index].scheduling
        return scheduling.near_miss if scheduling else None

    def evictor(self, index: int, block: int) -> int | None:
        """Return the request that last evicted one of this request's blocks before it arrived."""
        if near := self.near_miss(index):
            return near.evictor
        path = self.simulation.outcomes[index].last_node.path_to_root()
        node = next(node for node in path if node.start <= block)
        return max(
            (step for step in cast("RecordedNode", node).evictions(block) if step < index),
            default=None,
        )

    @cached_property
    @without_garbage_collection()
    def _classified(self) -> tuple[list[Divergence], list[patterns.ChangeSite]]:
        size, shared = self.simulation.setup.block_size, self.ablation.shared
        found = list(DivergenceFinder(self.log, size, shared, self.conversations).divergences())
        return found, patterns.classify_divergences(self.log, self.conversations, found)

    def _misses(self, index: int) -> list[Span]:
        request, outcome = self.log.requests[index], self.simulation.outcomes[index]
        if outcome.status == "rejected":
            return [Span(0, request.prompt_length, Cause.REJECTED)]
        spans, done = [], outcome.hit_blocks * self.simulation.setup.block_size
        for cause, end, earlier in self._causes_in_order(index, request):
            if end > done:
                spans.append(Span(done, end, cause, earlier))
                done = end
        return spans

    def _causes_in_order(self, index: int, request: Request) -> Iterator[tuple[Cause, int, int]]:
        """Yield each cause by precedence, with its last token and the earlier request."""
        size, shared = self.simulation.setup.block_size, self.ablation.shared[index]
        if not request.reads_cache:
            yield Cause.UNCACHED, self.ablation.whole_blocks(index).tokens, shared.earlier
        if near := self.near_miss(index):
            yield Cause.EVICTED, near.kept * size, near.computed_producer
            yield Cause.NO_CHECKPOINT, near.matched * size, near.matched_producer
            yield Cause.EVICTED, near.computed * size, near.computed_producer
        if scheduling := self.simulation.outcomes[index].scheduling:
            yield Cause.SETTING, scheduling.redrafted_until * size, shared.earlier
        for cause, matches in self.ablation.by_cause.items():
            yield cause, matches[index].tokens, matches[index].earlier
        yield Cause.BLOCK_BOUNDARY, shared.tokens, shared.earlier
        if found := self.divergences.get(index):
            for match in found.repeats:
                yield Cause.NEW, match.start, -1
                yield found.cause, match.end, found.earlier
        if request.logged_length is not None:
            yield Cause.NEW, request.logged_length, -1
            yield Cause.UNKNOWN, request.prompt_length, -1
        yield Cause.NEW, request.prompt_length, -1


def wrong_hits(simulation: Simulation) -> Iterator[tuple[int, list[Span]]]:
    """Yield each request that hit blocks of other weights or media, with those blocks."""
    requests, size = simulation.log.requests, simulation.setup.block_size
    weights = [request.weights for request in requests]
    for index, outcome in enumerate(simulation.outcomes):
        spans = []
        for start, end, producer_of, _ in outcome.reused:
            producer = producer_of(end - 1)
            if weights[producer] == weights[index]:
                start = max(start, _same_media_until(requests[index], requests[producer]) // size)
            if start < end:
                spans.append(Span(start * size, end * size, Cause.WRONG_HIT, producer_of(start)))
        if spans:
            yield index, spans


def _same_media_until(one: Request, other: Request) -> int:
    """Find the first token at which two requests' media differ."""
    if one.media == other.media:
        return one.prompt_length
    current, prior = (
        {(item.offset, item.identifier) for item in each.media} for each in (one, other)
    )
    return min(current ^ prior, default=(one.prompt_length, ""))[0]
