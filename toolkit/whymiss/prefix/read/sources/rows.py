"""The rows of a file, a DataFrame or a list, each with the place to name if it is bad."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from whymiss import files, prose, saved
from whymiss.errors import WhymissError
from whymiss.findings import Note, damage_notes
from whymiss.prefix.read.sources import csv_rows, server_log
from whymiss.prefix.read.values import PlacedRow, plain_name
from whymiss.quotes import Quote, say

MAX_FILES = 200_000

_PARQUET = "PAR1"
_KEY = re.compile(r'"([\w.-]{1,80})"\s*:')
# A JSON file is a request log if it has all the keys of one of these. JSON in a string counts.
_TELLTALES = [
    [re.compile(rf'"(?:{names})\\*"\s*(?::|,\s*"value")') for names in keys]
    for keys in (
        ["prompt_token_ids|messages|prompt|hash_ids|conversations|custom_id"],
        [r"gen_ai\.(?:input|prompt)[\w.]{0,40}|llm\.input_messages[\w.]{0,40}"],
        ["role", "content|parts"],
        ["contents", "parts"],
        ["type", "content", "tokens"],
        [r"[\w.]{0,40}(?:input|prompt)_?[tT]oken\w{0,10}", r"[\w.]{0,40}model(?:Id)?"],
        ["inputs?", "outputs?|instructions|model|previous_response_id"],
    )
]


def rows_of(
    given: Any, notes: list[Note], columns: Collection[str], progress: bool
) -> Iterable[PlacedRow]:
    """Every row. What a file lacks, or holds for nothing, is added to `notes`.

    `columns` are those of a CSV that the caller will use, whatever they are called.
    """
    rows = _of_file(given, notes, columns) if _is_a_file(given) else _of_rows(given, notes, columns)
    if not progress:
        return rows
    bar: Iterable[PlacedRow] = tqdm(rows, "Reading", unit=" rows", delay=1, leave=False)
    return bar


def name_of(given: Any) -> object:
    return given if _is_a_file(given) and "\n" not in str(given) else "The input"


def is_json(head: str) -> bool:
    """Tell whether a text is JSON, or JSON Lines of which the first may be damaged."""
    opening = r'\s*(\[\s*)?\{\s*["}]|\s*\[\s*\]|.*\n\{"\w.*\}\s*\n\{"\w'
    return re.match(opening, head) is not None


def recognises(source: files.Source) -> bool:
    """Whether a file is a request log, by its start."""
    if server_log.has_prompts(source) or source.head.startswith(_PARQUET):
        return True
    if not is_json(source.head):
        return csv_rows.header_of(source.head) is not None
    return any(all(sign.search(source.head) for sign in signs) for signs in _TELLTALES)


def _of_folder(folder: Path, notes: list[Note], columns: Collection[str]) -> Iterator[PlacedRow]:
    paths = list(islice(files.visible_files(folder), MAX_FILES + 1))
    if len(paths) > MAX_FILES:
        raise WhymissError.at(folder, None, f"has more than the limit of {MAX_FILES:,} files.")
    skipped = []
    for path in paths:
        try:
            with files.opened(path, warn=False) as source:
                is_log = recognises(source) or _has_any(source.head, columns)
        except WhymissError:
            is_log = False
        if is_log:
            yield from _of_file(path, notes, columns)
        else:
            skipped.append(path.relative_to(folder))
    if skipped:
        others, names = prose.count(len(skipped), "other file"), Quote(prose.listing(skipped))
        notes.append(Note(say("Skipped {} in this folder: {}.", others, names)))
    if len(paths) - len(skipped) > 1:
        notes.append(Note(f"Read {len(paths) - len(skipped):,} files of this folder as one log."))


def _has_any(head: str, columns: Collection[str]) -> bool:
    if not is_json(head):
        return csv_rows.header_of(head, columns) is not None
    return bool(columns) and any(plain_name(key) in columns for key in _KEY.findall(head))


def _is_a_file(given: Any) -> bool:
    return isinstance(given, str | os.PathLike | files.Source)


def _of_rows(rows: Any, notes: list[Note], columns: Collection[str]) -> Iterator[PlacedRow]:
    if isinstance(rows, pd.DataFrame):
        rows = map(_plain, rows.to_dict("records"))
    if isinstance(rows, Mapping):
        rows = [rows]
    if not isinstance(rows, Iterable) or isinstance(rows, bytes):
        raise WhymissError(
            f"replay takes a path, a DataFrame or a list of dicts, not {type(rows).__name__}."
        )
    for index, row in enumerate(rows):
        if not isinstance(row, dict) and _is_a_file(row):
            yield from _of_file(row, notes, columns)
        else:
            yield f"rows[{index}]", None, row


def _plain(value: Any) -> Any:
    """Give a frame's value lists for its arrays, and drop the gaps that a table fills in."""
    if isinstance(value, np.ndarray | np.generic):
        return list(map(_plain, value.tolist())) if value.dtype == object else value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if pd.isna(item) is not True}
    return value


def _of_file(
    given: files.Readable, notes: list[Note], columns: Collection[str]
) -> Iterator[PlacedRow]:
    if files.is_folder(given):
        yield from _of_folder(Path(str(given)).expanduser(), notes, columns)
        return
    with files.opened(given) as source:
        if saved.recognises(source):
            problem = "is a saved result, not a request log. Open it with wm.load."
            raise WhymissError.at(source, None, problem)
        has_json_lines = not source.head.strip() or re.search(r'^\{"', source.head, re.M)
        if source.head.startswith(_PARQUET):
            rows = enumerate(map(_plain, _parquet(source).to_dict("records")))
            yield from ((f"{source}, item {index + 1}", None, row) for index, row in rows)
        elif server_log.is_one(source):
            yield from server_log.rows(source)
        elif csv_rows.header_of(source.head, columns) and not is_json(source.head):
            yield from csv_rows.rows(source, notes, columns)
        elif is_json(source.head) or has_json_lines:
            yield from (_parsed(*item) for item in files.json_items(source))
        elif source.head.count("\0") > len(source.head) / 100:
            raise WhymissError.at(source, None, f"is not a request log: {files.NOT_TEXT}.")
        else:
            yield from server_log.rows(source)
        notes += damage_notes(source.damage)


def _parquet(source: files.Source) -> pd.DataFrame:
    try:
        return pd.read_parquet(source.path, engine="pyarrow")
    except ImportError:
        cause = "is Parquet, which needs pyarrow: pip install pyarrow."
    except (OSError, ValueError, TypeError, NotImplementedError) as error:
        cause = f"is Parquet, which has to be a whole, uncompressed file: {error!s:.200}"
    raise WhymissError.at(source, None, cause)


def _parsed(place: str, line: int, text: str) -> PlacedRow:
    try:
        return place, line, files.parse_json(text, place, line)
    except WhymissError as error:
        return place, line, error
