"""Recognising and reading vLLM's start-up log."""

from collections import Counter

from whymiss import files
from whymiss.deployments.startup import messages, records
from whymiss.deployments.startup.result import LoggedStarts, StartupLog
from whymiss.errors import WhymissError
from whymiss.files import loglines

MAX_COMPILES = 20_000


def recognises(source: files.Source) -> bool:
    """Whether this is a server's log, other than one with requests and no start."""
    found = list(records.from_lines(loglines.of_head(source)))
    kinds = (kind for record in found for kind, _ in messages.found_in(record))
    if any(kind not in messages.TELLS_OF_NO_START for kind in kinds):
        return True
    return any(record.has_header for record in found) and not messages.QUOTES_A_PROMPT.search(
        source.head
    )


def read(source: files.Source) -> StartupLog:
    reader, steps, last_time = messages.Reader(), Counter[bool](), None
    for record in records.from_lines(loglines.read(source)):
        if record.has_header and record.time is not None and record.time != last_time:
            steps[record.time > (last_time or 0)] += 1
            last_time = record.time
        reader.take(record)
        if reader.compiles > MAX_COMPILES or len(reader.starts) > MAX_COMPILES:
            limit = f"passes the limit of {MAX_COMPILES:,} starts or compiles. Split the log."
            raise WhymissError.at(source, record.line, limit)
    if steps[False] > max(3 * steps[True], 3):
        raise WhymissError.at(
            source, None, "has its newest lines first. Reverse it, as `tac` does."
        )
    if not reader.starts:
        cause = (
            "has none of the lines that vLLM prints while it starts. Collect the log from the "
            "beginning, with VLLM_LOGGING_LEVEL at INFO or DEBUG."
        )
        raise WhymissError.at(source, None, cause)
    return StartupLog(LoggedStarts(list(reader.starts), reader.hit_rate, source.damage))
