"""A start-up log as a result."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import pandas as pd
from msgspec import Struct

from whymiss import files, prose, quotes, saved
from whymiss.changes import leaves
from whymiss.deployments import server_facts
from whymiss.deployments.startup import causes, sentences, settings
from whymiss.deployments.startup.history import StartHistory
from whymiss.deployments.startup.model import ServerStart, Verdict
from whymiss.findings import Finding, Note, damage_notes, ranked
from whymiss.keys import values
from whymiss.prefix.configured.facts import ServerFacts
from whymiss.quotes import joined, say
from whymiss.results import Comparison, Result

_OUTCOMES = {
    Verdict.LOAD_FAILURE: "A compile-cache entry failed to load",
    Verdict.DISABLED: "The compile cache is disabled",
    Verdict.MISS: "The compile cache missed",
    Verdict.CANNOT_TELL: "This log cannot tell whether the compile cache hit",
    Verdict.HIT: "The compile cache hit",
}
ANY_ONE_MAY_BE_ENOUGH = (
    "Where several things changed at once, any one may be enough, so each has the whole cost."
)

_NO_SETTING_DIFFERS = "No logged setting differs."
_POOL_SIZES = {"tokens", "block_size", "num_blocks", "blocks_of_all_engines"}


class LogFile(NamedTuple):
    """One file of a rotated log, whose lines are numbered as one."""

    name: str
    lines_before: int


class LoggedStarts(Struct):
    """What was read from a log. With the model, it is the saved format: add, never rename."""

    starts: list[ServerStart]
    hit_rate: float | None = None
    damage: list[str] = []
    files: list[LogFile] = []


class StartupLog(Result):
    """What the compile cache did while a server started, and where the time went.

    `came_up` describes the last start. Of several, all else but `verdicts` and `findings`
    describes the last to reach torch.compile.
    """

    _noun = "start-up log"

    def __init__(self, data: LoggedStarts) -> None:
        self._data = data
        self._starts = starts = data.starts
        compiled = [number for number, start in enumerate(starts, 1) if start.compiles]
        self._number = max(compiled, default=len(starts))
        self._start = starts[self._number - 1]
        self.version = self._start.version
        self.seconds = self._start.seconds
        self.came_up = starts[-1].came_up
        self.hit_rate = starts[-1].prefix_hit_rate if starts[-1].is_sglang else data.hit_rate

    @cached_property
    def verdicts(self) -> pd.DataFrame:
        """A row for each process and model part."""
        rows = [
            (
                number,
                one.process,
                outcome.part,
                str(outcome.verdict),
                round(outcome.seconds, 3),
                one.key,
                one.line,
                outcome.evidence,
            )
            for number, start in enumerate(self._starts, 1)
            for outcome in start.outcomes()
            for one in [outcome.compile]
        ]
        columns = ["start", "process", "part", "verdict", "seconds", "key", "line", "evidence"]
        return pd.DataFrame(rows, columns=columns)

    @property
    def verdict(self) -> str | None:
        """The worst of any process and part. None if nothing was compiled."""
        return self._start.verdict and str(self._start.verdict)

    @cached_property
    def phases(self) -> pd.DataFrame:
        """Seconds that do not overlap, in the order that a start goes through them."""
        spent = self._start.phases()
        rows = [(name, round(spent[name], 3)) for name in sentences.PHASE_WORDS if name in spent]
        return pd.DataFrame(rows, columns=["phase", "seconds"])

    @cached_property
    def silences(self) -> pd.DataFrame:
        """The pauses between two lines that no line accounts for, longest first."""
        return pd.DataFrame(
            self._start.silences(), columns=["seconds", "after_line", "before_line"]
        )

    @cached_property
    def settings(self) -> dict[str, Any]:
        named = leaves(self._start.in_force)
        return {name: values.public(name, value) for name, value in named}

    @property
    def block_size(self) -> int | None:
        return self._logged_block_size or self._default_block_size

    @property
    def num_blocks(self) -> int | None:
        """None for a hybrid model whose log gives only tokens: its blocks depend on its groups."""
        if self._facts_of_start.shows_a_hybrid:
            return self._logged_blocks
        tokens, size = self._start.sizes.get("tokens"), self.block_size
        return self._logged_blocks or (tokens // size if tokens and size else None)

    @cached_property
    def _findings(self) -> list[Finding]:
        history, found = StartHistory(dict.fromkeys(self._starts, self)), []
        for number, start in enumerate(self._starts, 1):
            label = f"start {number}, " if len(self._starts) > 1 else ""
            found += _by_process(history.charges(start), label)
        return ranked(causes.combined([*found, *causes.prefix_caching_off(self._starts[-1])]))

    def _notes(self) -> list[Note]:
        notes = list(sentences.caveats(self._start))
        if len(self._starts) > 1:
            notes.append(
                f"This log holds several starts. The times are those of start {self._number}."
            )
        if not self._logged_block_size and self.block_size:
            notes.append(
                f"The log does not give the block size, so block_size is this release's default, "
                f"{self.block_size}. An attention backend may choose another: /metrics shows it."
            )
        if self._facts_of_start.shows_a_hybrid and not self._logged_blocks:
            notes.append(
                "This model has windows or recurrent state, so its KV cache size is not blocks "
                "times block size. replay(..., server=this log) works the blocks out."
            )
        return [*damage_notes(self._data.damage), *map(Note, notes)]

    def plot(self) -> Any:
        """A matplotlib figure of where the time went."""
        return self._plot()

    def _headline(self) -> str:
        last, count = self._starts[-1], len(self._starts)
        name = f"Start {count} of {count}" if count > 1 else "This start"
        said = [
            *sentences.on_ending(last, name, sentences.by_number),
            *self._outcome(),
            *sentences.on_time(self._start, sentences.by_number),
            *sentences.on_serving(last, self._alone(last)._facts_of_start),
        ]
        if failed := sum(start.came_up is False for start in self._starts[:-1]):
            said.append(f"{prose.count(failed, 'earlier start')} never came up.")
        return joined(" ", said) or "This log shows no prefill batch, so it gives no hit rate."

    def _tables(self) -> Mapping[str, pd.DataFrame]:
        return {"verdicts": self.verdicts, "phases": self.phases, "silences": self.silences}

    def _diff(self, after: Self) -> Comparison:
        differences = causes.differences(self._start, after._start)
        rows = [
            (change.subject, *values.public_pair(change), settings.may_be_in_the_key(change))
            for change in differences
        ]
        table = pd.DataFrame(
            rows, columns=["setting", "before", "after", "may_be_in_key"], dtype=object
        )
        key = {True: " The key is the same.", False: " The key changed.", None: ""}
        names = prose.listing((quotes.setting(change.subject) for change in differences), 5)
        said = [
            f"{self._brief()} became {after._brief().lower()}."
            f"{key[causes.same_key(self._start, after._start)]}",
            say("Logged settings that differ: {}.", names) if names else _NO_SETTING_DIFFERS,
            *sentences.on_growth(self._start, after._start),
        ]
        if (stall := after._start.stall()) and not self._start.stall():
            said.append(sentences.on_silence(after._start, stall, sentences.by_number) + ".")
        if None not in (self.hit_rate, after.hit_rate):
            said.append(f"The hit rate went from {self.hit_rate:.1%} to {after.hit_rate:.1%}.")
        found = _by_process(causes.charges(after._start, self._start))
        notes = []
        if not self._start.settings.keys() & after._start.settings.keys():
            notes.append("The logs do not both print their settings, so those were not compared.")
        if share_a_cost(found):
            notes.append(ANY_ONE_MAY_BE_ENOUGH)
        if after._start.is_sglang:
            notes.append(sentences.SGLANG_IS_NOT_MODELLED)
        if not self._start.prefix_cache_switch:
            found += causes.prefix_caching_off(after._start)
        return Comparison((self, after), joined(" ", said), found, table, map(Note, notes))

    def _evidence(self) -> saved.Evidence:
        return saved.Evidence("startup_log", self._data)

    def _server_facts(self) -> ServerFacts:
        """Of the last start that sized its pool, which need not be the last to compile."""
        sized = [start for start in self._starts if start.sizes.keys() & _POOL_SIZES]
        return self._alone((sized or self._starts)[-1])._facts_of_start

    def _locate(self, line: int) -> tuple[str, int]:
        """Which file of a rotated log a line is in, and its number there."""
        name, before = [file for file in self._data.files if file.lines_before < line][-1]
        return name, line - before

    def _alone(self, start: ServerStart) -> "StartupLog":
        return StartupLog(LoggedStarts([start], start.hit_rate))

    @property
    def _facts_of_start(self) -> ServerFacts:
        return server_facts.of_start(self._start, self._logged_block_size, self._logged_blocks)

    def _outcome(self) -> Iterator[str]:
        if self.verdict is not None:
            yield self._verdict_in_words(Verdict(self.verdict))
        elif self._compile_is_off:
            yield "torch.compile was off, so its cache played no part."
        elif not self._start.is_sglang and self._start.came_up is not False:
            yield "This log has no line about torch.compile, so it cannot tell whether that hit."

    def _verdict_in_words(self, worst: Verdict) -> str:
        verdicts = [outcome.verdict for outcome in self._start.outcomes()]
        count = verdicts.count(worst)
        share = (
            f" for {count} of {len(verdicts)} processes and parts" if count < len(verdicts) else ""
        )
        which = f" in start {self._number} of {len(self._starts)}" if len(self._starts) > 1 else ""
        return f"{_OUTCOMES[worst]}{share}{which}."

    def _brief(self) -> str:
        took = f" in {self.seconds:,.0f} s" if self.seconds else ""
        ending = ", never came up" if self._start.came_up is False else ""
        return f"A start{took} ({self.verdict or 'no compile'}{ending})"

    @property
    def _compile_is_off(self) -> bool:
        modes = [self.settings.get(f"compilation_config.{name}") for name in ("mode", "level")]
        off = any(mode == 0 or "NONE" in str(mode) for mode in modes)
        return off or self.settings.get("enforce_eager") is True

    def _positive(self, name: str) -> int | None:
        value = self.settings.get(name)
        return value if type(value) is int and value > 0 else None

    @property
    def _logged_blocks(self) -> int | None:
        sizes, one_engine = self._start.sizes, self._positive("data_parallel_size") in (None, 1)
        logged = sizes.get("num_blocks") or (one_engine and sizes.get("blocks_of_all_engines"))
        return logged or self._positive("num_gpu_blocks_override")

    @property
    def _logged_block_size(self) -> int | None:
        tokens, blocks = self._start.sizes.get("tokens"), self._logged_blocks
        derived = tokens // blocks if tokens and blocks and tokens % blocks == 0 else None
        return self._start.sizes.get("block_size") or self._positive("block_size") or derived

    @property
    def _default_block_size(self) -> int | None:
        """On CUDA. When it changed between these two releases is not known."""
        release = self._start.release
        is_sized = self._start.sizes.keys() & _POOL_SIZES
        if release is None or not is_sized or self.settings.get("device_config") == "cpu":
            return None
        return 16 if release <= (0, 20) else 64 if release >= (0, 35) else None


def share_a_cost(found: list[Finding]) -> bool:
    """Whether two changes to the key are charged for the same compiles."""
    changes = [one for one in found if one.cause in causes.OF_THE_KEY]
    return sum(len(one.where) for one in changes) > len({at for one in changes for at in one.where})


def _by_process(charges: list[causes.StartCharge], label: str = "") -> list[Finding]:
    return [one.priced(lambda outcome: label + outcome.compile.process) for one in charges]


def reopen(data: object, source: files.Source) -> StartupLog:
    return StartupLog(saved.convert(data, LoggedStarts, source))
