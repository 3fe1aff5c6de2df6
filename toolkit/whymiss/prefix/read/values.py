"""Converts, unwraps and interns the values of a row, which may be JSON text or flattened keys."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Annotated, Any, TypeVar

import msgspec

from whymiss import files, prose
from whymiss.errors import WhymissError
from whymiss.findings import Note, NoteKind
from whymiss.sensitive import fill

Row = dict[str, Any]
PlacedRow = tuple[object, int | None, Any]
"""The source, the line and the row. A row that cannot be parsed is the error that says why."""
Target = TypeVar("Target")
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]

BAD_INPUT = (WhymissError, msgspec.ValidationError, RecursionError)
MISSING = {"", "-", "n/a", "#n/a", "na", "<na>", "nan", "none", "null", "\\n"}
"""How exports write an empty cell, in lower case."""
_GROUPED = re.compile(r"[1-9]\d{0,2}([,.'\s])\d{3}(?:\1\d{3})*(?:(?!\1)[,.]\d+)?")

MAX_DEPTH = 12
"""How far down in a row anything is looked for."""

_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{\[])')
_STREAM = re.compile(r'\A(?:(?:event|id|retry|):.*\s+)*+data: ?[{\[]|\A\{".*\}\s*\n\{"')


def convert(value: Any, target: type[Target], at: str = "") -> Target:
    """Convert a value to a type, leniently: pandas turns 1 into 1.0, and CSV into "1".

    `at` is where the value stands, for the error.
    """
    try:
        return msgspec.convert(value, target, strict=False)
    except UnicodeEncodeError:
        # Text that was cut in the middle of an emoji holds half a surrogate pair.
        return convert(files.well_formed_json(value), target, at)
    except msgspec.ValidationError as error:
        if not at:
            raise
        problem, _, inner = str(error).partition(" - at `$")
        raise msgspec.ValidationError(f"{problem} - at `{at}{inner or '`'}") from None


@lru_cache(maxsize=4096)
def plain_name(key: object) -> str:
    """Spell `Lora Name`, `lora-name` and `loraName` as `lora_name`."""
    words = re.sub(r"(?<=[A-Za-z][a-z]{2})(?=[A-Z])", " ", str(key)).lower()
    return "_".join(re.findall(r"[^\W_]+", words))


def parse_number(value: Any, is_whole: bool = False) -> float | None:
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
    """Return the dicts in a list, or none if the value is not a list."""
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def as_text(value: Any) -> str:
    """Return a value if it is text, and otherwise ""."""
    return value if isinstance(value, str) else ""


class InternStore:
    """Keeps one private copy of each distinct message, list of tools and text.

    Every request resends its history, so later stages can do their work once for each copy and
    look it up by `id`. The copies live as long as the store, and must never be changed.
    """

    def __init__(self) -> None:
        self._values: dict[int, Any] = {}
        self.texts: dict[str, str] = {}

    def intern(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.texts.setdefault(value, value)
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

    def _copy(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.texts.setdefault(value, value)
        if isinstance(value, dict):
            return {key: self._copy(item) for key, item in value.items()}
        return list(map(self._copy, value)) if isinstance(value, list | tuple) else value


def once_each(function: Callable[..., Target]) -> Callable[..., Target]:
    """Cache a function by the identity of its first argument, and the values of the others."""
    known: dict[object, tuple[object, Target]] = {}

    def cached(value: object, *others: object) -> Target:
        if (key := (id(value), others)) not in known:
            known[key] = value, function(value, *others)  # Held, so that its `id` is not reused.
        return known[key][1]

    return cached


class Remarks:
    """Collects notes, each with a count of the requests or rows that it is true of."""

    def __init__(self) -> None:
        self._counts: Counter[tuple[str, NoteKind, str]] = Counter()

    def add(self, sentence: str, kind: NoteKind = NoteKind.REMARK, noun: str = "request") -> None:
        """Count one more towards a note. `{}` in the sentence becomes "3 requests"."""
        self._counts[sentence, kind, noun] += 1

    def notes(self) -> list[Note]:
        return [
            Note(fill(sentence, prose.count(count, noun)), kind)
            for (sentence, kind, noun), count in self._counts.items()
        ]


def unwrap(value: Any) -> Any:
    """Decode a value's top level from JSON text, OTLP's lists or flattened keys."""
    if isinstance(value, str):
        if not _JSON_START.match(value):
            return value
        try:
            value = files.parse_json(value, "text")
        except WhymissError:
            return value
    if isinstance(value, list) and _is_pairs(value):
        value = _pairs_to_dict(value)
    if isinstance(value, dict):
        for key in value:
            if isinstance(key, str) and "." in key:
                return _unflatten(value)
    return value


def stream_events(value: Any) -> list[Any]:
    """Return the events of a stream that was kept as text: server-sent, or one on each line."""
    if not (isinstance(value, str) and _STREAM.search(value)):
        return []
    lines = (line.removeprefix("data:") for line in value.split("\n"))
    return [event for event in map(unwrap, lines) if isinstance(event, dict)] or [{}]


def value_at(value: Any, steps: list[str]) -> Any:
    """Return the value that a path leads to, or None."""
    for step in steps:
        value = unwrap(value)
        if isinstance(value, dict):
            value = value.get(step, value.get(plain_name(step)))  # A CSV's columns are renamed.
        elif isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", step):
            value = value[int(step)] if -len(value) <= int(step) < len(value) else None
        else:
            return None
    return value


def leaves(holder: Row, depth: int, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield each value in nested objects with its dotted path, down to `depth`."""
    for key, given in holder.items():
        if isinstance(value := unwrap(given), dict) and value and len(path) < depth:
            yield from leaves(value, depth, (*path, str(key)))
        else:
            yield ".".join((*path, str(key))), value


def _is_pairs(items: list[Any]) -> bool:
    return bool(items) and all(
        isinstance(item, dict) and isinstance(item.get("key"), str) and "value" in item
        for item in items
    )


def _pairs_to_dict(items: list[Row]) -> Row:
    return {item["key"]: _otlp_value(item["value"]) for item in items}


def _otlp_value(value: Any) -> Any:
    """Return the value inside one of OTLP's, such as `{"intValue": "7"}`."""
    if not (isinstance(value, dict) and len(value) == 1):
        return value
    [(kind, inner)] = value.items()
    if not str(kind).lower().endswith("value"):
        return value
    if isinstance(inner, dict) and isinstance(items := inner.get("values", []), list):
        return _pairs_to_dict(items) if _is_pairs(items) else list(map(_otlp_value, items))
    is_whole = kind.startswith("int") and re.fullmatch(r"[0-9]{1,20}", str(inner))
    return int(inner) if is_whole else inner


def _unflatten(flat: Row) -> Row:
    """Turn `{"a.0.b": 1}` into `{"a": [{"b": 1}]}`. If a key is also a parent, its children win."""
    root = _Unflattened()
    for key, value in flat.items():
        *parents, last = str(key).split(".", MAX_DEPTH)
        holder = root
        for parent in parents:
            if not isinstance(child := holder.get(parent), _Unflattened):
                holder[parent] = _Unflattened(child if isinstance(child, dict) else {})
            holder = holder[parent]
        if not isinstance(holder.get(last), _Unflattened):
            holder[last] = value
    return {key: _with_lists(value) for key, value in root.items()}


class _Unflattened(dict[str, Any]):
    """Marks an object made here, which can be added to without changing the row."""


def _with_lists(value: Any) -> Any:
    if not isinstance(value, _Unflattened):
        return value
    if all(re.fullmatch(r"[0-9]{1,9}", str(key)) for key in value):
        return [_with_lists(value[key]) for key in sorted(value, key=int)]
    return {key: _with_lists(item) for key, item in value.items()}
