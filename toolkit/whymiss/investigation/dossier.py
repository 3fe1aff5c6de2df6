"""What an investigation gathered: each result with its files, and the files that gave none."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import msgspec

from whymiss import files, loading, saved
from whymiss.errors import WhymissError
from whymiss.findings import Finding, Note
from whymiss.quotes import Quote

_OPENS_WITH_A_VERB = re.compile(r"(?:is|has|holds|passes|cannot|counts|unpacks|was|nests) ")


class Skipped(NamedTuple):
    file: str
    why: str
    may_quote: bool = False
    """Whether the reason is a reader's error, which may hold some of the file's text."""

    @classmethod
    def for_error(cls, file: str, error: WhymissError) -> "Skipped":
        why = str(error).removeprefix(file).removeprefix(":").removeprefix(",").strip()
        return cls(file, f"it {why}" if _OPENS_WITH_A_VERB.match(why) else why, may_quote=True)

    @property
    def reason(self) -> str:
        return Quote(self.why, "it could not be read") if self.may_quote else self.why


@dataclass(eq=False)
class Exhibit:
    """A result, and where each part of it was read."""

    kind: str
    files: list[str]
    result: Any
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
    exhibits: list[Exhibit] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    def holding(self, kind: type) -> list[Exhibit]:
        return [one for one in self.exhibits if isinstance(one.result, kind)]

    def evidence(self) -> saved.Evidence:
        parts = [
            _SavedExhibit(one.kind, one.files, one.result._evidence(), one.places, one.is_saved)
            for one in self.exhibits
        ]
        holds_prompts = any(part.evidence.holds_prompts for part in parts)
        data = _SavedDossier(parts, self.skipped, self.notes)
        return saved.Evidence("investigation", data, holds_prompts)


class _SavedExhibit(msgspec.Struct):
    kind: str
    files: list[str]
    evidence: saved.Evidence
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
