"""Request logs as people have them. Each row is recognised by its content, so formats may mix."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from whymiss import files, prose
from whymiss.errors import WhymissError
from whymiss.findings import Note, NoteKind
from whymiss.prefix.read import csv_rows, exchanges, rows, server_log, sharegpt, tokens
from whymiss.prefix.read.reading import Reading, Row
from whymiss.prefix.requests.model import Log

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


def recognises(source: files.Source) -> bool:
    if server_log.has_prompts(source):
        return True
    if rows.is_json(source.head):
        return _TELLTALE.search(source.head) is not None
    return csv_rows.header_of(source.head) is not None


def read(source: Any, reading: Reading, skip_bad_lines: bool, progress: bool) -> Log:
    skipped, first_problem, first_place = 0, None, ""
    for place, line, row in rows.rows_of(source, reading.log.notes, progress):
        try:
            _read_row(row, reading, place, line)
        except WhymissError as problem:
            if not skip_bad_lines:
                raise
            skipped += 1
            if first_problem is None:
                first_problem, first_place = (
                    problem,
                    f"{place}, line {line}" if line else str(place),
                )
    log = reading.finish()
    if first_problem:
        if not log.requests:
            raise first_problem
        warning = f"Skipped {prose.count(skipped, 'bad line')}. The first is {first_place}."
        log.notes.insert(0, Note(warning, NoteKind.DAMAGE))
    if not log.requests:
        raise WhymissError.at(rows.name_of(source), None, "holds no requests.")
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
