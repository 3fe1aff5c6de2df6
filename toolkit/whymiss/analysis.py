"""`Analysis`: what whymiss works out from an input. A `Result` is its public face."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Self, TypeVar

from whymiss import files, saved
from whymiss.errors import WhymissError
from whymiss.findings import Finding, Note, NoteKind, ranked
from whymiss.report import Report

if TYPE_CHECKING:
    from pandas import DataFrame

Data = TypeVar("Data")


class Analysis(ABC):
    """The findings, notes and tables of one input. Its text may be sensitive, or a credential."""

    kind: ClassVar[str]
    """Identifies the class. Where it can be saved this is in users' files, so it never changes."""
    noun: ClassVar[str]
    """What a sentence calls it, such as "start-up log"."""
    also_compares_with: ClassVar[tuple[type["Analysis"], ...]] = ()
    """The other kinds that `diff` and `diff_from` take."""
    origin: str = ""
    """The files that it came from, for a report to name. Whoever opens them sets it."""

    @abstractmethod
    def headline(self) -> str:
        """Sum it up in a sentence or two."""

    def answer(self) -> str:
        """Say how much is avoidable and what to do, where the headline does not."""
        return ""

    def unavoidable_causes(self) -> list[str]:
        """List the causes whose findings come last, because nobody can change them here."""
        return []

    def answered_causes(self) -> list[str]:
        """List the causes whose measured fix the headline or the answer already gives."""
        return []

    @property
    def findings(self) -> list[Finding]:
        return []

    def notes(self) -> list[Note]:
        return []

    def times(self) -> Mapping[str, float]:
        """Return the seconds that a comparison draws, by a label that holds no private text."""
        return {}

    def printed(self) -> str:
        """Return what a terminal shows after the findings."""
        return ""

    def tables(self) -> "Mapping[str, DataFrame]":
        """Return the tables that `--json` prints, by name."""
        return {}

    def report(self) -> Report:
        """Make all of the report but its sections, which come from the feature's page."""
        return Report(
            f"whymiss: {self.noun}",
            self.headline(),
            self.findings,
            self.notes(),
            printed=self.printed,
            tables=self.tables,
            origin=self.origin,
            answer=self.answer(),
            unavoidable_causes=self.unavoidable_causes(),
            answered_causes=self.answered_causes(),
        )

    def to_saved(self) -> saved.SavedResult:
        """Return the plain data from which the class's `from_saved` makes this again."""
        raise WhymissError(f"A {self.noun} cannot be saved alone. Save what it came from.")

    def compares_with(self, other: "Analysis") -> bool:
        return self.kind == other.kind or any(
            isinstance(two, one.also_compares_with) for one, two in ((self, other), (other, self))
        )

    def diff(self, after: Self) -> "ComparisonAnalysis":
        raise WhymissError(f"diff cannot compare one {self.noun} with another.")

    def diff_from(self, before: Any) -> "ComparisonAnalysis":
        raise WhymissError(f"diff cannot compare a {before.noun} with a {self.noun}.")


class DataAnalysis(Analysis, Generic[Data]):
    """An analysis that is made from one piece of plain data, and is saved as that."""

    data_type: type[Data]

    def __init__(self, data: Data) -> None:
        self.data = data

    def to_saved(self) -> saved.SavedResult:
        return saved.SavedResult(self.kind, self.data)

    @classmethod
    def from_saved(cls, data: object, source: files.Source) -> Self:
        return cls(saved.convert(data, cls.data_type, source))


class ComparisonAnalysis(Analysis):
    """What differs between two analyses. It is saved as its two sides."""

    kind = noun = "comparison"

    def __init__(
        self,
        sides: tuple[Analysis, Analysis],
        headline: str,
        findings: Iterable[Finding],
        table: "DataFrame",
        notes: Iterable[Note] = (),
        *,
        answer: str = "",
        shares: Mapping[str, Mapping[str, int]] | None = None,
    ) -> None:
        """`answer` says what changed most. `shares` has each side's tokens by outcome, to draw."""
        self.table, self.shares, self._answer = table, shares or {}, answer
        self.sides = sides
        self._headline = headline
        self._findings = ranked(findings)
        # Damage is taken from the two sides, so any among `notes` would be a repeat.
        damage = [note for side in sides for note in side.notes() if note.kind == NoteKind.DAMAGE]
        self._notes = damage + [note for note in notes if note.kind != NoteKind.DAMAGE]

    def headline(self) -> str:
        return self._headline

    def answer(self) -> str:
        return self._answer

    @property
    def findings(self) -> list[Finding]:
        return self._findings

    def notes(self) -> list[Note]:
        return self._notes

    def tables(self) -> "Mapping[str, DataFrame]":
        return {"table": self.table}

    def to_saved(self) -> saved.SavedResult:
        before, after = (side.to_saved() for side in self.sides)
        holds_prompts = before.holds_prompts or after.holds_prompts
        return saved.SavedResult(ComparisonAnalysis.kind, saved.Pair(before, after), holds_prompts)


def compare(before: Analysis, after: Analysis) -> ComparisonAnalysis:
    if not before.compares_with(after):
        raise WhymissError(f"diff needs two of a kind, not a {before.noun} and a {after.noun}.")
    if isinstance(before, after.also_compares_with):
        return after.diff_from(before)
    return before.diff(after)
