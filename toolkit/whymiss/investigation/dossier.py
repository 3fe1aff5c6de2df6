"""What an investigation gathered: each result with its files, and the files that gave none."""

from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, TypeVar, cast

import msgspec

from whymiss import files, loading, saved
from whymiss.analysis import Analysis
from whymiss.errors import WhymissError
from whymiss.findings import Finding, Note
from whymiss.quotes import Quote

Read = TypeVar("Read", bound=Analysis, covariant=True)
Wanted = TypeVar("Wanted", bound=Analysis)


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
        return Quote(self.why, "it could not be read") if self.may_quote else self.why


@dataclass(eq=False, frozen=True)
class Exhibit(Generic[Read]):
    """A result, and where each part of it was read."""

    kind: str
    files: list[str]
    result: Read
    places: dict[str, str] = field(default_factory=dict)
    """The file and line of each request, compile or factor, by the name that findings use."""
    is_saved: bool = False
    """Whether the file is a saved result, whose line numbers are another file's."""

    @property
    def name(self) -> str:
        return self.files[0]

    def at(self, line: int | None) -> str:
        return self.name if self.is_saved else place(self.name, line)

    def placed(self, finding: Finding) -> Finding:
        """A finding of this result, with files and lines in place of ids."""
        places = dict.fromkeys(self.places.get(name, self.name) for name in finding.where)
        return replace(finding, where=tuple(places) or (self.name,))


@dataclass
class Dossier:
    exhibits: list[Exhibit[Analysis]] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def holding(self, kind: type[Wanted]) -> list[Exhibit[Wanted]]:
        found = [one for one in self.exhibits if isinstance(one.result, kind)]
        return cast("list[Exhibit[Wanted]]", found)

    def evidence(self) -> saved.SavedResult:
        parts = [
            _SavedExhibit(one.kind, one.files, one.result.to_saved(), one.places, one.is_saved)
            for one in self.exhibits
        ]
        holds_prompts = any(part.evidence.holds_prompts for part in parts)
        data = _SavedDossier(parts, self.skipped, self.notes)
        return saved.SavedResult("investigation", data, holds_prompts)


class _SavedExhibit(msgspec.Struct):
    kind: str
    files: list[str]
    evidence: saved.SavedResult
    places: dict[str, str] = {}
    is_saved: bool = False


class _SavedDossier(msgspec.Struct):
    """The saved format: add fields, never rename one."""

    exhibits: list[_SavedExhibit]
    skipped: list[Skipped] = []
    notes: list[Note] = []


def restored(data: object, source: files.Source) -> Dossier:
    stored = saved.convert(data, _SavedDossier, source)
    exhibits = [
        Exhibit(one.kind, one.files, loading.reopen(one.evidence, source), one.places, one.is_saved)
        for one in stored.exhibits
    ]
    return Dossier(exhibits, stored.skipped, stored.notes)


def place(file: str, line: int | None) -> str:
    return f"{file}:{line}" if line else file
