"""Parses a log's lines: strips colour and JSON formatting, and finds who wrote each and when."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec

from whymiss.files import decoding
from whymiss.files.source import Source

LEVEL = "(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)"

_MAX_PREFIX = 400
_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}[mK]")
# Pasting may drop a code's escape character. In quotes, the same text may be part of a prompt.
_BARE_COLOUR = re.compile(r"""\[[\d;]{1,20}m|(['"].*)""", re.S)
_OWN_HEADER = re.compile(rf"""{LEVEL} \d\d-\d\d|[VIWE]\d{{4}} \d|['"]""")
_PROCESS = re.compile(r"\((\w[^()]{0,60}?) pid=\d+(?:, ip=[\w.:]+)?\)|\[rank\d+\](?=:)")
_CONTAINER = re.compile(rf"\s*{decoding.CONTAINER}")
_RUNTIME_PREFIX = re.compile(decoding.TIMESTAMP)
_MESSAGE_KEYS = ("log", "message", "msg", "textPayload", "MESSAGE")
_TIME_KEYS = ("time", "timestamp", "asctime", "@timestamp")
_DAY = 86_400


class LogLine(NamedTuple):
    """Holds one line of a log, with what its prefixes say."""

    number: int
    text: str
    """The whole line, prefixes included."""
    container: str
    processes: list[str]
    """Each prefix that names a process or a rank, outermost first, without its brackets."""
    start: int
    """Where the program's own text begins."""
    stamp: str
    """The time, with its zone, that a collector put before it."""

    @property
    def message(self) -> str:
        return self.text[self.start :]


class Clock:
    """Gives each line's time: its collector's stamp, or else the time that its program wrote.

    A program's stamp has no zone, and vLLM's has no year, so only the steps between them count.
    """

    def __init__(self) -> None:
        self.now: float | None = None
        """In seconds since 1970. With no collector, the year is taken for 2000, a leap year."""
        self._collected, self._written = "", ""

    def advance(self, line: LogLine, written: str = "") -> float | None:
        """Take the next line, and its own stamp as `MM-DD HH:MM:SS` if it has one."""
        with suppress(ValueError):
            if line.stamp and line.stamp != self._collected:
                self.now = datetime.fromisoformat(line.stamp).timestamp()
            elif written and self.now is None:
                self.now = _in_2000(written)
            elif self.now and written and self._written not in ("", written):
                step = _in_2000(written) - _in_2000(self._written)
                # The year may have turned, and most years have no 29 February.
                days = 366 * ((step < -183 * _DAY) - (step > 365 * _DAY))
                skipped = {"02-2803-01": -1, "03-0102-28": 1}.get(
                    self._written[:5] + written[:5], 0
                )
                self.now += step + (days + skipped) * _DAY
            self._collected, self._written = line.stamp or self._collected, written or self._written
        return self.now


def _in_2000(stamp: str) -> float:
    return datetime.fromisoformat(f"2000-{stamp}").replace(tzinfo=UTC).timestamp()


def read(source: Source) -> Iterator[LogLine]:
    return (parse_line(number, line) for number, line in source.lines(keep_prefixes=True))


def read_head(source: Source) -> list[LogLine]:
    return [
        parse_line(number, line) for number, line in enumerate(source.head.split("\n"), 1) if line
    ]


def parse_line(number: int, line: str) -> LogLine:
    text = _BARE_COLOUR.sub(r"\1", _COLOUR.sub("", _message_of(line)))
    header = _OWN_HEADER.search(text, 0, _MAX_PREFIX)
    front = text[: header.start() if header else _MAX_PREFIX]
    container, processes = _CONTAINER.match(front), list(_PROCESS.finditer(front))
    stamp = _RUNTIME_PREFIX.match(front, container.end() if container else 0)
    marks = [container, stamp, *processes]
    return LogLine(
        number,
        text,
        (container["service"] or container["pod"]) if container else "",
        [process[0].strip("()[]") for process in processes],
        max((mark.end() for mark in marks if mark), default=0),
        stamp[0].partition(" ")[0] if stamp else "",
    )


def _message_of(line: str) -> str:
    """Take a line out of a JSON formatter's object, and put its time and process before it."""
    if (opening := line.find("{", 0, _MAX_PREFIX)) < 0:
        return line
    # A collector's own prefix may stand before the object.
    prefix = line[:opening]
    if prefix and not (_RUNTIME_PREFIX.fullmatch(prefix) or _CONTAINER.fullmatch(prefix)):
        return line
    try:
        fields = msgspec.json.decode(line[opening:], type=dict)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return line
    message = next((fields[key] for key in _MESSAGE_KEYS if key in fields), None)
    if not isinstance(message, str):
        return line
    time = next((fields[key] for key in _TIME_KEYS if key in fields), "")
    pid = fields.get("process") or fields.get("pid")
    who = f"({fields.get('processName', 'Process')} pid={pid}) " if pid else ""
    return f"{prefix}{time} {who}{message.rstrip()}"
