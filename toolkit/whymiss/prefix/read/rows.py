"""The rows of a file, a DataFrame or a list, each with the place to name if it is bad."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd
from tqdm.auto import tqdm

from whymiss import files
from whymiss.errors import WhymissError
from whymiss.findings import Note, damage_notes
from whymiss.prefix.read import csv_rows, server_log
from whymiss.prefix.read.reading import PlacedRow


def rows_of(given: Any, notes: list[Note], progress: bool) -> Iterable[PlacedRow]:
    """Every row. What a file lacks, or holds for nothing, is added to `notes`."""
    rows = _of_file(given, notes) if _is_a_file(given) else _of_rows(given, notes)
    if not progress:
        return rows
    bar: Iterable[PlacedRow] = tqdm(rows, "Reading", unit=" rows", delay=1, leave=False)
    return bar


def name_of(given: Any) -> object:
    return given if _is_a_file(given) and "\n" not in str(given) else "The input"


def is_json(head: str) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*["}]|\s*\[\s*\]', head) is not None


def _is_a_file(given: Any) -> bool:
    return isinstance(given, str | os.PathLike | files.Source)


def _of_rows(rows: Any, notes: list[Note]) -> Iterator[PlacedRow]:
    if isinstance(rows, pd.DataFrame):
        rows = map(_without_gaps, rows.to_dict("records"))
    if isinstance(rows, Mapping):
        rows = [rows]
    if not isinstance(rows, Iterable) or isinstance(rows, bytes):
        raise WhymissError(
            f"replay takes a path, a DataFrame or a list of dicts, not {type(rows).__name__}."
        )
    for index, row in enumerate(rows):
        if not isinstance(row, dict) and _is_a_file(row):
            yield from _of_file(row, notes)
        else:
            yield f"rows[{index}]", None, row


def _without_gaps(row: dict[Any, Any]) -> dict[str, Any]:
    """A DataFrame's row without the NaN of its missing keys, and with lists for its arrays."""
    return {
        key: value.tolist() if hasattr(value, "tolist") else value
        for key, value in row.items()
        if pd.isna(value) is not True
    }


def _of_file(given: files.Readable, notes: list[Note]) -> Iterator[PlacedRow]:
    if files.is_folder(given):
        raise WhymissError.at(given, None, "is a folder. Name a request log in it, or a list.")
    with files.opened(given) as source:
        has_json_lines = not source.head.strip() or re.search(r'^\{"', source.head, re.M)
        if server_log.is_one(source):
            yield from server_log.rows(source)
        elif csv_rows.header_of(source.head) and not is_json(source.head):
            yield from csv_rows.rows(source, notes)
        elif is_json(source.head) or has_json_lines:
            yield from (_parsed(*item) for item in files.json_items(source))
        else:
            yield from server_log.rows(source)
        notes += damage_notes(source.damage)


def _parsed(place: str, line: int, text: str) -> PlacedRow:
    try:
        return place, line, files.parse_json(text, place, line)
    except WhymissError as error:
        return place, line, error
