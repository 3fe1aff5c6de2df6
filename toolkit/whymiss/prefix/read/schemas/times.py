"""Parses times and durations as logs write them, into seconds."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from dateutil import parser

from whymiss.prefix.read.calls import ApiCall, LogEntry
from whymiss.prefix.read.values import Remarks, parse_number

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
_DAY_AND_MONTH = re.compile(r"\s*(?:[A-Za-z]+[.,]* +)?(\d\d?)([-/.])(\d\d?)\2\d\d")
_DATE_OR_CLOCK = re.compile(r"\d{4}|\d\D\d\d?\D\d\d")
# What Kibana, nginx and JavaScript add, and dateutil refuses or misreads.
_DECORATION = re.compile(r"@|(?<=/\d{4}):|(?:GMT|UTC)(?=[+-])|\(.*\)")
# Hours from UTC. Any other name is taken for UTC, which keeps the steps between times.
_ZONES = {"PST": -8, "PDT": -7, "MST": -7, "MDT": -6, "CST": -6, "CDT": -5, "EST": -5, "EDT": -4}
_ZONES |= {"BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "AEST": 10, "AEDT": 11}


class Timestamps(NamedTuple):
    """Holds a record's times as it gives them, each with its key's name."""

    start: tuple[Any, str] | None
    end: tuple[Any, str] | None
    seconds: float | None
    is_ambiguous: bool
    """Whether the name of `start` leaves open that it is the end."""


def assign_times(dated: Sequence[tuple[LogEntry, Timestamps]], remarks: Remarks) -> None:
    """Give each occurrence its times, with the day and the month settled by all the dates."""
    values = (stamp[0] for _, stamps in dated for stamp in stamps[:2] if stamp)
    day_first = _is_day_first({one for one in values if isinstance(one, str)}, remarks)
    for entry, stamps in dated:
        start, end = (stamp and parse_time(*stamp, day_first) for stamp in stamps[:2])
        if (stamps.start and start is None) or (stamps.end and end is None):
            remarks.add("Could not read {}, as a date or as a number.", noun="time")
        is_derived = stamps.seconds is not None and (start is None) != (end is None)
        if is_derived and stamps.seconds is not None:
            start = (end or 0) - stamps.seconds if start is None else start
            end = start + stamps.seconds
        entry.start = end if start is None else start
        if isinstance(entry, ApiCall):
            entry.end, entry.time_is_ambiguous = end, is_derived and stamps.is_ambiguous


def parse_time(value: Any, name: str = "", day_first: bool | None = None) -> float | None:
    """Read a time in seconds. Without `day_first`, a date such as 01/02/2026 is not one."""
    if (number := parse_number(value)) is not None:
        if 2e13 <= number < 2.1e13 and not _unit_in(name):  # As ms, it would be after 2600.
            with suppress(ValueError):
                whole = datetime.strptime(f"{int(number)}Z", "%Y%m%d%H%M%S%z")
                return whole.timestamp() + number % 1
        by_size = next((unit for least, unit in _MAGNITUDES if number >= least), None)
        return number / (by_size or _unit_in(name) or 1)
    if isinstance(value, list) and len(value) == 2:
        value = {"seconds": value[0], "nanos": value[1]}
    if isinstance(value, dict) and (seconds := parse_number(value.get("seconds"))) is not None:
        return seconds + (parse_number(value.get("nanos")) or 0) / 1e9
    with suppress(ValueError, OverflowError, TypeError):
        when = _parsed(value[:100], day_first) if isinstance(value, str) else value
        if isinstance(when, datetime):
            return (when if when.tzinfo else when.replace(tzinfo=UTC)).timestamp()
    return None


def parse_duration(value: Any, name: str) -> float | None:
    """Read a duration in seconds, or None unless it or its name gives the unit."""
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, str) and (written := _WITH_UNIT.fullmatch(value.strip())):
        value, name = written.groups()
    unit = _unit_in(name)
    number = parse_number(value, is_whole=unit != 1 and "." not in str(value))
    return None if number is None or unit is None or number < 0 else number / unit


def _unit_in(name: str) -> int | None:
    return _UNITS.get(name.rpartition("_")[2])


def _parsed(text: str, day_first: bool | None) -> datetime | None:
    with suppress(ValueError):
        return datetime.fromisoformat(text)  # Most are, and this is 200 times as fast.
    has_order = bool(_DAY_AND_MONTH.match(text))
    if (has_order and day_first is None) or not _DATE_OR_CLOCK.search(text):
        return None
    when: datetime = parser.parse(
        _DECORATION.sub(" ", text),
        default=datetime(2000, 1, 1),
        dayfirst=has_order and day_first,
        tzinfos=lambda zone, offset: offset or 3600 * _ZONES.get(zone, 0),
    )
    return when


def _is_day_first(texts: set[str], remarks: Remarks) -> bool:
    dates = {found.groups(): text for text in texts if (found := _DAY_AND_MONTH.match(text))}
    has_day_first = any(int(first) > 12 or mark == "." for first, mark, _ in dates)
    if has_day_first != any(int(second) > 12 for *_, second in dates) or not dates:
        return has_day_first

    def span(day_first: bool) -> float:
        moments = [parse_time(text, "", day_first) or 0 for text in dates.values()]
        return round((max(moments) - min(moments)) / 86_400)

    order = "day, month" if (day_first := span(True) < span(False)) else "month, day"
    remarks.add(
        f"The log's dates are ambiguous, and were read as {order}. Write them as 2026-01-31."
    )
    return day_first
