"""Unpacking a tar or zip archive: plain files only, inside one folder, within limits."""

import bz2
import gzip
import lzma
import os
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from whymiss.errors import WhymissError
from whymiss.files.decoding import MAX_EXPANSION, MAX_LINE_BYTES, MIB

MAX_MEMBERS = 100_000
MAX_UNPACKED_BYTES = 4096 * MIB

_COMPRESSIONS: dict[bytes, Callable[..., Any]] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
}
_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
# zipfile inflates a piece at a time, but lets its other methods fill the memory.
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError),
    *(EOFError, OSError, ValueError, NotImplementedError, RecursionError),
)
_MOST_PARTS = 64
_A_LINK = "it is a link, which is never followed in an archive"


@dataclass
class Unpacked:
    """What an archive held that is not in the folder."""

    left_out: list[tuple[str, str]] = field(default_factory=list)
    """Members, each with the reason."""
    damage: list[str] = field(default_factory=list)


class _Packed(NamedTuple):
    name: str
    size: int
    modified: float
    open: Callable[[], IO[bytes] | None]
    refusal: str = ""
    is_folder: bool = False


def is_archive(path: Path) -> bool:
    """By its content, whatever it is called."""
    with ExitStack() as stack, suppress(*_DAMAGE):
        stream = _decompressed(path, stack)
        return _is_zip(path) or stream.read(tarfile.BLOCKSIZE)[257:262] == b"ustar"
    return False


class Unpacker:
    """Unpacks archives, which share one allowance so that nesting them gains nothing."""

    def __init__(self) -> None:
        self._members = self._bytes = 0

    def unpack(self, archive: Path, name: str, folder: Path) -> Unpacked:
        """Write an archive's files under `folder`. Errors call the archive `name`."""
        found, written = Unpacked(), 0
        most = max(MAX_LINE_BYTES, MAX_EXPANSION * archive.stat().st_size)
        check = partial(_check_size, name, most, self._bytes)
        begun = self._bytes
        try:
            with ExitStack() as stack:
                members = _of_zip if _is_zip(archive) else _of_tar
                for member in members(archive, stack, check):
                    self._count(name)
                    check(self._bytes - begun + member.size)
                    self._bytes += member.size
                    if member.is_folder:
                        continue
                    if refusal := member.refusal or _write(member, folder):
                        found.left_out.append((member.name, refusal))
                    written += not refusal
        except _DAMAGE:
            if not written:
                raise WhymissError.at(name, None, "the archive is damaged or cut short.") from None
            cause = "the archive is damaged or cut short. The files before that point were read."
            found.damage.append(f"{name}: {cause}")
        return found

    def _count(self, name: str) -> None:
        self._members += 1
        if self._members > MAX_MEMBERS:
            limit = f"holds more than the limit of {MAX_MEMBERS:,} files. Pack fewer."
            raise WhymissError.at(name, None, limit)


def _check_size(name: str, most: int, earlier: int, size: int) -> None:
    if earlier + size > MAX_UNPACKED_BYTES:
        limit = f"more than the limit of {MAX_UNPACKED_BYTES // MIB:,} MiB"
    elif size > most:
        limit = f"over {MAX_EXPANSION} times its size, which is the limit"
    else:
        return
    raise WhymissError.at(name, None, f"unpacks to {limit}. Unpack it, and give the folder.")


class _Metered:
    """A stream that checks its length as it goes, since a tar's headers can be of any size."""

    def __init__(self, stream: IO[bytes], check: Callable[[int], None]) -> None:
        self._stream, self._check, self._count = stream, check, 0

    def read(self, size: int) -> bytes:
        # Unlike read, read1 hands over what it has before it meets a cut.
        data: bytes = self._stream.read1(size)  # type: ignore[attr-defined]
        self._count += len(data)
        self._check(self._count)
        return data


def _of_tar(path: Path, stack: ExitStack, check: Callable[[int], None]) -> Iterator[_Packed]:
    stream: Any = _Metered(_decompressed(path, stack), check)
    archive = stack.enter_context(tarfile.open(fileobj=stream, mode="r|"))  # noqa: SIM115
    for one in archive:
        is_link = one.issym() or one.islnk()
        refusal = _A_LINK if is_link else "" if one.isreg() else "it is not a regular file"
        opener = partial(archive.extractfile, one)
        yield _Packed(one.name, max(one.size, 0), one.mtime, opener, refusal, one.isdir())
    # tarfile takes a header that is cut or damaged for the end, where zeros should follow.
    rest = archive.fileobj.read(tarfile.BLOCKSIZE)
    if rest != bytes(tarfile.BLOCKSIZE):
        raise EOFError


def _of_zip(path: Path, stack: ExitStack, check: Callable[[int], None]) -> Iterator[_Packed]:
    archive = stack.enter_context(zipfile.ZipFile(path))
    check(sum(one.file_size for one in archive.infolist()))
    for one in archive.infolist():
        refusal, modified = "", 0.0
        if stat.S_ISLNK(one.external_attr >> 16):
            refusal = _A_LINK
        elif one.flag_bits & 1:
            refusal = "it is encrypted"
        elif one.compress_type not in _ZIP_METHODS:
            refusal = "it is compressed by a method other than deflate"
        with suppress(ValueError):
            modified = datetime(*one.date_time).timestamp()
        name = one.filename.replace("\\", "/")  # As some Windows tools write it.
        opener = partial(archive.open, one)
        yield _Packed(name, one.file_size, modified, opener, refusal, name.endswith("/"))


def _write(member: _Packed, folder: Path) -> str:
    """Write one member, or say why not. No link is ever made, so none can lead outside."""
    parts = [part for part in member.name.split("/") if part not in ("", ".")]
    if ".." in parts or not folder.joinpath(*parts).is_relative_to(folder):
        return "its path leads outside the archive"
    if not 0 < len(parts) <= _MOST_PARTS:
        return "its name is not one that a file can have here"
    target = folder.joinpath(*parts)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        file = target.open("wb", buffering=0)
    except (OSError, ValueError):
        return "its name is not one that a file can have here"
    try:
        with file:
            _copy(member, file)
    except _DAMAGE:
        target.unlink()
        raise
    with suppress(OverflowError, ValueError, OSError):
        os.utime(target, (member.modified, member.modified))
    return ""


def _copy(member: _Packed, file: IO[bytes]) -> None:
    stream = member.open()
    while stream and (piece := stream.read(MIB)):
        try:
            while piece:
                piece = piece[file.write(piece) :]
        except OSError as error:  # Ours, not the archive's.
            cause = f"cannot be unpacked: {error.strerror}. Set TMPDIR to a folder with room."
            raise WhymissError.at(member.name, None, cause) from None


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in _ZIP_MAGIC


def _decompressed(path: Path, stack: ExitStack) -> IO[bytes]:
    file = stack.enter_context(path.open("rb"))
    start = file.peek(8)
    opener = next((one for magic, one in _COMPRESSIONS.items() if start.startswith(magic)), None)
    return stack.enter_context(opener(file)) if opener else file
