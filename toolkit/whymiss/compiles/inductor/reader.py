"""Read an Inductor cache folder, one entry or saved artifacts. Nothing is unpickled."""

import base64
import hashlib
import re
import warnings
from collections import Counter
from itertools import islice
from pathlib import Path

from whymiss import files, prose, provenance
from whymiss.compiles.inductor import artifacts
from whymiss.compiles.inductor.analysis import InductorCacheAnalysis
from whymiss.compiles.inductor.entries import (
    EntryFields,
    GraphEntry,
    InductorContents,
    KernelIndex,
    UnreadableEntry,
    fields_in,
    is_an_entry,
)
from whymiss.errors import DamagedInputWarning, WhymissError

MAX_ENTRIES = 10_000
MAX_ENTRY_BYTES = 256 * files.MIB
MAX_ARTIFACTS_BYTES = 2048 * files.MIB

_GRAPHS = "fxgraph"
_KEY = re.compile(r"f[a-z2-7]{51}")
_KEYS = "??/f" + "[a-z2-7]" * 51
_CHECKSUM = re.compile(r"[a-z2-7]{51}")
_START_BYTES = 256
_MOST_NAMED = 10


def recognises(source: files.Source) -> bool:
    return artifacts.are_artifacts(source.head) or (
        re.match(
            r".[\x02-\x05].{0,16}torch\._inductor\.\w+.{1,8}CompiledFxGraph", source.head, re.S
        )
        is not None
    )


def read(source: files.Source) -> InductorCacheAnalysis:
    """Read one entry, or artifacts. A `Source` gives text, so the file is read again as bytes."""
    if artifacts.are_artifacts(source.head):
        return _read_artifacts(source)
    if source.path is None:
        raise WhymissError.at(source, None, "is an Inductor cache entry. Give its folder's path.")
    path = source.path.absolute()
    return _read([path], _kernels_near(path.parent.parent.parent), [], source.path)


def files_in(folder: Path) -> list[Path]:
    return [folder] if _graphs_in(folder) else []


def read_folder(folder: Path, notes: list[str]) -> InductorCacheAnalysis:
    graphs = _graphs_in(folder)
    assert graphs
    found = (path for path in graphs.glob("*/*/*") if not path.name.startswith("."))
    paths = sorted(islice(found, MAX_ENTRIES + 1))
    if len(paths) > MAX_ENTRIES:
        limit = f"holds more than the limit of {MAX_ENTRIES:,} entries. Copy out the newest."
        raise WhymissError.at(folder, None, limit)
    kernels = _kernels_near(graphs) if graphs == folder else KernelIndex(graphs.parent, True)
    return _read(paths, kernels, notes, folder)


def _read_artifacts(source: files.Source) -> InductorCacheAnalysis:
    if source.path is None:
        raise WhymissError.at(source, None, "holds cache artifacts. Give the file's path.")
    status = source.path.stat()
    if status.st_size > MAX_ARTIFACTS_BYTES:
        limit = f"is larger than the limit of {MAX_ARTIFACTS_BYTES // files.MIB:,} MiB."
        raise WhymissError.at(source, None, limit)
    data = source.path.read_bytes()
    found = list(islice(artifacts.artifacts_in(data), MAX_ENTRIES))
    if not found:
        raise WhymissError.at(
            source, None, "has no whole artifact. If it is compressed, unpack it."
        )
    is_intact, places = artifacts.is_intact(data), dict[str, int]()
    contents = InductorContents(is_artifacts=True)
    if not is_intact:
        contents.damage.append("The artifacts fail their checksum, so torch will load none.")
    if len(found) == MAX_ENTRIES:
        contents.damage.append(f"Only the first {MAX_ENTRIES:,} artifacts were read.")
    for _, key, content in (one for one in found if one.kind == artifacts.GRAPH):
        entry = GraphEntry(key, len(content), status.st_mtime, is_damaged=not is_intact)
        contents.entries.append(entry)
        try:
            _fill(entry, fields_in(content), KernelIndex(None, is_whole=True), places)
        except UnreadableEntry as error:
            contents.damage.append(f"Entry {len(contents.entries)}: {error}.")
    if others := Counter(one.kind for one in found if one.kind != artifacts.GRAPH):
        kinds = prose.listing(f"{n:,} of {prose.shorten(kind, 30)}" for kind, n in others.items())
        contents.notes.append(f"It also holds artifacts that are not compared: {kinds}.")
    contents.lines = list(places)
    for note in contents.damage[:_MOST_NAMED]:
        warnings.warn(note, DamagedInputWarning, stacklevel=6)
    return InductorCacheAnalysis(contents)


def _graphs_in(folder: Path) -> Path | None:
    """Find the `fxgraph` folder: this one under any name, in it, or in its only child."""
    try:
        if (folder / _GRAPHS).is_dir():
            return folder / _GRAPHS
        if folder.absolute().name == _GRAPHS or any(folder.glob(_KEYS)):
            return folder
        children = list(islice((one for one in folder.iterdir() if one.name[0] != "."), 2))
        if len(children) == 1 and (children[0] / _GRAPHS).is_dir():
            return children[0] / _GRAPHS
    except OSError as error:
        raise WhymissError.at(folder, None, f"cannot be read: {error.strerror}.") from None
    return None


def _kernels_near(graphs: Path) -> KernelIndex:
    root = graphs.resolve().parent
    return KernelIndex(root, is_whole=(root / "aotautograd").is_dir())


def _read(
    paths: list[Path], kernels: KernelIndex, notes: list[str], given: Path
) -> InductorCacheAnalysis:
    places: dict[str, int] = {}
    entries = []
    damage: list[str] = []
    foreign: list[str] = []
    for path in paths:
        try:
            entry, problem = _entry(path, kernels, places)
        except OSError as error:
            entry, problem = _unread(path), f"it cannot be read: {error.strerror}"
        if entry:
            entries.append(entry)
        if problem:
            (damage if entry else foreign).append(f"{_name(path, given)}: {problem}.")
    if paths and not any(entry.lines for entry in entries):
        others = f" Nor can {prose.count(len(paths) - 1, 'other')} be read." if paths[1:] else ""
        first = [*damage, *foreign][0]
        raise WhymissError(f"{given} has no entry that can be read. {first}{others}")
    entries.sort(key=lambda entry: entry.written)
    damage = _first_few(damage, "more entry", "more entries", "could not be read in full")
    foreign = _first_few(foreign, "more file", "more files", "had no entry")
    for note in damage:
        warnings.warn(note, DamagedInputWarning, stacklevel=6)
    return InductorCacheAnalysis(
        InductorContents(entries, list(places), [*notes, *foreign], damage)
    )


def _name(path: Path, given: Path) -> str:
    """Name a file relative to the cache, since a redacted report hides where the cache is."""
    return path.name if given.is_file() else str(path.relative_to(given))


def _first_few(notes: list[str], noun: str, plural: str, ending: str) -> list[str]:
    rest = [f"{prose.count(len(notes) - _MOST_NAMED, noun, plural)} {ending}."]
    return notes[:_MOST_NAMED] + (rest if notes[_MOST_NAMED:] else [])


def _entry(
    path: Path, kernels: KernelIndex, places: dict[str, int]
) -> tuple[GraphEntry | None, str]:
    """Read a file. Return its entry, or None if it is not one, and any problem with it."""
    if not path.is_file():
        return None, "it is not a file, and was skipped"
    provenance.add_source(path)
    status = path.stat()
    entry = GraphEntry(path.parent.name, status.st_size, status.st_mtime)
    # torch names an entry by its checksum, so a file of such a name was one.
    was_one = bool(_CHECKSUM.fullmatch(path.name) and _KEY.fullmatch(entry.key))
    with path.open("rb") as file:
        if not is_an_entry(start := file.read(_START_BYTES)):
            entry.is_damaged = True
            if was_one:
                return entry, "it is empty" if not start else "it does not start as an entry does"
            return None, "it is no entry of Inductor's, and was skipped"
        if status.st_size > MAX_ENTRY_BYTES:
            return entry, f"it is larger than the limit of {MAX_ENTRY_BYTES // files.MIB} MiB"
        data = start + file.read(MAX_ENTRY_BYTES)
    is_intact = not was_one or _checksum(data) == path.name
    try:
        fields = fields_in(data)
    except UnreadableEntry as error:
        entry.is_damaged = not is_intact or not data.endswith(b".")
        return entry, str(error)
    # torch looks an entry up by its folder, which a file that was copied alone has left behind.
    entry.key = entry.key if _KEY.fullmatch(entry.key) else fields.key or entry.key
    _fill(entry, fields, kernels, places)
    if not fields.lines:
        return entry, "it does not say what its key was made of, as older releases do not"
    return entry, "" if is_intact else "it fails its checksum, so what it says may be wrong"


def _fill(
    entry: GraphEntry, fields: EntryFields, kernels: KernelIndex, places: dict[str, int]
) -> None:
    entry.lines = [places.setdefault(line, len(places)) for line in fields.lines]
    entry.function, entry.source, entry.torch = fields.function, fields.source, fields.torch
    entry.seconds, entry.condition = fields.seconds, fields.condition
    entry.kernels = kernels.state_of(fields.code)


def _unread(path: Path) -> GraphEntry | None:
    return GraphEntry(path.parent.name) if _KEY.fullmatch(path.parent.name) else None


def _checksum(data: bytes) -> str:
    return base64.b32encode(hashlib.sha256(data).digest())[:51].decode().lower()
