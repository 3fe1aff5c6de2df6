"""The one format that results are saved in: versioned JSON, which never runs code."""

import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from whymiss import files
from whymiss.errors import WhymissError

VERSION = 1

Data = TypeVar("Data")


class _Envelope(msgspec.Struct):
    format: str
    version: int
    kind: str
    data: Any


def recognises(head: str) -> bool:
    # A tool that sorts keys puts the data first, and the format out of sight.
    start = r'\s*\{\s*("format"\s*:\s*"whymiss"|"data"\s*:\s*\{\s*"(calls|compiles|dynamic|items)")'
    return re.match(start, head) is not None


def write(path: files.PathLike, kind: str, data: object) -> Path:
    return files.write_atomically(
        path, msgspec.json.encode(_Envelope("whymiss", VERSION, kind, data))
    )


def read(path: files.PathLike) -> tuple[str, Any]:
    """The kind of result in a file, and its data for `convert`."""
    document = files.parse_json(files.read_text(path), path)
    envelope = convert(document, _Envelope, path)
    if envelope.version > VERSION:
        raise WhymissError.at(
            path,
            None,
            f"was saved in format {envelope.version}, and this whymiss reads up to format "
            f"{VERSION}. Upgrade whymiss to open it.",
        )
    return envelope.kind, envelope.data


def convert(data: Any, shape: type[Data], path: files.PathLike) -> Data:
    try:
        return msgspec.convert(data, shape)
    except msgspec.ValidationError as error:
        raise WhymissError.at(path, None, f"the saved result is damaged: {error}.") from None
