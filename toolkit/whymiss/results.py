"""What every result can do: list findings, print, show itself in a cell, export and save."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from whymiss import files, provenance, saved
from whymiss.errors import WhymissError
from whymiss.findings import Finding, Note, NoteKind, ranked
from whymiss.report import Report, for_showing

if TYPE_CHECKING:
    from pandas import DataFrame

_OUR_REPORT = re.compile(r"<!doctype html>\n<html.*?<title>whymiss", re.S)


class Result(provenance.HasSources, ABC):
    """A member with no underscore is public for good. The others are for whymiss's own use.

    `whymiss.views` is imported on first use, so that reading a file loads no drawing library.
    """

    _noun: ClassVar[str]
    """What a sentence calls this result, such as "start-up log"."""
    _also_diffs_with: ClassVar[tuple[str, ...]] = ()
    """The nouns of other kinds that `_diff` and `_diff_from` take."""
    _origin: str = ""
    """The files that it came from, for a report to name. Whoever opens them sets it."""

    @property
    def findings(self) -> list[Finding]:
        """Wrong hits first, then the costliest."""
        return for_showing(self._findings)

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the result: assumptions, limits and damaged input."""
        return for_showing([note.text for note in self._notes()])

    def to_html(self, path: files.PathLike, *, redact: bool = False) -> Path:
        """Write a report that works offline. `redact` leaves out all input but its names."""
        from whymiss import views

        self._check_destination(path)
        report = for_showing(views.whole_report(self), redact=redact)
        return files.write_atomically(path, views.page(report).encode())

    def save(self, path: files.PathLike) -> Path:
        """Write a file that `load` opens without torch. A name ending in .gz is compressed."""
        return self._save(path)

    def _save(self, path: files.PathLike) -> Path:
        evidence = self._evidence()
        self._check_destination(path, evidence.kind)
        return saved.write(path, evidence)

    def _check_destination(self, path: files.PathLike, kind: str = "") -> None:
        """Refuse to write over a source. `kind` is that of the saved result to be written."""
        if not isinstance(path, str | os.PathLike) or not self._was_read_from(path):
            return
        with suppress(WhymissError), files.opened(Path(path), warn=False) as source:
            # A folder's earlier report is only looked at, and a reopened result loses nothing.
            if _OUR_REPORT.match(source.head) or (kind and saved.kind_of(source) == kind):
                return
        cause = f"the {self._noun} was read from this file. Write to another name."
        raise WhymissError.at(path, None, cause)

    def __repr__(self) -> str:
        from whymiss import views

        return views.text(self)

    def _ipython_display_(self) -> None:
        from whymiss import views

        views.show(self)

    def _plot(self, *arguments: Any) -> Any:
        from whymiss import views

        return views.plot(self, *arguments)

    def _diffs_with(self, other: "Result") -> bool:
        return (
            other._noun in (self._noun, *self._also_diffs_with)
            or self._noun in other._also_diffs_with
        )

    def _report(self) -> Report:
        """All of the report but its sections, which `views.pages` adds."""
        return Report(
            f"whymiss: {self._noun}",
            self._headline(),
            self._findings,
            self._notes(),
            printed=self._printed,
            tables=self._tables,
        )

    # Each kind of result overrides those of the rest that apply to it. Its text may hold Quotes.

    @abstractmethod
    def _headline(self) -> str:
        """The result in a sentence or two."""

    @property
    def _findings(self) -> list[Finding]:
        return []

    def _notes(self) -> list[Note]:
        return []

    def _printed(self) -> str:
        """What a terminal shows after the findings."""
        return ""

    def _tables(self) -> "Mapping[str, DataFrame]":
        """The tables that `--json` prints, by name."""
        return {}

    def _evidence(self) -> saved.Evidence:
        """The plain data from which this result can be made again."""
        raise WhymissError(f"A {self._noun} cannot be saved alone. Save what it came from.")

    def _diff(self, after: Self) -> "Comparison":
        raise WhymissError(f"diff cannot compare one {self._noun} with another.")

    def _diff_from(self, before: Any) -> "Comparison":
        raise WhymissError(f"diff cannot compare a {before._noun} with a {self._noun}.")


class Comparison(Result):
    """What `diff` found between two results."""

    _noun = "comparison"

    def __init__(
        self,
        sides: tuple[Result, Result],
        headline: str,
        findings: Iterable[Finding],
        table: "DataFrame",
        notes: Iterable[Note] = (),
    ) -> None:
        """Damage is taken from the two sides, so any among `notes` is left out as a repeat."""
        self.table = table
        self._sides = sides
        self._sentence = headline
        self._ranked = ranked(findings)
        damage = [note for side in sides for note in side._notes() if note.kind == NoteKind.DAMAGE]
        self._all_notes = damage + [note for note in notes if note.kind != NoteKind.DAMAGE]

    def _headline(self) -> str:
        return self._sentence

    @property
    def _findings(self) -> list[Finding]:
        return self._ranked

    def _notes(self) -> list[Note]:
        return self._all_notes

    def _tables(self) -> "Mapping[str, DataFrame]":
        return {"table": self.table}

    def _evidence(self) -> saved.Evidence:
        before, after = (side._evidence() for side in self._sides)
        holds_prompts = before.holds_prompts or after.holds_prompts
        return saved.Evidence("comparison", saved.Pair(before, after), holds_prompts)
