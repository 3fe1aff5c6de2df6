"""Lines as records: who wrote each message and when, whatever has been put in front of it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta

import msgspec

MAIN = "main process"

_MAX_PREFIX = 400
_MAX_LINE = 100_000
_MAX_RECORD = 200_000

_LEVEL = "(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)"
_CLOCK = r"(\d\d)-(\d\d)[ T](\d\d):(\d\d):(\d\d)"
# Colour codes lose their escape character in many ways, and people mark lines in bold.
_DECORATION = re.compile(r"(?:\x1b|\\x1b|\\u001b|\\033|#033|\^\[|\ufffd|␛)?\[[\d;]{1,20}m|\*\*")
_HEADER = re.compile(rf"{_LEVEL} {_CLOCK}(?:[.,]\d+)? (?:\[?[\w./-]+:\d+\] ?)?")
_OTHER_CLOCK = re.compile(rf"\d{{4}}-{_CLOCK}")
_PROCESS = re.compile(r"\((\w[^()]{0,60}?) pid=\d+(?:, ip=[\w.:]+)?\)|\[rank\d+\](?=:)")
_CONTAINER = re.compile(rf"\s*(?:(?!{_LEVEL}\b)([A-Za-z][\w.-]*)\s+\| |\[pod/([^\]]+)\] )")
_RUNTIME_PREFIX = re.compile(r"^\d{4}-[\d-]+T[\d:.]+(?:Z|[+-][\d:]+) (?:std(?:out|err) [FP] )?")
_MESSAGE_KEYS = ("log", "message", "msg", "textPayload", "MESSAGE")
_TIME_KEYS = ("time", "timestamp", "asctime", "@timestamp")


@dataclass
class Record:
    """One message, with the lines that continue it."""

    line: int
    container: str
    process: str
    time: float | None
    has_header: bool
    """Whether vLLM's own level and time came before it."""
    lines: list[str] = field(default_factory=list)


def of(lines: Iterable[tuple[int, str]]) -> Iterator[Record]:
    splitter, record, last_prefix, size = _Splitter(), None, "", 0
    for number, line in lines:
        new, prefix = splitter.split(number, line)
        # vLLM repeats the prefix on each line of a message. A wrapped line has none.
        if record and prefix in ("", last_prefix) and size < _MAX_RECORD:
            size += len(line)
            record.lines += new.lines
            continue
        if record:
            yield record
        record, last_prefix, size = new, prefix, len(line)
    if record:
        yield record


class _Splitter:
    def __init__(self) -> None:
        self._clocks = {True: _Clock(), False: _Clock()}
        self._waiting: list[str] = []

    def split(self, number: int, line: str) -> tuple[Record, str]:
        line = _DECORATION.sub("", _unwrapped(line[:_MAX_LINE]))
        front = line[:_MAX_PREFIX]
        header = _HEADER.search(front)
        before = front[: header.start()] if header else front
        container, processes = _CONTAINER.match(before), list(_PROCESS.finditer(before))
        clock = header or _OTHER_CLOCK.search(front)
        marks = [header, container, _RUNTIME_PREFIX.match(front), *processes]
        start = max((mark.end() for mark in marks if mark), default=0)
        record = Record(
            number,
            (container[1] or container[2]) if container else "",
            self._process(processes, bool(header)),
            self._clocks[bool(header)].seconds(clock) if clock else None,
            bool(header),
            [line[start:]],
        )
        who = record.container + "".join(process[0] for process in processes)
        return record, who + (clock[0] if clock else "")

    def _process(self, marks: list[re.Match[str]], has_header: bool) -> str:
        """The innermost. When two ranks' prefixes land on one line, the next line has none."""
        if not marks:
            return self._waiting.pop(0) if self._waiting and has_header else MAIN
        *outer, name = (mark[0].strip("()[]") for mark in marks)
        kind = re.sub(r"\d+", "", name)
        self._waiting = [one for one in outer if one != name and re.sub(r"\d+", "", one) == kind]
        return name


class _Clock:
    """Seconds on one scale, from dates that have no year."""

    def __init__(self) -> None:
        self._last: datetime | None = None
        self._shift = timedelta()
        self._known: tuple[tuple[str, ...], float] | None = None

    def seconds(self, match: re.Match[str]) -> float | None:
        if self._known and self._known[0] == match.groups():
            return self._known[1]
        month, day, hour, minute, second = map(int, match.groups())
        try:
            now = datetime(2000, month, day, hour, minute, second)  # A leap year.
        except ValueError:
            return None
        if last := self._last:
            step = (last.month, last.day, month, day)
            days = {(12, 31, 1, 1): 366, (1, 1, 12, 31): -366, (2, 28, 3, 1): -1, (3, 1, 2, 28): 1}
            self._shift += timedelta(days.get(step, 0))
        self._last = now
        self._known = match.groups(), (now - datetime(2000, 1, 1) + self._shift).total_seconds()
        return self._known[1]


def _unwrapped(line: str) -> str:
    """Docker's log files and JSON formatters hold each line in an object."""
    if not line.startswith("{"):
        return line
    try:
        fields = msgspec.json.decode(line, type=dict)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return line
    message = next((fields[key] for key in _MESSAGE_KEYS if key in fields), None)
    if not isinstance(message, str):
        return line
    time = next((fields[key] for key in _TIME_KEYS if key in fields), "")
    pid = fields.get("process") or fields.get("pid")
    who = f"({fields.get('processName', 'Process')} pid={pid}) " if pid else ""
    return f"{time} {who}{message.rstrip()}"
