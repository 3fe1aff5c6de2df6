"""The whole unit of text that can move with a varying span, leaving both sides well formed."""

import re

from whymiss.prefix.causes.passages import WORD, is_balanced

MOST_WORDS_ALONG = 20
"""Steady words that may move with a varying one, to keep its sentence whole."""
MOST_LABEL_WORDS = 6

_NEARBY = 500
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|(?<=[\u3002\uff01\uff1f])|\n")
_LARGER_UNITS = [re.compile(r"\n"), re.compile(r"\n\s*\n")]
_HEADING = re.compile(r"(?:^|(?<=\n))(?:#+ [^\n]{1,60}|[^\n]{1,60}:)\n\Z")
_JSON_MEMBER = re.compile(r'(,\s*)?("[^"\n]{1,40}":\s*(?:"(?:[^"\\\n]|\\.)*"|[\w.+-]+)),?')
_CODE_LINE = re.compile(r"(?m)^(?:  |\t).*[=(;]")

Span = tuple[int, int]


def movable(text: str, start: int, end: int) -> Span | None:
    """The largest unit around a span that holds little else. None if no unit can be taken out."""
    end = start + len(text[start:end].rstrip())
    start = end - len(text[start:end].lstrip())
    if members := _json_members(text, start, end):
        return members
    line_start = text.rfind("\n", 0, start) + 1
    if text.count("```", 0, start) % 2 or _CODE_LINE.match(text, line_start):
        return None
    units = reversed([(start, end), *_growing(text, start, end)])
    return next((unit for unit in units if is_balanced(text[slice(*unit)])), None)


def _growing(text: str, start: int, end: int) -> list[Span]:
    """A span's sentence, then its line, paragraph and heading, while the rest only labels it."""
    opening, closing = _unit_around(text, start, end, _SENTENCE_END)
    along = f"{text[opening:start]} {text[end:closing]}"
    if (
        len(WORD.findall(along[:1000])) > MOST_WORDS_ALONG
        or len(along) > (len(text) - (end - start)) / 2
    ):
        return []
    units = [(opening, closing)]
    for boundary in _LARGER_UNITS:
        before, after = _unit_around(text, opening, closing, boundary)
        rest = f"{text[before:opening]} {text[closing:after]}"[:1000]
        if len(WORD.findall(rest)) > MOST_LABEL_WORDS or re.search(r"[.!?\u3002]", rest):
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
    """The members of an object that make up a span, with the one comma that goes with them."""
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
