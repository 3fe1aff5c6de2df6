"""Moves the text that varies between requests to after the text that they share.

The versions of a message are compared to learn its stable parts. What lies between those is
widened to a whole paragraph, line or sentence, and moved. No word is lost.
"""

import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from itertools import groupby, islice, takewhile
from typing import Any, NamedTuple

from msgspec.structs import replace as changed

from whymiss.prefix.causes import passages, patterns
from whymiss.prefix.causes.conversations import SYSTEM_ROLES, system_of, turns_of
from whymiss.prefix.causes.diagnosis import Diagnosis
from whymiss.prefix.causes.divergence import Kind, has_stamp, texts_at
from whymiss.prefix.causes.fields import descriptions, with_descriptions
from whymiss.prefix.causes.passages import WORD, is_balanced
from whymiss.prefix.fixes import chat_edits
from whymiss.prefix.requests.chat import text_of
from whymiss.prefix.requests.model import Chat, Log

_RUN = 5
"""Words in a row that all versions have, for those words to count as stable."""
_FEWEST_STABLE = 20
"""In characters."""
_SAMPLE = 8
_FAMILIES_TRIED = 50
# What invites the answer has to stay at the end of a text prompt.
_CUE = re.compile(r"(?:\s*<\|[\w-]+\|>[\w\s]{0,12})+\Z|\n+[\w ]{1,20}: ?\Z")


_Carried = list[tuple[int, list[str]]]
"""What was moved to the end of each turn so far, with the number of replies that follow it."""

_MOST_WORDS_ALONG = 20
"""Stable words that may move with a varying one, to keep its sentence whole."""
_MOST_LABEL_WORDS = 6

_NEARBY = 500
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n")
_LARGER_UNITS = [re.compile(r"\n"), re.compile(r"\n\s*\n")]
_HEADING = re.compile(r"(?:^|(?<=\n))(?:#+ [^\n]{1,60}|[^\n]{1,60}:)\n\Z")
_JSON_MEMBER = re.compile(r'(,\s*)?("[^"\n]{1,40}":\s*(?:"(?:[^"\\\n]|\\.)*"|[\w.+-]+)),?')
_CODE_LINE = re.compile(r"(?m)^(?:  |\t).*[=(;]")

Span = tuple[int, int]


class _Split(NamedTuple):
    stable: str
    varying: list[str]
    is_refreshed: bool
    """Whether the text changes between the turns of a conversation."""


def with_varying_text_last(diagnosis: Diagnosis, faults: Container[Kind]) -> Log:
    """Move varying text to the end, in every message like those that had one of these faults."""
    log, first = diagnosis.log, diagnosis.conversations.first
    splitter = _PromptSplitter(diagnosis, faults)
    # What a conversation sends with every turn can stay in its history.
    fixed: dict[int, set[str]] = {}
    for index, request in enumerate(log.requests):
        if request.chat:
            pieces = {
                piece
                for _, split in splitter.splits(chat_edits.as_edited(request.chat))
                for piece in split.varying
            }
            fixed[first[index]] = fixed.get(first[index], pieces) & pieces
    carried: dict[int, _Carried] = {}

    def in_chat(index: int, chat: Chat) -> Chat:
        past, sent = [], log.requests[index].chat
        if sent and (link := diagnosis.conversations.links.get(index)):
            since = sum(one.role == "assistant" for one in turns_of(sent)[link.history :])
            past = [(replies + since, pieces) for replies, pieces in carried[link.previous]]
        chat, carried[index] = _moved_in_chat(chat, splitter, fixed[first[index]], past)
        return chat

    return chat_edits.with_each(log, in_chat, lambda text: _moved_in_text(text, splitter))


class _PromptSplitter:
    """Splits a text into its stable and varying parts, by comparing its versions."""

    def __init__(self, diagnosis: Diagnosis, faults: Container[Kind]) -> None:
        pairs, self._refreshed = [], set[str]()
        for found in diagnosis.divergences.values():
            if found.fix_kind in faults and (texts := texts_at(diagnosis.log, found)):
                pairs.append(texts)
                if found.request in diagnosis.conversations.links:
                    self._refreshed.update(texts)
        self._family_of = patterns.connected_texts(pairs)
        self._partner = {theirs: mine for mine, theirs in pairs} | dict(pairs)
        families = {id(family): family for family in self._family_of.values()}
        by_size = sorted(families.values(), key=len, reverse=True)
        samples = {id(family): family[:: -(-len(family) // _SAMPLE)] for family in by_size}
        self._patterns = {key: _stable_parts(sample) for key, sample in samples.items()}
        self._in_all = {
            line
            for sample in samples.values()
            for line in set.intersection(*map(_unordered, sample))
        }
        self._only_short = Kind.VOLATILE in faults
        self._known: dict[str, _Split | None] = {}
        lists = {id(one.chat.tools): one.chat.tools for one in diagnosis.log.requests if one.chat}
        self._splits_tools = any(map(self.split, descriptions([*lists.values()])))

    def split(self, text: str) -> _Split | None:
        """Split a text, or return None if it is like none that had a fault."""
        if text not in self._known:
            gaps = next(
                filter(None, (_gaps(text, pattern) for pattern in self._candidates(text))), None
            )
            gaps = [gap for gap in gaps or () if not self._is_shuffled(text, *gap)]
            if gaps and self._only_short:
                gaps = [gap for gap in gaps if _is_short(text[slice(*gap)])] or gaps[:1]
            self._known[text] = _split_at(text, gaps, text in self._refreshed) if gaps else None
        return self._known[text]

    def splits(self, chat: Chat) -> Iterator[tuple[int | None, _Split]]:
        """Yield each split in a chat, with its message's number or None for a tool's."""
        for description in descriptions(chat.tools) if self._splits_tools else ():
            if split := self.split(description):
                yield None, split
        for at, message in enumerate(chat.messages):
            is_the_clients = message.role in ("user", *SYSTEM_ROLES)
            if (
                is_the_clients
                and chat_edits.can_rewrite(message)
                and (split := self.split(text_of(message)))
            ):
                yield at, split

    def stable_tools(self, tools: Any) -> Any:
        def stable(text: str) -> str:
            return split.stable if (split := self.split(text)) else text

        return with_descriptions(tools, stable) if self._splits_tools else tools

    def _is_shuffled(self, text: str, start: int, end: int) -> bool:
        """Tell whether every version has this span's lines, in another order within each."""
        lines = text[text.rfind("\n", 0, start + 1) + 1 : (text + "\n").find("\n", end - 1)]
        return _unordered(lines) <= self._in_all

    def _candidates(self, text: str) -> Iterator[list[str]]:
        if text in self._family_of:
            yield self._patterns[id(self._family_of[text])]
            yield _stable_parts([text, self._partner[text]])
        else:
            yield from islice(self._patterns.values(), _FAMILIES_TRIED)


def _unordered(text: str) -> set[str]:
    return {" ".join(sorted(re.findall(r"\w+", line))) for line in text.split("\n")}


def _stable_parts(versions: Sequence[str]) -> list[str]:
    """Return the stretches of the first version that every other one has too, in order."""

    def runs(words: list[str]) -> Iterator[tuple[str, ...]]:
        return zip(*(words[at:] for at in range(_RUN)), strict=False)

    text = versions[0]
    words = list(passages.WORD.finditer(text))
    mine = list(runs([word[0] for word in words]))
    every = [passages.WORD.findall(version) for version in versions]
    common = set(mine).intersection(*map(runs, every[1:]))
    # The words that all versions start with are stable, however few.
    opening = len(list(takewhile(lambda column: len(set(column)) == 1, zip(*every, strict=False))))
    done = words[opening - 1].end() if 0 < opening < _RUN else 0
    parts = [text[:done].strip()] if done else []
    for is_stable, group in groupby(range(len(mine)), lambda at: mine[at] in common):
        if is_stable:
            starts = list(group)
            start, done = max(words[starts[0]].start(), done), words[starts[-1] + _RUN - 1].end()
            parts.append(text[start:done].strip())
    return parts


def _gaps(text: str, pattern: list[str]) -> list[tuple[int, int]] | None:
    """Find the spans of a text between a pattern's parts. Return None if it lacks many of them."""
    gaps, done, missing = [], 0, 0
    for part in pattern:
        start = text.find(part, done)
        if start < 0:
            missing += len(part)
            continue
        gaps.append((done, start))
        done = start + len(part)
    found = sum(map(len, pattern)) - missing
    if found < _FEWEST_STABLE or missing > found / 9:
        return None
    return [(start, end) for start, end in [*gaps, (done, len(text))] if text[start:end].strip()]


def _is_short(text: str) -> bool:
    """Tell whether varying text is a few values, rather than a block with a fix of its own."""
    words = len(passages.WORD.findall(text[:1000]))
    return words <= _MOST_LABEL_WORDS or (words <= _MOST_WORDS_ALONG and has_stamp(text))


def _split_at(text: str, gaps: list[Span], is_refreshed: bool) -> _Split | None:
    stable, varying, done = [], list[str](), 0
    for start, end in filter(None, (_movable_unit(text, *gap) for gap in gaps)):
        if start <= done and varying:
            varying[-1] += text[done:end]
        else:
            stable.append(text[done:start])
            varying.append(text[start:end])
        done = max(done, end)
    kept = [*stable, text[done:]]
    # Each piece that moves takes the space after it, and leaves the space before it.
    joined = kept[0] + "".join(part.lstrip() for part in kept[1:])
    pieces = [piece.strip().strip(", \n") if '":' in piece else piece.strip() for piece in varying]
    return _Split(joined.strip(), pieces, is_refreshed) if pieces else None


def _moved_in_text(text: str, splitter: _PromptSplitter) -> str:
    if not (split := splitter.split(text)):
        return text
    cue = found[0] if (found := _CUE.search(text[-200:])) else ""
    if split.varying[-1].endswith(cue.strip()) and text.rstrip().endswith(split.varying[-1]):
        return "\n\n".join([split.stable, *split.varying]) + text[len(text.rstrip()) :]
    return "\n\n".join([split.stable.removesuffix(cue.rstrip()), *split.varying]) + cue


def _moved_in_chat(
    chat: Chat, splitter: _PromptSplitter, fixed: set[str], past: _Carried
) -> tuple[Chat, _Carried]:
    """Move a chat's varying text. Past turns keep what was moved to them, as history must."""
    messages = list(chat.messages)
    first_user = next((at for at, one in enumerate(messages) if one.role == "user"), -1)
    endings: defaultdict[int, list[str]] = defaultdict(list)
    latest: list[str] = []
    for at, split in splitter.splits(chat):
        is_the_users = at is not None and messages[at].role == "user"
        if at is not None:
            messages[at] = chat_edits.with_text(messages[at], split.stable)
        for piece in split.varying:
            if at is not None and is_the_users and (piece in fixed or not split.is_refreshed):
                endings[at].append(piece)
            elif piece in fixed and first_user >= 0:
                endings[first_user].append(piece)
            else:
                latest.append(piece)
    ends = [at - 1 for at, one in enumerate(messages) if one.role == "assistant"]
    ends = [*(at for at in ends if at >= len(system_of(chat))), len(messages) - 1][::-1]
    carried = [turn for turn in [*past, (0, latest)] if turn[1] and turn[0] < len(ends)]
    for replies, pieces in carried:
        endings[ends[replies]] += pieces
    for at in sorted(endings, reverse=True):
        messages = chat_edits.with_ending(messages, at, "\n\n".join(endings[at]))
    return changed(chat, messages=messages, tools=splitter.stable_tools(chat.tools)), carried


def _movable_unit(text: str, start: int, end: int) -> Span | None:
    """Widen a span to the largest unit that holds little else. Return None if none can move."""
    end = start + len(text[start:end].rstrip())
    start = end - len(text[start:end].lstrip())
    if members := _json_members(text, start, end):
        return members
    line_start = text.rfind("\n", 0, start) + 1
    if text.count("```", 0, start) % 2 or _CODE_LINE.match(text, line_start):
        return None
    units = reversed([(start, end), *_enclosing_units(text, start, end)])
    return next((unit for unit in units if is_balanced(text[slice(*unit)])), None)


def _enclosing_units(text: str, start: int, end: int) -> list[Span]:
    """List a span's sentence, line, paragraph and heading, while the rest only labels it."""
    opening, closing = _unit_around(text, start, end, _SENTENCE_END)
    along = f"{text[opening:start]} {text[end:closing]}"
    if (
        len(WORD.findall(along[:1000])) > _MOST_WORDS_ALONG
        or len(along) > (len(text) - (end - start)) / 2
    ):
        return []
    units = [(opening, closing)]
    for boundary in _LARGER_UNITS:
        before, after = _unit_around(text, opening, closing, boundary)
        rest = f"{text[before:opening]} {text[closing:after]}"[:1000]
        if len(WORD.findall(rest)) > _MOST_LABEL_WORDS or re.search(r"[.!?\u3002]", rest):
            break
        opening, closing = before, after
        units.append((opening, closing))
    # A heading stays with whatever else stands under it.
    is_alone = not text[closing : closing + 2].strip()
    heading = _HEADING.search(text, max(opening - 70, 0), opening)
    return [*units, (heading.start(), closing)] if heading and is_alone else units


def _unit_around(text: str, start: int, end: int, boundary: re.Pattern[str]) -> Span:
    marks = boundary.finditer(text, max(start - _NEARBY, 0), start)
    opening = max((mark.end() for mark in marks), default=0)
    return opening, mark.start() if (mark := boundary.search(text, end)) else len(text)


def _json_members(text: str, start: int, end: int) -> Span | None:
    """Find the members of a JSON object that make up a span, with their one comma."""
    near = _JSON_MEMBER.finditer(text, max(start - _NEARBY, 0), end + _NEARBY)
    members = [one for one in near if one.start(2) < end and start < one.end(2)]
    if not members or text.count("{", 0, members[0].start(2)) <= text.count("}", 0, start):
        return None
    opening, closing = members[0].start(2), members[-1].end()
    if re.search(r"\w", text[start:opening] + text[closing:end]):
        return None
    if text[closing - 1] != "," and (before := text[:opening].rstrip()).endswith(","):
        opening = len(before) - 1
    return (opening, closing) if is_balanced(text[opening:closing]) else None
