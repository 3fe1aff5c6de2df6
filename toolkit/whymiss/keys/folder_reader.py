"""Reads a compile-cache root, one entry or one factors file.

Only `cache_key_factors.json` is ever opened. The index beside it is Python, and the artifacts
are pickles.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from whymiss import credentials, files, prose
from whymiss.errors import WhymissError
from whymiss.findings import Note, damage_notes
from whymiss.keys import factors
from whymiss.keys.cache_folder import CacheFolderAnalysis, Entry, FolderContents

FACTORS_FILE = "cache_key_factors.json"
KEY = re.compile(r"(?<![0-9a-f])[0-9a-f]{10}(?![0-9a-f])")
"""The name of an entry's folder."""
MAX_ENTRIES = 2_000
MAX_FACTORS_BYTES = 16 * files.MIB

_ARTIFACT_FILES = {FACTORS_FILE, "vllm_compile_cache.py", "computation_graph.py"}
_AOT = "torch_aot_compile"
_RANK = re.compile(r"rank_\d+(_\d+)?")
_NEVER_HOLD_ENTRIES = {"inductor_cache", "triton_cache", ".git", "node_modules", "site-packages"}
# From a home folder: .cache/vllm/torch_compile_cache/KEY/rank_0_0/backbone
_MAX_DEPTH = 6
_MAX_VISITS = 100_000


def recognises(source: files.Source) -> bool:
    """Tell whether this is a file of factors. Its groups come in any order."""
    group = rf'"(?:(?:{"|".join(factors.GROUPS)})"\s*:\s*\{{|(?:config|code|compiler)_hash"\s*:)'
    has_a_hash = re.search(r'(?<!\\)"(?:code|compiler)_hash"\s*:', source.head)
    return re.match(r"\s*\{\s*" + ("" if has_a_hash else group), source.head) is not None


def read(source: files.Source) -> CacheFolderAnalysis:
    return CacheFolderAnalysis(FolderContents([entry_of_file(source)]))


def entry_of_file(source: files.Source) -> Entry:
    name = Path(source.name).name
    if source.path and name == FACTORS_FILE:
        name = _entry_and_part(source.path.absolute().parent)[0].name
    return Entry(name, _factors_in(source))


def is_an_entry(folder: Path, names: Iterable[str]) -> bool:
    """Tell whether a folder with these names in it holds the files of one key, and nothing else."""
    visible = [name for name in names if not name.startswith(".")]
    if not any(map(_RANK.fullmatch, visible)):
        return False
    is_alone = KEY.fullmatch(folder.name) or all(map(_RANK.fullmatch, visible))
    return bool(is_alone and any(_artifact_folders(folder)))


def read_entry(folder: Path, called: str) -> tuple[Entry, Path | None, list[WhymissError]]:
    """Read one entry, with the file that gave its factors. Errors name the folder as `called`."""

    def name_of(file: Path) -> str:
        return posixpath.normpath(f"{called}/{file.relative_to(folder).as_posix()}")

    return _entry(folder.name, list(_artifact_folders(folder)), name_of)


def files_in(folder: Path) -> list[Path]:
    """Return the folders of a cache's entries and AOT artifacts."""
    marked = list(_artifact_folders(folder))
    return [one.parent if one.parent.name == _AOT else _entry_and_part(one)[0] for one in marked]


def read_folder(path: Path, notes: list[str]) -> CacheFolderAnalysis:
    start = path.absolute()
    by_entry, aot = defaultdict(list), 0
    for folder in _artifact_folders(start):
        if folder.parent.name == _AOT:
            aot += 1
        else:
            by_entry[_entry_and_part(folder)[0]].append(folder)
    if len(by_entry) > MAX_ENTRIES:
        limit = f"holds more than the limit of {MAX_ENTRIES:,} entries. Load some of them."
        raise WhymissError.at(path, None, limit)
    entries, damage = _read_entries(start, by_entry)
    return CacheFolderAnalysis(
        FolderContents(entries, aot, [*damage_notes(damage), *map(Note, notes)])
    )


def _read_entries(start: Path, by_entry: dict[Path, list[Path]]) -> tuple[list[Entry], list[str]]:
    entries, damage = [], []
    names_repeat = len({entry.name for entry in by_entry}) < len(by_entry)
    for entry, folders in sorted(by_entry.items(), key=lambda item: _age(item[1][0])):
        name = str(entry.relative_to(start)) if names_repeat else entry.name
        read, _, errors = _entry(name, folders, str)
        if read.factors is None and errors and len(by_entry) == 1:
            raise errors[0]
        damage += [f"Left out {error}" for error in errors]
        entries.append(read)
    return entries, damage


def _entry(
    name: str, folders: list[Path], name_of: Callable[[Path], str]
) -> tuple[Entry, Path | None, list[WhymissError]]:
    parts = sorted({_entry_and_part(folder)[1] for folder in folders} - {""})
    ranks = {part for folder in folders for part in folder.parts[-2:] if _RANK.fullmatch(part)}
    entry, errors = Entry(name, None, len(ranks) or 1, tuple(parts)), list[WhymissError]()
    # Every rank writes the same factors, and a draft model shares the main model's key.
    for folder in sorted(folders, key=lambda folder: _entry_and_part(folder)[1] != "backbone"):
        try:
            if (file := folder / FACTORS_FILE).is_file():
                with files.opened(file, warn=False, name=name_of(file)) as source:
                    entry.factors = _factors_in(source)
                return entry, file, errors
        except WhymissError as error:
            errors.append(error)
    return entry, None, errors


def _factors_in(source: files.Source) -> factors.Factors:
    document = files.parse_json(source.text(MAX_FACTORS_BYTES), source)
    names = [name + suffix for name in factors.GROUPS for suffix in ("", "_hash")]
    if not isinstance(document, dict) or not any(name in document for name in names):
        cause = f"is not a {FACTORS_FILE}: it has none of {prose.listing(factors.GROUPS)}."
        raise WhymissError.at(source, None, cause)
    secrets = credentials.Secrets(document)
    return secrets.masked(document, credentials.hide_with_digest) if secrets.count else document


def _artifact_folders(start: Path) -> Iterator[Path]:
    """Yield each folder of one rank's files for a model part, or of an AOT artifact."""
    for visits, (folder, subfolders, filenames) in enumerate(files.walk(start)):
        if visits > _MAX_VISITS:
            limit = f"holds more than {_MAX_VISITS:,} folders. Name torch_compile_cache itself."
            raise WhymissError.at(start, None, limit)
        is_aot = folder.parent.name == _AOT
        if is_aot or _ARTIFACT_FILES.intersection(filenames):
            yield folder
        if is_aot or len(folder.parts) - len(start.parts) >= _MAX_DEPTH:
            subfolders.clear()
        subfolders[:] = [name for name in subfolders if name not in _NEVER_HOLD_ENTRIES]


def _entry_and_part(folder: Path) -> tuple[Path, str]:
    if _RANK.fullmatch(folder.name):
        return folder.parent, ""
    if _RANK.fullmatch(folder.parent.name):
        return folder.parent.parent, folder.name
    return folder, ""


def _age(folder: Path) -> tuple[int, str]:
    """Return a sort key by time, to the minute: a copy's seconds show only the copying order."""
    return int(folder.stat().st_mtime // 60), str(folder)
