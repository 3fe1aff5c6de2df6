"""Read and write the cache's folder. An entry appears whole or not at all.

    FOLDER/<key>/cache_key_factors.json     the factors, in vLLM's layout
    FOLDER/<key>/artifacts-<time>.zip       a manifest, an artifact for each size, built kernels

An entry has several archives when the guards of earlier ones have failed.
"""

import json
import re
import shutil
import time
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

import msgspec
from filelock import FileLock

from whymiss import credentials, files
from whymiss.errors import WhymissError
from whymiss.keys.factors import GROUPS
from whymiss.runtime.compile_cache.hashing import Source, digest
from whymiss.runtime.compile_cache.policy import Factors

FACTORS_FILE = "cache_key_factors.json"
GENERAL = "general"
MAX_ARCHIVES = 8

_KEY = re.compile(r"[0-9a-f]{10}")
# Each artifact holds its own graph, so of Inductor's folder only the kernels are needed. It holds
# Triton's too, and torch corrects their paths only if it finds their folder empty.
_NOT_KERNELS = {"locks", "fxgraph", "aotautograd", "triton"}


class Manifest(msgspec.Struct):
    guards: dict[str, tuple[int, int]]
    """For each artifact, how many guards it kept and how many Dynamo made."""
    fields: dict[str, str]
    sources: list[Source]
    """With `fields`, what was true at the compile, whether or not the key holds it."""


@dataclass(frozen=True)
class StoredEntry:
    folder: Path
    factors: Factors

    def archives(self) -> list[Path]:
        """List the entry's archives, newest first."""
        return sorted(self.folder.glob("artifacts-*.zip"), reverse=True)


def key_of(factors: Factors) -> str:
    return digest({group: factors[group] for group in GROUPS})[:10]


def scan(folder: Path) -> tuple[list[StoredEntry], dict[str, str]]:
    """Return the valid entries, and the error of each damaged one by its key."""
    sound, damaged = [], {}
    for path in sorted(folder.iterdir()):
        if not (_KEY.fullmatch(path.name) and path.is_dir()):
            continue
        try:
            stored = files.parse_json(files.read_text(path / FACTORS_FILE), path / FACTORS_FILE)
        except WhymissError as error:
            damaged[path.name] = str(error)
            continue
        with suppress(KeyError, TypeError):
            if key_of(stored) == path.name:
                # An older entry may hold credentials as they are.
                settings = {
                    group: credentials.hidden_with_digest(stored[group])
                    for group in ("env", "config")
                }
                sound.append(
                    StoredEntry(path, {group: stored[group] for group in GROUPS} | settings)
                )
                continue
        damaged[path.name] = f"{path / FACTORS_FILE}: its factors do not give the entry's key."
    return sound, damaged


@contextmanager
def locked(folder: Path, name: str) -> Iterator[None]:
    """Make a second process wait for the first one's compile, and then load it."""
    with ExitStack() as stack:
        with suppress(OSError):  # In a read-only folder there is nobody to wait for.
            stack.enter_context(FileLock(folder / ".locks" / name))
        yield


def read_manifest(archive: Path) -> Manifest:
    with zipfile.ZipFile(archive) as zipped:
        return msgspec.json.decode(zipped.read("manifest.json"), type=Manifest)


def unpack(archive: Path, scratch: Path) -> dict[str, bytes]:
    """Extract the kernels into `scratch`, and return the artifacts.

    Zip's checksums catch damage.
    """
    with zipfile.ZipFile(archive) as zipped:
        zipped.extractall(scratch)
    return {path.stem: path.read_bytes() for path in scratch.glob("*.artifact")}


def pack(manifest: Manifest, artifacts: Mapping[str, bytes], scratch: Path) -> bytes:
    buffer = BytesIO()
    with zipfile.ZipFile(buffer, "w", strict_timestamps=False) as zipped:
        zipped.writestr("manifest.json", msgspec.json.encode(manifest))
        for name, data in artifacts.items():
            zipped.writestr(f"{name}.artifact", data)
        for path in sorted(scratch.rglob("*")):
            inner = path.relative_to(scratch)
            if path.is_file() and inner.parts[0] not in _NOT_KERNELS:
                zipped.write(path, inner)
    return buffer.getvalue()


def store(folder: Path, factors: Factors, archive: bytes, lock: str) -> None:
    """Add an archive to its entry. The caller holds `lock`, which names the staging folder."""
    entry = StoredEntry(folder / key_of(factors), factors)
    staging = folder / f".staging-{lock}"
    shutil.rmtree(staging, ignore_errors=True)  # A writer that died may have left it.
    hashes = {f"{group}_hash": digest(factors[group]) for group in GROUPS}
    contents = {
        f"artifacts-{time.time_ns()}.zip": archive,
        FACTORS_FILE: json.dumps(factors | hashes, indent=1).encode(),
    }
    try:
        staged = [files.write_atomically(staging / name, data) for name, data in contents.items()]
        if not entry.folder.exists():
            staging.rename(entry.folder)
            return
        for path in staged:
            path.replace(entry.folder / path.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    for path in entry.archives()[MAX_ARCHIVES:]:
        path.unlink()
