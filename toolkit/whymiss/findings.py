"""Cause and Finding: the vocabulary that every part of whymiss shares."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum, auto
from typing import Any, Literal

from whymiss import prose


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

    # Both
    WRONG_HIT = auto()
    UNKNOWN = auto()


@dataclass(frozen=True, kw_only=True, repr=False)
class Finding:
    """One cause and subject, however often it occurred.

    Prompt text and source code belong in `before`, `after` and `evidence` alone, because those
    are what a redacted report leaves out. Only a `value` or `setting` may quote them in `summary`.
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

    def __str__(self) -> str:
        cost = f" ({describe_cost(self)})" if self.cost else ""
        return f"[{self.cause}] {self.subject}{cost}: {self.summary}"

    def __repr__(self) -> str:
        return f"<Finding {self}>"


def describe_cost(finding: Finding) -> str:
    if finding.unit == "tokens":
        return prose.count(round(finding.cost), "token")
    return prose.seconds(finding.cost)


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    """Wrong hits first, then the costliest."""
    return sorted(findings, key=lambda found: (found.cause != Cause.WRONG_HIT, -found.cost))
