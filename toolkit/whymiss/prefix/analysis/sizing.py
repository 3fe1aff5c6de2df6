"""Answers "what do I need?" with three curves: GPU memory, CPU memory, and replicas.

Each curve varies one thing from the same settings, and each of its points is a replay.
"""

import math
import textwrap
from bisect import bisect
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pandas as pd

from whymiss import prose
from whymiss.prefix.cache.model_config import optional_int, read_config
from whymiss.prefix.cache.routing import LOGGED
from whymiss.prefix.cache.rules import RELEASES
from whymiss.prefix.cache.server import MAX_NUM_BLOCKS, is_hybrid
from whymiss.prefix.cache.simulation import MAX_REPLICAS
from whymiss.prefix.cache.sizing import SHARE_OF_THE_GAIN, Settings, Sizer, affordable_replays

_POOL_SIZES, _FEWEST_TIERS, _MOST_TIERS = 8, 3, 5
_MOST_SHARES = 8
_NO_GAIN = 0.002
_NOTICEABLE = 0.01
_LONGEST_MODEL = 1 << 20


class Sizing:
    """Chooses the settings to measure, and words the recommendation."""

    def __init__(self, sizer: Sizer, model: Any = None) -> None:
        self._setup = setup = sizer.simulation.setup
        self.block_gib = setup.block_gib(model)
        self._model_length = None
        if model is not None:
            self._model_length = optional_int(read_config(model), "max_position_embeddings")
        never_evicts = sizer.own.offload_blocks == MAX_NUM_BLOCKS
        self._is_tier_unsized = never_evicts and bool(setup.offload_gib)
        """Whether the log gave the tier in GiB, and nothing says how many blocks that is."""
        if self._is_tier_unsized and setup.offload_gib and self.block_gib:
            blocks = min(int(setup.offload_gib / self.block_gib), MAX_NUM_BLOCKS)
            sizer, self._is_tier_unsized = Sizer(sizer.replayed(sizer.with_tier(blocks))), False
        self.sizer = sizer

    def hit_rate(self, settings: Settings) -> float:
        return self.sizer.trial(settings).hit_rate

    @cached_property
    def base(self) -> Settings:
        """Where the curves cross: the replay's settings, with a small pool for an unbounded one."""
        sizer = self.sizer
        small = max((sizer.knee.num_blocks or 0) // 4, sizer.smallest_pool)
        return sizer.with_pool(sizer.own.num_blocks or small)

    @cached_property
    def recommended(self) -> Settings:
        """The knee or, if more memory gains nothing, the least measured pool that loses nothing."""
        sizer, own = self.sizer, self.sizer.own

        def is_enough(settings: Settings) -> bool:
            return sizer.ceiling - self.hit_rate(settings) < _NO_GAIN

        if not (sizer.fits and is_enough(own)):
            return sizer.knee
        smaller = (size for size in self._pool_sizes if size < (own.num_blocks or 0))
        return next(filter(is_enough, map(sizer.with_pool, smaller)), own)

    @cached_property
    def _pool_sizes(self) -> list[int]:
        return self.sizer.sizes(self.sizer.smallest_pool, _POOL_SIZES)

    @cached_property
    def by_pool(self) -> list[Settings]:
        marked = self.base.num_blocks or 0, self.recommended.num_blocks or 0
        return [self.sizer.with_pool(size) for size in sorted({*self._pool_sizes, *marked})]

    @cached_property
    def by_tier(self) -> list[Settings]:
        """Empty where a CPU tier is not modelled, or the release has no flag for one."""
        base, setup = self.base, self._setup
        has_flag = RELEASES[setup.rules.release].has_offloading_size
        if is_hybrid(setup.server) or not (has_flag or base.offload_blocks):
            return []
        # A tier needs the scheduler, so each of these costs several plain replays.
        count = min(max(affordable_replays(self.sizer.simulation) // 4, _FEWEST_TIERS), _MOST_TIERS)
        sizes = self.sizer.sizes(2 * (base.num_blocks or 1), count)
        marked = 0, base.offload_blocks, self.recommended.offload_blocks
        return [base._replace(offload_blocks=size) for size in sorted({*sizes, *marked})]

    @cached_property
    def by_replicas(self) -> list[Settings]:
        base, requests = self.base, self.sizer.simulation.log.requests
        routings = ["round_robin", "prefix", "conversation"]
        routings += ["adapter"] * (len({request.adapter for request in requests}) > 1)
        fewest = max(base.replicas // 2, 1)
        counts = {min(fewest << doubling, MAX_REPLICAS) for doubling in range(4)} | {base.replicas}
        found = {
            base._replace(replicas=count, routing=routing if count > 1 else base.routing): None
            for count in sorted(counts)
            for routing in routings
            if count > 1 or base.routing != LOGGED
        }
        return list(found | {base: None})

    @property
    def points(self) -> list[Settings]:
        return list(dict.fromkeys([*self.by_pool, *self.by_tier, *self.by_replicas]))

    def table(self) -> pd.DataFrame:
        table = pd.DataFrame(points := self.points, columns=Settings._fields)
        table["hit_rate"] = [self.hit_rate(one) for one in points]
        table["recommended"] = [one == self.recommended for one in points]
        if self.block_gib:
            table["gpu_gib"] = table.num_blocks * self.block_gib
            table["cpu_gib"] = table.offload_blocks * self.block_gib
        return table

    def described(self) -> pd.DataFrame:
        """Write the table in words, with the share of the load that each replica takes."""
        rows = [
            (
                self.memory(one.num_blocks),
                self.memory(one.offload_blocks),
                str(one.replicas),
                one.routing if one.replicas > 1 else "–",
                f"{self.hit_rate(one):.1%}",
                _shares(self.sizer.trial(one).loads),
                "recommended" if one == self.recommended else "now" * (one == self.sizer.own),
            )
            for one in self.points
        ]
        header = ["GPU pool", "CPU tier", "replicas", "routing", "hit rate", "load, in %", ""]
        return pd.DataFrame(rows, columns=header)

    def printed(self) -> str:
        advice = (textwrap.fill(one, 100, break_on_hyphens=False) for one in self.advice())
        return "\n".join(["Sizing:", self.described().to_string(index=False), "", *advice])

    def memory(self, blocks: int | None) -> str:
        if not blocks or blocks >= MAX_NUM_BLOCKS:
            return "none" if blocks == 0 else "unbounded"
        if self.block_gib:
            return f"{_rounded_up(blocks * self.block_gib)} GiB"
        return prose.count(blocks, "block")

    def advice(self) -> Iterator[str]:
        """Recommend the least memory, and name the other ways to gain. A free one comes first."""
        sizer, best, base = self.sizer, self.recommended, self.base
        pool, now = f"With {self.memory(base.num_blocks)} on the GPU", self.hit_rate(base)
        count = max(base.replicas, 2)
        routed = max((one for one in self.by_replicas if one.replicas == count), key=self.hit_rate)
        routing = [
            f"{pool}, {count} replicas routed by {routed.routing} hit "
            f"{self.hit_rate(routed):.1%}, and the busiest takes "
            f"{max(sizer.trial(routed).loads):.0%} of the load."
        ] * (self.hit_rate(routed) > now + _NOTICEABLE)
        routing_leads = count == base.replicas and self.hit_rate(routed) > self.hit_rate(best)
        yield from routing * routing_leads
        yield self._recommendation() + self._length_limit()
        rates = {one: self.hit_rate(one) for one in self.by_tier}
        most = max(rates.values(), default=0)
        if best.offload_blocks == base.offload_blocks and most > now + _NOTICEABLE:
            enough = now + SHARE_OF_THE_GAIN * (most - now)
            tier = next(one for one in rates if rates[one] >= enough)
            yield f"{pool}, {self._change(tier)} hits {rates[tier]:.1%}."
        yield from routing * (not routing_leads)
        if not self.block_gib:
            yield "For GiB, give the model."

    def _recommendation(self) -> str:
        sizer, best, own = self.sizer, self.recommended, self.sizer.own
        if self._is_tier_unsized:
            return "Sizing this server needs its model, without which its CPU tier never evicts."
        hits, ceiling = f"{self.hit_rate(best):.1%}", f"{sizer.ceiling:.1%}"
        if own.num_blocks and not sizer.fits:
            return (
                f"The pool is too small for the longest request. Recommended: {self._change(best)}."
                f" It hits {hits}, and with nothing evicted {ceiling} would hit."
            )
        no_gain = f"More memory would not help: with no eviction, {ceiling} would hit."
        if (best.num_blocks or 0) < (own.num_blocks or 0):
            return f"{no_gain} Less would do: {self._change(best)} hits {hits}."
        if best == own or not sizer.ceiling:
            return no_gain
        now = f", up from {self.hit_rate(own):.1%}" if own.num_blocks else ""
        return (
            f"Recommended: {self._change(best)}. It hits {hits}{now}. With nothing evicted "
            f"{ceiling} would hit, so that is at least {SHARE_OF_THE_GAIN:.0%} of the gain."
        )

    def _length_limit(self) -> str:
        """Warn where a pool may be too small for vLLM to start. One that has started is not."""
        blocks, own = self.recommended.num_blocks or 0, self.sizer.own.num_blocks
        if (own and blocks >= own) or self._is_tier_unsized or not self.sizer.ceiling:
            return ""
        needed, length = self.sizer.simulation.blocks_to_run, self._model_length or _LONGEST_MODEL
        most = bisect(range(1, length + 1), blocks, key=needed)
        return f" vLLM then needs a --max-model-len of at most {most:,}." * (most < length)

    def _change(self, settings: Settings) -> str:
        """Say what to give each replica, with the flag that sets it."""
        each = " for each replica" * (settings.replicas > 1)
        if settings.offload_blocks == self.base.offload_blocks:
            flag = f"--num-gpu-blocks-override {settings.num_blocks}"
            return f"a GPU pool of {self.memory(settings.num_blocks)}{each} ({flag})"
        gib = self.block_gib and _rounded_up(settings.offload_blocks * self.block_gib)
        flag = f"--kv-offloading-size {gib}" if gib else "--kv-offloading-size, in GiB"
        return f"a CPU tier of {self.memory(settings.offload_blocks)}{each} ({flag})"


def _shares(loads: list[float]) -> str:
    shares = [f"{100 * load:.0f}" for load in sorted(loads, reverse=True)]
    return " ".join(shares) if len(shares) <= _MOST_SHARES else f"{shares[0]} down to {shares[-1]}"


def _rounded_up(gib: float) -> str:
    """Write three digits, and never less memory than was measured."""
    decimals = max(2 - math.floor(math.log10(gib)), 0)
    return f"{math.ceil(round(gib * 10**decimals, 6)) / 10**decimals:.{decimals}f}"
