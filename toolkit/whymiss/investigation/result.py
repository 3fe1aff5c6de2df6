"""wm.investigate: a folder of evidence as one report."""

import inspect
import os
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from whymiss import files, prose, provenance, saved
from whymiss.deployments.startup import sentences
from whymiss.errors import DamagedInputWarning, WhymissError, check_choice
from whymiss.findings import Cause, Finding, Note, NoteKind, describe_cost
from whymiss.investigation import comparing, dossier, reading, timeline
from whymiss.investigation.dossier import Dossier
from whymiss.investigation.inventory import Inventory
from whymiss.investigation.serving import Serving
from whymiss.investigation.starting import Starting
from whymiss.prefix.results.replay import Replay
from whymiss.prefix.results.replaying import replay
from whymiss.quotes import joined, say
from whymiss.report import Chapter, Report
from whymiss.results import Comparison, Result

START_UP, SERVING = "Start-up", "Serving"

_REPLAY_OPTIONS = list(inspect.signature(replay).parameters)[1:]
_MOST_PRINTED = 20


@provenance.tracked
def investigate(
    paths: files.PathLike | Iterable[files.PathLike], *more: files.PathLike, **options: Any
) -> "Investigation":
    """Read all the evidence in some folders, archives and files, and join it into one report.

    Args:
        paths: A folder, a tar or zip archive, a file, or a list of those.
        more: Further paths.
        options: For any request logs, the options of `replay`, such as `tokenizer`.
    """
    given = _as_paths(paths, more)
    for name in options:
        check_choice("An option of investigate", name, _REPLAY_OPTIONS)
    stated = {name: value for name, value in options.items() if value is not None}
    try:
        private = tempfile.TemporaryDirectory(prefix="whymiss-")
    except OSError as error:
        raise WhymissError(f"No temporary folder can be made: {error.strerror}.") from None
    with private:
        found = reading.dossier_of(Inventory(given, Path(private.name)), stated)
    if not found.exhibits:
        raise _nothing_to_read(given, found)
    result = Investigation(found)
    for note in result._notes():
        if note.kind == NoteKind.DAMAGE:
            warnings.warn(str(note.text), DamagedInputWarning, stacklevel=3)
    return result


def _as_paths(paths: object, more: tuple[object, ...]) -> list[files.PathLike]:
    is_several = isinstance(paths, Iterable) and not isinstance(paths, str | bytes | Mapping)
    given: list[Any] = [*(paths if is_several else [paths]), *more]  # type: ignore[misc]
    for path in given or [given]:
        if not isinstance(path, str | os.PathLike) or path == "":
            what = f"a {path._noun}" if isinstance(path, Result) else prose.shorten(repr(path), 40)
            raise WhymissError(f"investigate takes a folder, an archive or paths, not {what}.")
    if list(map(str, given)).count("-") > 1:
        raise WhymissError("Only one path can be standard input.")
    return given


def _nothing_to_read(given: list[files.PathLike], found: Dossier) -> WhymissError:
    names = prose.listing("the pasted text" if "\n" in str(path) else path for path in given)
    # What a reader refused is more likely what was meant than what none recognised.
    skipped = sorted(found.skipped, key=lambda one: not one.may_quote)
    reasons = [f"{one.file}: {one.why}" for one in skipped[:3]] or ["There is no file."]
    more = [f"And {prose.count(len(skipped) - 3, 'more file')}."] if skipped[3:] else []
    return WhymissError(" ".join([f"Nothing in {names} can be investigated.", *reasons, *more]))


class Investigation(Result):
    """What a server's files say between them, about its starts and about its prefix cache."""

    _noun = "investigation"

    def __init__(self, found: Dossier) -> None:
        self._dossier = found
        starts = timeline.of(found)
        self._starting, self._serving = Starting(found, starts), Serving(found, starts)

    @cached_property
    def files(self) -> pd.DataFrame:
        """A row for each file and what it was read as. One that was `skipped` has the reason."""
        read = [(name, str(one.kind), None) for one in self._dossier.exhibits for name in one.files]
        skipped = [(one.file, None, one.why) for one in self._dossier.skipped]
        return pd.DataFrame([*read, *skipped], columns=["file", "kind", "skipped"], dtype=object)

    @cached_property
    def starts(self) -> pd.DataFrame:
        """A row a start, oldest first, with its cache entry and the start it was compared with."""
        return self._starting.table()

    @property
    def replay(self) -> Replay | None:
        """The replay of the requests, or of the longest log if there are several."""
        longest = self._serving.longest_replay
        return longest.result if longest else None

    @property
    def _findings(self) -> list[Finding]:
        return [*self._starting.findings, *self._serving.findings]

    def _notes(self) -> list[Note]:
        notes = [*self._dossier.notes, *self._starting.notes(), *self._serving.notes()]
        return list(dict.fromkeys(notes))

    @cached_property
    def _chapters(self) -> list[Chapter]:
        sides: dict[str, Starting | Serving] = {START_UP: self._starting, SERVING: self._serving}
        chapters = (
            Chapter(title, list(side.paragraphs()), side.findings) for title, side in sides.items()
        )
        return [chapter for chapter in chapters if chapter.paragraphs or chapter.findings]

    def _report(self) -> Report:
        return replace(super()._report(), findings=(), chapters=self._chapters)

    def _headline(self) -> str:
        read = len({name for one in self._dossier.exhibits for name in one.files})
        skipped = len(self._dossier.skipped)
        scope = f"Read {prose.count(read, 'item')}" + (f" and skipped {skipped:,}" * bool(skipped))
        return joined(" ", [*self._on_starting(), *self._on_serving(), f"{scope}."])

    def _on_starting(self) -> Iterator[str]:
        starts, findings = self._starting.starts, self._starting.findings
        if died := [one.name for one in starts if one.start.came_up is False]:
            which = "The start" if len(died) == 1 else "The starts"
            yield f"{which} in {prose.listing(died, 3)} never came up."
        if slowest := max(starts, key=lambda one: one.start.seconds or 0, default=None):
            name = f"The slowest start, {slowest.name}," if starts[1:] else "The start"
            yield from sentences.in_brief(slowest.start, name, slowest.at)
        if findings:
            yield _costliest("compile-cache", findings[0])
        elif any(one.start.compiles for one in starts):
            yield "No compile-cache miss needs explaining."

    def _on_serving(self) -> Iterator[str]:
        if len(rates := self._serving.rates_of_processes()) > 1:
            low, high = (f"{share:.1%} in {name}" for share, name in (rates[0], rates[-1]))
            yield f"The prefix cache's hit rate ranges from {low} to {high}."
        elif rate := self._serving.hit_rate():
            yield f"The prefix cache's hit rate is {rate[0]:.1%}, by {rate[1]}."
        if off := self._serving.caching_off:
            yield f"Prefix caching is off in {prose.listing(off[0].where, 3)}."
        elif fault := self._serving.costliest_fault:
            yield _costliest("prefix-cache", fault)

    def _printed(self) -> str:
        parts = []
        if len(self.starts) > 1:
            table = self.starts.drop(columns="compared_with").fillna("-")
            shown = table.to_string(
                index=False, max_rows=_MOST_PRINTED, float_format="{:.0f}".format
            )
            parts.append(f"Starts\n------\n\n{shown}")
        read = [f"{prose.listing(one.files, 4)}: {one.kind}" for one in self._dossier.exhibits]
        skipped = [f"{one.file}: skipped: {one.why}" for one in self._dossier.skipped]
        lines = [*_first_few(read, "read"), *_first_few(skipped, "skipped")]
        return "\n\n".join([*parts, "\n".join(["Files\n-----\n", *lines])])

    def _tables(self) -> Mapping[str, pd.DataFrame]:
        rows = [(one.title, "\n".join(one.paragraphs), len(one.findings)) for one in self._chapters]
        parts = pd.DataFrame(rows, columns=["part", "summary", "findings"])
        return {"parts": parts, "starts": self.starts, "files": self.files}

    def _diff(self, after: Self) -> Comparison:
        before_sides, after_sides = ((one._starting, one._serving) for one in (self, after))
        return Comparison((self, after), *comparing.between(before_sides, after_sides))

    def _evidence(self) -> saved.Evidence:
        return self._dossier.evidence()


def _costliest(cache: str, finding: Finding) -> str:
    name = say("[{}] {}", finding.cause, finding.subject)
    cost = f" ({describe_cost(finding)})" if finding.cost else ""
    if finding.cause == Cause.UNKNOWN:
        return say("The evidence leaves a {} question open: {}{}.", cache, name, cost)
    opening = f"The costliest {cache} miss" if finding.cost else f"The first {cache} finding"
    return say("{} is {}{}.", opening, name, cost)


def _first_few(lines: list[str], what: str) -> list[str]:
    rest = len(lines) - _MOST_PRINTED
    return lines[:_MOST_PRINTED] + [f"And {rest:,} more {what}. --json lists them."] * (rest > 0)


def reopen(data: object, source: files.Source) -> Investigation:
    return Investigation(dossier.restored(data, source))
