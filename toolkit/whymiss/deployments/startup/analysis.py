"""Analyses a start-up log: what the compile cache did, and where the time went."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, Self

import pandas as pd
from msgspec import Struct

from whymiss import prose, sensitive
from whymiss.analysis import ComparisonAnalysis, DataAnalysis
from whymiss.changes import leaves
from whymiss.deployments import server_facts
from whymiss.deployments.startup import causes, sentences, serving, settings
from whymiss.deployments.startup.history import StartHistory
from whymiss.deployments.startup.model import ServerStart, Verdict
from whymiss.findings import Finding, Note, damage_notes, ranked
from whymiss.keys.key_findings import masked_pair, masked_value
from whymiss.prefix.server_config import ServerFacts
from whymiss.sensitive import fill, joined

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
_NO_START = "This log does not show the server's start, so its settings and compiles are unknown."
_POOL_SIZES = {"tokens", "block_size", "num_blocks", "blocks_of_all_engines"}


class LogFile(NamedTuple):
    """Locates one file of a rotated log, whose lines are numbered across all its files."""

    name: str
    lines_before: int


class LoggedStarts(Struct):
    """Holds what was read from a log. It is the saved format: add fields, never rename one."""

    starts: list[ServerStart]
    hit_rate: float | None = None
    damage: list[str] = []
    files: list[LogFile] = []
    statistics: list[serving.Statistics] = []
    year: int | None = None


class StartupLogAnalysis(DataAnalysis[LoggedStarts]):
    """Reports the starts in one log. `start` is the last to reach torch.compile, if any did."""

    kind = "startup_log"
    noun = "start-up log"
    data_type = LoggedStarts

    def __init__(self, data: LoggedStarts) -> None:
        super().__init__(data)
        self.starts = starts = data.starts
        compiled = [number for number, start in enumerate(starts, 1) if start.compiles]
        self._number = max(compiled, default=len(starts))
        self.last = starts[-1] if starts else ServerStart(is_serving=True, hit_rate=data.hit_rate)
        self.start = starts[self._number - 1] if starts else self.last
        self.version = self.start.version
        self.seconds = self.start.seconds
        self.came_up = self.last.came_up
        self.hit_rate = self.last.prefix_hit_rate if self.last.is_sglang else data.hit_rate

    @cached_property
    def verdicts(self) -> pd.DataFrame:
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
            for number, start in enumerate(self.starts, 1)
            for outcome in start.outcomes()
            for one in [outcome.compile]
        ]
        columns = ["start", "process", "part", "verdict", "seconds", "key", "line", "evidence"]
        return pd.DataFrame(rows, columns=columns)

    @property
    def verdict(self) -> str | None:
        return self.start.verdict and str(self.start.verdict)

    @cached_property
    def phases(self) -> pd.DataFrame:
        spent = self.start.phases()
        rows = [(name, round(spent[name], 3)) for name in sentences.PHASE_WORDS if name in spent]
        return pd.DataFrame(rows, columns=["phase", "seconds"])

    @cached_property
    def silences(self) -> pd.DataFrame:
        return pd.DataFrame(self.start.gaps(), columns=["seconds", "after_line", "before_line"])

    @cached_property
    def statistics(self) -> pd.DataFrame:
        return serving.tabulate(self.data.statistics, self.data.year)

    @property
    def timeline(self) -> pd.DataFrame:
        return self.statistics[serving.COLUMNS].copy()

    @cached_property
    def falls(self) -> list[serving.Fall]:
        return serving.falls(self.statistics)

    @property
    def is_mostly_serving(self) -> bool:
        """Whether its statistics cover more time than its start does."""
        times = [line.time for line in self.data.statistics if line.time is not None]
        return not self.starts or (len(times) > 1 and max(times) - min(times) > (self.seconds or 0))

    @cached_property
    def settings(self) -> dict[str, Any]:
        named = leaves(self.start.effective_settings)
        return {name: masked_value(name, value) for name, value in named}

    @property
    def block_size(self) -> int | None:
        return self._logged_block_size or self._default_block_size

    @property
    def num_blocks(self) -> int | None:
        if self.start_facts.shows_a_hybrid:
            return self._logged_blocks
        tokens, size = self.start.sizes.get("tokens"), self.block_size
        return self._logged_blocks or (tokens // size if tokens and size else None)

    @cached_property
    def findings(self) -> list[Finding]:
        history, found = StartHistory(dict.fromkeys(self.starts, self)), []
        for number, start in enumerate(self.starts, 1):
            label = f"start {number}, " if len(self.starts) > 1 else ""
            found += _by_process(history.attributions(start), label)
        found += causes.prefix_caching_off(self.last)
        return ranked(causes.merge_repeats((one, one) for one in found))

    def notes(self) -> list[Note]:
        notes = list(sentences.caveats(self.start)) if self.starts else [_NO_START]
        if self.falls:
            notes.append(serving.WINDOW)
        if len(self.starts) > 1:
            notes.append(
                f"This log holds several starts. The times are those of start {self._number}."
            )
        if not self._logged_block_size and self.block_size:
            notes.append(
                f"The log does not give the block size, so block_size is this release's default, "
                f"{self.block_size}. An attention backend may choose another: /metrics shows it."
            )
        if self.start_facts.shows_a_hybrid and not self._logged_blocks:
            notes.append(
                "This model has windows or recurrent state, so its KV cache size is not blocks "
                "times block size. replay(..., server=this log) works the blocks out."
            )
        return [*damage_notes(self.data.damage), *map(Note, notes)]

    def headline(self) -> str:
        last, count = self.last, len(self.starts)
        name = f"Start {count} of {count}" if count > 1 else "This start"
        started = [
            *self.outcome_sentences(),
            *sentences.describe_time(self.start, sentences.name_line),
        ]
        rates = [*serving.describe(self.statistics, self.falls)] if self.data.statistics else []
        served = [*sentences.describe_serving(last, self.with_only(last).start_facts, rates)]
        said = [*sentences.describe_failure(last, name, sentences.name_line)]
        said += served + started if self.is_mostly_serving else started + served
        if failed := sum(start.came_up is False for start in self.starts[:-1]):
            said.append(f"{prose.count(failed, 'earlier start')} never came up.")
        return joined(" ", said) or "This log shows no prefill batch, so it gives no hit rate."

    def tables(self) -> Mapping[str, pd.DataFrame]:
        tables = {"verdicts": self.verdicts, "phases": self.phases, "silences": self.silences}
        return tables | {"timeline": self.timeline}

    def times(self) -> dict[str, float]:
        phases = self.start.phases() if self.starts else {}
        return {sentences.PHASE_WORDS[phase]: spent for phase, spent in phases.items() if spent}

    def diff(self, after: Self) -> ComparisonAnalysis:
        differences = causes.differences(self.start, after.start)
        rows = [
            (change.subject, *masked_pair(change), settings.may_be_in_the_key(change))
            for change in differences
        ]
        table = pd.DataFrame(
            rows, columns=["setting", "before", "after", "may_be_in_key"], dtype=object
        )
        key = {True: " The key is the same.", False: " The key changed.", None: ""}
        names = prose.listing((sensitive.setting(change.subject) for change in differences), 5)
        said = [
            f"{self._brief()} became {after._brief().lower()}."
            f"{key[causes.same_key(self.start, after.start)]}",
            fill("Logged settings that differ: {}.", names) if names else _NO_SETTING_DIFFERS,
            *sentences.describe_time_change(self.start, after.start),
        ]
        if (stall := after.start.stall()) and not self.start.stall():
            said.append(sentences.describe_gap(after.start, stall, sentences.name_line) + ".")
        if None not in (self.hit_rate, after.hit_rate):
            said.append(f"The hit rate went from {self.hit_rate:.1%} to {after.hit_rate:.1%}.")
        found = _by_process(causes.attribute_compiles(after.start, self.start))
        notes = []
        if not self.start.settings.keys() & after.start.settings.keys():
            notes.append("The logs do not both print their settings, so those were not compared.")
        if share_a_cost(found):
            notes.append(ANY_ONE_MAY_BE_ENOUGH)
        if after.start.is_sglang:
            notes.append(sentences.SGLANG_IS_NOT_MODELLED)
        if not self.start.prefix_cache_switch:
            found += causes.prefix_caching_off(after.start)
        return ComparisonAnalysis((self, after), joined(" ", said), found, table, map(Note, notes))

    def server_facts(self) -> ServerFacts:
        """Return the facts of the last start that logged its pool's size."""
        sized = [start for start in self.starts if start.sizes.keys() & _POOL_SIZES]
        return self.with_only(sized[-1] if sized else self.last).start_facts

    def locate(self, line: int) -> tuple[str, int]:
        """Convert a rotated log's line number to a file and a line in that file."""
        name, before = [file for file in self.data.files if file.lines_before < line][-1]
        return name, line - before

    def with_only(self, start: ServerStart) -> "StartupLogAnalysis":
        return StartupLogAnalysis(LoggedStarts([start], start.hit_rate))

    @property
    def start_facts(self) -> ServerFacts:
        return server_facts.from_start(self.start, self._logged_block_size, self._logged_blocks)

    def outcome_sentences(self) -> Iterator[str]:
        if self.verdict is not None:
            yield self._verdict_in_words(Verdict(self.verdict))
        elif self._compile_is_off:
            yield "torch.compile was off, so its cache played no part."
        elif self.starts and not self.start.is_sglang and self.start.came_up is not False:
            yield "This log has no line about torch.compile, so it cannot tell whether that hit."

    def _verdict_in_words(self, worst: Verdict) -> str:
        verdicts = [outcome.verdict for outcome in self.start.outcomes()]
        count = verdicts.count(worst)
        share = (
            f" for {count} of {len(verdicts)} processes and parts" if count < len(verdicts) else ""
        )
        which = f" in start {self._number} of {len(self.starts)}" if len(self.starts) > 1 else ""
        return f"{_OUTCOMES[worst]}{share}{which}."

    def _brief(self) -> str:
        took = f" in {self.seconds:,.0f} s" if self.seconds else ""
        ending = ", never came up" if self.start.came_up is False else ""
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
        sizes, one_engine = self.start.sizes, self._positive("data_parallel_size") in (None, 1)
        logged = sizes.get("num_blocks") or (one_engine and sizes.get("blocks_of_all_engines"))
        return logged or self._positive("num_gpu_blocks_override")

    @property
    def _logged_block_size(self) -> int | None:
        tokens, blocks = self.start.sizes.get("tokens"), self._logged_blocks
        derived = tokens // blocks if tokens and blocks and tokens % blocks == 0 else None
        stated = self.start.sizes.get("block_size") or self._positive("block_size")
        return stated or min(self.start.group_sizes, default=derived)

    @property
    def _default_block_size(self) -> int | None:
        """The release's default on CUDA. It is unknown between 0.20 and 0.35."""
        release = self.start.release
        is_sized = self.start.sizes.keys() & _POOL_SIZES
        if release is None or not is_sized or self.settings.get("device_config") == "cpu":
            return None
        return 16 if release <= (0, 20) else 64 if release >= (0, 35) else None


def share_a_cost(found: list[Finding]) -> bool:
    """Tell whether two changes to the key are blamed for the same compiles."""
    changes = [one for one in found if one.cause in causes.KEY_CHANGES]
    return sum(len(one.where) for one in changes) > len({at for one in changes for at in one.where})


def _by_process(attributions: list[causes.StartupAttribution], label: str = "") -> list[Finding]:
    return [one.with_cost(lambda outcome: label + outcome.compile.process) for one in attributions]
