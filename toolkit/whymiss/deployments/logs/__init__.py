"""vLLM's start-up log: `records` cuts it up, `messages` reads it into `starts`, `log` shows it."""

from collections import Counter

from whymiss import files
from whymiss.deployments.logs import messages, records
from whymiss.deployments.logs.log import StartupLog
from whymiss.errors import WhymissError

MAX_COMPILES = 20_000


def recognises(head: str) -> bool:
    """A log of requests is left to the replay, unless it also holds the server's start."""
    found = list(records.of(enumerate(head.splitlines(), 1)))
    if any(kind != "hit_rate" for record in found for kind, _ in messages.found_in(record)):
        return True
    return any(record.has_header for record in found) and not messages.QUOTES_A_PROMPT.search(head)


def read(path: files.PathLike) -> StartupLog:
    reader, warnings = messages.Reader(), []
    steps, last_time = Counter[bool](), None
    try:
        for record in records.of(files.lines(path)):
            if record.has_header and record.time is not None and record.time != last_time:
                steps[record.time > (last_time or 0)] += 1
                last_time = record.time
            reader.take(record)
            if reader.compiles > MAX_COMPILES or len(reader.starts) > MAX_COMPILES:
                limit = f"passes the limit of {MAX_COMPILES:,} starts or compiles. Split the log."
                raise WhymissError.at(path, record.line, limit)
    except files.TruncatedError as error:
        warnings.append(f"{error} This covers what came before the cut.")
    if steps[False] > max(3 * steps[True], 3):
        raise WhymissError.at(path, None, "has its newest lines first. Reverse it, as `tac` does.")
    if not reader.starts:
        cause = (
            "has none of the lines that vLLM prints while it starts. Collect the log from the "
            "beginning, with VLLM_LOGGING_LEVEL at INFO or DEBUG."
        )
        raise WhymissError.at(path, None, cause)
    return StartupLog(list(reader.starts), reader.hit_rate, warnings)
