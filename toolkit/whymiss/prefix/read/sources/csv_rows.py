"""A CSV of requests, as spreadsheets and databases export it."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from whymiss import files, prose
from whymiss.errors import WhymissError
from whymiss.findings import Note
from whymiss.prefix.read.exchange import Labels
from whymiss.prefix.read.shapes.survey import fact_named
from whymiss.prefix.read.values import MISSING, PlacedRow, plain_name
from whymiss.quotes import Quote, say

_MOST_TITLE_LINES = 10
_REQUEST_COLUMNS = {
    "request",
    "request_json",
    "body",
    "prompt",
    "prompt_token_ids",
    "messages",
    "hash_ids",
    "request_body",
}
_LIST_COLUMNS = {"messages", "tools", "prompt_token_ids", "output_token_ids", "hash_ids", "mm"}
_TEXT_COLUMNS = {"id", "prompt", "system", "response", "cache_salt"}
_KNOWN_COLUMNS = {
    *_REQUEST_COLUMNS,
    *_LIST_COLUMNS,
    *_TEXT_COLUMNS,
    *Labels.__struct_fields__,
    *("response_json", "path", "url", "status", "status_code", "op", "input_length", "block_size"),
}


class Header(NamedTuple):
    lines_above: int
    delimiter: str
    is_padded: bool


def header_of(head: str, named: Collection[str] = ()) -> Header | None:
    """The line that names the columns. A title or Excel's `sep=` may stand above it.

    `named` has the columns that `fields` names, which may be all that marks a request.
    """
    stated = re.match(r'\s*"?sep=(.)', head, re.I)
    for above, line in enumerate(head.split("\n", _MOST_TITLE_LINES + 1)[: _MOST_TITLE_LINES + 1]):
        delimiter = stated[1] if stated else max(",;\t|", key=line.count)
        names = [plain_name(cell) for cell in line[:10_000].split(delimiter)]
        is_prose = above and max(map(len, names)) > 60
        has_input = "input" in names and not {"output", "model"}.isdisjoint(names)
        has_request = has_input or not {*_REQUEST_COLUMNS, *named}.isdisjoint(names)
        if has_request and not is_prose and not line.startswith("{"):
            return Header(above, delimiter, f"{delimiter} " in line)
    return None


def rows(source: files.Source, notes: list[Note], named: Collection[str]) -> Iterator[PlacedRow]:
    header = header_of(source.head, named)
    assert header
    records = _records(source, header)
    _, titles, _ = next(records)
    names = [plain_name(title) for title in titles]
    if repeated := {name for name in names if names.count(name) > 1} & _KNOWN_COLUMNS:
        cause = f"has more than one column for {prose.listing(sorted(repeated))}."
        raise WhymissError.at(source, header.lines_above + 1, cause)
    unused = [
        title
        for title, name in zip(titles, names, strict=True)
        if name and name not in named and not _is_known(name)
    ]
    if unused:
        notes.append(Note(say("These columns were not used: {}.", Quote(prose.listing(unused)))))
    for line, cells, ending in records:
        if ending == "in quotes" or (ending and (source.is_cut or len(cells) < len(names))):
            source.note_cut(line, "this row")
        elif any(cell.strip() for cell in cells[len(names) :]):
            cause = f"has {len(cells)} cells under {len(names)} columns. Is a prompt not in quotes?"
            yield source, line, WhymissError.at(source, line, cause)
        elif any(cell.strip() for cell in cells) and cells != titles:
            yield source, line, _row(dict(zip(names, cells, strict=False)), source, line)


def _records(source: files.Source, header: Header) -> Iterator[tuple[int, list[str], str]]:
    """Each record's last line, its cells, and how it ends if not with a newline."""
    ending = ""

    def lines() -> Iterator[str]:
        nonlocal ending
        for number, line in enumerate(io.StringIO(source.text())):
            ending = "" if line.endswith("\n") else "with the file"
            if number >= header.lines_above:
                yield line
        ending = "in quotes"  # Only then does the reader ask for more and still give a record.

    # A space that starts a prompt is a token, unless the header shows that it is only padding.
    reader = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=header.is_padded)
    limit = csv.field_size_limit(files.MAX_LINE_BYTES)
    try:
        for cells in reader:
            yield header.lines_above + reader.line_num, cells, ending
    except csv.Error as error:
        line = header.lines_above + reader.line_num
        raise WhymissError.at(source, line, f"is not valid CSV: {error}.") from None
    finally:
        csv.field_size_limit(limit)


def _is_known(name: str) -> bool:
    return name in _KNOWN_COLUMNS or fact_named(name) not in ("", "hint", "kind")


def _row(cells: dict[str, str], source: files.Source, line: int) -> Any:
    row: dict[str, Any] = {}
    for name, cell in cells.items():
        text = cell if name in _TEXT_COLUMNS - {"id"} else cell.strip()
        if not text or (name not in _TEXT_COLUMNS and text.lower() in MISSING):
            continue
        try:
            is_list = name in _LIST_COLUMNS
            row[name] = (
                files.parse_json(text, f"{source}, column {name}", line) if is_list else text
            )
        except WhymissError as error:
            return error
    return row
