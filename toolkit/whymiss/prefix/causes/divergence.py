"""Describes where a prompt diverges from an earlier request, and the text on both sides of it."""

import re
from collections import Counter
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

from whymiss.findings import Cause
from whymiss.prefix.causes import passages
from whymiss.prefix.causes.alignment import Match
from whymiss.prefix.causes.conversations import (
    SYSTEM_ROLES,
    Conversations,
    as_sent,
    turns_of,
)
from whymiss.prefix.causes.fields import Field, descriptions
from whymiss.prefix.requests.chat import text_of
from whymiss.prefix.requests.model import Chat, Log, Message

RESYNC_TOKENS = 8
"""After a divergence, this many tokens in common show that two prompts match again."""

PHRASE_WORDS = 5
_CONTEXT = 6
_SHORT_WORDS, _SHORT_TOKENS, _STAMP_TOKENS = 8, 40, 96
_STAMPS = {
    "a clock time": r"\d{1,2}:\d\d",
    "an id": r"\b(?=[a-f-]*\d)(?=[\d-]*[a-f])[\da-f][\da-f-]{4,}\b",
    "a date": r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4}",
    "a long number": r"\d{6,}",
}


class Kind(Enum):
    """Names what a client, a template or a server did to make a prompt diverge."""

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
    """A conversation's hashes diverge from those of its last turn."""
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
    """No fault: boilerplate in new text, or other retrieved passages in the same order."""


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
class Divergence:
    """Records where a prompt first differs from an earlier request that it goes on to repeat."""

    request: int
    earlier: int
    at: int
    """The first token that differs."""
    matches: list[Match]
    repeats: list[Match]
    """The matches that are long enough to count as lost reuse."""
    kind: Kind = Kind.EDITED
    field: Field = Field("")  # noqa: RUF009 (a tuple)
    stamp: str | None = None
    """What the changed text looks like, such as "a clock time"."""
    in_history: bool = False
    """Whether it lies among past turns that are all still there, in some form."""

    @property
    def fix_kind(self) -> Kind:
        """The kind whose fix applies. A changed reply or tool result counts as `REWRITTEN`."""
        was_given = self.in_history and self.field.role in ("assistant", "tool")
        is_changed = self.cause in (Cause.REORDERED, Cause.VOLATILE_TEXT, Cause.EDITED)
        return Kind.REWRITTEN if was_given and is_changed else self.kind

    @property
    def cause(self) -> Cause:
        return _CAUSES.get(self.kind, Cause.EDITED)

    @property
    def resync(self) -> Match:
        """The first match after the divergence."""
        return min(self.matches, key=lambda match: match.start + match.prior_start)

    @property
    def is_replacement(self) -> bool:
        """Whether text was replaced, not put in or left out. A number may gain a digit or two."""
        gaps = self.resync.start - self.at, self.resync.prior_start - self.at
        return min(gaps) > 0 or max(gaps) <= 3

    @property
    def shared(self) -> int:
        return self.at + sum(match.end - match.start for match in self.repeats)


class DivergencePair:
    """Joins a divergence to its two requests, to answer the questions that classify it."""

    def __init__(self, log: Log, conversations: Conversations, found: Divergence) -> None:
        self.log, self.found = log, found
        self.current, self.prior = log.requests[found.request], log.requests[found.earlier]
        link = conversations.links.get(found.request)
        self.link = link if link and link.previous == found.earlier else None
        self.added = found.resync.start - found.at
        self.removed = found.resync.prior_start - found.at
        self.in_reply = found.at >= self.prior.prompt_length

    @cached_property
    def gap(self) -> tuple[str, str] | None:
        """Each prompt's text between the divergence and the resync, if there is a tokenizer."""
        return self.texts_until(self.found.resync) if self.log.tokenizer else None

    @cached_property
    def changed_words(self) -> int:
        current, prior = (Counter(passages.WORD.findall(text)) for text in self.gap or ("", ""))
        return max((current - prior).total(), (prior - current).total())

    @cached_property
    def fields(self) -> tuple[str, str] | None:
        """The whole text of the field that holds the divergence, in each request."""
        return texts_at(self.log, self.found)

    @property
    def chats(self) -> tuple[Chat, Chat] | None:
        return (
            (self.current.chat, self.prior.chat) if self.current.chat and self.prior.chat else None
        )

    @property
    def in_preamble(self) -> bool:
        """Whether it lies in the system prompt or the tools."""
        where = self.found.field
        return where.role in SYSTEM_ROLES or where.name.startswith("tools")

    @property
    def answer(self) -> Message | None:
        """The earlier request's reply as this one sends it back."""
        return (
            turns_of(self.current.chat)[self.link.history]
            if self.link and self.current.chat
            else None
        )

    @property
    def in_history(self) -> bool:
        if not (self.link and self.prior.chat) or self.in_preamble:
            return False
        return self.link.history == len(turns_of(self.prior.chat))

    def texts_until(self, resync: Match) -> tuple[str, str]:
        """Decode both prompts up to a match, with context to complete a cut character."""
        start, context = max(self.found.at - _CONTEXT, 0), min(_CONTEXT, resync.end - resync.start)
        return (
            self.log.text(self.current, start, resync.start + context),
            self.log.text(self.prior, start, resync.prior_start + context),
        )


def texts_at(log: Log, found: Divergence) -> tuple[str, str] | None:
    """Return each request's message, tool description or prompt at a divergence."""
    current, prior = log.requests[found.request], log.requests[found.earlier]
    if not (current.chat and prior.chat):
        return (current.text, prior.text) if current.text and prior.text else None
    if found.field.name.startswith("tools") and found.field.name.endswith(".description"):
        pairs = zip(descriptions(current.chat.tools), descriptions(prior.chat.tools), strict=False)
        return next((pair for pair in pairs if pair[0] != pair[1]), None)
    at = found.field.message
    if not 0 <= at < len(prior.chat.messages):
        return None
    return _text_around(current.chat, at), _text_around(prior.chat, at)


def _text_around(chat: Chat, at: int) -> str:
    """Return the text of message `at`, joined with its neighbours of the same role."""
    for run in passages.runs_of((chat if at else as_sent(chat)).messages):
        if (at := at - len(run)) < 0:
            break
    return text_of(passages.joined(run))


def tool_names(chat: Chat) -> list[str]:
    return [tool["function"]["name"] for tool in chat.tools or ()]


def phrases(text: str) -> set[tuple[str, ...]]:
    words = passages.WORD.findall(text)
    return set(zip(*(words[at:] for at in range(PHRASE_WORDS)), strict=False))


def is_short(pair: DivergencePair) -> bool:
    tokens = max(pair.added, pair.removed)
    if not pair.log.tokenizer or tokens > _STAMP_TOKENS:
        return tokens <= _SHORT_TOKENS
    text = pair.log.text(pair.current, pair.found.at, pair.found.resync.start)
    return len(passages.WORD.findall(text)) <= _SHORT_WORDS


def detect_stamp(pair: DivergencePair) -> str | None:
    """Name the changed text if it looks like a time, a date, an id or a long number."""
    is_brief = max(pair.added, pair.removed) <= _STAMP_TOKENS
    if pair.gap and is_brief and pair.changed_words <= _SHORT_WORDS:
        return _stamp(*pair.gap)
    return None


def has_stamp(text: str) -> bool:
    return any(re.search(pattern, text, re.I) for pattern in _STAMPS.values())


def _stamp(current: str, prior: str) -> str | None:
    for kind, pattern in _STAMPS.items():
        one, two = (re.findall(rf"(?:{pattern})[\d:.]*", text, re.I) for text in (current, prior))
        if one and two and one != two:
            return kind
    return None
