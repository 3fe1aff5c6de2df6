"""Answers "what do I need?" with three curves: GPU memory, CPU memory, and replicas.

Each curve varies one thing from the same settings, and each of its points is a replay.
"""

import math
import textwrap
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import pandas as pd

from whymiss import prose
from whymiss.prefix.cache.model_config import read_config
from whymiss.prefix.cache.routing import LOGGED
from whymiss.prefix.cache.rules import RELEASES
from whymiss.prefix.cache.server import MAX_NUM_BLOCKS, is_hybrid
from whymiss.prefix.cache.simulation import MAX_REPLICAS
from whymiss.prefix.cache.sizing import SHARE_OF_THE_GAIN, Settings, Sizer, affordable_replays

_POOL_SIZES, _FEWEST_TIERS, _MOST_TIERS = 8, 3, 5
_MOST_SHARES = 8
_NO_GAIN = 0.002
_NOTICEABLE = 0.01


class Sizing:
    """Chooses the settings to measure, and words the recommendation."""

    def __init__(self, sizer: Sizer, model: Any = None) -> None:
        self.sizer, self._setup = sizer, sizer.simulation.setup
        self.block_gib: float | None = None
        if model is not None:
            self.block_gib = self._setup.block_bytes(read_config(model)) / 2**30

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
        sizer = self.sizer
        is_enough = sizer.fits and sizer.ceiling - self.hit_rate(sizer.own) < _NO_GAIN
        return sizer.own if is_enough else sizer.knee

    @cached_property
    def by_pool(self) -> list[Settings]:
        sizes = self.sizer.sizes(self.sizer.smallest_pool, _POOL_SIZES)
        marked = self.base.num_blocks or 0, self.recommended.num_blocks or 0
        return [self.sizer.with_pool(size) for size in sorted({*sizes, *marked})]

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
        """Recommend the least memory, then name the other ways to gain."""
        sizer, best, base = self.sizer, self.recommended, self.base
        if best == sizer.own or not sizer.ceiling:
            yield f"More memory would not help: with no eviction, {sizer.ceiling:.1%} would hit."
        else:
            now = f", up from {self.hit_rate(base):.1%}" if sizer.own.num_blocks else ""
            yield (
                f"Recommended: {self._change(best)}. It hits {self.hit_rate(best):.1%}{now}. With "
                f"nothing evicted {sizer.ceiling:.1%} would hit, so that is at least "
                f"{SHARE_OF_THE_GAIN:.0%} of the gain."
            )
        pool = f"With {self.memory(base.num_blocks)} on the GPU"
        rates = {one: self.hit_rate(one) for one in self.by_tier}
        most, now_rate = max(rates.values(), default=0), self.hit_rate(base)
        if best.offload_blocks == base.offload_blocks and most > now_rate + _NOTICEABLE:
            enough = now_rate + SHARE_OF_THE_GAIN * (most - now_rate)
            tier = next(one for one in rates if rates[one] >= enough)
            yield f"{pool}, {self._change(tier)} hits {rates[tier]:.1%}."
        count = max(base.replicas, 2)
        routed = max((one for one in self.by_replicas if one.replicas == count), key=self.hit_rate)
        if self.hit_rate(routed) > now_rate + _NOTICEABLE:
            yield (
                f"{pool}, {count} replicas routed by {routed.routing} hit "
                f"{self.hit_rate(routed):.1%}, and the busiest takes "
                f"{max(sizer.trial(routed).loads):.0%} of the load."
            )
        if not self.block_gib:
            yield "For GiB, give the model."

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
