"""Hold and save the results that an investigation read, and the files that it skipped."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar, cast

import msgspec

from whymiss import files, loading, saved
from whymiss.analysis import Analysis
from whymiss.errors import WhymissError
from whymiss.findings import Finding, Note
from whymiss.sensitive import Sensitive

Loaded = TypeVar("Loaded", bound=Analysis, covariant=True)
Wanted = TypeVar("Wanted", bound=Analysis)


class NamedPath(NamedTuple):
    """Pairs a file or folder with the name that the report gives it."""

    name: str
    """What the report calls it."""
    path: Path

    def opened(self) -> AbstractContextManager[files.Source]:
        return files.opened(self.path, warn=False, name=self.name)

    def child(self, name: str) -> "NamedPath":
        return NamedPath(f"{self.name}/{name}" if self.name else name, self.path / name)


def open_each(items: Sequence[NamedPath]) -> Iterator[files.Source]:
    for item in items:
        with item.opened() as source:
            yield source


class Skipped(NamedTuple):
    file: str
    why: str
    may_quote: bool = False
    """Whether the reason is a reader's error, which may hold some of the file's text."""

    @classmethod
    def for_error(cls, file: str, error: WhymissError) -> "Skipped":
        if error.file == file:
            line = "" if error.line is None else f"line {error.line}: "
            error = WhymissError(line + error.reason)
        return cls(file, str(error), may_quote=True)

    @property
    def reason(self) -> str:
        return Sensitive(self.why, "it could not be read") if self.may_quote else self.why


@dataclass(eq=False, frozen=True)
class LoadedFile(Generic[Loaded]):
    """Holds the result of one file, or of a group read as one, and where its parts came from."""

    kind: str
    files: list[str]
    result: Loaded
    places: dict[str, str] = field(default_factory=dict)
    """The file and line of each request, compile or factor, by the name that findings use."""
    is_saved: bool = False
    """Whether the file is a saved result, whose line numbers are another file's."""

    @property
    def name(self) -> str:
        return self.files[0]

    def at(self, line: int | None) -> str:
        return self.name if self.is_saved else place(self.name, line)

    def with_locations(self, finding: Finding) -> Finding:
        """Replace the ids in a finding's `where` with files and lines."""
        places = dict.fromkeys(self.places.get(name, self.name) for name in finding.where)
        return replace(finding, where=tuple(places) or (self.name,))


@dataclass
class LoadedFiles:
    results: list[LoadedFile[Analysis]] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def with_type(self, kind: type[Wanted]) -> list[LoadedFile[Wanted]]:
        found = [one for one in self.results if isinstance(one.result, kind)]
        return cast("list[LoadedFile[Wanted]]", found)

    def to_saved(self) -> saved.SavedResult:
        parts = [
            _SavedFile(one.kind, one.files, one.result.to_saved(), one.places, one.is_saved)
            for one in self.results
        ]
        holds_prompts = any(part.evidence.holds_prompts for part in parts)
        data = _SavedInvestigation(parts, self.skipped, self.notes)
        return saved.SavedResult("investigation", data, holds_prompts)


class _SavedFile(msgspec.Struct):
    kind: str
    files: list[str]
    evidence: saved.SavedResult
    places: dict[str, str] = {}
    is_saved: bool = False


class _SavedInvestigation(msgspec.Struct):
    """Defines the saved format: add fields, never rename one."""

    exhibits: list[_SavedFile]
    skipped: list[Skipped] = []
    notes: list[Note] = []


def restore(data: object, source: files.Source) -> LoadedFiles:
    stored = saved.convert(data, _SavedInvestigation, source)
    results = [
        LoadedFile(
            one.kind, one.files, loading.reopen(one.evidence, source), one.places, one.is_saved
        )
        for one in stored.exhibits
    ]
    return LoadedFiles(results, stored.skipped, stored.notes)


def place(file: str, line: int | None) -> str:
    return f"{file}:{line}" if line else file
