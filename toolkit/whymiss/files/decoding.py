"""From stored bytes to UTF-8 lines: gzip, encodings and line ends, a piece at a time."""

import codecs
import gzip
import json
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO

from whymiss.errors import WhymissError

MIB = 1 << 20
MAX_LINE_BYTES = 64 * MIB
MAX_EXPANSION = 500
"""How many times its size a gzip file may unpack to, once past `MAX_LINE_BYTES`."""

_CHUNK_BYTES = MIB
_GZIP_MAGIC = b"\x1f\x8b"
_OTHER_ARCHIVES = {
    b"PK\x03\x04": "zip",
    b"BZh9": "bzip2",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
}


class _Rewound:
    """A stream with its first bytes put back, since a pipe cannot seek. It counts what is read."""

    def __init__(self, start: bytes, stream: BinaryIO) -> None:
        self._start, self._stream = start, stream
        self.count = 0

    def read(self, size: int) -> bytes:
        start, self._start = self._start[:size], self._start[size:]
        data = start + self._stream.read(size - len(start))
        self.count += len(data)
        return data


def unpacked(stream: BinaryIO, name: str) -> Iterator[bytes]:
    """A stream in pieces, gunzipped if need be. Cut gzip data raises EOFError after the last."""
    magic = stream.read(8)
    for signature, archive in _OTHER_ARCHIVES.items():
        if magic.startswith(signature):
            raise WhymissError.at(name, None, f"is a {archive} archive. Unpack it first.")
    file: Any = _Rewound(magic, stream)
    if not magic.startswith(_GZIP_MAGIC):
        yield from iter(lambda: file.read(_CHUNK_BYTES), b"")
        return
    size = 0
    with gzip.GzipFile(fileobj=file, mode="rb") as unzipped:
        # Unlike read, read1 hands over what it has before it meets a cut.
        while chunk := unzipped.read1(_CHUNK_BYTES):
            size += len(chunk)
            if size > MAX_LINE_BYTES and size > MAX_EXPANSION * file.count:
                limit = f"unpacks to over {MAX_EXPANSION} times its size, which is the limit."
                raise WhymissError.at(name, None, f"{limit} If it is genuine, gunzip it.")
            yield chunk


def as_utf8(pieces: Iterator[bytes], name: str) -> Iterator[bytes]:
    """The pieces without a BOM, and recoded if they are UTF-16 or UTF-32."""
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
        raise WhymissError.at(name, None, "is not a text file.") from None


def with_plain_newlines(pieces: Iterable[bytes], lone_cr: bytes) -> Iterator[bytes]:
    """The pieces with LF for CRLF, and `lone_cr` for any other CR."""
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


def line_blocks(pieces: Iterable[bytes], name: str) -> Iterator[tuple[int, bytes]]:
    """Runs of whole lines, each with its first line's number. Only the last may lack a newline."""
    number, pending, pending_bytes = 1, list[bytes](), 0
    for chunk in pieces:
        whole, newline, rest = chunk.rpartition(b"\n")
        if pending_bytes + (chunk.find(b"\n") if newline else len(chunk)) > MAX_LINE_BYTES:
            limit = f"the line is longer than the limit of {MAX_LINE_BYTES // MIB} MiB."
            raise WhymissError.at(name, number, limit)
        if newline:
            block = b"".join([*pending, whole, newline])
            yield number, block
            number += block.count(b"\n")
            pending, pending_bytes = [], 0
        pending.append(rest)
        pending_bytes += len(rest)
    if pending_bytes:
        yield number, b"".join(pending)


def decode(data: bytes | bytearray) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        # What Windows programs write when they do not write Unicode.
        return data.decode("cp1252", errors="replace")


def well_formed(text: str) -> str:
    """Text with "?" for each lone surrogate, as in a log that was cut inside an emoji."""
    return text if text.isascii() else text.encode(errors="replace").decode()
