"""What every result can do: list findings, print, show itself in a cell and export."""

import textwrap
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar, Self

from whymiss import files, prose
from whymiss.errors import WhymissError
from whymiss.findings import Finding, describe_cost, ranked

if TYPE_CHECKING:
    from pandas import DataFrame

_TERMINAL_WIDTH = 100


class Result(ABC):
    """Public members have no underscore. The others serve the views and the command line."""

    _kind: ClassVar[str]
    """What a sentence calls this result, such as "start-up log"."""
    _view: ClassVar[str] = "tables"
    """The module of `whymiss.views` that draws it."""

    @property
    @abstractmethod
    def findings(self) -> list[Finding]:
        """Wrong hits first, then the costliest."""

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the result: assumptions, limits and damaged input."""
        return []

    def to_html(self, path: files.PathLike, *, redact: bool = False) -> Path:
        """Write a report that works offline. `redact` leaves out prompt text and source code."""
        return files.write_atomically(path, _views().report(self, redact=redact).encode())

    @abstractmethod
    def _headline(self) -> str:
        """The result in a sentence or two, quoting no prompt text or source code."""

    def _warnings(self) -> list[str]:
        """The notes that must not be overlooked, because part of the input is missing."""
        return []

    def _remarks(self) -> list[str]:
        """The other notes."""
        warnings = self._warnings()
        return [note for note in self.notes if note not in warnings]

    def _tables(self) -> "Mapping[str, DataFrame]":
        """The tables that `--json` prints, by name."""
        return {}

    def _diff(self, after: Self) -> "Comparison":
        raise WhymissError(f"diff cannot compare one {self._kind} with another.")

    def _drawn(self, name: str, *arguments: Any) -> Any:
        """Call a function of this result's view, for a method such as `plot`."""
        return getattr(_views().view_of(self), name)(self, *arguments)

    def _ipython_display_(self) -> None:
        _views().show(self)

    def __repr__(self) -> str:
        paragraphs = [_wrap(f"Warning: {warning}") for warning in self._warnings()]
        paragraphs.append(_wrap(self._headline()))
        paragraphs += [_describe(finding) for finding in self.findings]
        paragraphs += [_wrap(f"Note: {note}") for note in self._remarks()]
        return "\n\n".join(paragraphs)


class Comparison(Result):
    """What `diff` found between two results of one kind."""

    _kind = "comparison"

    def __init__(
        self,
        headline: str,
        findings: Iterable[Finding],
        table: "DataFrame",
        notes: Iterable[str] = (),
    ) -> None:
        self.table = table
        self._sentence = headline
        self._findings = ranked(findings)
        self._notes = list(notes)
        self._damage: list[str] = []

    @property
    def findings(self) -> list[Finding]:
        return self._findings

    @property
    def notes(self) -> list[str]:
        return self._damage + self._remarks()

    def _warnings(self) -> list[str]:
        return self._damage

    def _remarks(self) -> list[str]:
        return [note for note in self._notes if not any(map(note.endswith, self._damage))]

    def _headline(self) -> str:
        return self._sentence

    def _tables(self) -> "Mapping[str, DataFrame]":
        return {"table": self.table}


def _views() -> ModuleType:
    """The one upward import, put off so that reading a file loads no drawing library."""
    from whymiss import views

    return views


def _describe(finding: Finding) -> str:
    facts = [describe_cost(finding)] if finding.cost else []
    if finding.where:
        facts.append(f"in {prose.listing(finding.where, most=4)}")
    title = f"[{finding.cause}] {finding.subject}" + (f"  ({', '.join(facts)})" if facts else "")
    body = [finding.summary, *([f"Advice: {finding.advice}"] if finding.advice else [])]
    return "\n".join([title, *(_wrap(sentence, indent="    ") for sentence in body)])


def _wrap(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text,
        _TERMINAL_WIDTH,
        initial_indent=indent,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
