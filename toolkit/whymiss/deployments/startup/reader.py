"""Recognising and reading a server's log."""

from collections import Counter
from collections.abc import Iterable, Iterator

from whymiss import files
from whymiss.deployments.startup import messages, records, starts
from whymiss.deployments.startup.analysis import LogFile, LoggedStarts, StartupLogAnalysis
from whymiss.errors import WhymissError
from whymiss.files import loglines

MAX_COMPILES = 20_000

_FEWEST_KINDS_OF_A_BARE_LOG = 3


def recognises(source: files.Source) -> bool:
    """Whether this is a server's log, other than one with requests and no start."""
    found = list(records.from_lines(loglines.of_head(source)))
    kinds = (message.kind for record in found for message in messages.found_in(record))
    if any(kind not in messages.TELLS_OF_NO_START for kind in kinds):
        return True
    return any(record.has_header for record in found) and not messages.QUOTES_A_PROMPT.search(
        source.head
    )


def may_be_prose(source: files.Source) -> bool:
    """Whether this could be someone's notes, which only mention what a server prints."""
    found = list(records.from_lines(loglines.of_head(source)))
    kinds = {message.kind for record in found for message in messages.found_in(record)}
    has_times = any(record.time is not None for record in found)
    return not has_times and len(kinds) < _FEWEST_KINDS_OF_A_BARE_LOG


def read(source: files.Source) -> StartupLogAnalysis:
    return StartupLogAnalysis(_starts_in(_RotatedLog([source])))


def read_rotated(sources: Iterable[files.Source]) -> StartupLogAnalysis:
    """The files of one log, oldest first. A start may run on from one into the next."""
    log = _RotatedLog(sources)
    data = _starts_in(log)
    data.files = log.files
    return StartupLogAnalysis(data)


class _RotatedLog:
    """The lines of several files, numbered as one."""

    def __init__(self, sources: Iterable[files.Source]) -> None:
        self._sources = sources
        self.files: list[LogFile] = []
        self.damage: list[str] = []

    def lines(self) -> Iterator[loglines.LogLine]:
        last = 0
        for source in self._sources:
            self.files.append(LogFile(source.name, offset := last))
            for line in loglines.read(source):
                last = offset + line.number
                yield line._replace(number=last) if offset else line
            self.damage += source.damage

    def error(self, line: int | None, cause: str) -> WhymissError:
        name, offset = self.files[-1]
        return WhymissError.at(name, line and max(line - offset, 1), cause)


def _starts_in(log: _RotatedLog) -> LoggedStarts:
    reader, steps, last_time = starts.Reader(), Counter[bool](), None
    for record in records.from_lines(log.lines()):
        if record.has_header and record.time is not None and record.time != last_time:
            steps[record.time > (last_time or 0)] += 1
            last_time = record.time
        reader.take(record)
        if reader.compiles > MAX_COMPILES or len(reader.starts) > MAX_COMPILES:
            limit = f"passes the limit of {MAX_COMPILES:,} starts or compiles. Split the log."
            raise log.error(record.numbers[0], limit)
    if steps[False] > max(3 * steps[True], 3):
        raise log.error(None, "has its newest lines first. Reverse it, as `tac` does.")
    if not reader.starts:
        cause = (
            "has none of the lines that vLLM prints while it starts. Collect the log from the "
            "beginning, with VLLM_LOGGING_LEVEL at INFO or DEBUG."
        )
        raise log.error(None, cause)
    return LoggedStarts(list(reader.starts), reader.hit_rate, log.damage)
