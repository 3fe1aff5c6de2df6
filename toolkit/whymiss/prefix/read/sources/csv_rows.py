"""A CSV of requests, as spreadsheets, databases and pandas export it."""

import ast
import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from whymiss import files, prose
from whymiss.errors import WhymissError
from whymiss.findings import Note
from whymiss.prefix.read.shapes import survey
from whymiss.prefix.read.values import MISSING, PlacedRow, number_in, plain_name
from whymiss.quotes import Quote, say

_MOST_TITLE_LINES = 10
_REQUEST_COLUMNS = {*survey.HTTP_WRAPPERS, *survey.API_PROMPTS, "input_messages", "contents"}
_LIST_COLUMNS = {"messages", "tools", "prompt_token_ids", "output_token_ids", "hash_ids", "mm"}
_TEXT_COLUMNS = {"id", "prompt", "system", "response", "cache_salt"}
_OTHER_COLUMNS = {*_REQUEST_COLUMNS, *_LIST_COLUMNS, *_TEXT_COLUMNS, "op", "input_length"}
_PYTHON_LITERAL = re.compile(r"[\[{][\s\[{]*'")
_NUMPY_REPR = re.compile(r"\[\s*\d+\s+\d|[\[{].*(?:\barray\(\[|\}\s+\{')", re.S)
_LOSSY = (
    "holds a NumPy array as to_csv prints it, which drops commas and may drop items. "
    "Pass the Parquet file or the DataFrame itself, or write it with to_json."
)


class Header(NamedTuple):
    lines_above: int
    delimiter: str
    is_padded: bool


def header_of(head: str, named: Collection[str] = ()) -> Header | None:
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
            return Header(above, delimiter, f"{delimiter} " in line or line != line.rstrip(" "))
    return None


def rows(source: files.Source, notes: list[Note], named: Collection[str]) -> Iterator[PlacedRow]:
    header = header_of(source.head, named)
    assert header
    lines = io.StringIO(source.text()).readlines()
    (_, titles), *records = _records(lines, header)
    # pandas.json_normalize names a nested value by its path.
    names = [".".join(map(plain_name, title.split("."))) for title in titles or ()]
    if repeated := set(filter(_is_known, Counter(names) - Counter(set(names)))):
        cause = f"has more than one column for {prose.listing(sorted(repeated))}."
        raise WhymissError.at(source, header.lines_above + 1, cause)
    pairs = zip(titles or (), names, strict=True)
    if unused := [title for title, one in pairs if one and not (one in named or _is_known(one))]:
        notes.append(Note(say("These columns were not used: {}.", Quote(prose.listing(unused)))))
    # Some writers leave out the empty cells that end a row. One short row alone was cut.
    records = [one for one in records if one[1] is None or any(map(str.strip, one[1]))]
    short = sum(len(cells) < len(names) for _, cells in records if cells)
    for line, cells in (one for one in records if one[1] != titles):
        is_cut = cells is None or (len(cells) < len(names) and short == 1)
        is_last = line == records[-1][0] and not lines[-1].endswith("\n")
        if is_last and (is_cut or source.is_cut or len(cells or ()) < len(names)):
            source.note_cut(line, "this row")
        elif cells is None or is_cut:
            yield source, line, WhymissError.at(source, line, "the row is cut short.")
        elif any(map(str.strip, cells[len(names) :])):
            cause = f"has {len(cells)} cells under {len(names)} columns. Is a prompt not in quotes?"
            yield source, line, WhymissError.at(source, line, cause)
        else:
            yield source, line, _row(dict(zip(names, cells, strict=False)), source, line)


def _records(lines: list[str], header: Header) -> list[tuple[int, list[str] | None]]:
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


def _is_known(name: str) -> bool:
    is_a_fact = survey.fact_named(name) not in ("", "hint", "kind")
    return is_a_fact or name in _OTHER_COLUMNS or "." in name


def _row(cells: dict[str, str], source: files.Source, line: int) -> Any:
    row: dict[str, Any] = {}
    for name, cell in cells.items():
        key = name.rpartition(".")[2]
        text = cell if key in _TEXT_COLUMNS - {"id"} else cell.strip()
        if not text or (key not in _TEXT_COLUMNS and text.lower() in MISSING):
            continue
        row[name] = number_in(text, is_whole=True) if key.endswith(("_length", "_size")) else text
        if key != "prompt" and _PYTHON_LITERAL.match(text):  # As DataFrame.to_csv writes it.
            with suppress(SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
                row[name] = ast.literal_eval(text)
        holds_data = key in {*_LIST_COLUMNS, *_REQUEST_COLUMNS, *survey.HTTP_REPLIES} - {"prompt"}
        if holds_data and row[name] is text and '{"' not in text[:3] and _NUMPY_REPR.match(text):
            return WhymissError.at(f"{source}, column {name}", line, _LOSSY)
        try:
            if key in _LIST_COLUMNS and row[name] is text:
                row[name] = files.parse_json(text, f"{source}, column {name}", line)
        except WhymissError as error:
            return error
    return row
