"""The structure of a prompt's text: its words, its passages, and what in it is only boilerplate."""

import re
from typing import NamedTuple

from whymiss.prefix.requests.chat import text_of
from whymiss.prefix.requests.model import Log

_IDEOGRAPH = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{_IDEOGRAPH}]|[^\s{_IDEOGRAPH}]+")
"""What spaces part, or one character of a script that has none."""

_CONTENT_WORD = re.compile(rf"[{_IDEOGRAPH}]{{1,2}}|[^\W{_IDEOGRAPH}]+")
_KEY = re.compile(r"""\\?["'][\w .-]{1,40}\\?["']\s*:|^\w*\\?["']\s*:|\b\w+=|</?[\w|-]+>""")
_DATA_PUNCTUATION = re.compile(r"""["{}\[\]|\t]|,(?=\S)""")
_PHRASE_WORDS = 6
_LONG_WORDS = 24
_OFTEN = 3

# The first of these that gives a list of passages wins.
_SEPARATORS = [
    re.compile(pattern)
    for pattern in (
        r"(?<=[^\n]>)(\s*\n)(?=\s*<(?:doc|document|passage|chunk|source|context|example|file)\b)",
        r"(\n\s*(?:[-=*]{3,}\s*)?\n|\n[-=*]{3,}\n)",
        r"(\n)",
    )
]
# A number that gives a passage's place, and not its identity.
_PLACE = re.compile(
    r"\s*(?:\[\d{1,3}\]|\d{1,3}[.)]|(?:#+ )?\[?[^\W\d]{3,12} ?#?\[?\d{1,3}\]?[:.\]\n])\s*"
    r'|\s*<\w+ index="\d{1,3}">'
)


class Passage(NamedTuple):
    label: str
    """Such as "[2] ". It stays in its place when the passages are sorted."""
    text: str
    separator: str


def passages_of(text: str) -> list[Passage]:
    """A text cut at its coarsest separator that gives three passages or more."""
    for separator in _SEPARATORS:
        pieces = [*separator.split(text), ""]
        if len(pieces) >= 6:
            break
    found = []
    for piece, gap in zip(pieces[::2], pieces[1::2], strict=True):
        label = place[0] if (place := _PLACE.match(piece)) else ""
        found.append(Passage(label, piece.removeprefix(label), gap))
    return found


def texts_in(log: Log, roles: set[str | None]) -> list[str]:
    """Each distinct text in these roles, in the order that they first appear."""
    texts: dict[str, None] = {}
    for request in log.requests:
        messages = (request.chat.as_sent or request.chat.messages) if request.chat else ()
        texts |= dict.fromkeys(text_of(one) for one in messages if one.role in roles)
        texts[request.text or ""] = None
    return list(texts)


def is_substantial(repeat: str, prompt: str) -> bool:
    """Whether text that two prompts share says something. Keys and punctuation alone do not."""
    values = _KEY.sub('"', repeat[:2000])
    words = len(_CONTENT_WORD.findall(values))
    if words < _PHRASE_WORDS:
        return False
    is_one_row = repeat.strip().count("\n") < 2 and len(repeat) < 1000
    if is_one_row and prompt.count(repeat[len(repeat) // 4 : -len(repeat) // 4]) >= _OFTEN:
        return False  # The columns that every row of a table has alike.
    runs = (len(_CONTENT_WORD.findall(run)) for run in _DATA_PUNCTUATION.split(values))
    return words >= _LONG_WORDS or max(runs) >= _PHRASE_WORDS
