"""A temporary file that does not outlast its process, even one that is killed."""

import os
import platform
import secrets
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = f".whymiss-{zlib.crc32(platform.node().encode()):08x}-"
"""It names the machine, since a process id means nothing on another that shares the folder."""


@contextmanager
def scratch_file(folder: Path, data: bytes, mode: int) -> Iterator[Path]:
    """Write a file to disk, and remove it afterwards unless it has been renamed."""
    _remove_abandoned(folder)
    path = folder / f"{_PREFIX}{os.getpid()}-{secrets.token_hex(4)}.tmp"
    try:
        try:
            _write(os.open(folder, os.O_TMPFILE | os.O_WRONLY, mode), data, name=path)
        except (AttributeError, OSError):  # Only Linux has files with no name, and not on NFS.
            _write(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, mode), data)
        yield path
    finally:
        path.unlink(missing_ok=True)


def _write(descriptor: int, data: bytes, name: Path | None = None) -> None:
    with open(descriptor, "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(descriptor)
        if name:
            # Python follows the link in /proc only if it is given a descriptor, which goes unused.
            os.link(f"/proc/self/fd/{descriptor}", name, src_dir_fd=descriptor)


def _remove_abandoned(folder: Path) -> None:
    import psutil  # Only writing needs it.

    for path in folder.glob(f"{_PREFIX}*.tmp"):
        with suppress(OSError, ValueError):
            if not psutil.pid_exists(int(path.name.split("-")[2])):
                path.unlink()
