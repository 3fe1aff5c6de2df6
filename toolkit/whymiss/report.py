"""`Report`: what a result has to say, as plain data that any renderer can draw.

Nothing is drawn until it has passed through `sanitized`, which hides credentials and, if asked,
redacts. Text from the input is a `Sensitive`, and the sections that exist to hold such text make it
one, so a view cannot forget to.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import msgspec

from whymiss import credentials
from whymiss.findings import Finding, Note, NoteKind
from whymiss.sensitive import Sensitive

if TYPE_CHECKING:
    from pandas import DataFrame

Part = TypeVar("Part")

_EXPLORER_LEFT_OUT = "The explorer shows source code, so a redacted report leaves it out."


@dataclass(frozen=True)
class Section:
    """Any part of a report's body."""


Sections = Sequence[Section | None]
"""None is skipped, so that a section can depend on a condition."""


@dataclass(frozen=True)
class SensitiveText(Section):
    """A section whose text comes from the input."""

    text: str

    def __post_init__(self) -> None:
        if not isinstance(self.text, Sensitive):
            object.__setattr__(self, "text", Sensitive(self.text))


@dataclass(frozen=True)
class Heading(Section):
    text: str


@dataclass(frozen=True)
class Remark(Section):
    text: str
    tone: Literal["note", "empty", "error"] = "note"


@dataclass(frozen=True)
class Chip(Section):
    """A word with its colour beside it, so that the colour is never the only signal."""

    text: str
    colour: str = "inherit"
    sign: str = "■"


@dataclass(frozen=True)
class Name(Section):
    """The name of a field, a setting or a key, in a fixed-width font."""

    text: str


@dataclass(frozen=True)
class Value(SensitiveText):
    """A value from the input, in a fixed-width font."""

    is_marked: bool = False


@dataclass(frozen=True)
class Code(SensitiveText):
    language: str | None = None
    """A name that Pygments knows."""


@dataclass(frozen=True)
class Excerpt(SensitiveText):
    """A stretch of a prompt. One with a colour is marked, and a bold one is what went wrong."""

    tooltip: str = ""
    colour: str | None = None
    is_bold: bool = False


@dataclass(frozen=True)
class Pointer(Section):
    """A mark between two excerpts."""

    tooltip: str


@dataclass(frozen=True)
class Table(Section):
    header: Sequence[str]
    rows: Sequence[Sequence[Section | str]]
    rows_left_out: int = 0
    page: "Callable[[int, str, int | None, bool], Table] | None" = None
    """Other rows, for a view that can turn pages. It takes the first row, the text that rows must
    hold, the column to sort by, and whether to put the largest first."""


@dataclass(frozen=True)
class Share(Section):
    name: str
    amount: int
    colour: str
    cause: str | None = None
    """That of the findings that it leads to."""


@dataclass(frozen=True)
class SplitBar(Section):
    """A bar that splits some tokens into shares."""

    title: str
    shares: Sequence[Share]

    @property
    def total(self) -> int:
        return sum(share.amount for share in self.shares)


@dataclass(frozen=True)
class Picture(Section):
    """A chart, drawn on demand. Its labels are names and numbers, never Sensitive strings."""

    draw: Callable[[], Any]
    description: str


@dataclass(frozen=True)
class Subset(Section):
    """Some of a log's requests, which its tree can show alone."""

    kind: str
    """`finding`, `cause`, `adapter` or `span`."""
    label: str
    requests: Any
    """An array of their indexes, with those to show first at its start."""
    prompt_tokens: int = 0
    hit_rate: float = 0
    lora: Sequence[str] | None = None
    """An adapter's name and path."""


@dataclass(frozen=True)
class Tree(Section):
    """A tree of blocks. A block goes by its branch and its position."""

    outline: Any
    """Its branches and steps, which hold no text but names."""
    description: str
    text: Callable[[int, int], str]
    facts: Callable[[int, int, int | None], Mapping[str, str]]
    """A block as it was after a request, or for None at the end."""
    explain: Callable[[int, str], Sections] | None = None
    """What to show for the selected request, given a phrase that must not be cut from it."""
    examples: Sequence[int] = ()
    """The requests to explain where none can be selected."""
    subsets: Sequence[Subset] = ()
    search: Callable[[str], Any] | None = None
    """Gives an array with a row for each request found: its index, and a token or -1."""


@dataclass(frozen=True)
class CompileExplorer(Section):
    """Source beside what it was compiled to. `render.explorer.data` has the types of its data."""

    index: object
    fetch: Callable[[str], object]
    """Makes the data that a key such as "page/0" names."""
    exported: Sequence[str]
    """The keys for a saved report to hold, as far as it has room. The first is shown first."""
    still: Callable[[], Sections]
    """What stands in its place where no script runs."""
    most_characters: int
    """The room that a saved report has for its data."""


@dataclass(frozen=True)
class Sliders(Section):
    """Sliders that move among measured points. A page without a kernel leaves them out."""

    stops: Mapping[str, Sequence[str]]
    """By each slider's name, the labels of its positions."""
    points: Sequence[Sequence[int]]
    """Each point's position on each slider."""
    readings: Sequence[str]
    """What was measured at each point."""
    first: int = 0


@dataclass(frozen=True)
class Group(Section):
    """Sections that the stylesheet lays out together, under the class `wm-LAYOUT`."""

    layout: str
    parts: Sections


@dataclass(frozen=True)
class Fold(Section):
    title: str
    parts: Sections


@dataclass(frozen=True)
class Choice(Section):
    """Sections that are worked out only when the reader picks their title."""

    control: Literal["tabs", "list", "panels", "button"]
    options: Sequence[tuple[str, Callable[[], Sections]]]
    label: str = ""
    exported: int | None = None
    """How many of them a saved report holds. None is all."""
    takes_long: bool = False
    """Whether to work one out in the background, where it can be cancelled."""


@dataclass(frozen=True)
class Chapter(Section):
    """One subject of a report that has several, with the findings about it."""

    title: str
    paragraphs: Sequence[str] = ()
    findings: Sequence[Finding] = ()


@dataclass(frozen=True)
class Report:
    title: str
    headline: str
    findings: Sequence[Finding] = ()
    notes: Sequence[Note] = ()
    chapters: Sequence[Chapter] = dataclasses.field(default=(), kw_only=True)
    """They hold findings in the report's place. A page sets them among its sections."""
    sections: Callable[[], Sections] = lambda: ()
    """The body, for a page or a notebook."""
    printed: Callable[[], str] = lambda: ""
    """The body, for a terminal."""
    tables: "Callable[[], Mapping[str, DataFrame]]" = dict
    """The body, for JSON."""
    is_redacted: bool = False
    lead: Callable[[], Sections] = lambda: ()
    """What stands between the headline and the findings."""
    picture: Callable[[], Sections] = lambda: ()
    """What stands between the first finding and the others."""
    origin: str = ""
    """The names of the files that it is about."""
    answer: str = ""
    """How much is avoidable, and the best measured fix."""
    unavoidable_causes: Sequence[str] = ()
    """Causes that nobody can change here, besides those of `expected` findings."""
    answered_causes: Sequence[str] = ()
    """Causes whose fix the opening has measured, so that their advice can stay folded."""

    @property
    def actionable(self) -> list[Finding]:
        return [found for found in self.findings if not self._is_unavoidable(found)]

    @property
    def unavoidable(self) -> list[Finding]:
        return list(filter(self._is_unavoidable, self.findings))

    def answers(self, found: Finding) -> bool:
        return found.cause in self.answered_causes

    def _is_unavoidable(self, found: Finding) -> bool:
        return found.expected or found.cause in self.unavoidable_causes

    @property
    def warnings(self) -> list[str]:
        return [note.text for note in self.notes if note.kind == NoteKind.DAMAGE]

    @property
    def remarks(self) -> list[str]:
        return [note.text for note in self.notes if note.kind != NoteKind.DAMAGE]


def sanitized(part: Part, *, redact: bool = False) -> Part:
    """Mask the credentials in a report or any part of one. `redact` drops all sensitive text."""
    shown: Part = _shown(part, redact)
    return shown


def _shown(part: Any, redact: bool) -> Any:
    match part:
        case str():
            return _text(part, redact)
        case Finding():
            return _finding(part, redact)
        case Report() if redact:
            return _fields(
                dataclasses.replace(part, printed=lambda: "", tables=dict, is_redacted=True),
                True,
            )
        case CompileExplorer():
            return Remark(_EXPLORER_LEFT_OUT) if redact else _explorer(part)
        case Report() | Section():
            return _fields(part, redact)
        case Note():
            return Note(_shown(part.text, redact), part.kind)
        case Mapping():
            return {_shown(key, redact): _shown(item, redact) for key, item in part.items()}
        case list() | tuple():
            return [_shown(item, redact) for item in part]
        case FunctionType() | MethodType() | partial():
            return lambda *arguments: _shown(part(*arguments), redact)
    return part


def _explorer(part: CompileExplorer) -> CompileExplorer:
    """Mask a whole page at once, which is many times quicker than row by row."""

    def masked(data: object) -> object:
        plain = msgspec.to_builtins(data)
        return credentials.Secrets().masked(plain, credentials.hide, by_name=False)

    return dataclasses.replace(
        part,
        index=masked(part.index),
        fetch=lambda key: masked(part.fetch(key)),
        still=_shown(part.still, redact=False),
    )


def _text(text: str, redact: bool) -> str:
    if isinstance(text, Sensitive):
        text = text.redacted if redact else str(text)
    return str(credentials.hidden(text))


def _fields(part: Any, redact: bool) -> Any:
    # A copy, because a constructor would make each text a Sensitive string again.
    shown = copy.copy(part)
    for field in dataclasses.fields(part):
        object.__setattr__(shown, field.name, _shown(getattr(part, field.name), redact))
    return shown


def _finding(found: Finding, redact: bool) -> Finding:
    if redact:
        found = dataclasses.replace(found, before=None, after=None, evidence={})
    before, after = (
        credentials.hidden(str(value) if isinstance(value, Sensitive) else value)
        for value in (found.before, found.after)
    )
    return dataclasses.replace(
        found,
        subject=_shown(found.subject, redact),
        summary=_shown(found.summary, redact),
        advice=_shown(found.advice, redact),
        before=before,
        after=after,
        evidence=_shown(dict(found.evidence), redact),
    )
