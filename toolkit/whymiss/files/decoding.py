"""Turning stored bytes into UTF-8 lines, a piece at a time."""

import codecs
import gzip
import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import webencodings
from xopen import xopen

from whymiss import prose
from whymiss.errors import WhymissError

MIB = 1 << 20
MAX_LINE_BYTES = 64 * MIB
MAX_EXPANSION = 500
"""How many times its size a compressed file may unpack to, once past `MAX_LINE_BYTES`."""

NOT_TEXT = "this is not a text file (an archive has to be unpacked, and UTF-16 needs its BOM)"

_CHUNK_BYTES = MIB
_STRAY = "\udcff"
"""Marks a byte that is not text. Unlike U+FFFD, no valid file holds it."""
codecs.register_error("whymiss", lambda bad: (_STRAY * (bad.end - bad.start), bad.end))


class CorruptDataError(OSError):
    """Compressed data fails its check, or other bytes follow it."""


class PieceStream(io.RawIOBase):
    """A stream of what `read(size)` returns. It counts the bytes, and has no file name."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read, self._rest, self.count = read, memoryview(b""), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(self._read(len(buffer)))
        size = min(len(rest), len(buffer))
        buffer[:size], self._rest, self.count = rest[:size], rest[size:], self.count + size
        return size


def decompressed(read: Callable[[int], bytes], name: str) -> Iterator[bytes]:
    """Yield all that a stream holds, and then raise EOFError or CorruptDataError if it is bad."""
    stored, piece, size = PieceStream(read), bytearray(), 0
    file = io.BufferedReader(stored)
    # The gzip reader that xopen picks drops what it has unpacked when it meets damage.
    is_gzip = file.peek(2).startswith(b"\x1f\x8b")
    stream: Any = gzip.GzipFile(fileobj=file) if is_gzip else xopen(file, "rb", threads=0)
    try:
        while part := stream.read1(_CHUNK_BYTES):
            piece += part
            size += len(part)
            if size > MAX_LINE_BYTES and size > MAX_EXPANSION * stored.count:
                raise WhymissError(f"it unpacks to over {MAX_EXPANSION} times its size, the limit")
            if len(piece) >= _CHUNK_BYTES:
                yield bytes(piece)
                piece.clear()
    except Exception as error:  # Each decompressor has its own.
        is_cut, reason = isinstance(error, EOFError), getattr(error, "strerror", None)
        if reason or isinstance(error, WhymissError) or not (size or is_cut):
            raise WhymissError.at(name, None, f"cannot be read: {reason or error}.") from None
        yield bytes(piece)
        raise error if is_cut else CorruptDataError(error) from None
    yield bytes(piece)


class Decoder:
    """Recodes text as UTF-8, with U+FFFD for each byte that is not text."""

    def __init__(self) -> None:
        self._strays, self._line = 0, 1

    def as_utf8(self, pieces: Iterable[bytes]) -> Iterator[bytes]:
        for text in webencodings.iter_decode(pieces, "utf-8", "whymiss")[0]:
            self._line += 0 if self._strays else text.partition(_STRAY)[0].count("\n")
            self._strays += text.count(_STRAY)
            yield text.replace(_STRAY, "\ufffd").encode()

    def damage(self, name: str) -> list[str]:
        strays = prose.count(self._strays, "byte that is", "bytes that are")
        cause = f"read {strays} not UTF-8 as \ufffd, the first here. Save the file as UTF-8."
        return [f"{name}, line {self._line}: {cause}"] if self._strays else []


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


def well_formed(text: str) -> str:
    """Text with "?" for each lone surrogate, as in a log that was cut inside an emoji."""
    return text if text.isascii() else text.encode(errors="replace").decode()
