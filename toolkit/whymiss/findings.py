"""Cause, Finding and Note: the vocabulary that every part of whymiss shares."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Any, Literal, NamedTuple, TypeVar

from whymiss import prose

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)

# The labels of the evidence that text output shows.
FAILED_GUARD = "failed guard"
SOURCE_LINE = "source line"


class Cause(StrEnum):
    """Why a cache missed, or hit when it should not have. docs/causes.md explains each."""

    # torch.compile's caches
    FIRST_COMPILE = auto()
    SHAPE = auto()
    STRIDE = auto()
    DTYPE = auto()
    DEVICE = auto()
    VALUE = auto()
    GLOBAL_STATE = auto()
    SETTING = auto()
    VERSION = auto()
    GRAPH = auto()
    GUARD_MISS = auto()
    ABSENT = auto()
    UNCACHED = auto()
    LOAD_FAILURE = auto()
    COMPILE_ERROR = auto()
    GRAPH_BREAK = auto()
    RECOMPILE_LIMIT = auto()
    NEEDLESS_KEY = auto()
    EAGER = auto()

    # The prefix cache
    EVICTED = auto()
    RESET = auto()
    OTHER_REPLICA = auto()
    ADAPTER = auto()
    SALT = auto()
    MEDIA = auto()
    BLOCK_BOUNDARY = auto()
    VOLATILE_TEXT = auto()
    REORDERED = auto()
    HISTORY_REWRITTEN = auto()
    RETOKENIZED = auto()
    EDITED = auto()
    NEW = auto()
    REJECTED = auto()
    EXPIRED = auto()
    CONCURRENT = auto()
    NO_CHECKPOINT = auto()

    # Both
    WRONG_HIT = auto()
    UNKNOWN = auto()


@dataclass(frozen=True, kw_only=True, repr=False)
class Finding:
    """One cause and subject, however often it occurred.

    A redacted report leaves out `before`, `after` and `evidence`. Inside whymiss, any other field
    that holds text from the input is a `Sensitive`. Users are handed plain strings.
    """

    cause: Cause
    subject: str
    """What changed, in the user's own names."""
    summary: str
    advice: str = ""
    before: Any = None
    after: Any = None
    cost: float = 0
    unit: Literal["seconds", "tokens"] = "seconds"
    where: tuple[str, ...] = ()
    """The ids of the compiles or requests that paid the cost."""
    evidence: Mapping[str, str] = field(default_factory=dict, hash=False)
    """Labelled excerpts. A label that ends in "diff" holds a unified diff."""
    expected: bool = False
    """Whether there is nothing to act on, so that `--fail-on any` lets it pass."""

    def __post_init__(self) -> None:
        if self.cause in (Cause.FIRST_COMPILE, Cause.NEW):  # No cache could have saved this work.
            object.__setattr__(self, "expected", True)

    def __str__(self) -> str:
        cost = f" ({describe_cost(self)})" if self.cost else ""
        return prose.printable(f"[{self.cause}] {self.subject!s}{cost}: {self.summary!s}")

    def __repr__(self) -> str:
        return f"<Finding {self}>"


class NoteKind(StrEnum):
    DAMAGE = auto()
    """Part of the input is missing. It is shown first, as a warning."""
    NO_REPLIES = auto()
    """A request log lacks the replies, which a server would have cached."""
    PROMPTS_ALONE = auto()
    """A trace has hashes and no replies. A replay with a server says so in other words."""
    NO_CAUSES = auto()
    """Metrics cannot say why tokens missed. A replay beside them can, and replaces this."""
    REMARK = auto()


class Note(NamedTuple):
    """Something to know before trusting a result."""

    text: str
    kind: NoteKind = NoteKind.REMARK


def damage_notes(texts: Iterable[str]) -> list[Note]:
    return [Note(text, NoteKind.DAMAGE) for text in texts]


def describe_cost(finding: Finding) -> str:
    if finding.unit == "tokens":
        return prose.count(round(finding.cost), "token")
    return prose.seconds(finding.cost)


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """Sort findings with wrong hits first, then the costliest."""
    return sorted(findings, key=lambda found: (found.cause != Cause.WRONG_HIT, -found.cost))


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> defaultdict[Key, list[Item]]:
    """Group items by key, in the order that the keys first appear."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Merge findings of one cause and subject, keeping the first's text and summing the costs."""
    return [
        replace(
            group[0],
            cost=sum(one.cost for one in group),
            where=tuple(dict.fromkeys(place for one in group for place in one.where)),
        )
        for group in grouped(findings, lambda one: (one.cause, one.subject)).values()
    ]


def on_slowest_rank(
    items: Iterable[Item], rank: Callable[[Item], Hashable], seconds: Callable[[Item], float]
) -> list[Item]:
    """Keep the items of the rank that took longest. Ranks run in parallel, so times do not add."""
    by_rank = grouped(items, rank).values()
    return max(by_rank, key=lambda own: sum(map(seconds, own)), default=[])
