"""Unpacks a tar or zip archive: plain files only, inside one folder, within limits."""

import os
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from whymiss.errors import WhymissError
from whymiss.files import decoding
from whymiss.files.decoding import MIB

MAX_MEMBERS = 100_000
MAX_UNPACKED_BYTES = 4096 * MIB

_ZIP_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")
# zipfile inflates a piece at a time, but lets its other methods fill the memory.
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error),
    *(EOFError, OSError, ValueError, NotImplementedError, RecursionError),
)
_MOST_PARTS = 64
_A_LINK = "it is a link, which is never followed in an archive"


class Unpacked(NamedTuple):
    """Reports what could not be taken out of an archive."""

    left_out: list[tuple[str, str]]
    """The members that are not in the folder, each with the reason."""
    damage: list[str]


class _Member(NamedTuple):
    name: str
    size: int
    modified: float
    open: Callable[[], Any]
    refusal: str


def is_archive(path: Path) -> bool:
    """Tell an archive by its content, whatever it is called."""
    with suppress(WhymissError, *_DAMAGE), path.open("rb") as file:
        start = next(decoding.decompressed(file.read, path.name), b"")
        return start.startswith(_ZIP_MAGIC) or start[257:262] == b"ustar"
    return False


class Unpacker:
    """Unpacks archives, which share one allowance so that nesting them gains nothing."""

    def __init__(self) -> None:
        self._members = self._bytes = 0

    def unpack(self, archive: Path, name: str, folder: Path) -> Unpacked:
        """Write an archive's files under `folder`. Errors call the archive `name`."""
        found, written, size = Unpacked([], []), 0, 0
        most = max(decoding.MAX_LINE_BYTES, decoding.MAX_EXPANSION * archive.stat().st_size)
        check = partial(_check_size, name, most, self._bytes)
        try:
            with archive.open("rb") as file:
                is_zip = file.peek(4).startswith(_ZIP_MAGIC)
                for member in (
                    _zip_members(file, check) if is_zip else _tar_members(file, name, check)
                ):
                    self._members, self._bytes = self._members + 1, self._bytes + member.size
                    check(size := size + member.size)
                    if self._members > MAX_MEMBERS:
                        limit = f"holds more than the limit of {MAX_MEMBERS:,} files. Pack fewer."
                        raise WhymissError.at(name, None, limit)
                    if member.name.endswith("/"):
                        continue
                    if refusal := member.refusal or _write(member, folder):
                        found.left_out.append((member.name, refusal))
                    written += not refusal
        except _DAMAGE as error:
            reason = getattr(error, "strerror", None) or "the archive is damaged or cut short"
            if not written:
                raise WhymissError.at(name, None, f"{reason}.") from None
            found.damage.append(f"{name}: {reason}. The files before that point were read.")
        return found


def _check_size(name: str, most: int, earlier: int, size: int) -> None:
    if earlier + size > MAX_UNPACKED_BYTES:
        limit = f"more than the limit of {MAX_UNPACKED_BYTES // MIB:,} MiB"
    elif size > most:
        limit = f"over {decoding.MAX_EXPANSION} times its size, which is the limit"
    else:
        return
    raise WhymissError.at(name, None, f"unpacks to {limit}. Unpack it, and give the folder.")


def _tar_members(file: IO[bytes], name: str, check: Callable[[int], None]) -> Iterator[_Member]:
    pieces = decoding.decompressed(file.read, name)

    def read(_: int) -> bytes:
        check(stream.count)  # A header can be of any size.
        return next(pieces, b"")

    with tarfile.open(fileobj=(stream := decoding.PieceStream(read)), mode="r|") as archive:
        for one in archive:
            is_link = one.issym() or one.islnk()
            refusal = _A_LINK if is_link else "" if one.isreg() else "it is not a regular file"
            path, opener = one.name + "/" * one.isdir(), partial(archive.extractfile, one)
            yield _Member(path, max(one.size, 0), one.mtime, opener, refusal)
        # tarfile takes a header that is cut or damaged for the end, where zeros should follow.
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise EOFError


def _zip_members(file: IO[bytes], check: Callable[[int], None]) -> Iterator[_Member]:
    archive = zipfile.ZipFile(file)
    check(sum(one.file_size for one in archive.infolist()))
    for one in archive.infolist():
        refusal, modified = "", 0.0
        if stat.S_ISLNK(one.external_attr >> 16):
            refusal = _A_LINK
        elif one.flag_bits & 1 or one.compress_type not in _ZIP_METHODS:
            refusal = "it is encrypted, or compressed by a method other than deflate"
        with suppress(ValueError):
            modified = datetime(*one.date_time).timestamp()
        name = one.filename.replace("\\", "/")  # As some Windows tools write it.
        yield _Member(name, one.file_size, modified, partial(archive.open, one), refusal)


def _write(member: _Member, folder: Path) -> str:
    """Write one member, or say why not. No link is ever made, so none can lead outside."""
    parts = [part for part in member.name.split("/") if part not in ("", ".")]
    target = folder.joinpath(*parts)
    if ".." in parts or not target.is_relative_to(folder) or not 0 < len(parts) <= _MOST_PARTS:
        return "its path leads outside the archive, or too deep into it"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        file = target.open("wb")
    except (OSError, ValueError):
        return "its name is not one that a file can have here"
    try:
        with file:
            shutil.copyfileobj(member.open(), file)
    except _DAMAGE:
        target.unlink()
        raise
    with suppress(OverflowError, ValueError, OSError):
        os.utime(target, (member.modified, member.modified))
    return ""
