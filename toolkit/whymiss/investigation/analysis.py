"""Build the report of `investigate` from its start-up and serving parts, and compare two."""

import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Self

import pandas as pd

from whymiss import files, prose, saved
from whymiss.analysis import Analysis, ComparisonAnalysis
from whymiss.deployments.startup import causes, sentences
from whymiss.errors import DamagedInputWarning, WhymissError
from whymiss.files import Source
from whymiss.findings import Cause, Finding, Note, NoteKind, describe_cost
from whymiss.investigation import reading, timeline
from whymiss.investigation.inventory import Inventory
from whymiss.investigation.loaded import LoadedFiles, restore
from whymiss.investigation.serving import ServingAnalysis
from whymiss.investigation.startup import StartupAnalysis
from whymiss.keys import key_findings
from whymiss.prefix.analysis.replay import ReplayAnalysis
from whymiss.prefix.options import ReplayOptions
from whymiss.report import Chapter, Report
from whymiss.sensitive import fill, joined

START_UP, SERVING = "Start-up", "Serving"

_MOST_PRINTED = 20
Sides = tuple[StartupAnalysis, ServingAnalysis]


def investigate(given: Sequence[files.PathLike], options: ReplayOptions) -> "InvestigationAnalysis":
    """Read all that the paths hold. `options` are for any request logs."""
    if list(map(str, given)).count("-") > 1:
        raise WhymissError("Only one path can be standard input.")
    try:
        private = tempfile.TemporaryDirectory(prefix="whymiss-")
    except OSError as error:
        raise WhymissError(f"No temporary folder can be made: {error.strerror}.") from None
    with private:
        found = reading.read_all(Inventory(given, Path(private.name)), options)
    if not found.results:
        raise _nothing_to_read(given, found)
    analysis = InvestigationAnalysis(found)
    for note in analysis.notes():
        if note.kind == NoteKind.DAMAGE:
            warnings.warn(str(note.text), DamagedInputWarning, stacklevel=5)
    return analysis


def _nothing_to_read(given: Sequence[files.PathLike], found: LoadedFiles) -> WhymissError:
    names = prose.listing("the pasted text" if "\n" in str(path) else path for path in given)
    # What a reader refused is more likely what was meant than what none recognised.
    skipped = sorted(found.skipped, key=lambda one: not one.may_quote)
    reasons = [f"{one.file}: {one.why}" for one in skipped[:3]] or ["There is no file."]
    more = [f"And {prose.count(len(skipped) - 3, 'more file')}."] if skipped[3:] else []
    return WhymissError.at(
        names, None, " ".join(["nothing here can be investigated.", *reasons, *more])
    )


class InvestigationAnalysis(Analysis):
    """Reports what a server's files show about its starts and its prefix cache."""

    kind = noun = "investigation"

    def __init__(self, found: LoadedFiles) -> None:
        self.loaded = found
        starts = timeline.dated_starts(found)
        self.startup, self.serving = StartupAnalysis(found, starts), ServingAnalysis(found, starts)

    @cached_property
    def files(self) -> pd.DataFrame:
        read = [(name, str(one.kind), None) for one in self.loaded.results for name in one.files]
        skipped = [(one.file, None, one.why) for one in self.loaded.skipped]
        return pd.DataFrame([*read, *skipped], columns=["file", "kind", "skipped"], dtype=object)

    @cached_property
    def starts(self) -> pd.DataFrame:
        return self.startup.table()

    @property
    def replay(self) -> ReplayAnalysis | None:
        longest = self.serving.longest_replay
        return longest.result if longest else None

    @property
    def findings(self) -> list[Finding]:
        return [*self.startup.findings, *self.serving.findings]

    def notes(self) -> list[Note]:
        notes = [*self.loaded.notes, *self.startup.notes(), *self.serving.notes()]
        return list(dict.fromkeys(notes))

    @cached_property
    def chapters(self) -> list[Chapter]:
        sides: dict[str, StartupAnalysis | ServingAnalysis] = {
            START_UP: self.startup,
            SERVING: self.serving,
        }
        chapters = (
            Chapter(title, list(side.paragraphs()), side.findings) for title, side in sides.items()
        )
        return [chapter for chapter in chapters if chapter.paragraphs or chapter.findings]

    def report(self) -> Report:
        return replace(super().report(), findings=(), chapters=self.chapters)

    def headline(self) -> str:
        read = len({name for one in self.loaded.results for name in one.files})
        skipped = len(self.loaded.skipped)
        scope = f"Read {prose.count(read, 'item')}" + (f" and skipped {skipped:,}" * bool(skipped))
        return joined(" ", [*self._startup_headline(), *self._serving_headline(), f"{scope}."])

    def _startup_headline(self) -> Iterator[str]:
        starts, findings = self.startup.starts, self.startup.findings
        if died := [one.name for one in starts if one.start.came_up is False]:
            which = "The start" if len(died) == 1 else "The starts"
            yield f"{which} in {prose.listing(died, 3)} never came up."
        if slowest := max(starts, key=lambda one: one.start.seconds or 0, default=None):
            name = f"The slowest start, {slowest.name}," if starts[1:] else "The start"
            yield from sentences.describe_duration(slowest.start, name, slowest.at)
        if findings:
            yield _costliest("compile-cache", findings[0])
        elif any(one.start.compiles for one in starts):
            yield "No compile-cache miss needs explaining."

    def _serving_headline(self) -> Iterator[str]:
        if len(rates := self.serving.rates_of_processes()) > 1:
            low, high = (f"{share:.1%} in {name}" for share, name in (rates[0], rates[-1]))
            yield f"The prefix cache's hit rate ranges from {low} to {high}."
        elif rate := self.serving.hit_rate():
            yield f"The prefix cache's hit rate is {rate[0]:.1%}, by {rate[1]}."
        if off := self.serving.caching_off:
            yield f"Prefix caching is off in {prose.listing(off[0].where, 3)}."
        elif fault := self.serving.costliest_fault:
            yield _costliest("prefix-cache", fault)

    def printed(self) -> str:
        parts = []
        if len(self.starts) > 1:
            table = self.starts.drop(columns="compared_with").fillna("-")
            shown = table.to_string(
                index=False, max_rows=_MOST_PRINTED, float_format="{:.0f}".format
            )
            parts.append(f"Starts\n------\n\n{shown}")
        read = [f"{prose.listing(one.files, 4)}: {one.kind}" for one in self.loaded.results]
        skipped = [f"{one.file}: skipped: {one.why}" for one in self.loaded.skipped]
        lines = [*_first_few(read, "read"), *_first_few(skipped, "skipped")]
        return "\n\n".join([*parts, "\n".join(["Files\n-----\n", *lines])])

    def tables(self) -> Mapping[str, pd.DataFrame]:
        rows = [(one.title, "\n".join(one.paragraphs), len(one.findings)) for one in self.chapters]
        parts = pd.DataFrame(rows, columns=["part", "summary", "findings"])
        return {"parts": parts, "starts": self.starts, "files": self.files}

    def diff(self, after: Self) -> ComparisonAnalysis:
        before_sides, after_sides = ((one.startup, one.serving) for one in (self, after))
        return ComparisonAnalysis((self, after), *_compare(before_sides, after_sides))

    def to_saved(self) -> saved.SavedResult:
        return self.loaded.to_saved()

    @classmethod
    def from_saved(cls, data: object, source: Source) -> Self:
        return cls(restore(data, source))


def _costliest(cache: str, finding: Finding) -> str:
    name = fill("[{}] {}", finding.cause, finding.subject)
    cost = f" ({describe_cost(finding)})" if finding.cost else ""
    if finding.cause == Cause.UNKNOWN:
        return fill("The evidence leaves a {} question open: {}{}.", cache, name, cost)
    opening = f"The costliest {cache} miss" if finding.cost else f"The first {cache} finding"
    return fill("{} is {}{}.", opening, name, cost)


def _first_few(lines: list[str], what: str) -> list[str]:
    rest = len(lines) - _MOST_PRINTED
    return lines[:_MOST_PRINTED] + [f"And {rest:,} more {what}. --json lists them."] * (rest > 0)


def _compare(before: Sides, after: Sides) -> tuple[str, list[Finding], pd.DataFrame]:
    """Compare the last starts and the hit rates. Return a headline, findings and a table."""
    said, found, rows = [], list[Finding](), list[tuple[str, float | None, float | None]]()
    if before[0].starts and after[0].starts:
        old, new = before[0].starts[-1], after[0].starts[-1]
        if timeline.are_one_start(old, new):
            said.append(f"Both end with the same start, {new.name}.")
        else:
            said.append(old.as_own_log.diff(new.as_own_log).headline())
            found += _last_start_findings(before[0], after[0])
        rows.append(("seconds to start", old.start.seconds, new.start.seconds))
    if (old_rate := before[1].hit_rate()) and (new_rate := after[1].hit_rate()):
        said.append(
            f"The prefix cache's hit rate went from {old_rate[0]:.1%}, by {old_rate[1]}, to "
            f"{new_rate[0]:.1%}, by {new_rate[1]}."
        )
        rows.append(("hit rate", old_rate[0], new_rate[0]))
    if not before[1].caching_off:
        found += after[1].caching_off
    if (first := before[1].longest_replay) and (second := after[1].longest_replay):
        found += map(second.with_locations, first.result.diff(second.result).findings)
    if not said:
        raise WhymissError("diff needs a start, or a hit rate, in both investigations.")
    return joined(" ", said), found, pd.DataFrame(rows, columns=["kind", "before", "after"])


def _last_start_findings(before: StartupAnalysis, after: StartupAnalysis) -> Iterator[Finding]:
    old, new = before.starts[-1], after.starts[-1]
    known = before.factors | after.factors
    old_factors, new_factors = (
        known.get(key or "") for key in (before.key_of(old), after.key_of(new))
    )
    recorded = (
        key_findings.compare_keys(old_factors, new_factors) if old_factors and new_factors else []
    )
    return map(new.with_cost, causes.attribute_compiles(new.start, old.start, recorded))
