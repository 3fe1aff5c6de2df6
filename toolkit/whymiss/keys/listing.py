"""Reads a compile cache's keys from the output of `find`, `ls -R`, `du` or `tree`."""

import re

from whymiss import files
from whymiss.errors import WhymissError
from whymiss.findings import Note, damage_notes
from whymiss.keys.cache_folder import CacheFolderAnalysis, Entry, FolderContents
from whymiss.keys.folder_reader import MAX_ENTRIES

_ENTRY = re.compile(r"(?:^|[\s/])([0-9a-f]{10})(?:/?:?$|/(rank_\d+(?:_\d+)?)(?:/(\w+)[/:])?)")
_OF_A_CACHE = re.compile(r"torch_(?:compile_cache|aot_compile)|\brank_\d+_\d+\b")
_LONGEST_LINE = 1_000
_NOTE = "A listing names the entries, but only their cache_key_factors.json say how they differ."


def recognises(source: files.Source) -> bool:
    lines = source.head.split("\n")
    if not _OF_A_CACHE.search(source.head) or re.search(r"""["'=]""", source.head):
        return False
    return any(_ENTRY.search(line[:_LONGEST_LINE].rstrip()) for line in lines)


def read(source: files.Source) -> CacheFolderAnalysis:
    notes = [*damage_notes(source.damage), Note(_NOTE)]
    return CacheFolderAnalysis(
        FolderContents([entry for entry, _ in entries_in(source)], notes=notes)
    )


def entries_in(source: files.Source) -> list[tuple[Entry, int]]:
    """Return each entry, with the first line that names it."""
    seen: dict[str, tuple[int, set[str], set[str]]] = {}
    for number, line in source.lines():
        if found := _ENTRY.search(line[:_LONGEST_LINE].rstrip()):
            _, ranks, parts = seen.setdefault(found[1], (number, set(), set()))
            ranks.update(filter(None, [found[2]]))
            parts.update(filter(None, [found[3]]))
        if len(seen) > MAX_ENTRIES:
            raise WhymissError.at(source, number, f"passes the limit of {MAX_ENTRIES:,} entries.")
    return [
        (Entry(key, None, len(ranks) or 1, tuple(sorted(parts))), line)
        for key, (line, ranks, parts) in seen.items()
    ]
