"""Reads the rows of a JSON, CSV or Parquet file, a folder or a DataFrame, each with its place."""

import ast
import csv
import io
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from whymiss import files, prose, saved
from whymiss.errors import WhymissError
from whymiss.findings import Note, damage_notes
from whymiss.prefix.read import server_log
from whymiss.prefix.read.schemas import scan
from whymiss.prefix.read.values import MISSING, PlacedRow, parse_number, plain_name
from whymiss.sensitive import Sensitive, fill

MAX_FILES = 200_000

_PARQUET = "PAR1"
_KEY = re.compile(r'"([\w.-]{1,80})"\s*:')
# A JSON file is a request log if it has all the keys of one of these. JSON in a string counts.
_SIGNATURE_KEYS = [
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

_MOST_TITLE_LINES = 10
_REQUEST_COLUMNS = {*scan.HTTP_WRAPPERS, *scan.API_PROMPTS, "input_messages", "contents"}
_LIST_COLUMNS = {"messages", "tools", "prompt_token_ids", "output_token_ids", "hash_ids", "mm"}
_TEXT_COLUMNS = {"id", "prompt", "system", "response", "cache_salt"}
_OTHER_COLUMNS = {*_REQUEST_COLUMNS, *_LIST_COLUMNS, *_TEXT_COLUMNS, "op", "input_length"}
_PYTHON_LITERAL = re.compile(r"[\[{][\s\[{]*'")
_NUMPY_REPR = re.compile(r"\[\s*\d+\s+\d|[\[{].*(?:\barray\(\[|\}\s+\{')", re.S)
_LOSSY = (
    "holds a NumPy array as to_csv prints it, which drops commas and may drop items. "
    "Pass the Parquet file or the DataFrame itself, or write it with to_json."
)


def read_rows(
    given: Any, notes: list[Note], columns: Collection[str], progress: bool
) -> Iterable[PlacedRow]:
    """Yield every row of a source. What a file lacks, or holds unused, is added to `notes`.

    `columns` are those of a CSV that the caller will use, whatever they are called.
    """
    rows = (
        _file_rows(given, notes, columns)
        if _is_a_file(given)
        else _listed_rows(given, notes, columns)
    )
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
    """Tell whether a file is a request log, by its start."""
    if server_log.has_prompts(source) or source.head.startswith(_PARQUET):
        return True
    if not is_json(source.head):
        return _find_csv_header(source.head) is not None
    return any(all(sign.search(source.head) for sign in signs) for signs in _SIGNATURE_KEYS)


def _folder_rows(folder: Path, notes: list[Note], columns: Collection[str]) -> Iterator[PlacedRow]:
    paths = list(islice(files.visible_files(folder), MAX_FILES + 1))
    if len(paths) > MAX_FILES:
        raise WhymissError.at(folder, None, f"has more than the limit of {MAX_FILES:,} files.")
    skipped = []
    for path in paths:
        try:
            with files.opened(path, warn=False) as source:
                is_log = recognises(source) or _has_any_column(source.head, columns)
        except WhymissError:
            is_log = False
        if is_log:
            yield from _file_rows(path, notes, columns)
        else:
            skipped.append(path.relative_to(folder))
    if skipped:
        others, names = prose.count(len(skipped), "other file"), Sensitive(prose.listing(skipped))
        notes.append(Note(fill("Skipped {} in this folder: {}.", others, names)))
    if len(paths) - len(skipped) > 1:
        notes.append(Note(f"Read {len(paths) - len(skipped):,} files of this folder as one log."))


def _has_any_column(head: str, columns: Collection[str]) -> bool:
    if not is_json(head):
        return _find_csv_header(head, columns) is not None
    return bool(columns) and any(plain_name(key) in columns for key in _KEY.findall(head))


def _is_a_file(given: Any) -> bool:
    return isinstance(given, str | os.PathLike | files.Source)


def _listed_rows(rows: Any, notes: list[Note], columns: Collection[str]) -> Iterator[PlacedRow]:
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
            yield from _file_rows(row, notes, columns)
        else:
            yield f"rows[{index}]", None, row


def _plain(value: Any) -> Any:
    """Give a frame's value lists for its arrays, and drop the gaps that a table fills in."""
    if isinstance(value, np.ndarray | np.generic):
        return list(map(_plain, value.tolist())) if value.dtype == object else value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if pd.isna(item) is not True}
    return value


def _file_rows(
    given: files.Readable, notes: list[Note], columns: Collection[str]
) -> Iterator[PlacedRow]:
    if files.is_folder(given):
        yield from _folder_rows(Path(str(given)).expanduser(), notes, columns)
        return
    with files.opened(given) as source:
        if saved.recognises(source):
            problem = "is a saved result, not a request log. Open it with wm.load."
            raise WhymissError.at(source, None, problem)
        has_json_lines = not source.head.strip() or re.search(r'^\{"', source.head, re.M)
        if source.head.startswith(_PARQUET):
            rows = enumerate(map(_plain, _parquet(source).to_dict("records")))
            yield from ((f"{source}, item {index + 1}", None, row) for index, row in rows)
        elif server_log.is_server_log(source):
            yield from server_log.read_rows(source)
        elif _find_csv_header(source.head, columns) and not is_json(source.head):
            yield from _csv_rows(source, notes, columns)
        elif is_json(source.head) or has_json_lines:
            yield from (_parsed(*item) for item in files.json_items(source))
        elif source.head.count("\0") > len(source.head) / 100:
            raise WhymissError.at(source, None, f"is not a request log: {files.NOT_TEXT}.")
        else:
            yield from server_log.read_rows(source)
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


class _CsvHeader(NamedTuple):
    lines_above: int
    delimiter: str
    is_padded: bool


def _find_csv_header(head: str, named: Collection[str] = ()) -> _CsvHeader | None:
    """Find the line that names the columns. A title or Excel's `sep=` may stand above it.

    `named` has the columns that `fields` names, which may be all that marks a request.
    """
    stated = re.match(r'\s*"?sep=(.)', head, re.I)
    for above, line in enumerate(head.split("\n", _MOST_TITLE_LINES + 1)[: _MOST_TITLE_LINES + 1]):
        delimiter = stated[1] if stated else max(",;\t|", key=line.count)
        cells = line[:10_000].split(delimiter)
        names = {plain_name(name) for cell in cells for name in (cell, cell.rpartition(".")[2])}
        is_prose = above and max(map(len, names)) > 80
        has_input = "input" in names and not {"output", "model"}.isdisjoint(names)
        has_request = has_input or not {*_REQUEST_COLUMNS - {"params"}, *named}.isdisjoint(names)
        if has_request and not is_prose and not line.startswith("{"):
            return _CsvHeader(above, delimiter, f"{delimiter} " in line or line != line.rstrip(" "))
    return None


def _csv_rows(
    source: files.Source, notes: list[Note], named: Collection[str]
) -> Iterator[PlacedRow]:
    header = _find_csv_header(source.head, named)
    assert header
    lines = io.StringIO(source.text()).readlines()
    (_, titles), *records = _csv_records(lines, header)
    # pandas.json_normalize names a nested value by its path.
    names = [".".join(map(plain_name, title.split("."))) for title in titles or ()]
    if repeated := set(filter(_is_known_column, Counter(names) - Counter(set(names)))):
        cause = f"has more than one column for {prose.listing(sorted(repeated))}."
        raise WhymissError.at(source, header.lines_above + 1, cause)
    pairs = zip(titles or (), names, strict=True)
    if unused := [
        title for title, one in pairs if one and not (one in named or _is_known_column(one))
    ]:
        notes.append(
            Note(fill("These columns were not used: {}.", Sensitive(prose.listing(unused))))
        )
    # Some writers leave out the empty cells that end a row. One short row alone was cut.
    records = [one for one in records if one[1] is None or any(map(str.strip, one[1]))]
    short = sum(len(cells) < len(names) for _, cells in records if cells)
    for line, cells in (one for one in records if one[1] != titles):
        is_cut = cells is None or (len(cells) < len(names) and short == 1)
        is_last = line == records[-1][0] and not lines[-1].endswith("\n")
        if is_last and (is_cut or source.is_cut or len(cells or ()) < len(names)):
            source.note_cut(line, "this row")
        elif cells is None or is_cut:
            yield source, line, WhymissError("the row is cut short.")
        elif any(map(str.strip, cells[len(names) :])):
            cause = f"has {len(cells)} cells under {len(names)} columns. Is a prompt not in quotes?"
            yield source, line, WhymissError(cause)
        else:
            yield source, line, _csv_row(dict(zip(names, cells, strict=False)), source, line)


def _csv_records(lines: list[str], header: _CsvHeader) -> list[tuple[int, list[str] | None]]:
    """Return each record's first line and its cells, which are None if a quote is never closed."""
    # A space that starts a prompt is a token, unless the header shows that it is only padding.
    padded = header.is_padded
    dialect: Any = {"delimiter": header.delimiter, "skipinitialspace": padded, "strict": not padded}
    records: list[tuple[int, list[str] | None]] = []
    start, limit = header.lines_above, csv.field_size_limit(files.MAX_LINE_BYTES)
    while start < len(lines):
        reader = csv.reader(map(lines.__getitem__, range(start, len(lines))), **dialect)
        first = start
        with suppress(csv.Error):
            for cells in reader:
                records.append((first + 1, cells))
                first = start + reader.line_num
            break
        records.append((first + 1, None))
        # The quote took in the lines up to the next one. Those that are whole rows are kept.
        start = max(start + reader.line_num - 1, first + 1)
        for number in range(first + 1, start):
            cells = lines[number].rstrip("\n").split(header.delimiter)
            if len(cells) == len(records[0][1] or ()) > 1:
                records.append((number + 1, cells))
    csv.field_size_limit(limit)
    return records


def _is_known_column(name: str) -> bool:
    is_a_fact = scan.fact_named(name) not in ("", "hint", "kind")
    return is_a_fact or name in _OTHER_COLUMNS or "." in name


def _csv_row(cells: dict[str, str], source: files.Source, line: int) -> Any:
    row: dict[str, Any] = {}
    for name, cell in cells.items():
        key = name.rpartition(".")[2]
        text = cell if key in _TEXT_COLUMNS - {"id"} else cell.strip()
        if not text or (key not in _TEXT_COLUMNS and text.lower() in MISSING):
            continue
        row[name] = (
            parse_number(text, is_whole=True) if key.endswith(("_length", "_size")) else text
        )
        if key != "prompt" and _PYTHON_LITERAL.match(text):  # As DataFrame.to_csv writes it.
            with suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
                row[name] = ast.literal_eval(text)
        holds_data = key in {*_LIST_COLUMNS, *_REQUEST_COLUMNS, *scan.HTTP_REPLIES} - {"prompt"}
        if holds_data and row[name] is text and '{"' not in text[:3] and _NUMPY_REPR.match(text):
            return WhymissError.at(f"{source}, column {name}", line, _LOSSY)
        try:
            if key in _LIST_COLUMNS and row[name] is text:
                row[name] = files.parse_json(text, f"{source}, column {name}", line)
        except WhymissError as error:
            return error
    return row
