"""Walk folders and archives, and recognise each file by its content."""

import filecmp
import io
import os
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count, filterfalse
from pathlib import Path
from typing import IO

from whymiss import files, formats, loading, provenance, saved
from whymiss.deployments.startup import reader as log_reader
from whymiss.errors import WhymissError
from whymiss.files import archives
from whymiss.findings import damage_notes
from whymiss.investigation import rotations
from whymiss.investigation.loaded import LoadedFiles, NamedPath, Skipped
from whymiss.keys import folder_reader

MAX_FILES = 20_000
"""Files and folders, apart from those inside a compile cache."""
MAX_NESTING = 3
"""Of archives within archives."""

SAVED = "saved result"
CACHE_ENTRY = "compile-cache entry"
INDUCTOR_CACHE = "Inductor cache"

_SKIPPED_FOLDERS = {
    **dict.fromkeys(
        (".git", ".ipynb_checkpoints", "__MACOSX", "__pycache__", "node_modules", "site-packages"),
        "such a folder holds no evidence",
    ),
    **dict.fromkeys(
        ("torch_aot_compile", "inductor_cache", "triton_cache"),
        "it holds compiled code, which is never opened",
    ),
}
_INDUCTOR_FOLDER = re.compile(
    r"fxgraph|aotautograd|triton|locks|cache|precompiled_headers|[a-z2-7]{2}"
)
# A report quotes the lines that it was made from, so it would pass for a log.
_A_REPORT = re.compile(r'\s*(?:<!doctype html|<html|\{\s*"(?:summary|cells)"\s*:\s*["\[])', re.I)
_A_PRINTED_REPORT = re.compile(r"^(?:Files\n-----\n|    Advice: )", re.M)
_MOST_COMPARED = 8


class Inventory:
    """Sorts the files under some paths by kind. Archives and pipes are copied into `private`."""

    def __init__(self, given: Sequence[files.PathLike], private: Path) -> None:
        self.loaded = LoadedFiles()
        self.by_kind: dict[str, list[NamedPath]] = defaultdict(list)
        self._private = private
        self._folders = (private / str(number) for number in count())
        self._unpacker = archives.Unpacker()
        self._visits = 0
        self._seen: set[tuple[int, int]] = set()
        self._by_name_and_size: dict[tuple[str, int], list[NamedPath]] = defaultdict(list)
        self._is_alone = len(given) == 1
        # All is listed first, so that too many files are refused before any is read.
        named = self._named(given)
        found = [one for item in named for one in self._files_of(item, 0, True)]
        for item in found:
            try:
                self._recognise(item, is_given=item in named)
            except WhymissError as error:
                self.loaded.skipped.append(Skipped.for_error(item.name, error))
        for kind, items in self.by_kind.items():
            copies = {} if kind in (CACHE_ENTRY, INDUCTOR_CACHE) else rotations.copies(items)
            for copy, whole in copies.items():
                self._skip(copy, f"{whole.name} holds all of it")
            items[:] = [item for item in items if item not in copies]

    def _named(self, given: Sequence[files.PathLike]) -> list[NamedPath]:
        """Name each path by its last part, or by as many parts as tell the paths apart."""
        items = list(map(self._rereadable, given))
        paths = {item.path for item in items if item.path.parent != self._private}
        if len({path.name for path in paths}) == len(paths):
            return items
        shared = os.path.commonpath([path.parent for path in paths])
        return [
            NamedPath(path.relative_to(shared).as_posix() if path in paths else name, path)
            for name, path in items
        ]

    def _rereadable(self, given: files.PathLike) -> NamedPath:
        """Return a path that can be read more than once, copying a pipe or pasted text."""
        name = os.fspath(given)
        if name == "-" and hasattr(sys.stdin, "buffer"):
            provenance.add_source("/dev/stdin")
            return self._copied("standard input", sys.stdin.buffer)
        path = Path(os.path.abspath(os.path.expanduser(name)))  # noqa: PTH100, PTH111
        if os.path.isdir(path) or os.path.isfile(path):  # noqa: PTH112, PTH113
            return NamedPath(path.name, path)
        with suppress(OSError, ValueError), path.open("rb") as pipe:
            return self._copied(name, pipe)
        with files.opened(name, warn=False) as source:  # Pasted text, or else an error.
            return self._copied(source.name, io.BytesIO(source.text().encode()))

    def _copied(self, name: str, stream: IO[bytes]) -> NamedPath:
        try:
            with (path := next(self._folders)).open("wb") as copy:
                while piece := stream.read(files.MIB):
                    if copy.tell() + len(piece) > archives.MAX_UNPACKED_BYTES:
                        limit = f"{archives.MAX_UNPACKED_BYTES // files.MIB:,} MiB"
                        raise WhymissError.at(name, None, f"passes the limit of {limit}.")
                    copy.write(piece)
        except OSError as error:
            raise WhymissError.at(name, None, f"cannot be copied: {error.strerror}.") from None
        return NamedPath(name, path)

    def _files_of(self, item: NamedPath, depth: int, is_given: bool = False) -> Iterator[NamedPath]:
        # If only one folder or archive was given, its name is left out of its files' names.
        inside = NamedPath("", item.path) if is_given and self._is_alone else item
        if not self._is_new(item):
            return
        provenance.add_source(item.path)
        if item.path.is_dir():
            yield from self._walk(inside, depth)
        elif not item.path.is_file():
            self._skip(item, "it is not a regular file")
        elif not archives.is_archive(item.path):
            yield item
        elif depth == MAX_NESTING:
            self._skip(item, f"it is an archive within {MAX_NESTING} others, which is the limit")
        elif folder := self._unpacked(item, inside):
            yield from self._walk(folder, depth + 1)

    def _is_new(self, item: NamedPath) -> bool:
        self._visits += 1
        if self._visits > MAX_FILES:
            limit = f"passes the limit of {MAX_FILES:,} files. Name the folders that matter."
            raise WhymissError.at(item.name, None, limit)
        try:
            status = item.path.stat()
        except OSError as error:
            self._skip(item, f"it cannot be read: {error.strerror}")
            return False
        if status.st_ino and (status.st_dev, status.st_ino) in self._seen:
            self._skip(item, "it was also reached by another path")
            return False
        self._seen.add((status.st_dev, status.st_ino))
        return True

    def _unpacked(self, archive: NamedPath, inside: NamedPath) -> NamedPath | None:
        (folder := next(self._folders)).mkdir()
        try:
            unpacked = self._unpacker.unpack(archive.path, archive.name, folder)
        except WhymissError as error:
            if not inside.name:
                raise
            self.loaded.skipped.append(Skipped.for_error(archive.name, error))
            return None
        self.loaded.notes += damage_notes(unpacked.damage)
        for name, why in unpacked.left_out:
            self._skip(inside.child(name), why)
        return NamedPath(inside.name, folder)

    def _walk(self, top: NamedPath, depth: int) -> Iterator[NamedPath]:
        """Yield the files under a folder. A compile cache in it is listed whole instead."""

        def named(path: Path) -> NamedPath:
            if path == top.path:
                return NamedPath(top.name or ".", path)
            return top.child(path.relative_to(top.path).as_posix())

        def skip_unreadable(error: OSError) -> None:
            self._skip(named(Path(error.filename)), f"it cannot be read: {error.strerror}")

        paths: list[Path] = []
        for folder, subfolders, names in files.walk(top.path, skip_unreadable):
            if folder_reader.is_an_entry(folder, [*subfolders, *names]):
                self.by_kind[CACHE_ENTRY].append(named(folder))
                subfolders.clear()
                continue
            if folder.name == "fxgraph" or "fxgraph" in subfolders:
                self.by_kind[INDUCTOR_CACHE].append(named(folder))
                subfolders[:] = filterfalse(_INDUCTOR_FOLDER.fullmatch, subfolders)
                names[:] = filterfalse(_INDUCTOR_FOLDER.fullmatch, names)
            subfolders[:] = [name for name in subfolders if self._enters(named(folder / name))]
            paths += map(folder.joinpath, names)
            if len(paths) > MAX_FILES:
                break  # Visiting them raises.
        for path in sorted(paths, key=lambda one: [*map(files.in_natural_order, one.parts)]):
            yield from self._files_of(named(path), depth)

    def _enters(self, folder: NamedPath) -> bool:
        if why := _SKIPPED_FOLDERS.get(folder.path.name):
            self._skip(folder, why)
        elif folder.path.is_symlink():
            self._skip(folder, "it is a link to a folder. To read that, give its path too")
        elif self._is_new(folder):
            provenance.add_source(folder.path)
            return True
        return False

    def _recognise(self, item: NamedPath, is_given: bool) -> None:
        with item.opened() as source:
            if _A_REPORT.match(source.head) or _A_PRINTED_REPORT.search(source.head):
                kind, why = None, "it is a report, a web page or a notebook"
            else:
                kind = SAVED if saved.recognises(source) else _format_name(source)
                why = loading.why_unknown(source.head)
            is_a_found_log = kind == formats.startup_log.name and not is_given
            if is_a_found_log and log_reader.may_be_prose(source):
                kind = None
                why = "it has no times and few of a start's lines. If it is a log, give its path"
        if kind is None:
            self._skip(item, why)
        elif original := self._find_duplicate(item):
            self._skip(item, f"it is a copy of {original.name}")
        else:
            self.by_kind[kind].append(item)

    def _find_duplicate(self, item: NamedPath) -> NamedPath | None:
        """Find an earlier file of this name and content, as in a folder's own archive."""
        if ".json" in item.path.suffixes:  # One request may well be sent twice.
            return None
        alike = self._by_name_and_size[item.path.name, item.path.stat().st_size]
        for other in alike[:_MOST_COMPARED]:
            if filecmp.cmp(other.path, item.path, shallow=False):
                return other
        alike.append(item)
        return None

    def _skip(self, item: NamedPath, why: str) -> None:
        self.loaded.skipped.append(Skipped(item.name, f"{why}."))


def _format_name(source: files.Source) -> str | None:
    found = loading.format_of(source)
    return found.name if found else None
