"""Lists the fixes that a diagnosis suggests, and measures each by replaying the log with it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from statistics import mode
from typing import NamedTuple

from msgspec.structs import replace as changed

from whymiss import prose
from whymiss.errors import WhymissError
from whymiss.findings import Cause, grouped
from whymiss.prefix.cache import sizing
from whymiss.prefix.cache.model_config import RECURRENT
from whymiss.prefix.cache.rules import RELEASES
from whymiss.prefix.cache.server import Server, window_of
from whymiss.prefix.cache.simulation import Setup, Simulation
from whymiss.prefix.causes.diagnosis import Diagnosis, wrong_hits
from whymiss.prefix.causes.divergence import SERVER_SETTINGS, Kind
from whymiss.prefix.fixes import (
    bodies,
    chat_edits,
    move_volatile,
    sorting,
    stable_history,
    token_edits,
)
from whymiss.prefix.requests.model import Log

_SMALLEST_BLOCK = 16
_SPARSE_TOKENS = 512

_Edit = Callable[[Diagnosis], Log]

_MOST_STEPS = 8
_THEN = ", then "
"""Joins the names of two fixes that make one step."""
_BREAK_CAUSES = (Cause.VOLATILE_TEXT, Cause.REORDERED, Cause.EDITED)
_MEMORY_CAUSES = {Cause.EVICTED, Cause.REJECTED}
_NOTICEABLE = 0.01
_WORTH_A_STEP = 0.002
_QUICK_TOKENS = 1_000_000
"""Up to this size, findings quote what their fix would gain without being asked."""
_QUICK_REPLAYS = 40
"""About what the fixes and a plan take. With a server, each also decodes every output."""


class Fix(NamedTuple):
    """Names a change, the cause that it addresses, and how to replay the log with it."""

    name: str
    cause: Cause
    replay: Callable[[], Simulation]
    drops_text: bool = False
    """Whether it leaves requests as token ids, which no later fix of their text can reach."""


class _Remedy(NamedTuple):
    """Names the fix for one kind of divergence, with the edit for text and the one for ids."""

    name: str
    text_edit: _Edit | None
    ids_edit: _Edit | None = None
    """For a log whose text cannot be edited, and for what no change to the text would mend."""


def _moved(kind: Kind) -> _Edit:
    return partial(move_volatile.with_varying_text_last, faults={kind})


def _as_before(kind: Kind) -> _Edit:
    return partial(token_edits.with_earlier_version, kinds={kind})


_REMEDIES = {
    Kind.VOLATILE: _Remedy(
        "move the volatile text to the end",
        _moved(Kind.VOLATILE),
        token_edits.with_volatile_text_last,
    ),
    Kind.SHUFFLED: _Remedy(
        "sort keys and tools", sorting.with_sorted_json, _as_before(Kind.SHUFFLED)
    ),
    Kind.PASSAGES: _Remedy("sort the passages", sorting.with_sorted_passages),
    Kind.WINDOW: _Remedy("drop old turns many at once", stable_history.with_window_in_steps),
    Kind.REWRITTEN: _Remedy("keep history as it was sent", stable_history.with_history_as_sent),
    Kind.RENDERED: _Remedy("keep history as its token ids", None, _as_before(Kind.RENDERED)),
    Kind.RETOKENIZED: _Remedy("send generated ids back", None, _as_before(Kind.RETOKENIZED)),
    Kind.TOOLS: _Remedy("declare every tool from the start", stable_history.with_all_tools),
    Kind.QUESTION_FIRST: _Remedy(
        "put the question after the document", _moved(Kind.QUESTION_FIRST)
    ),
    Kind.SYSTEM_BLOCK: _Remedy(
        "move the changing block out of the system prompt", _moved(Kind.SYSTEM_BLOCK)
    ),
    Kind.SYSTEM_SWAPPED: _Remedy(
        "keep the system prompt and tools", stable_history.with_one_system_prompt
    ),
    Kind.SYSTEM_MERGED: _Remedy(
        "send later system messages as the user's", stable_history.with_later_system_as_user
    ),
}


def _remedy_name(kind: Kind) -> str | None:
    return _REMEDIES[kind].name if kind in _REMEDIES else None


def suggested_fixes(diagnosis: Diagnosis, is_sized: bool = False) -> Iterator[Fix]:
    yield from _edits(diagnosis)
    causes = {span.cause for spans in diagnosis.misses for span in spans}
    if diagnosis.may_be_hosted:
        causes -= SERVER_SETTINGS
    if is_sized:
        causes -= _MEMORY_CAUSES
    yield from (fix for fix in _server_changes(diagnosis, causes) if fix.cause in causes)


def _edits(diagnosis: Diagnosis) -> Iterator[Fix]:
    def replayed(edit: _Edit) -> Simulation:
        return diagnosis.simulation.rerun(edit(diagnosis))

    breaks = grouped(diagnosis.divergences.values(), lambda found: found.fix_kind)
    has_text = bool(breaks) and chat_edits.is_editable(diagnosis.log)
    for kind, remedy in _REMEDIES.items():
        # A hosted API takes no token ids, and no server takes a stand-in tokenizer's.
        ids_edit = None if diagnosis.may_be_hosted or diagnosis.log.is_estimate else remedy.ids_edit
        edit = remedy.text_edit if has_text and remedy.text_edit else ids_edit
        if edit and kind in breaks:
            cause = mode(found.cause for found in breaks[kind])
            yield Fix(remedy.name, cause, partial(replayed, edit), has_text and edit is ids_edit)


def _server_changes(diagnosis: Diagnosis, causes: set[Cause]) -> Iterator[Fix]:
    now, setup = diagnosis.simulation, diagnosis.simulation.setup
    yield Fix("share one salt", Cause.SALT, lambda: now.rerun(_unsalted(now.log)))
    if _can_have_small_blocks(setup) and not now.log.hash_only:
        same_memory = setup.num_blocks and setup.num_blocks * setup.block_size // _SMALLEST_BLOCK
        smaller = partial(now.rerun, block_size=_SMALLEST_BLOCK, num_blocks=same_memory)
        yield Fix(f"use {_SMALLEST_BLOCK}-token blocks", Cause.BLOCK_BOUNDARY, smaller)
    has_interval = RELEASES[setup.rules.release].has_retention_interval
    if setup.server and has_interval and Cause.NO_CHECKPOINT in causes:
        for name, server in _with_more_checkpoints(setup, setup.server):
            yield Fix(name, Cause.NO_CHECKPOINT, partial(now.rerun, server=server))
    if causes & _MEMORY_CAUSES:
        sizer = diagnosis.sizer
        knee, cause = sizer.knee, Cause.EVICTED if Cause.EVICTED in causes else Cause.REJECTED
        name = f"grow the pool to {knee.num_blocks:,} blocks"
        if knee.offload_blocks != sizer.own.offload_blocks:
            name = f"grow the CPU tier to {knee.offload_blocks:,} blocks"
        yield Fix(name, cause, partial(sizer.replayed, knee))
    has_adapters = any(request.adapter for request in now.log.requests)
    for routing in ["conversation", *["adapter"] * has_adapters, "prefix"]:
        if routing != setup.routing:
            yield Fix(
                f"route by {routing}", Cause.OTHER_REPLICA, partial(now.rerun, routing=routing)
            )


def _can_have_small_blocks(setup: Setup) -> bool:
    """Tell whether small blocks would hold any recurrent state, and divide the interval."""
    server = setup.server or Server()
    divides = (server.prefix_cache_retention_interval or 0) % _SMALLEST_BLOCK == 0
    return setup.block_size > _SMALLEST_BLOCK and divides and RECURRENT not in server.groups


def _with_more_checkpoints(setup: Setup, server: Server) -> Iterator[tuple[str, Server]]:
    """Yield servers that checkpoint at every block, or at an interval that takes less room."""
    own, size = server.prefix_cache_retention_interval, setup.block_size
    own = size if own is None else own
    widest = max(window_of(group) or size for group in server.groups)
    sparse = -(-max(2 * widest, _SPARSE_TOKENS) // size) * size
    # A state exists only where a step ends, and vLLM wants a token a step for each request.
    shortest_step = -(-server.max_num_seqs // size) * size if RECURRENT in server.groups else size
    for interval in dict.fromkeys([sparse, shortest_step, size]):
        kept = interval if setup.takes_an_interval else None
        name = f"set prefix_cache_retention_interval to {kept}"
        denser = replace(server, prefix_cache_retention_interval=kept)
        if (not own or interval < own) and (kept or interval == size):
            yield name, denser
        is_shorter = shortest_step <= interval < server.max_num_batched_tokens
        if RECURRENT in server.groups and is_shorter:
            first = "set prefix_cache_retention_interval" if kept else name
            both = f"{first} and max_num_batched_tokens to {interval}"
            yield both, replace(denser, max_num_batched_tokens=interval)


def _unsalted(log: Log) -> Log:
    return replace(log, requests=[changed(request, salt=None) for request in log.requests])


class FixResult(NamedTuple):
    """Holds a row of `what_if` or `plan`. It is saved: add fields, never rename one."""

    fix: str
    cause: str
    hit_rate: float
    gain: float
    saved_tokens: int
    """Fewer tokens computed. A fix that only lengthens prompts raises the rate and saves none."""


class FixPlanner:
    """Measures each suggested fix alone, and orders those that help into a plan."""

    def __init__(
        self,
        diagnosis: Diagnosis,
        alone: list[FixResult] | None = None,
        stacked: list[FixResult] | None = None,
    ) -> None:
        """Take the two lists from a saved replay, which has no tokenizer to measure them with."""
        self._diagnosis = diagnosis
        self._alone, self._stacked = alone, stacked

    @property
    def alone(self) -> list[FixResult]:
        """Return each suggested fix on its own, best first, whether or not it helps."""
        if self._alone is None:
            self._alone = [result for result, _ in self._first_choices]
        return self._alone

    @property
    def helpful(self) -> list[FixResult]:
        return [result for result in self.alone if result.saved_tokens > 0]

    @property
    def stacked(self) -> list[FixResult]:
        """Return the best fix, then the best for the log as that leaves it, and so on."""
        if self._stacked is None:
            self._stacked = list(_steps(self._first_choices))
        return self._stacked

    def replayed(self, names: Iterable[str]) -> Simulation:
        """Replay the log with these fixes, each applied to what the one before it left."""
        simulation = self._diagnosis.simulation
        for name in (part for step in names for part in str(step).split(_THEN)):
            is_first = simulation is self._diagnosis.simulation
            diagnosis = self._diagnosis if is_first else Diagnosis(simulation)
            fixes = {fix.name: fix for fix in suggested_fixes(diagnosis)}
            if name not in fixes:
                known = prose.listing(map(repr, fixes)) or "none"
                raise WhymissError(f"{name!r} is not among the fixes that apply here: {known}.")
            simulation = fixes[name].replay()
            simulation.log = bodies.with_edited_bodies(diagnosis.log, simulation.log)
        return simulation

    def sentence(self, cause: Cause, kind: Kind | None) -> str | None:
        """Say what a finding's fix gains. Return None if the fix was seen not to help."""
        name = kind and _remedy_name(kind)
        tried = () if self._is_large else self.alone
        own = (one for one in tried if (one.fix == name if kind else one.cause == cause))
        if (best := next(own, None)) is None:
            return ""
        if best.saved_tokens <= 0:
            # A request that was rejected gains an answer, though it saves no token.
            return "" if cause == Cause.REJECTED else self._advice_with_others(best)
        gain = (
            f'Replayed with the fix "{best.fix}", the hit rate goes from '
            f"{self._diagnosis.simulation.hit_rate:.0%} to {best.hit_rate:.0%}."
        ) * (best.gain >= _NOTICEABLE)
        return f"{gain} {self._advice_on_later_fixes(best) if kind else ''}".strip()

    @property
    def is_plan_at_hand(self) -> bool:
        """Tell whether `stacked` is known, or quick to work out."""
        return self._stacked is not None or not self._is_large

    @cached_property
    def _first_choices(self) -> list[tuple[FixResult, Fix]]:
        return _measure_fixes(self._diagnosis)

    @cached_property
    def _is_large(self) -> bool:
        simulation = self._diagnosis.simulation
        if simulation.setup.server and sizing.affordable_replays(simulation) < _QUICK_REPLAYS:
            return True
        return simulation.prompt_tokens > _QUICK_TOKENS * simulation.log.tokens_per_id

    def _advice_with_others(self, result: FixResult) -> str | None:
        """Name the other fixes with which this one helps, if the plan has it."""
        names = [name for step in self.stacked for name in step.fix.split(_THEN)]
        if result.fix not in names:
            return None
        others = prose.listing(f'"{name}"' for name in names if name != result.fix)
        return f"It helps together with {others}: the plan reaches {self.stacked[-1].hit_rate:.0%}."

    def _advice_on_later_fixes(self, result: FixResult) -> str:
        """Name the fixes that apply only once this one has been made."""
        names, seen = [step.fix for step in self.stacked], {one.fix for one in self.alone}
        later = self.stacked[names.index(result.fix) + 1 :] if result.fix in names else []
        hidden = [step for step in later if step.fix not in seen and step.gain >= 5 * _NOTICEABLE]
        if not hidden:
            return ""
        fixes = prose.listing(f'"{step.fix}"' for step in hidden)
        reached = self.stacked[-1].hit_rate
        return f"It hides more: the plan goes on with {fixes}, and reaches {reached:.0%}."


def _steps(choices: list[tuple[FixResult, Fix]]) -> Iterator[FixResult]:
    is_sized = False
    for _ in range(_MOST_STEPS):
        choices = sorted(choices, key=lambda choice: choice[1].drops_text)
        if not (taken := next(filter(_helps, chain(choices, _pairs(choices, is_sized))), None)):
            return
        yield taken[0]
        # Memory grows once. Each further knee would ask for more, to gain a twentieth as much.
        is_sized |= taken[1].cause in _MEMORY_CAUSES
        choices = _measure_fixes(Diagnosis(taken[1].replay()), is_sized)


def _pairs(choices: list[tuple[FixResult, Fix]], is_sized: bool) -> Iterator[tuple[FixResult, Fix]]:
    """Yield two fixes as one step, since one fault may hide another that takes all of its gain."""
    for first, fix in choices:
        if fix.cause in _BREAK_CAUSES:
            for second, later in _measure_fixes(Diagnosis(fix.replay()), is_sized):
                gain, saved = first.gain + second.gain, first.saved_tokens + second.saved_tokens
                name = first.fix + _THEN + second.fix
                yield FixResult(name, first.cause, second.hit_rate, gain, saved), later


def _helps(choice: tuple[FixResult, Fix]) -> bool:
    return choice[0].saved_tokens > 0 and choice[0].gain >= _WORTH_A_STEP


def _measure_fixes(diagnosis: Diagnosis, is_sized: bool = False) -> list[tuple[FixResult, Fix]]:
    """Return each fix with its result, best first.

    Replays are large, so only the best is kept, until the plan takes it.
    """
    found: list[tuple[FixResult, Fix]] = []
    kept: dict[str, Simulation] = {}

    def replayed(fix: Fix) -> Simulation:
        return kept.pop(fix.name, None) or fix.replay()

    for fix in suggested_fixes(diagnosis, is_sized):
        if result := _result_of(diagnosis, fix, then := fix.replay()):
            if all(result.saved_tokens > other.saved_tokens for other, _ in found):
                kept = {fix.name: then}
            found.append((result, fix._replace(replay=partial(replayed, fix))))
        del then
    return sorted(found, key=lambda pair: -pair[0].saved_tokens)


def _result_of(diagnosis: Diagnosis, fix: Fix, then: Simulation) -> FixResult | None:
    """Sum up a fix's replay. None if it adds a wrong hit, or a request too long for the pool."""
    now = diagnosis.simulation
    outcomes = zip(now.outcomes, then.outcomes, strict=True)
    if any(after.status == "rejected" != before.status for before, after in outcomes) or any(
        index not in diagnosis.wrong_hits for index, _ in wrong_hits(then)
    ):
        return None
    saved = (now.prompt_tokens - now.cached_tokens) - (then.prompt_tokens - then.cached_tokens)
    return FixResult(fix.name, fix.cause.value, then.hit_rate, then.hit_rate - now.hit_rate, saved)
