"""Lines as records: who wrote each message and when, whatever has been put in front of it."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime

from whymiss.files.loglines import LEVEL, Clock, LogLine

MAIN = "main process"

_MAX_PREFIX = 400
_MAX_LINE = 100_000
_MAX_RECORD = 200_000

_CLOCK = r"(\d\d-\d\d[ T]\d\d:\d\d:\d\d)"
_YEAR_2000 = 946_684_800
_HEADER = re.compile(rf"{LEVEL} {_CLOCK}(?:[.,]\d+)? (?:\[?[\w./-]+:\d+\] ?)?")
_OTHER_CLOCK = re.compile(rf"\d{{4}}-{_CLOCK}")
_SGLANG_HEADER = re.compile(r"\[\d{4}-[\d-]{5} [\d:.]{8,15}((?: [A-Z_]{2,8}\d{1,4}){0,6})\] ")


@dataclass
class LogRecord:
    """A message, with the lines that continue it."""

    container: str
    process: str
    time: float | None
    has_header: bool
    """Whether vLLM's own level and time came before it."""
    year: int | None
    """From a collector's timestamp. vLLM's own has none."""
    lines: list[str]
    numbers: list[int]
    """Of each line."""
    last_message: int = 0
    """Which line begins its last message. Those of one process and one second share a record."""


def from_lines(lines: Iterable[LogLine]) -> Iterator[LogRecord]:
    splitter, record, last_prefix, size = _Splitter(), None, "", 0
    for line in lines:
        new, prefix = splitter.split(line)
        # vLLM repeats the prefix on each line of a message. A wrapped line has none.
        if record and prefix in ("", last_prefix) and size < _MAX_RECORD:
            size += len(line.text)
            record.last_message = len(record.lines) if prefix else record.last_message
            record.lines += new.lines
            record.numbers += new.numbers
            continue
        if record:
            yield record
        record, last_prefix, size = new, prefix, len(line.text)
    if record:
        yield record


class _Splitter:
    def __init__(self) -> None:
        self._clocks = {True: Clock(), False: Clock()}
        self._origins: dict[Clock, int] = {}
        self._waiting: list[str] = []

    def split(self, line: LogLine) -> tuple[LogRecord, str]:
        """A line as a record, and the prefix that a line continuing it would have."""
        text = line.text[:_MAX_LINE]
        header = _HEADER.search(text, 0, _MAX_PREFIX)
        dated = _OTHER_CLOCK.search(text, 0, header.start() if header else _MAX_PREFIX)
        clock = header or dated
        front = header or _SGLANG_HEADER.search(text, 0, _MAX_PREFIX)
        names = [front[1].strip()] if front and not header and front[1] else line.processes
        record = LogRecord(
            line.container,
            self._process(names, bool(header)),
            self._time(line, header) if header or line.stamp else clock and self._time(line, clock),
            bool(header),
            int(dated[0][:4]) if dated else None,
            # People mark lines in bold before they paste them.
            [text[front.end() if front else line.start :].replace("**", "")],
            [line.number],
        )
        return record, "".join([line.container, *names, clock[0] if clock else ""])

    def _time(self, line: LogLine, written: re.Match[str] | None) -> float | None:
        """Return whole seconds, counted as if the log began in the year 2000."""
        # With no collector, other loggers' stamps may be in another zone than vLLM's.
        clock = self._clocks[bool(line.stamp or (written and written.re is _HEADER))]
        if (now := clock.advance(line, written[1] if written else "")) is None:
            return None
        if clock not in self._origins:
            in_2000 = datetime.fromtimestamp(int(now), UTC).replace(year=2000).timestamp()
            self._origins[clock] = int(now) - int(in_2000) + _YEAR_2000
        return float(int(now) - self._origins[clock])

    def _process(self, names: list[str], has_header: bool) -> str:
        """The innermost name. When two ranks' prefixes land on one line, the next line has none."""
        if not names:
            return self._waiting.pop(0) if self._waiting and has_header else MAIN
        *outer, name = names
        kind = re.sub(r"\d+", "", name)
        self._waiting = [one for one in outer if one != name and re.sub(r"\d+", "", one) == kind]
        return name
