"""The rows of a file, a DataFrame or a list, each with the place to name if it is bad."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from whymiss import files
from whymiss.errors import WhymissError
from whymiss.prefix.logs import server_log

Record = tuple[object, int | None, Any]
"""The source, the line, and the row. A row that cannot be parsed is the error that says why."""

_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_CSV_HEADER = re.compile(
    r'(.*[,;\t])?[ "]*(request(_json)?|prompt(_token_ids)?|messages)[ "]*([,;\t]|$)', re.I
)
_LIST_COLUMNS = ("messages", "tools", "prompt_token_ids", "output_token_ids")


def of(source: Any, progress: bool) -> Iterable[Record]:
    records = _of_file(source) if _is_path(source) else _of_rows(source)
    if not progress:
        return records
    bar: Iterable[Record] = tqdm(records, "Reading", unit=" rows", delay=1, leave=False)
    return bar


def name_of(source: Any) -> object:
    return source if _is_path(source) else "The input"


def is_json(head: str) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*["}]|\s*\[\s*\]', head) is not None


def is_csv(head: str) -> bool:
    return _CSV_HEADER.match(head.partition("\n")[0]) is not None


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _of_rows(rows: Any) -> Iterator[Record]:
    if isinstance(rows, pd.DataFrame):
        rows = map(_without_gaps, rows.to_dict("records"))
    if isinstance(rows, Mapping):
        rows = [rows]
    if not isinstance(rows, Iterable) or isinstance(rows, bytes):
        raise WhymissError(
            f"replay takes a path, a DataFrame or a list of dicts, not {type(rows).__name__}."
        )
    for index, row in enumerate(rows):
        if not isinstance(row, dict) and _is_path(row):
            yield from _of_file(row)
        else:
            yield f"rows[{index}]", None, row


def _without_gaps(row: dict[Any, Any]) -> dict[str, Any]:
    """pandas fills a missing key with NaN, and Parquet gives lists back as arrays."""
    return {
        key: value.tolist() if hasattr(value, "tolist") else value
        for key, value in row.items()
        if pd.isna(value) is not True
    }


def _of_file(path: files.PathLike) -> Iterator[Record]:
    if Path(path).expanduser().is_dir():
        raise WhymissError.at(path, None, "is a folder. Name a request log in it, or a list.")
    head = files.head(path)
    if is_json(head):
        one_a_line = re.match(r"\s*\{[^\n]*\}[ \t]*(\n|\Z)|\s*\{[^\n]*(\n\{|\Z)", head)
        return _json_lines(path) if one_a_line else _json_document(path)
    if is_csv(head):
        return _csv(path, head)
    if not head.strip() or (re.search(r'^\{"', head, re.M) and not server_log.is_one(head)):
        return _json_lines(path)
    return server_log.records(path)


def _json_lines(path: files.PathLike) -> Iterator[Record]:
    for number, line in files.lines(path):
        # Files joined with cat keep the BOM of each.
        if line := line.removeprefix("\ufeff"):
            yield path, number, _parsed(line, path, number)


def _json_document(path: files.PathLike) -> Iterator[Record]:
    """An array, or objects that each take many lines. Items are cut out to learn their lines."""
    text = files.read_text(path).rstrip()
    start = len(text) - len(text.lstrip())
    if text[start] == "[":
        if not text.endswith("]"):
            raise WhymissError.at(path, text.count("\n") + 1, "the JSON array is cut short.")
        start, text = start + 1, text[:-1]
    line, counted, item = 1, 0, 0
    while (start := _skip(text, start)) < len(text):
        line, counted, item = line + text.count("\n", counted, start), start, item + 1
        try:
            end = json.JSONDecoder().raw_decode(text, start)[1]
        except (ValueError, RecursionError):
            # There is no telling where a broken item ends, so the rest is one error.
            end = len(text)
        place = path if line > 1 else f"{path}, item {item}"
        yield place, line, _parsed(text[start:end], place, line)
        start = end


def _skip(text: str, start: int) -> int:
    gap = _BETWEEN_ITEMS.match(text, start)
    return gap.end() if gap else start


def _csv(path: files.PathLike, head: str) -> Iterator[Record]:
    delimiter = max(",;\t", key=head.partition("\n")[0].count)
    # A space that starts a prompt is a token, unless the header shows that it is only padding.
    padded = f"{delimiter} " in head.partition("\n")[0]
    text = io.StringIO(files.read_text(path))
    reader = csv.DictReader(text, delimiter=delimiter, skipinitialspace=padded)
    limit = csv.field_size_limit(files.MAX_LINE_BYTES)
    try:
        reader.fieldnames = [name.strip().lower() for name in reader.fieldnames or ()]
        for row in reader:
            cells = {key: cell for key, cell in row.items() if cell}
            if any(str(cell).strip() for cell in cells.values()):
                yield path, reader.line_num, _with_lists(cells, path, reader.line_num)
    except csv.Error as error:
        raise WhymissError.at(path, reader.line_num, f"is not valid CSV: {error}.") from None
    finally:
        csv.field_size_limit(limit)


def _with_lists(cells: dict[str, str], path: files.PathLike, line: int) -> Any:
    try:
        return {
            name: files.parse_json(cell, f"{path}, column {name}", line)
            if name in _LIST_COLUMNS
            else cell
            for name, cell in cells.items()
        }
    except WhymissError as error:
        return error


def _parsed(text: str, place: object, line: int) -> Any:
    try:
        return files.parse_json(text, place, line)
    except WhymissError as error:
        return error
