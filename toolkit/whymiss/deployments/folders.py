"""Reading a compile-cache root, one entry or one factors file.

Only `cache_key_factors.json` is ever opened. The index beside it is Python, and the artifacts
are pickles.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from whymiss import files, prose
from whymiss.deployments import factors
from whymiss.deployments.cache_folder import CacheFolder, Entry
from whymiss.errors import WhymissError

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


def recognises(head: str) -> bool:
    """The groups may come in any order, and one of them may fill the head."""
    group = rf'"(?:(?:{"|".join(factors.GROUPS)})"\s*:\s*\{{|(?:config|code|compiler)_hash"\s*:)'
    has_a_hash = re.search(r'(?<!\\)"(?:code|compiler)_hash"\s*:', head)
    return re.match(r"\s*\{\s*" + ("" if has_a_hash else group), head) is not None


def recognises_folder(path: files.PathLike) -> bool:
    return any(_marked_folders(Path(path).expanduser()))


def read(path: files.PathLike) -> CacheFolder:
    start = Path(path).expanduser().absolute()
    if not start.is_dir():
        entry, _ = _entry_and_part(start.parent)
        name = entry.name if start.name == FACTORS_FILE else start.name
        return CacheFolder([Entry(name, _factors_in(start))])
    by_entry, aot = defaultdict(list), 0
    for folder in _marked_folders(start):
        if folder.parent.name == _AOT:
            aot += 1
        else:
            by_entry[_entry_and_part(folder)[0]].append(folder)
    if not by_entry and not aot:
        raise WhymissError.at(path, None, f"holds no compile-cache entry: no {FACTORS_FILE}.")
    if len(by_entry) > MAX_ENTRIES:
        limit = f"holds more than the limit of {MAX_ENTRIES:,} entries. Load some of them."
        raise WhymissError.at(path, None, limit)
    return _read_entries(start, by_entry, aot)


def _read_entries(start: Path, by_entry: dict[Path, list[Path]], aot: int) -> CacheFolder:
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
    return CacheFolder(entries, aot, damage)


def _first_readable(folders: list[Path]) -> tuple[factors.Factors | None, list[WhymissError]]:
    errors: list[WhymissError] = []
    for file in (folder / FACTORS_FILE for folder in folders):
        try:
            if file.is_file():
                return _factors_in(file), errors
        except WhymissError as error:
            errors.append(error)
    return None, errors


def _factors_in(path: Path) -> factors.Factors:
    document = files.parse_json(_bounded_text(path), path)
    names = [name + suffix for name in factors.GROUPS for suffix in ("", "_hash")]
    if not isinstance(document, dict) or not any(name in document for name in names):
        cause = f"is not a {FACTORS_FILE}: it has none of {prose.listing(factors.GROUPS)}."
        raise WhymissError.at(path, None, cause)
    return document


def _bounded_text(path: Path) -> str:
    data = bytearray()
    for chunk in files.chunks(path):
        data += chunk
        if len(data) > MAX_FACTORS_BYTES:
            limit = f"is larger than the limit of {MAX_FACTORS_BYTES // files.MIB} MiB for factors."
            raise WhymissError.at(path, None, limit)
    return files.decode(data)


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
    """To the minute, because a copied folder's times only show the order of copying."""
    return int(folder.stat().st_mtime // 60), str(folder)
