"""A log's lines, freed of colour and JSON formatting, with who wrote each one."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from whymiss.files import wrappers
from whymiss.files.source import Source

LEVEL = "(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)"

_MAX_PREFIX = 400
_COLOUR = re.compile(r"\x1b\[[\d;]{0,20}[mK]")
# A colour code loses its escape character in many ways.
_MANGLED_COLOUR = re.compile(r"(?:\\x1b|\\u001b|\\033|#033|\^\[|\ufffd|␛)?\[[\d;]{1,20}m")
_QUOTED_PART = re.compile(r"""['"].*['"]""", re.S)
_OWN_HEADER = re.compile(rf"""{LEVEL} \d\d-\d\d|[VIWE]\d{{4}} \d|['"]""")
_PROCESS = re.compile(r"\((\w[^()]{0,60}?) pid=\d+(?:, ip=[\w.:]+)?\)|\[rank\d+\](?=:)")
_CONTAINER = re.compile(rf"\s*{wrappers.CONTAINER}")
_RUNTIME_PREFIX = re.compile(wrappers.TIMESTAMP)
_MESSAGE_KEYS = ("log", "message", "msg", "textPayload", "MESSAGE")
_TIME_KEYS = ("time", "timestamp", "asctime", "@timestamp")


class LogLine(NamedTuple):
    number: int
    text: str
    """The whole line, prefixes included."""
    container: str
    processes: list[str]
    """Each prefix that names a process or a rank, outermost first, without its brackets."""
    start: int
    """Where the program's own text begins."""

    @property
    def message(self) -> str:
        return self.text[self.start :]


def read(source: Source) -> Iterator[LogLine]:
    return (cleaned(number, line) for number, line in source.lines(keep_prefixes=True))


def of_head(source: Source) -> list[LogLine]:
    return [cleaned(number, line) for number, line in enumerate(source.head.split("\n"), 1) if line]


def cleaned(number: int, line: str) -> LogLine:
    text = _without_colour(_message_of(line))
    header = _OWN_HEADER.search(text, 0, _MAX_PREFIX)
    front = text[: header.start() if header else _MAX_PREFIX]
    container, processes = _CONTAINER.match(front), list(_PROCESS.finditer(front))
    marks = [container, _RUNTIME_PREFIX.match(front), *processes]
    return LogLine(
        number,
        text,
        (container["service"] or container["pod"]) if container else "",
        [process[0].strip("()[]") for process in processes],
        max((mark.end() for mark in marks if mark), default=0),
    )


def _without_colour(line: str) -> str:
    """A mangled code stays where it is in quotes, since it may be part of a prompt."""
    line = _COLOUR.sub("", line)
    if not _MANGLED_COLOUR.search(line):
        return line
    start, end = quoted.span() if (quoted := _QUOTED_PART.search(line)) else (0, 0)
    before, after = (_MANGLED_COLOUR.sub("", part) for part in (line[:start], line[end:]))
    return before + line[start:end] + after


def _message_of(line: str) -> str:
    """The line that a JSON formatter put in an object, with its time and process before it."""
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
