"""Splits a prompt's text into words and passages, and tells content from boilerplate."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import groupby, islice, pairwise
from typing import NamedTuple

from msgspec.structs import replace

from whymiss.prefix.causes.fields import descriptions
from whymiss.prefix.requests.chat import text_of
from whymiss.prefix.requests.model import Log, Message

_IDEOGRAPH = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{_IDEOGRAPH}]|[^\s{_IDEOGRAPH}]+")
"""Matches text between spaces, or one character of a script that has no spaces."""

_CONTENT_WORD = re.compile(rf"[{_IDEOGRAPH}]{{1,2}}|[^\W{_IDEOGRAPH}]+")
_KEY = re.compile(r"""\\?["'][\w .-]{1,40}\\?["']\s*:|^\w*\\?["']\s*:|\b\w+=|</?[\w|-]+>""")
_DATA_PUNCTUATION = re.compile(r"""["{}\[\]|\t]|,(?=\S)""")
_PHRASE_WORDS = 6
_LONG_WORDS = 24
_OFTEN = 3
_FEWEST_ITEMS = 3

BORDER = "\x1e"
"""Separates messages of one role that are read as one text. It counts as white space."""

_ITEM_TAG = re.compile(r"<(\w+)(?: [^<>\n]{0,200})?>")
_TAG = re.compile(r"<(/?)([A-Za-z][\w-]*)(?: [^<>\n]{0,200})?(?<!/)>")
_JSON_LIST = re.compile(r'\[\s*(?=[{"])')
_COMMA = re.compile(r"\s*,\s*")
_SEPARATORS = [rf"(\n{BORDER}\n)", r"(\n\s*(?:[-=*]{3,}\s*)?\n|\n[-=*]{3,}\n)", r"(\n)"]
_LIST_HEADING = re.compile(
    r"(?s:.*\n)?[#\w ]{0,30}(?:context|documents|passages|sources|excerpts|results):?\n", re.I
)
# A number that gives a passage's place, and not its identity.
_PLACE = re.compile(
    r"\s*(?:\[\d{1,3}\]|\d{1,3}[.)]|(?:#+ )?\[?[^\W\d]{3,12} ?#?\[?\d{1,3}\]?[:.\]\n])\s*"
    r'|\s*<\w+ index="\d{1,3}">'
)


class Passage(NamedTuple):
    """Holds one item of a list in a prompt, such as a retrieved document."""

    label: str
    """Such as "[2] ". It stays in its place when the passages are sorted."""
    text: str
    separator: str

    @property
    def is_numbered(self) -> bool:
        return bool(re.search(r"\d\W*\Z", self.label))


def passages_of(text: str) -> list[Passage]:
    """Split a text into the items of its JSON list, or else at its coarsest separator."""
    if items := json_items(text):
        return items
    for separator in [*_around_tags(text), *_SEPARATORS]:
        pieces = [*re.split(separator, text), ""]
        if len(pieces) >= 2 * _FEWEST_ITEMS:
            break
    texts, gaps = pieces[::2], pieces[1::2]
    starts = [found.end() if (found := _LIST_HEADING.match(one)) else 0 for one in texts]
    places = [_PLACE.match(one, start) for one, start in zip(texts, starts, strict=True)]
    numbers = [int(re.findall(r"\d+", place[0])[-1]) for place in places if place]
    # Numbers that do not count up are the passages' own ids, and move with them.
    if all(number <= 1 or number == before + 1 for before, number in pairwise([0, *numbers])):
        starts = [place.end() if place else at for place, at in zip(places, starts, strict=True)]
    return [
        Passage(one[:at], one[at:], gap) for one, at, gap in zip(texts, starts, gaps, strict=True)
    ]


def _around_tags(text: str) -> list[str]:
    """Build a separator pattern for the outermost XML element that a text repeats, if any."""
    counts = Counter(_ITEM_TAG.findall(text))
    repeated = (tag for tag, count in counts.items() if 1 < count == text.count(f"</{tag}>"))
    return [rf"((?<=</{tag}>)\s+|(?<=\S)\s+(?=<{tag}[ >]))" for tag in islice(repeated, 1)]


def json_items(text: str) -> list[Passage]:
    """Split a text that is mostly a JSON list into its items and the text around them."""
    if not (opening := _JSON_LIST.search(text)):
        return []
    items, start = [], opening.end()
    try:
        while True:
            _, end = json.JSONDecoder().raw_decode(text, start)
            comma = _COMMA.match(text, end)
            items.append(Passage("", text[start:end], comma[0] if comma else ""))
            if not comma:
                break
            start = comma.end()
    except (ValueError, RecursionError):
        return []
    if len(items) < _FEWEST_ITEMS or end - opening.end() < len(text) / 2:
        return []
    return [Passage("", text[: opening.end()], ""), *items, Passage("", text[end:], "")]


def is_balanced(text: str) -> bool:
    """Tell whether a text closes every brace, tag and code fence that it opens, and no other."""
    tags = Counter(_TAG.findall(text))
    return (
        all(count == tags["" if closes else "/", name] for (closes, name), count in tags.items())
        and all(text.count(opens) == text.count(closes) for opens, closes in ("{}", "[]"))
        and text.count("```") % 2 == 0
        and "<|" not in text
    )


def runs_of(messages: list[Message]) -> Iterator[list[Message]]:
    """Group consecutive plain-text messages that have the same role."""

    def key(message: Message) -> object:
        is_plain = not message.extras and message.parts == [text_of(message)]
        return message.role if is_plain and message.role != "assistant" else id(message)

    return (list(run) for _, run in groupby(messages, key))


def joined(run: list[Message]) -> Message:
    """Join a group of messages into one, since a client can move text between them freely."""
    return replace(run[0], parts=[f"\n{BORDER}\n".join(map(text_of, run))]) if run[1:] else run[0]


def texts_in(log: Log, roles: set[str | None]) -> list[str]:
    """List the distinct texts in these roles, in order. The role None selects tool descriptions."""
    texts: dict[str, None] = {}
    for request in log.requests:
        if request.chat and any(roles):
            runs = runs_of(request.chat.as_sent or request.chat.messages)
            texts |= dict.fromkeys(text_of(joined(run)) for run in runs if run[0].role in roles)
        if request.chat and None in roles:
            texts |= dict.fromkeys(descriptions(request.chat.tools))
        texts[request.text or ""] = None
    return list(texts)


def is_substantial(repeat: str, prompt: Callable[[], str]) -> bool:
    """Tell whether shared text has real content, rather than only keys and punctuation."""
    values = _KEY.sub('"', repeat[:2000])
    words = len(_CONTENT_WORD.findall(values))
    if words < _PHRASE_WORDS:
        return False
    is_one_row = repeat.strip().count("\n") < 2 and len(repeat) < 1000
    if is_one_row and prompt().count(repeat[len(repeat) // 4 : -len(repeat) // 4]) >= _OFTEN:
        return False  # The columns that every row of a table has alike.
    runs = (len(_CONTENT_WORD.findall(run)) for run in _DATA_PUNCTUATION.split(values))
    return words >= _LONG_WORDS or max(runs) >= _PHRASE_WORDS
