"""Times and durations as logs write them, in seconds."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any

from whymiss.prefix.read.values import Row

_UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 10**3),
    **dict.fromkeys(("us", "µs", "micros", "microseconds"), 10**6),
    **dict.fromkeys(("ns", "nano", "nanos", "nanoseconds"), 10**9),
}
UNIT_SUFFIX = rf"(?:_(?:unix|epoch|in))?(?:_(?:{'|'.join(_UNITS)}))?"
"""What may follow the name of a time, as a pattern."""
# Since 1970, each of these is 1973 in the finer unit and the year 5138 in the coarser.
_MAGNITUDES = ((1e17, 10**9), (1e14, 10**6), (1e11, 10**3))
_WITH_UNIT = re.compile(r"([\d.]+) ?([a-zµ]+)")


def moment(value: Any, name: str = "", per_second: int = 1) -> float | None:
    """A time in seconds, or None if it is not one. `per_second` is for small bare numbers."""
    if (number := _number(value)) is not None:
        by_size = next((unit for least, unit in _MAGNITUDES if number >= least), None)
        return number / (by_size or _unit_in(name) or (per_second if number < 1e9 else 1))
    if isinstance(value, list) and len(value) == 2:
        value = {"seconds": value[0], "nanos": value[1]}
    if isinstance(value, dict):
        return _of_parts(value)
    with suppress(ValueError, OverflowError, TypeError):
        when = _parsed(value.strip()) if isinstance(value, str) else value
        if isinstance(when, datetime):
            return (when if when.tzinfo else when.replace(tzinfo=UTC)).timestamp()
    return None


def duration(value: Any, name: str) -> float | None:
    """A duration in seconds, or None unless it or its name gives the unit."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, str) and (written := _WITH_UNIT.fullmatch(value.strip())):
        value, name = written.groups()
    number, unit = _number(value), _unit_in(name)
    return None if number is None or unit is None or number < 0 else number / unit


def _unit_in(name: str) -> int | None:
    return _UNITS.get(name.rpartition("_")[2])


def _number(value: Any) -> float | None:
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with suppress(ValueError, OverflowError):
            return number if math.isfinite(number := float(value)) else None
    return None


def _of_parts(parts: Row) -> float | None:
    seconds = _number(parts.get("seconds"))
    return None if seconds is None else seconds + (_number(parts.get("nanos")) or 0) / 1e9


def _parsed(text: str) -> datetime:
    # With dots the day comes first. With slashes it may be the month, so those are not read.
    text = re.sub(r"^(\d\d)\.(\d\d)\.(\d{4})\b", r"\3-\2-\1", text)
    try:
        return datetime.fromisoformat(text.removesuffix(" UTC").replace("/", "-", 2))
    except ValueError:
        return parsedate_to_datetime(text)
