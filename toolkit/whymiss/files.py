"""Reading text however it was saved, within stated limits, and writing without half files."""

import codecs
import gzip
import json
import os
import secrets
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from whymiss.errors import WhymissError

PathLike = str | os.PathLike[str]

MIB = 1 << 20
MAX_LINE_BYTES = 64 * MIB
MAX_DOCUMENT_BYTES = 1024 * MIB
"""For a file that has to be held whole. Files read line by line may be any size."""
MAX_EXPANSION = 500
"""How many times its size a gzip file may unpack to, once past `MAX_LINE_BYTES`."""
MAX_NESTING = 100

_CHUNK_BYTES = MIB
_HEAD_BYTES = 256 * 1024
_GZIP_MAGIC = b"\x1f\x8b"
_OTHER_ARCHIVES = {
    b"PK\x03\x04": "zip",
    b"BZh9": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
}


class TruncatedError(WhymissError):
    """A compressed file ends early. All that was whole has been yielded by then."""


def chunks(path: PathLike, *, lone_cr: bytes = b"\n") -> Iterator[bytes]:
    """The file in pieces, without gzip, BOM, UTF-16 or CRLF. A piece may end mid-line.

    A CR on its own becomes `lone_cr`: by default it ends a line, as in a file opened as text.
    """
    try:
        yield from _with_plain_newlines(_as_utf8(path, _unpacked(path)), lone_cr)
    except EOFError:
        raise TruncatedError.at(path, None, "the gzip data is cut short.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise WhymissError.at(path, None, f"the gzip data is damaged ({error}).") from None
    except OSError as error:
        raise WhymissError.at(path, None, f"cannot be read: {error.strerror}.") from None


def line_blocks(path: PathLike, *, lone_cr: bytes = b"\n") -> Iterator[tuple[int, bytes]]:
    """Runs of whole lines, each with its first line's number. Only the last may lack a newline."""
    number, pending, pending_bytes = 1, list[bytes](), 0
    for chunk in chunks(path, lone_cr=lone_cr):
        whole, newline, rest = chunk.rpartition(b"\n")
        if pending_bytes + (chunk.find(b"\n") if newline else len(chunk)) > MAX_LINE_BYTES:
            limit = f"the line is longer than the limit of {MAX_LINE_BYTES // MIB} MiB."
            raise WhymissError.at(path, number, limit)
        if newline:
            block = b"".join([*pending, whole, newline])
            yield number, block
            number += block.count(b"\n")
            pending, pending_bytes = [], 0
        pending.append(rest)
        pending_bytes += len(rest)
    if pending_bytes:
        yield number, b"".join(pending)


def lines(path: PathLike) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    for first, block in line_blocks(path):
        for number, line in enumerate(block.split(b"\n"), first):
            if line and not line.isspace():
                yield number, decode(line)


def read_text(path: PathLike) -> str:
    document = bytearray()
    for chunk in chunks(path):
        document += chunk
        if len(document) > MAX_DOCUMENT_BYTES:
            limit = f"is larger than the limit of {MAX_DOCUMENT_BYTES // MIB:,} MiB."
            raise WhymissError.at(path, None, limit)
    return decode(document)


def head(path: PathLike) -> str:
    """Enough of the start of a file to recognise it by."""
    start = b""
    try:
        for chunk in chunks(path):
            start += chunk
            if len(start) >= _HEAD_BYTES:
                break
    except TruncatedError:
        if not start:
            raise
    return start[:_HEAD_BYTES].decode(errors="replace")


def decode(data: bytes | bytearray) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        # What Windows programs write when they do not write Unicode.
        return data.decode("cp1252", errors="replace")


def parse_json(text: str, source: object, line: int = 1) -> Any:
    """Parse JSON that starts on `line` of `source`, keeping the order of keys."""
    try:
        value = _loads(text)
    except json.JSONDecodeError as error:
        cause = f"is not valid JSON: {error.msg} (column {error.colno})."
        raise WhymissError.at(source, line + error.lineno - 1, cause) from None
    except ValueError as error:
        raise WhymissError.at(source, line, f"is not valid JSON: {error}.") from None
    except RecursionError:
        raise _too_deep(source, line) from None
    if text.count("[") + text.count("{") > MAX_NESTING and _nested_too_deep(value):
        raise _too_deep(source, line)
    return value


def write_atomically(path: PathLike, data: bytes) -> Path:
    """Replace `path` in one step, so that a crash leaves the old file or the new one."""
    if not isinstance(path, str | os.PathLike):
        raise WhymissError(f"A path to write to is needed, not {type(path).__name__}.")
    target = Path(path).expanduser()
    scratch = target.parent / f".{target.name}.{secrets.token_hex(4)}.tmp"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with scratch.open("xb") as file:
                file.write(gzip.compress(data, 6, mtime=0) if target.suffix == ".gz" else data)
                file.flush()
                os.fsync(file.fileno())
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise WhymissError.at(path, None, f"cannot be written: {error.strerror}.") from None
    return target


@contextmanager
def scratch_copy(name: str, contents: bytes) -> Iterator[Path]:
    """A short-lived file for what was pasted or uploaded. Errors call it by `name`."""
    with tempfile.TemporaryDirectory(prefix="whymiss-") as folder:
        path = Path(folder, Path(name).name or "upload")
        path.write_bytes(contents)
        try:
            yield path
        except WhymissError as error:
            raise WhymissError(str(error).replace(f"{folder}{os.sep}", "")) from None


def _unpacked(path: PathLike) -> Iterator[bytes]:
    with Path(path).expanduser().open("rb") as file:
        magic = file.peek(8)
        for signature, archive in _OTHER_ARCHIVES.items():
            if magic.startswith(signature):
                raise WhymissError.at(path, None, f"is a {archive} archive. Unpack it first.")
        if not magic.startswith(_GZIP_MAGIC):
            yield from iter(lambda: file.read(_CHUNK_BYTES), b"")
            return
        unpacked = 0
        with gzip.open(file) as unzipped:
            # Unlike read, read1 hands over what it has before it meets a cut.
            while chunk := unzipped.read1(_CHUNK_BYTES):
                unpacked += len(chunk)
                if unpacked > MAX_LINE_BYTES and unpacked > MAX_EXPANSION * file.tell():
                    limit = f"unpacks to over {MAX_EXPANSION} times its size, which is the limit."
                    raise WhymissError.at(path, None, f"{limit} If it is genuine, gunzip it.")
                yield chunk


def _as_utf8(path: PathLike, pieces: Iterator[bytes]) -> Iterator[bytes]:
    first = next(pieces, b"")
    encoding = json.detect_encoding(first)
    if encoding.startswith("utf-8"):
        yield first.removeprefix(codecs.BOM_UTF8)
        yield from pieces
        return
    decoder = codecs.getincrementaldecoder(encoding)()
    try:
        for piece in chain([first], pieces):
            yield decoder.decode(piece).encode()
    except UnicodeError:
        raise WhymissError.at(path, None, "is not a text file.") from None


def _with_plain_newlines(pieces: Iterator[bytes], lone_cr: bytes) -> Iterator[bytes]:
    held = b""
    for piece in pieces:
        if held or b"\r" in piece:
            # A final CR waits for the next piece, which may start with its LF.
            piece = held + piece
            held = b"\r" if piece.endswith(b"\r") else b""
            piece = piece.removesuffix(held).replace(b"\r\n", b"\n").replace(b"\r", lone_cr)
        yield piece
    if held:
        yield lone_cr


def _loads(text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError):
        # Slower, but it takes the NaN that Python writes, and its errors give a line.
        return json.loads(text)


def _nested_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return False
        level = [
            child
            for item in containers
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    return True


def _too_deep(source: object, line: int) -> WhymissError:
    return WhymissError.at(source, line, f"nests deeper than the limit of {MAX_NESTING} levels.")
