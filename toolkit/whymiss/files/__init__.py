"""Reads every input and writes every output, so that each format is spared the details."""

from whymiss.files.decoding import MAX_LINE_BYTES, MIB, NOT_TEXT, well_formed
from whymiss.files.json_text import MAX_NESTING, json_items, parse_json, well_formed_json
from whymiss.files.source import (
    MAX_DOCUMENT_BYTES,
    PathLike,
    Readable,
    Source,
    in_natural_order,
    is_folder,
    opened,
    read_text,
    visible_files,
    walk,
)
from whymiss.files.writing import check_writable, write_atomically

__all__ = [
    "MAX_DOCUMENT_BYTES",
    "MAX_LINE_BYTES",
    "MAX_NESTING",
    "MIB",
    "NOT_TEXT",
    "PathLike",
    "Readable",
    "Source",
    "check_writable",
    "in_natural_order",
    "is_folder",
    "json_items",
    "opened",
    "parse_json",
    "read_text",
    "visible_files",
    "walk",
    "well_formed",
    "well_formed_json",
    "write_atomically",
]
