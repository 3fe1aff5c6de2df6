"""What each fix would gain, alone and stacked, measured by replaying the log with it."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from whymiss import prose
from whymiss.errors import WhymissError
from whymiss.findings import Cause
from whymiss.prefix.cache import sizing
from whymiss.prefix.cache.simulation import Simulation
from whymiss.prefix.causes.diagnosis import Diagnosis, wrong_hits
from whymiss.prefix.causes.divergence import Kind
from whymiss.prefix.fixes import bodies, catalogue
from whymiss.prefix.fixes.catalogue import Fix

_MOST_STEPS = 8
_THEN = ", then "
"""Joins the names of two fixes that make one step."""
_BREAK_CAUSES = (Cause.VOLATILE_TEXT, Cause.REORDERED, Cause.EDITED)
_NOTICEABLE = 0.01
_WORTH_A_STEP = 0.002
_QUICK_TOKENS = 1_000_000
"""Up to this size, findings quote what their fix would gain without being asked."""
_QUICK_REPLAYS = 40
"""About what the fixes and a plan take. With a server, each also decodes every output."""


class Forecast(NamedTuple):
    """A row of `what_if` or `plan`. It is saved: add fields, never rename one."""

    fix: str
    cause: str
    hit_rate: float
    gain: float
    saved_tokens: int
    """Fewer tokens computed. A fix that only lengthens prompts raises the rate and saves none."""


class Forecasts:
    def __init__(
        self,
        diagnosis: Diagnosis,
        alone: list[Forecast] | None = None,
        stacked: list[Forecast] | None = None,
    ) -> None:
        """A saved replay gives the two lists, since it has no tokenizer to measure them with."""
        self._diagnosis = diagnosis
        self._alone, self._stacked = alone, stacked

    @property
    def alone(self) -> list[Forecast]:
        """Each suggested fix on its own, best first, whether or not it helps."""
        if self._alone is None:
            self._alone = [forecast for forecast, _ in self._first_choices]
        return self._alone

    @property
    def helpful(self) -> list[Forecast]:
        return [forecast for forecast in self.alone if forecast.saved_tokens > 0]

    @property
    def stacked(self) -> list[Forecast]:
        """The best fix, then the best for the log as that leaves it, and so on."""
        if self._stacked is None:
            self._stacked = list(_steps(self._first_choices))
        return self._stacked

    def replayed(self, names: Iterable[str]) -> Simulation:
        """The log with these fixes, each applied to what the one before it left."""
        simulation = self._diagnosis.simulation
        for name in (part for step in names for part in str(step).split(_THEN)):
            is_first = simulation is self._diagnosis.simulation
            diagnosis = self._diagnosis if is_first else Diagnosis(simulation)
            fixes = {fix.name: fix for fix in catalogue.suggested(diagnosis)}
            if name not in fixes:
                known = prose.listing(map(repr, fixes)) or "none"
                raise WhymissError(f"{name!r} is not among the fixes that apply here: {known}.")
            simulation = fixes[name].replay()
            simulation.log = bodies.with_edited_bodies(diagnosis.log, simulation.log)
        return simulation

    def sentence(self, cause: Cause, kind: Kind | None) -> str | None:
        """What a finding's advice can add about its fix. None if the fix was seen not to help."""
        name = kind and catalogue.name_of_remedy(kind)
        tried = () if self._is_large else self.alone
        own = (one for one in tried if (one.fix == name if kind else one.cause == cause))
        if (best := next(own, None)) is None:
            return ""
        if best.saved_tokens <= 0:
            # A request that was rejected gains an answer, though it saves no token.
            return "" if cause == Cause.REJECTED else self._in_company(best)
        gain = (
            f'Replayed with the fix "{best.fix}", the hit rate goes from '
            f"{self._diagnosis.simulation.hit_rate:.0%} to {best.hit_rate:.0%}."
        ) * (best.gain >= _NOTICEABLE)
        return f"{gain} {self._hidden_behind(best) if kind else ''}".strip()

    @property
    def is_plan_at_hand(self) -> bool:
        """Whether `stacked` is known, or quick to work out."""
        return self._stacked is not None or not self._is_large

    @cached_property
    def _first_choices(self) -> list[tuple[Forecast, Fix]]:
        return _measured(self._diagnosis)

    @cached_property
    def _is_large(self) -> bool:
        simulation = self._diagnosis.simulation
        if simulation.setup.server and sizing.affordable_replays(simulation) < _QUICK_REPLAYS:
            return True
        return simulation.prompt_tokens > _QUICK_TOKENS * simulation.log.tokens_per_id

    def _in_company(self, forecast: Forecast) -> str | None:
        """The other fixes with which this one helps, if the plan has it."""
        names = [name for step in self.stacked for name in step.fix.split(_THEN)]
        if forecast.fix not in names:
            return None
        others = prose.listing(f'"{name}"' for name in names if name != forecast.fix)
        return f"It helps together with {others}: plan() reaches {self.stacked[-1].hit_rate:.0%}."

    def _hidden_behind(self, forecast: Forecast) -> str:
        """The fixes that apply only once this one has been made."""
        names, seen = [step.fix for step in self.stacked], {one.fix for one in self.alone}
        later = self.stacked[names.index(forecast.fix) + 1 :] if forecast.fix in names else []
        hidden = [step for step in later if step.fix not in seen and step.gain >= 5 * _NOTICEABLE]
        if not hidden:
            return ""
        fixes = prose.listing(f'"{step.fix}"' for step in hidden)
        reached = self.stacked[-1].hit_rate
        return f"It hides more: plan() goes on with {fixes}, and reaches {reached:.0%}."


def _steps(choices: list[tuple[Forecast, Fix]]) -> Iterator[Forecast]:
    for _ in range(_MOST_STEPS):
        choices = sorted(choices, key=lambda choice: choice[1].drops_text)
        if not (taken := next(filter(_helps, chain(choices, _pairs(choices))), None)):
            return
        yield taken[0]
        choices = _measured(Diagnosis(taken[1].replay()))


def _pairs(choices: list[tuple[Forecast, Fix]]) -> Iterator[tuple[Forecast, Fix]]:
    """Yield two fixes as one step, since one fault may hide another that takes all of its gain."""
    for first, fix in choices:
        if fix.cause in _BREAK_CAUSES:
            for second, later in _measured(Diagnosis(fix.replay())):
                gain, saved = first.gain + second.gain, first.saved_tokens + second.saved_tokens
                name = first.fix + _THEN + second.fix
                yield Forecast(name, first.cause, second.hit_rate, gain, saved), later


def _helps(choice: tuple[Forecast, Fix]) -> bool:
    return choice[0].saved_tokens > 0 and choice[0].gain >= _WORTH_A_STEP


def _measured(diagnosis: Diagnosis) -> list[tuple[Forecast, Fix]]:
    """Each fix with its forecast, best first. No replay is kept, since each may be large."""
    found = [(_forecast(diagnosis, fix), fix) for fix in catalogue.suggested(diagnosis)]
    safe = [(forecast, fix) for forecast, fix in found if forecast]
    return sorted(safe, key=lambda pair: -pair[0].saved_tokens)


def _forecast(diagnosis: Diagnosis, fix: Fix) -> Forecast | None:
    """Replay a fix. None if it gives a request a wrong hit, or makes one too long for the pool."""
    now, then = diagnosis.simulation, fix.replay()
    outcomes = zip(now.outcomes, then.outcomes, strict=True)
    if any(after.status == "rejected" != before.status for before, after in outcomes) or any(
        index not in diagnosis.wrong_hits for index, _ in wrong_hits(then)
    ):
        return None
    saved = (now.prompt_tokens - now.cached_tokens) - (then.prompt_tokens - then.cached_tokens)
    return Forecast(fix.name, fix.cause.value, then.hit_rate, then.hit_rate - now.hit_rate, saved)
