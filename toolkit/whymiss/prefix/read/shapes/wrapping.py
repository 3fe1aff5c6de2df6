"""Undoing what tools do to a value to store it: JSON as text, OTLP's lists, flattened keys."""

import re
from typing import Any

from whymiss import files
from whymiss.errors import WhymissError
from whymiss.prefix.read.values import Row, plain_name

MAX_DEPTH = 12
"""How far down in a row anything is looked for."""

_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*[{\[])')
_STREAM = re.compile(r'\A(?:(?:event|id|retry|):.*\s+)*+data: ?[{\[]|\A\{".*\}\s*\n\{"')


def opened(value: Any) -> Any:
    """A value as plain objects and lists, at its top level."""
    if isinstance(value, str):
        if not _JSON_START.match(value):
            return value
        try:
            value = files.parse_json(value, "text")
        except WhymissError:
            return value
    if isinstance(value, list) and _is_pairs(value):
        value = _of_pairs(value)
    if isinstance(value, dict):
        for key in value:
            if isinstance(key, str) and "." in key:
                return _nested(value)
    return value


def events(value: Any) -> list[Any]:
    """Return the events of a stream that was kept as text: server-sent, or one on each line."""
    if not (isinstance(value, str) and _STREAM.search(value)):
        return []
    lines = (line.removeprefix("data:") for line in value.split("\n"))
    return [event for event in map(opened, lines) if isinstance(event, dict)] or [{}]


def at(value: Any, steps: list[str]) -> Any:
    """What a path leads to, or None."""
    for step in steps:
        value = opened(value)
        if isinstance(value, dict):
            value = value.get(step, value.get(plain_name(step)))  # A CSV's columns are renamed.
        elif isinstance(value, list) and re.fullmatch(r"-?[0-9]{1,9}", step):
            value = value[int(step)] if -len(value) <= int(step) < len(value) else None
        else:
            return None
    return value


def _is_pairs(items: list[Any]) -> bool:
    return bool(items) and all(
        isinstance(item, dict) and isinstance(item.get("key"), str) and "value" in item
        for item in items
    )


def _of_pairs(items: list[Row]) -> Row:
    return {item["key"]: _typed(item["value"]) for item in items}


def _typed(value: Any) -> Any:
    """The value inside one of OTLP's, such as `{"intValue": "7"}`."""
    if not (isinstance(value, dict) and len(value) == 1):
        return value
    [(kind, inner)] = value.items()
    if not str(kind).lower().endswith("value"):
        return value
    if isinstance(inner, dict) and isinstance(items := inner.get("values", []), list):
        return _of_pairs(items) if _is_pairs(items) else list(map(_typed, items))
    is_whole = kind.startswith("int") and re.fullmatch(r"[0-9]{1,20}", str(inner))
    return int(inner) if is_whole else inner


def _nested(flat: Row) -> Row:
    """`{"a.0.b": 1}` as `{"a": [{"b": 1}]}`. Where a key is also a parent, its children win."""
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
    """An object made here, which can be added to without changing the row."""


def _with_lists(value: Any) -> Any:
    if not isinstance(value, _Unflattened):
        return value
    if all(re.fullmatch(r"[0-9]{1,9}", str(key)) for key in value):
        return [_with_lists(value[key]) for key in sorted(value, key=int)]
    return {key: _with_lists(item) for key, item in value.items()}
