"""Opens a file, a pipe or pasted text for one pass from start to end, and walks folders."""

import io
import os
import re
import stat
import sys
import warnings
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, Self, TypeAlias

from whymiss import provenance
from whymiss.errors import DamagedInputWarning, WhymissError
from whymiss.files import decoding
from whymiss.files.decoding import MIB

PathLike = str | os.PathLike[str]

MAX_DOCUMENT_BYTES = 1024 * MIB
"""For a file that has to be held whole. Files read line by line may be any size."""

_HEAD_BYTES = 256 * 1024


class Source:
    """Reads an input as text, whatever its compression, encoding or wrapper. Prints as its name.

    Nothing seeks, so a pipe reads as a file does: `head` is kept, and the rest passes once.
    """

    def __init__(
        self, name: str, stream: BinaryIO, size: int = 0, path: Path | None = None
    ) -> None:
        self.name = name
        self.path = path
        """Only a regular file has one."""
        self.damage: list[str] = []
        """What could not be read. A reader adds to it, and passes it on as notes."""
        self.open_line: int | None = None
        """The number of the last line, once it is read, if no newline ends it."""
        self.is_cut = False
        """Whether the compressed data or the wrapper ended early, which `damage` then says."""
        self._size = size
        self._decoder = decoding.Decoder()
        stored = self._until_cut(decoding.decompressed(stream.read, name), "its compressed data")
        self._unread = self._decoder.as_utf8(stored)
        self._kept: list[bytes] = []
        self._document: bytes | None = None

    @classmethod
    def from_bytes(cls, name: str, contents: bytes) -> Self:
        return cls(name, io.BytesIO(contents), len(contents))

    def __str__(self) -> str:
        return self.name

    @cached_property
    def head(self) -> str:
        """Return enough of the start to recognise the format by."""
        return _start_of(self._pieces(keep=True)).decode(errors="replace")

    def blocks(
        self, *, keep_prefixes: bool = False, keep_lone_cr: bool = False
    ) -> Iterator[tuple[int, bytes]]:
        """Yield runs of whole lines, each with its first line's number.

        `keep_prefixes` leaves the time and container that a log collector put before each line.
        `keep_lone_cr` takes a CR for text rather than a line end, unless the file has no LF.
        """
        pieces = self._pieces(keep_prefixes=keep_prefixes, keep_lone_cr=keep_lone_cr)
        for number, block in decoding.line_blocks(pieces, self.name):
            if not block.endswith(b"\n"):
                if self.is_cut:
                    return
                self.open_line = number
            yield number, block

    def lines(self, *, keep_prefixes: bool = False) -> Iterator[tuple[int, str]]:
        """Yield each line that is not blank, with its number."""
        for first, block in self.blocks(keep_prefixes=keep_prefixes):
            for number, line in enumerate(block.split(b"\n"), first):
                if line and not line.isspace():
                    yield number, line.decode()

    def text(self, limit: int = MAX_DOCUMENT_BYTES) -> str:
        """Return the whole text, which is then kept."""
        if self._document is None and self._size <= limit:
            document = io.BytesIO()
            for piece in self._pieces():
                document.write(piece)
                if document.tell() > limit:
                    break
            else:
                self._document = document.getvalue()
        if self._document is None or len(self._document) > limit:
            raise WhymissError.at(self, None, f"is larger than the limit of {limit // MIB:,} MiB.")
        return self._document.decode()

    def note_cut(self, line: int | None, part: str) -> None:
        """Say that the input ends early, unless that has been said."""
        if not self.is_cut:
            self.is_cut = True
            cause = f"the file is truncated: {part} is cut short. What comes before is shown."
            self.damage.append(str(WhymissError.at(self, line, cause)))

    def _pieces(
        self, *, keep: bool = False, keep_prefixes: bool = False, keep_lone_cr: bool = False
    ) -> Iterator[bytes]:
        if self._document is not None:
            yield self._document
            return
        start = _start_of(self._raw(keep=True))
        lone_cr = b"\r" if keep_lone_cr and b"\n" in start.rstrip() else b"\n"
        pieces = decoding.with_plain_newlines(self._raw(keep), lone_cr)
        for unwrap in decoding.detect_wrappers(start.replace(b"\r\n", b"\n")):
            blocks = (block for _, block in decoding.line_blocks(pieces, self.name))
            pieces = decoding.with_plain_newlines(unwrap(blocks, keep_prefixes), lone_cr)
        yield from self._until_cut(pieces, "its last line")
        self.damage += [] if keep else self._decoder.damage(self.name)

    def _raw(self, keep: bool) -> Iterator[bytes]:
        yield from tuple(self._kept)
        for piece in self._unread:
            if keep:
                self._kept.append(piece)
            yield piece

    def _until_cut(self, pieces: Iterator[bytes], part: str) -> Iterator[bytes]:
        try:
            yield from pieces
        except EOFError:
            self.note_cut(None, part)
        except decoding.CorruptDataError as error:
            cause = f"{part} is damaged, or other bytes follow it. What could be read is shown"
            self.damage.append(f"{self}: {cause} ({error}).")


Readable: TypeAlias = PathLike | Source
"""A path, "-" for standard input, pasted text, or a source that is open already."""


@contextmanager
def opened(given: Readable, *, warn: bool = True, name: str = "") -> Iterator[Source]:
    """Open any input. `warn` gives a DamagedInputWarning for each part that was lost.

    `name` is what messages call a file, if not its path.
    """
    if isinstance(given, Source):
        yield given
        return
    with ExitStack() as stack:
        source = _open(given, stack, name)
        yield source
    for damage in source.damage if warn else ():
        warnings.warn(damage, DamagedInputWarning, stacklevel=5)


def is_folder(given: Readable) -> bool:
    # Unlike Path.is_dir, this takes a name that is too long for a file, as pasted text is.
    return not isinstance(given, Source) and os.path.isdir(os.path.expanduser(given))  # noqa: PTH111, PTH112


def read_text(path: PathLike) -> str:
    """Read a file's text, and refuse it if it is cut short."""
    with opened(Path(path)) as source:
        text = source.text()
        if source.is_cut:
            raise WhymissError.at(source, None, "is cut short.")
    return text


def _open(given: PathLike, stack: ExitStack, alias: str) -> Source:
    name = os.fspath(given)
    if name == "-":
        if not hasattr(sys.stdin, "buffer"):
            raise WhymissError("There is no standard input here.")
        provenance.add_source("/dev/stdin")
        return Source("standard input", sys.stdin.buffer)
    is_text = "\n" in name.strip() or name.lstrip().startswith(('{"', "[{", "vllm:"))
    if is_text and not os.path.exists(name):  # noqa: PTH110 (it may be too long for a Path)
        return Source.from_bytes("pasted text", name.encode(errors="replace"))
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's raises for an unknown user)
    provenance.add_source(path)
    try:
        file = stack.enter_context(path.open("rb"))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise WhymissError.at(alias or name, None, f"cannot be read: {reason}.") from None
    status = os.fstat(file.fileno())
    is_regular = stat.S_ISREG(status.st_mode)
    return Source(alias or name, file, status.st_size, path if is_regular else None)


def _start_of(pieces: Iterator[bytes]) -> bytes:
    start = b""
    while len(start) < _HEAD_BYTES and (piece := next(pieces, None)) is not None:
        start += piece
    return start[:_HEAD_BYTES]


def in_natural_order(name: str) -> list[str]:
    """Return a key that sorts call-9 before call-10."""
    return [part.zfill(20) for part in re.split(r"(\d+)", name)]


def walk(
    top: Path, on_error: Callable[[OSError], None] | None = None
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Yield each folder with the names of its subfolders and files, as `os.walk` does.

    Take names out of the subfolders to pass over them. A link to a folder is never entered.
    """
    for folder, subfolders, names in os.walk(top, onerror=on_error):
        subfolders.sort(key=in_natural_order)
        yield Path(folder), subfolders, sorted(names, key=in_natural_order)


def visible_files(top: Path, apart_from: Container[Path] = ()) -> Iterator[Path]:
    """Yield the regular files under a folder, at any depth, that are not hidden."""
    for folder, subfolders, names in walk(top):
        subfolders[:], names = (
            [name for name in listed if name[0] != "." and folder / name not in apart_from]
            for listed in (subfolders, names)
        )
        yield from filter(Path.is_file, map(folder.joinpath, names))
