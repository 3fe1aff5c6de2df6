"""What each fix would gain, measured by replaying the log with it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pandas as pd

from whymiss.findings import Cause
from whymiss.prefix.cache.simulation import Simulation
from whymiss.prefix.causes.diagnosis import Diagnosis
from whymiss.prefix.fixes import rewrites

_SMALLEST_BLOCK = 16
_MOST_ROUNDS = 4
_QUICK_TOKENS = 1_000_000
"""Up to this size, findings quote what their fix would gain without being asked."""


class _Fix(NamedTuple):
    name: str
    cause: Cause
    replay: Callable[[], Simulation]


class Forecast(NamedTuple):
    fix: str
    cause: str
    hit_rate: float
    gain: float
    saved_tokens: int


class Fixes:
    def __init__(self, diagnosis: Diagnosis, known: list[Forecast] | None = None) -> None:
        self._diagnosis = diagnosis
        self._now = diagnosis.simulation
        self._causes = {span.cause for spans in diagnosis.misses for span in spans}
        self._outcomes = known

    def table(self) -> pd.DataFrame:
        return pd.DataFrame(self.measured(), columns=Forecast._fields)

    def forecast(self, cause: Cause) -> str:
        """A sentence for a finding's advice, or nothing."""
        if self._now.prompt_tokens > _QUICK_TOKENS * self._now.log.tokens_per_id:
            return ""
        best = next((outcome for outcome in self.measured() if outcome.cause == cause), None)
        if best and best.saved_tokens <= 0:
            return f'Replayed with the fix "{best.fix}" alone, the log gains nothing.'
        if best is None or best.gain < 0.01:
            return ""
        return (
            f'Replayed with the fix "{best.fix}", the hit rate goes from '
            f"{self._now.hit_rate:.0%} to {best.hit_rate:.0%}."
        )

    def measured(self) -> list[Forecast]:
        if self._outcomes is None:
            outcomes = [self._measure(fix) for fix in self._fixes() if fix.cause in self._causes]
            self._outcomes = sorted(outcomes, key=lambda outcome: -outcome.saved_tokens)
        return self._outcomes

    def _measure(self, fix: _Fix) -> Forecast:
        """Replay with a fix. Tokens saved count too, since longer prompts alone raise the rate."""
        now, then = self._now, fix.replay()
        computed = [each.prompt_tokens - each.cached_tokens for each in (now, then)]
        gain = then.hit_rate - now.hit_rate
        return Forecast(fix.name, fix.cause.value, then.hit_rate, gain, computed[0] - computed[1])

    def _fixes(self) -> Iterator[_Fix]:
        now, setup = self._now, self._now.setup
        yield _Fix("move the volatile text to the end", Cause.VOLATILE_TEXT, self._volatile_last)
        yield _Fix("sort keys and tools", Cause.REORDERED, self._sorted)
        for name, cause in (
            ("keep history as it was sent", Cause.HISTORY_REWRITTEN),
            ("send generated ids back", Cause.RETOKENIZED),
        ):
            yield _Fix(name, cause, partial(self._as_before, self._diagnosis, cause))
        unsalted = replace(setup.rules, salt=False)
        yield _Fix("share one salt", Cause.SALT, partial(now.varied, rules=unsalted))

        if setup.block_size > _SMALLEST_BLOCK and not now.log.hash_only:
            same_memory = (
                setup.num_blocks and setup.num_blocks * setup.block_size // _SMALLEST_BLOCK
            )
            smaller = partial(now.varied, block_size=_SMALLEST_BLOCK, num_blocks=same_memory)
            yield _Fix(f"use {_SMALLEST_BLOCK}-token blocks", Cause.BLOCK_BOUNDARY, smaller)

        longest = max(request.fed_length for request in now.log.requests)
        enough = max(
            [-(-longest // setup.block_size) + 1, *self._diagnosis.ladder.pool_needed.values()]
        )
        cause = Cause.EVICTED if Cause.EVICTED in self._causes else Cause.REJECTED
        for blocks in {enough, min(enough, 2 * (setup.num_blocks or enough))}:
            grown = partial(now.varied, num_blocks=blocks)
            yield _Fix(f"grow the pool to {blocks:,} blocks", cause, grown)

        has_adapters = any(request.adapter for request in now.log.requests)
        for routing in ["conversation", "adapter"] if has_adapters else ["conversation"]:
            if routing != setup.routing:
                routed = partial(now.varied, routing=routing)
                yield _Fix(f"route by {routing}", Cause.OTHER_REPLICA, routed)

    def _volatile_last(self) -> Simulation:
        """The log with volatile text moved, in rounds, because one span hides any after it."""
        diagnosis, best = self._diagnosis, None
        for _ in range(_MOST_ROUNDS):
            moved = self._now.varied(rewrites.with_volatile_text_last(diagnosis))
            if best and moved.cached_tokens <= best.cached_tokens:
                break
            best, diagnosis = moved, Diagnosis(moved)
            if all(
                each.cause != Cause.VOLATILE_TEXT for each in diagnosis.breaks.by_request.values()
            ):
                break
        assert best
        return best

    def _sorted(self) -> Simulation:
        diagnosis = self._diagnosis
        if any(found.field.reordered for found in diagnosis.breaks.by_request.values()):
            diagnosis = Diagnosis(self._now.varied(rewrites.with_sorted_json(diagnosis.log)))
        # What is not JSON, such as retrieved passages, takes the order that it first came in.
        return self._as_before(diagnosis, Cause.REORDERED)

    def _as_before(self, diagnosis: Diagnosis, cause: Cause) -> Simulation:
        return self._now.varied(rewrites.with_earlier_version(diagnosis, cause))
