"""Checking the values of a row, and storing those that recur once."""

import json
import math
import re
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, TypeVar

import msgspec

from whymiss import prose
from whymiss.errors import WhymissError
from whymiss.findings import Note, NoteKind
from whymiss.quotes import say

Row = dict[str, Any]
PlacedRow = tuple[object, int | None, Any]
"""The source, the line and the row. A row that cannot be parsed is the error that says why."""
Shape = TypeVar("Shape")
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]

BAD_INPUT = (WhymissError, msgspec.ValidationError, RecursionError)
MISSING = {"", "-", "n/a", "#n/a", "na", "<na>", "nan", "none", "null", "\\n"}
"""How exports write an empty cell, in lower case."""
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\s])\d{3}(?:\1\d{3})*(?:(?!\1)[,.]\d+)?")


def shaped(value: Any, shape: type[Shape], at: str = "") -> Shape:
    """A value as a type. It is lenient, because pandas turns 1 into 1.0 and CSV into "1".

    `at` is where the value stands, for the error.
    """
    try:
        return msgspec.convert(value, shape, strict=False)
    except UnicodeEncodeError:
        # Text that was cut in the middle of an emoji holds half a surrogate pair.
        mended = json.dumps(value, ensure_ascii=False, default=str).encode(errors="replace")
        return shaped(json.loads(mended), shape, at)
    except msgspec.ValidationError as error:
        if not at:
            raise
        problem, _, inner = str(error).partition(" - at `$")
        raise msgspec.ValidationError(f"{problem} - at `{at}{inner or '`'}") from None


@lru_cache(maxsize=4096)
def plain_name(key: object) -> str:
    """`Lora Name`, `lora-name` and `loraName` as `lora_name`."""
    words = re.sub(r"(?<=[A-Za-z][a-z]{2})(?=[A-Z])", " ", str(key)).lower()
    return "_".join(re.findall(r"[^\W_]+", words))


def number_in(value: Any, is_whole: bool = False) -> float | None:
    """Read a number as a spreadsheet may write it. "1,024" has one meaning only if `is_whole`."""
    if isinstance(value, str):
        value = value.strip()
        if (found := _GROUPED.fullmatch(value)) and (is_whole or value.count(found[1]) > 1):
            value = value.replace(found[1], "")
        elif not (found and found[1] == ","):
            value = value.replace(",", ".")
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return number if math.isfinite(number := float(value)) else None
    return None


def objects(items: Any) -> list[Row]:
    """The objects in what may be a list."""
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def word(value: Any) -> str:
    """A value that names a kind of thing, or nothing if it is not text."""
    return value if isinstance(value, str) else ""


class Store:
    """One private copy of each distinct message, list of tools and text.

    Every request resends its history, so later stages can do their work once for each copy and
    look it up by `id`. The copies live as long as the store, and must never be changed.
    """

    def __init__(self) -> None:
        self._values: dict[int, Any] = {}
        self._texts: dict[str, str] = {}

    def kept(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._texts.setdefault(value, value)
        try:
            # Unlike ==, JSON tells apart the orders of keys, which a template may print.
            digest = hash(msgspec.json.encode(value))
        except (TypeError, ValueError, OverflowError):
            digest = hash(ascii(value))
        known = self._values.get(digest)
        if known is None:
            known = self._values[digest] = self._copy(value)
        elif known != value:
            return self._copy(value)
        return known

    def holds(self, *words: str) -> bool:
        return any(word in text for text in self._texts for word in words)

    def _copy(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._texts.setdefault(value, value)
        if isinstance(value, dict):
            return {key: self._copy(item) for key, item in value.items()}
        return list(map(self._copy, value)) if isinstance(value, list | tuple) else value


class Remarks:
    """Notes that each count the requests, or the rows, that they are true of."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, NoteKind, str]] = Counter()

    def add(self, sentence: str, kind: NoteKind = NoteKind.REMARK, noun: str = "request") -> None:
        """Count one more towards a note. `{}` in the sentence becomes "3 requests"."""
        self._counts[sentence, kind, noun] += 1

    def notes(self) -> list[Note]:
        return [
            Note(say(sentence, prose.count(count, noun)), kind)
            for (sentence, kind, noun), count in self._counts.items()
        ]
