"""A break beside both of its requests, and the questions that are asked about such a pair."""

import re
from bisect import bisect
from collections import Counter
from functools import cached_property
from itertools import accumulate

from whymiss.prefix.causes import passages
from whymiss.prefix.causes.alignment.repeats import Match
from whymiss.prefix.causes.conversations import (
    SYSTEM_ROLES,
    Conversations,
    as_sent,
    turns_of,
)
from whymiss.prefix.causes.fields import descriptions
from whymiss.prefix.causes.model import Break
from whymiss.prefix.requests.chat import text_of
from whymiss.prefix.requests.model import Chat, Log, Message

PHRASE_WORDS = 5
_CONTEXT = 6
_SHORT_WORDS, _SHORT_TOKENS, _STAMP_TOKENS = 8, 40, 96
_STAMPS = {
    "a clock time": r"\d{1,2}:\d\d",
    "an id": r"\b(?=[a-f-]*\d)(?=[\d-]*[a-f])[\da-f][\da-f-]{4,}\b",
    "a date": r"\d{4}[-/]\d\d[-/]\d\d|\d\d?[./]\d\d?[./]\d{4}",
    "a long number": r"\d{6,}",
}


class Parting:
    """A break with both of its requests, and what the rules below ask about them."""

    def __init__(self, log: Log, conversations: Conversations, found: Break) -> None:
        self.log, self.found = log, found
        self.mine, self.theirs = log.requests[found.request], log.requests[found.earlier]
        link = conversations.links.get(found.request)
        self.link = link if link and link.previous == found.earlier else None
        self.added = found.rejoin.start - found.at
        self.removed = found.rejoin.their_start - found.at
        self.in_reply = found.at >= self.theirs.prompt_length

    @cached_property
    def gap(self) -> tuple[str, str] | None:
        """The text that each has in place of the other's, if there is a tokenizer."""
        return self.texts_until(self.found.rejoin) if self.log.tokenizer else None

    @cached_property
    def changed_words(self) -> int:
        mine, theirs = (Counter(passages.WORD.findall(text)) for text in self.gap or ("", ""))
        return max((mine - theirs).total(), (theirs - mine).total())

    @cached_property
    def fields(self) -> tuple[str, str] | None:
        """The whole text of the field that holds the break, in each request."""
        return texts_at(self.log, self.found)

    @property
    def chats(self) -> tuple[Chat, Chat] | None:
        return (self.mine.chat, self.theirs.chat) if self.mine.chat and self.theirs.chat else None

    @property
    def in_preamble(self) -> bool:
        """Whether it lies in the system prompt or the tools."""
        where = self.found.field
        return where.role in SYSTEM_ROLES or where.name.startswith("tools")

    @property
    def answer(self) -> Message | None:
        """The earlier request's reply as this one sends it back."""
        return turns_of(self.mine.chat)[self.link.history] if self.link and self.mine.chat else None

    @property
    def in_history(self) -> bool:
        if not (self.link and self.theirs.chat) or self.in_preamble:
            return False
        return self.link.history == len(turns_of(self.theirs.chat))

    def texts_until(self, rejoin: Match) -> tuple[str, str]:
        """Both prompts' text at the break, with enough context to complete a cut character."""
        start, reach = max(self.found.at - _CONTEXT, 0), min(_CONTEXT, rejoin.end - rejoin.start)
        return (
            self.log.text(self.mine, start, rejoin.start + reach),
            self.log.text(self.theirs, start, rejoin.their_start + reach),
        )


def texts_at(log: Log, found: Break) -> tuple[str, str] | None:
    """The message, tool description or prompt that holds a break, in each of its two requests."""
    mine, theirs = log.requests[found.request], log.requests[found.earlier]
    if not (mine.chat and theirs.chat):
        return (mine.text, theirs.text) if mine.text and theirs.text else None
    if found.field.name.startswith("tools") and found.field.name.endswith(".description"):
        pairs = zip(descriptions(mine.chat.tools), descriptions(theirs.chat.tools), strict=False)
        return next((pair for pair in pairs if pair[0] != pair[1]), None)
    at = found.field.message
    if not 0 <= at < len(theirs.chat.messages):
        return None
    return _text_around(mine.chat, at), _text_around(theirs.chat, at)


def _text_around(chat: Chat, at: int) -> str:
    """The text of the run of messages that holds number `at`."""
    runs = passages.runs_of((chat if at else as_sent(chat)).messages)
    return text_of(passages.joined(runs[bisect(list(accumulate(map(len, runs))), at)]))


def tool_names(chat: Chat) -> list[str]:
    return [tool["function"]["name"] for tool in chat.tools or ()]


def phrases(text: str) -> set[tuple[str, ...]]:
    words = passages.WORD.findall(text)
    return set(zip(*(words[at:] for at in range(PHRASE_WORDS)), strict=False))


def is_short(parting: Parting) -> bool:
    tokens = max(parting.added, parting.removed)
    if not parting.log.tokenizer or tokens > _STAMP_TOKENS:
        return tokens <= _SHORT_TOKENS
    text = parting.log.text(parting.mine, parting.found.at, parting.found.rejoin.start)
    return len(passages.WORD.findall(text)) <= _SHORT_WORDS


def stamp_of(parting: Parting) -> str | None:
    """What the changed text is, if it looks like a clock or an id."""
    is_brief = max(parting.added, parting.removed) <= _STAMP_TOKENS
    if parting.gap and is_brief and parting.changed_words <= _SHORT_WORDS:
        return _stamp(*parting.gap)
    return None


def has_stamp(text: str) -> bool:
    return any(re.search(pattern, text, re.I) for pattern in _STAMPS.values())


def _stamp(mine: str, theirs: str) -> str | None:
    for kind, pattern in _STAMPS.items():
        one, two = (re.findall(rf"(?:{pattern})[\d:.]*", text, re.I) for text in (mine, theirs))
        if one and two and one != two:
            return kind
    return None
