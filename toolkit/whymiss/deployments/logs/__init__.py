"""vLLM's start-up log: `records` cuts it up, `messages` reads it into `starts`, `log` shows it."""

from whymiss import files
from whymiss.deployments.logs import messages, records
from whymiss.deployments.logs.log import StartupLog
from whymiss.errors import WhymissError


def recognises(head: str) -> bool:
    lines = enumerate(head.splitlines(), 1)
    return any(record.has_header or any(messages.found_in(record)) for record in records.of(lines))


def read(path: files.PathLike) -> StartupLog:
    reader = messages.Reader()
    try:
        for record in records.of(files.lines(path)):
            reader.take(record)
    except files.TruncatedError as error:
        reader.notes[f"{error} This covers what came before the cut."] = None
    if not reader.starts:
        cause = (
            "has none of the lines that vLLM prints while it starts. Collect the log from the "
            "beginning, with VLLM_LOGGING_LEVEL at INFO or DEBUG."
        )
        raise WhymissError.at(path, None, cause)
    return StartupLog(reader.starts, reader.hit_rate, list(reader.notes))
