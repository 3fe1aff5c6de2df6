"""Every compile-cache entry in the evidence as one cache, with the file and line of its factors."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from whymiss.errors import WhymissError
from whymiss.findings import Finding, damage_notes
from whymiss.investigation.dossier import Dossier, Exhibit, Skipped, place
from whymiss.investigation.items import Item
from whymiss.keys import folder_reader, key_findings, listing
from whymiss.keys.cache_folder import CacheFolderAnalysis, Entry, FolderContents
from whymiss.keys.factors import TRACED_FILES

_KIND = "compile cache"
_MOST_FACTORS_PLACED = 200


class _Found(NamedTuple):
    entry: Entry
    within: str
    """The cache root or the file that it was found in."""
    place: str
    factors_file: Item | None = None


def add(
    dossier: Dossier, folders: Sequence[Item], factor_files: Sequence[Item], lists: Sequence[Item]
) -> None:
    if len(folders) + len(factor_files) > folder_reader.MAX_ENTRIES:
        limit = f"is one of more than the limit of {folder_reader.MAX_ENTRIES:,} cache entries."
        raise WhymissError.at([*folders, *factor_files][-1].name, None, f"{limit} Give fewer.")
    found = [_of_folder(folder, dossier) for folder in folders]
    for items, read in ((factor_files, _of_file), (lists, _of_listing)):
        for item in items:
            try:
                found += read(item)
            except WhymissError as error:
                dossier.skipped.append(Skipped.for_error(item.name, error))
    if not found:
        return
    by_name = _distinct(found)
    # To the minute, since a copy's finer times show only the copying order.
    in_order = sorted(by_name.values(), key=lambda one: (one.entry.written or 0) // 60)
    cache = CacheFolderAnalysis(FolderContents([one.entry for one in in_order]))
    places = {name: one.place for name, one in by_name.items()}
    varying = list(cache.varying["factor"])[:_MOST_FACTORS_PLACED] if cache.factors_by_entry else []
    for name, one in by_name.items():
        places |= {f"{name} {factor}": at for factor, at in _lines_of(varying, one.factors_file)}
    roots = list(dict.fromkeys(one.within for one in found))
    dossier.exhibits.append(Exhibit(_KIND, roots, cache, places))


def places_of(
    cache: Exhibit[CacheFolderAnalysis], names: Sequence[str], finding: Finding
) -> tuple[str, ...]:
    """Where each of these entries records the factor that a finding is about."""
    varying = cache.result.varying["factor"] if cache.result.factors_by_entry else ()
    factor = next((one for one in varying if key_findings.is_about(finding, one)), None)
    places = (cache.places.get(f"{name} {factor}") or cache.places.get(name) for name in names)
    return tuple(dict.fromkeys(one or cache.name for one in places))


def _of_folder(folder: Item, dossier: Dossier) -> _Found:
    entry, path, errors = folder_reader.read_entry(folder.path, folder.name)
    dossier.notes += damage_notes(f"Left out {error}" for error in errors)
    root = posixpath.dirname(folder.name) or folder.name
    if path is None:
        return _Found(entry, root, folder.name)
    entry.written = path.stat().st_mtime
    name = posixpath.normpath(f"{folder.name}/{path.relative_to(folder.path).as_posix()}")
    return _Found(entry, root, name, Item(name, path))


def _of_file(item: Item) -> list[_Found]:
    with item.opened() as source:
        entry = folder_reader.entry_of_file(source)
    # Someone who copies the file out of its folder tends to keep the key in its name.
    if not folder_reader.KEY.fullmatch(entry.name):
        entry.name = [item.name, *folder_reader.KEY.findall(item.name)][-1]
    entry.written = item.path.stat().st_mtime
    return [_Found(entry, item.name, item.name, item)]


def _of_listing(item: Item) -> list[_Found]:
    with item.opened() as source:
        listed = listing.entries_in(source)
    return [_Found(entry, item.name, place(item.name, line)) for entry, line in listed]


def _distinct(found: Sequence[_Found]) -> dict[str, _Found]:
    """One entry for each key, which several nodes may hold. Other factors make another entry."""
    by_name: dict[str, _Found] = {}
    for one in sorted(found, key=lambda one: one.entry.factors is None):
        first = by_name.setdefault(one.entry.name, one)
        if one.entry.factors not in (None, first.entry.factors):
            one.entry.name = f"{one.within}/{one.entry.name}"
            by_name[one.entry.name] = one
    return by_name


def _lines_of(factors: Sequence[str], file: Item | None) -> Iterator[tuple[str, str]]:
    """Each factor's line: that of the last part of its name that follows the parts before it."""
    if file is None or not factors:
        return
    with file.opened() as source:
        text = source.text()
    for factor in factors:
        at = 0
        for part in factor.split(".", 2 if factor.startswith(TRACED_FILES) else -1):
            # A group of factors may be JSON within a string, whose quotes are escaped.
            found = re.compile(rf'"{re.escape(part)}\\*"').search(text, at)
            at = found.start() if found else at
        yield factor, place(file.name, text.count("\n", 0, at) + 1)
