"""Writes a file in one step, so that a crash leaves the old one or the new one."""

import gzip
import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

from whymiss.errors import WhymissError
from whymiss.files.source import PathLike
from whymiss.scratch import scratch_file


def write_atomically(path: PathLike, data: bytes) -> Path:
    """Replace a file's contents, keeping its mode and any link to it. A .gz name is compressed."""
    target = _as_path(path)
    if target.suffix == ".gz":
        data = gzip.compress(data, 6, mtime=0)
    try:
        earlier = target.stat() if target.exists() else None
        if earlier and not stat.S_ISREG(earlier.st_mode):  # A pipe or a device.
            target.write_bytes(data)
        else:
            _replace(Path(os.path.realpath(target)), data, earlier)
    except OSError as error:
        raise _unwritable(path, error.strerror) from None
    return target


def check_writable(path: PathLike) -> None:
    """Refuse a path that plainly cannot be written, before any long work that ends there."""
    target = Path(os.path.realpath(_as_path(path)))
    try:
        if target.is_dir():
            raise _unwritable(path, "it is a folder")
        if target.is_file() or not _as_path(path).exists():
            folder = next(parent for parent in target.parents if parent.exists())
            tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise _unwritable(path, error.strerror) from None


def _replace(target: Path, data: bytes, earlier: os.stat_result | None) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    # A private file's new contents are private from their first byte.
    with scratch_file(target.parent, data, 0o600 if earlier else 0o666) as scratch:
        if earlier:
            with suppress(OSError, AttributeError):  # Only root may give a file away.
                os.chown(scratch, earlier.st_uid, earlier.st_gid)
            scratch.chmod(stat.S_IMODE(earlier.st_mode))
        scratch.replace(target)


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise WhymissError(f"A path to write to is needed, not {type(path).__name__}.")
    return Path(path).expanduser()


def _unwritable(path: PathLike, reason: str | None) -> WhymissError:
    return WhymissError.at(path, None, f"cannot be written: {reason}.")
