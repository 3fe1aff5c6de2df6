"""Parses JSON within limits, with errors that name the line."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from whymiss.errors import WhymissError
from whymiss.files.decoding import well_formed
from whymiss.files.source import Source

MAX_NESTING = 100

_BETWEEN_ITEMS = re.compile(r"[\s,\ufeff]*")
_OPENS_A_DOCUMENT = re.compile(r"\s*(\{|\[\s*[{\]])")
# The first line is a whole object, or it is damaged and the second starts an object.
_ONE_A_LINE = re.compile(r"\s*+(\{[^\n]*(\},?[ \t]*\n|\n\{|\Z)|[^\n]*[^\s,\[][ \t]*\n\{)")


class JsonItem(NamedTuple):
    """Holds the text of one JSON value, and where it starts."""

    place: str
    line: int
    text: str


def json_items(source: Source) -> Iterator[JsonItem]:
    """Yield the text of each value in JSON Lines, an array, or objects that follow one another.

    A last one that was cut short is left out, and noted as damage.
    """
    if _ONE_A_LINE.match(source.head) or not _OPENS_A_DOCUMENT.match(source.head):
        return _lines(source)
    return _items_of_document(source)


def parse_json(text: str, source: object, line: int = 1) -> Any:
    """Parse JSON that starts on `line` of `source`, keeping the order of keys."""
    try:
        value = _loads(text)
        if text.count("[") + text.count("{") <= MAX_NESTING or not _is_too_deep(value):
            return value
    except json.JSONDecodeError as error:
        cause = f"is not valid JSON: {error.msg} (column {error.colno})."
        raise WhymissError.at(source, line + error.lineno - 1, cause) from None
    except ValueError as error:
        raise WhymissError.at(source, line, f"is not valid JSON: {error}.") from None
    except RecursionError:
        pass
    raise WhymissError.at(source, line, f"nests deeper than the limit of {MAX_NESTING} levels.")


def _lines(source: Source) -> Iterator[JsonItem]:
    has_one = False
    for number, line in source.lines():
        # Files joined with cat keep the BOM of each.
        if not (text := line.removeprefix("\ufeff").rstrip().removesuffix(",")):
            continue
        if has_one and number == source.open_line and text[0] == "{" and _end_of(text, 0) is None:
            source.note_cut(number, "this line")
            return
        has_one = True
        yield JsonItem(source.name, number, text)


def _items_of_document(source: Source) -> Iterator[JsonItem]:
    text = source.text().rstrip()
    is_array = text.lstrip().startswith("[")
    start = _skip(text, text.index("[") + 1 if is_array else 0)
    line, counted, count = 1, 0, 0
    while start < len(text) and not (is_array and text[start : start + 2] == "]"):
        line, counted, count = line + text.count("\n", counted, start), start, count + 1
        end = _end_of(text, start)
        if end is None and count > 1 and _runs_out(text, start):
            break
        if end is None:  # A broken item ends where a line opens as its own did.
            end = text.find(text[max(text.rfind("\n", 0, start), 0) : start + 1], start + 1)
        place = source.name if line > 1 else f"{source}, item {count}"
        yield JsonItem(place, line, text[start:end] if end > 0 else text[start:])
        if end < 0:
            return
        start = _skip(text, end)
    if text[start:] != ("]" if is_array else ""):
        source.note_cut(text.count("\n") + 1, "its JSON")


def _end_of(text: str, start: int) -> int | None:
    try:
        return json.JSONDecoder().raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return None


def _runs_out(text: str, start: int) -> bool:
    """Tell whether the value at `start` is sound as far as the text goes."""
    try:
        msgspec.json.decode(text[start:], type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        return "truncated" in str(error)
    return False


def _skip(text: str, start: int) -> int:
    gap = _BETWEEN_ITEMS.match(text, start)
    return gap.end() if gap else start


def _loads(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        # Slower, but it takes the NaN that Python writes, and its errors give a line.
        return well_formed_json(json.loads(text))


def well_formed_json(value: Any) -> Any:
    return json.loads(well_formed(json.dumps(value, ensure_ascii=False, default=str)))


def _is_too_deep(value: Any) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_NESTING + 1):
        inner = (one.values() if isinstance(one, dict) else one for one in level)
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    return bool(level)
