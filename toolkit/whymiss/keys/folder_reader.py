"""Reading a compile-cache root, one entry or one factors file.

Only `cache_key_factors.json` is ever opened. The index beside it is Python, and the artifacts
are pickles.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from whymiss import credentials, files, prose
from whymiss.errors import WhymissError
from whymiss.findings import Note, damage_notes
from whymiss.keys import factors
from whymiss.keys.cache_folder import CacheFolder, Entry, FolderContents

FACTORS_FILE = "cache_key_factors.json"
MAX_ENTRIES = 2_000
MAX_FACTORS_BYTES = 16 * files.MIB

_MARKS = {FACTORS_FILE, "vllm_compile_cache.py", "computation_graph.py"}
_AOT = "torch_aot_compile"
_RANK = re.compile(r"rank_\d+(_\d+)?")
_NEVER_HOLD_ENTRIES = {"inductor_cache", "triton_cache", ".git", "node_modules", "site-packages"}
# From a home folder: .cache/vllm/torch_compile_cache/KEY/rank_0_0/backbone
_MAX_DEPTH = 6
_MAX_VISITS = 100_000


def recognises(source: files.Source) -> bool:
    """Whether this is a file of factors. Its groups come in any order, and may fill the head."""
    group = rf'"(?:(?:{"|".join(factors.GROUPS)})"\s*:\s*\{{|(?:config|code|compiler)_hash"\s*:)'
    has_a_hash = re.search(r'(?<!\\)"(?:code|compiler)_hash"\s*:', source.head)
    return re.match(r"\s*\{\s*" + ("" if has_a_hash else group), source.head) is not None


def read(source: files.Source) -> CacheFolder:
    name = Path(source.name).name
    if source.path and name == FACTORS_FILE:
        name = _entry_and_part(source.path.absolute().parent)[0].name
    return CacheFolder(FolderContents([Entry(name, _factors_in(source))]))


def files_in(folder: Path) -> list[Path]:
    """The folders of a cache's entries and AOT artifacts."""
    marked = list(_marked_folders(folder))
    return [one.parent if one.parent.name == _AOT else _entry_and_part(one)[0] for one in marked]


def read_folder(path: Path, notes: list[str]) -> CacheFolder:
    start = path.absolute()
    by_entry, aot = defaultdict(list), 0
    for folder in _marked_folders(start):
        if folder.parent.name == _AOT:
            aot += 1
        else:
            by_entry[_entry_and_part(folder)[0]].append(folder)
    if len(by_entry) > MAX_ENTRIES:
        limit = f"holds more than the limit of {MAX_ENTRIES:,} entries. Load some of them."
        raise WhymissError.at(path, None, limit)
    entries, damage = _read_entries(start, by_entry)
    return CacheFolder(FolderContents(entries, aot, [*damage_notes(damage), *map(Note, notes)]))


def _read_entries(start: Path, by_entry: dict[Path, list[Path]]) -> tuple[list[Entry], list[str]]:
    entries, damage = [], []
    names_repeat = len({entry.name for entry in by_entry}) < len(by_entry)
    for entry, folders in sorted(by_entry.items(), key=lambda item: _age(item[1][0])):
        name = str(entry.relative_to(start)) if names_repeat else entry.name
        # Every rank writes the same factors, and a draft model shares the main model's key.
        folders.sort(key=lambda folder: _entry_and_part(folder)[1] != "backbone")
        readable, errors = _first_readable(folders)
        if readable is None and errors and len(by_entry) == 1:
            raise errors[0]
        damage += [f"Left out {error}" for error in errors]
        parts = sorted({_entry_and_part(folder)[1] for folder in folders} - {""})
        ranks = {part for folder in folders for part in folder.parts[-2:] if _RANK.fullmatch(part)}
        entries.append(Entry(name, readable, len(ranks) or 1, tuple(parts)))
    return entries, damage


def _first_readable(folders: list[Path]) -> tuple[factors.Factors | None, list[WhymissError]]:
    errors: list[WhymissError] = []
    for file in (folder / FACTORS_FILE for folder in folders):
        try:
            if file.is_file():
                with files.opened(file, warn=False) as source:
                    return _factors_in(source), errors
        except WhymissError as error:
            errors.append(error)
    return None, errors


def _factors_in(source: files.Source) -> factors.Factors:
    document = files.parse_json(source.text(MAX_FACTORS_BYTES), source)
    names = [name + suffix for name in factors.GROUPS for suffix in ("", "_hash")]
    if not isinstance(document, dict) or not any(name in document for name in names):
        cause = f"is not a {FACTORS_FILE}: it has none of {prose.listing(factors.GROUPS)}."
        raise WhymissError.at(source, None, cause)
    return dict(credentials.sealed(document))


def _marked_folders(start: Path) -> Iterator[Path]:
    """The folders that hold one rank's files for one model part, and those of AOT artifacts."""
    for visits, (name, subfolders, filenames) in enumerate(os.walk(start)):
        folder = Path(name)
        if visits > _MAX_VISITS:
            limit = f"holds more than {_MAX_VISITS:,} folders. Name torch_compile_cache itself."
            raise WhymissError.at(start, None, limit)
        is_aot = folder.parent.name == _AOT
        if is_aot or _MARKS.intersection(filenames):
            yield folder
        if is_aot or len(folder.parts) - len(start.parts) >= _MAX_DEPTH:
            subfolders.clear()
        subfolders[:] = sorted(set(subfolders) - _NEVER_HOLD_ENTRIES)


def _entry_and_part(folder: Path) -> tuple[Path, str]:
    if _RANK.fullmatch(folder.name):
        return folder.parent, ""
    if _RANK.fullmatch(folder.parent.name):
        return folder.parent.parent, folder.name
    return folder, ""


def _age(folder: Path) -> tuple[int, str]:
    """When a folder was made, to the minute: a copy's finer times show only the copying order."""
    return int(folder.stat().st_mtime // 60), str(folder)
