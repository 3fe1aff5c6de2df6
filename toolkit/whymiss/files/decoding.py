"""Turns stored bytes into UTF-8 lines: decompresses, decodes and strips collectors' prefixes."""

import codecs
import gzip
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import msgspec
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

CONTAINER = (
    r"(?:(?!(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\b)(?P<service>[A-Za-z][\w.-]*)\s+\|(?: |$)"
    r"|\[pod/(?P<pod>[^\]]+)\] )"
)
TIMESTAMP = (
    r"\d{4}-[\d-]{5}T[\d:.]+(?:Z|[+-][\d:]+) (?:(?P<stream>std(?:out|err)) (?P<tag>[FP]) ?)?"
)

_DOCKER_SPLITS_AT = 16_000
_LINES_SAMPLED = 50
_COLOUR = rb"(?:\x1b\[[\d;]*m)?"
# From `docker compose logs`, `kubectl logs --prefix --timestamps`, and a node's own files (CRI).
_PREFIX = re.compile(
    rb"((?:%s%s%s)?(?:%s)?)" % (_COLOUR, CONTAINER.encode(), _COLOUR, TIMESTAMP.encode())
)
# A few words may stand around what was pasted. Data would have a quote, a brace or a time.
_PROSE = rb"""(?![^\n]*\d[:.]\d)[^"{`~\n]{0,300}"""
_OPENING_FENCE = re.compile(rb"(?:%s\n){0,6}? {0,3}(`{3,}|~{3,})[\w -]{0,20}\n" % _PROSE)


class CorruptDataError(OSError):
    """Signals compressed data that fails its check, or that other bytes follow."""


class PieceStream(io.RawIOBase):
    """Presents a `read(size)` function as a stream with no file name, and counts its bytes."""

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
    """Yield the pieces with LF for CRLF, and `lone_cr` for any other CR."""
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
    """Yield runs of whole lines, each with its first line's number. The last may lack a newline."""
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
    """Replace each lone surrogate with "?". A log that was cut inside an emoji has one."""
    return text if text.isascii() else text.encode(errors="replace").decode()


class _DockerLine(msgspec.Struct):
    log: str
    stream: str = ""
    time: str = ""


Wrapper = Callable[[Iterable[bytes], bool], Iterator[bytes]]
"""Yields the text inside runs of whole lines, with their time and origin if asked to keep those.

It raises EOFError at the end if its own last line was cut short.
"""


_Piece = tuple[object, bytes, bytes]
"""Part or all of a line that a collector wrote: its stream, its prefix and its text."""


def _unwrap(
    split: Callable[[bytes], _Piece], blocks: Iterable[bytes], keep_prefixes: bool
) -> Iterator[bytes]:
    """Join the pieces of each line. Lines of the other stream may come between them."""
    unfinished: defaultdict[object, list[bytes]] = defaultdict(list)
    for block in blocks:
        whole = []
        for stream, prefix, text in map(split, block.splitlines(keepends=True)):
            pieces = unfinished[stream]
            pieces.append(prefix + text if keep_prefixes and not pieces else text)
            if text.endswith(b"\n") or len(pieces) * _DOCKER_SPLITS_AT > 2 * MAX_LINE_BYTES:
                whole += unfinished.pop(stream)
        yield b"".join(whole)
    yield b"\n".join(map(b"".join, unfinished.values()))


def _docker_piece(has_newlines: bool, raw: bytes) -> _Piece:
    """Read Docker's json-file driver: an object for each line, or each 16 KB of a long one."""
    if line := _docker_line(raw):
        text = line.log.encode()
        ends = text.endswith(b"\n") or has_newlines or len(text) >= _DOCKER_SPLITS_AT
        return line.stream, f"{line.time} ".lstrip().encode(), text if ends else text + b"\n"
    if raw.strip() and not raw.endswith(b"\n"):  # Such a line is a block of its own.
        raise EOFError
    return None, b"", raw  # The reader will say what is wrong with it.


def _prefixed_piece(raw: bytes) -> _Piece:
    """Take a container's name or a time off a line. CRI marks a partial line with P."""
    found = _PREFIX.match(raw)
    assert found  # Every part of it is optional.
    return (
        found["stream"],
        found[0],
        raw[found.end() :].removesuffix(b"\n" * (found["tag"] == b"P")),
    )


def _strip_fences(fence: bytes, blocks: Iterable[bytes], _: bool) -> Iterator[bytes]:
    """Blank the fences of Markdown code blocks, and the prose around them."""
    is_inside = False
    for block in blocks:
        lines = block.split(b"\n")
        for at, line in enumerate(lines):
            is_fence = re.fullmatch(rb" {0,3}%s[\w -]{0,20}" % fence, line) is not None
            is_inside ^= is_fence
            if is_fence or (not is_inside and re.fullmatch(_PROSE, line)):
                lines[at] = b""
        yield b"\n".join(lines)


def detect_wrappers(start: bytes) -> list[Wrapper]:
    """Return a function to undo each thing that a text is wrapped in, outermost first."""
    found: list[Wrapper] = []
    if opening := _OPENING_FENCE.match(start):
        found.append(partial(_strip_fences, opening[1]))
        start = b"".join(found[0]([start], False))
    sample = start.lstrip(b"\n").split(b"\n", _LINES_SAMPLED)[:_LINES_SAMPLED]
    lines = [line for line in sample if line.strip()]
    docker = [line for line in map(_docker_line, lines) if line and _is_dockers(line)]
    # `tail -c` may have cut the first line, and the sample may end inside the last.
    if docker and len(docker) >= len(lines) - 2:
        # Some collectors copy the format, and strip the newlines.
        found.append(partial(_unwrap, partial(_docker_piece, rb'\n"' in start)))
    elif lines and all(_prefixed_piece(line + b" ")[1] for line in lines[:-1] or lines):
        found.append(partial(_unwrap, _prefixed_piece))
    return found


def _is_dockers(line: _DockerLine) -> bool:
    """Tell a line of Docker's from a row that merely has a field called `log`."""
    return line.stream in ("stdout", "stderr") or bool(line.time and line.log.endswith("\n"))


def _docker_line(raw: bytes) -> _DockerLine | None:
    try:
        return msgspec.json.decode(raw, type=_DockerLine)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
