"""A break in a prefix, as plain data, and the kinds of change that make one."""

from dataclasses import dataclass
from enum import Enum, auto

from whymiss.findings import Cause
from whymiss.prefix.causes.alignment.repeats import Match
from whymiss.prefix.causes.fields import Field

FOOTHOLD = 8
"""Tokens in common that show two prompts to be back in step."""


class Kind(Enum):
    """What a client, a template or a server did to break a prefix."""

    VOLATILE = auto()
    """A short span keeps changing."""
    SHUFFLED = auto()
    """The same tools, keys or words come in another order."""
    PASSAGES = auto()
    """Retrieved passages recur in other places."""
    WINDOW = auto()
    """The oldest turn is dropped at every turn."""
    TRIMMED = auto()
    """Old turns are dropped or summarised, now and then."""
    REWRITTEN = auto()
    """The client sends a past turn in another form."""
    RENDERED = auto()
    """A past turn comes out differently, although the log shows no change to it."""
    LEFT_HISTORY = auto()
    """A conversation's hashes part from those of its last turn."""
    RETOKENIZED = auto()
    TOOLS = auto()
    """A tool was added or removed."""
    QUESTION_FIRST = auto()
    SYSTEM_BLOCK = auto()
    """A longer part of the system prompt keeps changing."""
    SYSTEM_SWAPPED = auto()
    SYSTEM_MERGED = auto()
    """The server moved a later system message into the first."""
    EDITED = auto()
    UNCLEAR_IDS = auto()
    INCIDENTAL = auto()
    """No fault: boilerplate in new text, or another pick of passages in the same order."""


_CAUSES = {
    Kind.VOLATILE: Cause.VOLATILE_TEXT,
    Kind.SHUFFLED: Cause.REORDERED,
    Kind.PASSAGES: Cause.REORDERED,
    Kind.WINDOW: Cause.HISTORY_REWRITTEN,
    Kind.TRIMMED: Cause.HISTORY_REWRITTEN,
    Kind.REWRITTEN: Cause.HISTORY_REWRITTEN,
    Kind.RENDERED: Cause.HISTORY_REWRITTEN,
    Kind.LEFT_HISTORY: Cause.HISTORY_REWRITTEN,
    Kind.RETOKENIZED: Cause.RETOKENIZED,
    Kind.UNCLEAR_IDS: Cause.UNKNOWN,
}


SERVER_SETTINGS = {Cause.BLOCK_BOUNDARY, Cause.EVICTED, Cause.REJECTED}
"""The causes whose only remedy is a setting of vLLM's, which a hosted API does not offer."""


@dataclass
class Break:
    """Where a prompt parts from an earlier request that it goes on to repeat."""

    request: int
    earlier: int
    at: int
    """The first token that differs."""
    matches: list[Match]
    repeats: list[Match]
    """The matches that are long enough to be charged."""
    kind: Kind = Kind.EDITED
    field: Field = Field("")  # noqa: RUF009 (a tuple)
    stamp: str | None = None
    """What the changed text looks like, such as "a clock time"."""
    in_history: bool = False
    """Whether it lies among past turns that are all still there, in some form."""

    @property
    def mended_as(self) -> Kind:
        """The kind whose remedy it needs. A past reply or result is to be left as it first came."""
        was_given = self.in_history and self.field.role in ("assistant", "tool")
        is_changed = self.cause in (Cause.REORDERED, Cause.VOLATILE_TEXT, Cause.EDITED)
        return Kind.REWRITTEN if was_given and is_changed else self.kind

    @property
    def cause(self) -> Cause:
        return _CAUSES.get(self.kind, Cause.EDITED)

    @property
    def rejoin(self) -> Match:
        """Where the two prompts are first back in step."""
        return min(self.matches, key=lambda match: match.start + match.their_start)

    @property
    def is_replacement(self) -> bool:
        """Whether text was replaced, not put in or left out. A number may gain a digit or two."""
        gaps = self.rejoin.start - self.at, self.rejoin.their_start - self.at
        return min(gaps) > 0 or max(gaps) <= 3

    @property
    def shared(self) -> int:
        return self.at + sum(match.end - match.start for match in self.repeats)
