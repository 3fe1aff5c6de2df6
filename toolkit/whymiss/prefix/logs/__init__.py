"""Request logs as people have them. Each row is recognised by its content, so formats may mix."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from whymiss import prose
from whymiss.errors import WhymissError
from whymiss.prefix.logs import exchanges, records, server_log, sharegpt, tokens
from whymiss.prefix.logs.reading import Reading, Row
from whymiss.prefix.request import Log

# A row is read by the first of these keys that it has.
FORMATS: dict[str, Callable[[Row, Reading], None]] = {
    "op": tokens.read_operation,
    "request": exchanges.read_exchange,
    "request_json": exchanges.read_exchange,
    "body": exchanges.read_exchange,
    "prompt_token_ids": tokens.read_tokens,
    "messages": exchanges.read_body,
    "prompt": exchanges.read_body,
    "hash_ids": tokens.read_hashes,
    "conversations": sharegpt.read_conversation,
    "path": exchanges.read_exchange,
    "url": exchanges.read_exchange,
    "custom_id": exchanges.read_batch_output,
}

_TELLTALE = re.compile(
    r'"(prompt_token_ids|messages|prompt|hash_ids|conversations)\\?"\s*:|"custom_id"\s*:'
)


def recognises(head: str) -> bool:
    if records.is_json(head):
        return _TELLTALE.search(head) is not None
    return records.is_csv(head) or server_log.has_prompts(head)


def read(source: Any, reading: Reading, skip_bad_lines: bool, progress: bool) -> Log:
    problems: list[WhymissError] = []
    for place, line, row in records.of(source, progress):
        try:
            _read_row(row, reading, place, line)
        except WhymissError as problem:
            if not skip_bad_lines:
                raise
            problems.append(problem)
    log = reading.finish()
    if problems:
        if not log.requests:
            raise problems[0]
        log.damage.append(
            f"Skipped {prose.count(len(problems), 'bad line')}. {_where(problems[0])}"
        )
    if not log.requests:
        raise WhymissError.at(records.name_of(source), None, "holds no requests.")
    return log


def _read_row(row: Any, reading: Reading, place: object, line: int | None) -> None:
    if isinstance(row, WhymissError):
        raise row
    try:
        if not isinstance(row, dict):
            raise WhymissError(f"is a {type(row).__name__}, and a request is a JSON object.")
        for key, read_format in FORMATS.items():
            if row.get(key) is not None:
                return read_format(row, reading)
        raise WhymissError(
            f"is not a request: it has {prose.listing(row, most=6) or 'no keys'}, and none of "
            "messages, prompt, prompt_token_ids, hash_ids, conversations, request or body."
        )
    except (WhymissError, msgspec.ValidationError) as error:
        cause = str(error).replace("`$.", "`").rstrip(".")
        raise WhymissError.at(place, line, f"{cause}.") from error.__cause__


def _where(problem: WhymissError) -> str:
    """Only the place, because notes go into redacted reports and a cause may quote the line."""
    return f"The first is {str(problem).partition(': ')[0]}."
