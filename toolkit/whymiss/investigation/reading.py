"""Read the recognised files into results, grouping those that belong together."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from whymiss import formats, loading, saved
from whymiss.analysis import Analysis
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.inductor import reader as inductor_reader
from whymiss.compiles.inductor.analysis import InductorCacheAnalysis
from whymiss.compiles.read import recompile_log, trace_file
from whymiss.deployments.events.capture import CaptureAnalysis
from whymiss.deployments.metrics import MetricsAnalysis
from whymiss.deployments.startup import reader as log_reader
from whymiss.deployments.startup.analysis import StartupLogAnalysis
from whymiss.errors import WhymissError
from whymiss.findings import Finding, damage_notes, grouped
from whymiss.investigation import request_logs, rotations
from whymiss.investigation.inventory import (
    CACHE_ENTRY,
    INDUCTOR_CACHE,
    SAVED,
    Inventory,
)
from whymiss.investigation.loaded import (
    LoadedFile,
    LoadedFiles,
    NamedPath,
    Skipped,
    open_each,
    place,
)
from whymiss.keys import folder_reader, key_findings, listing
from whymiss.keys.cache_folder import CacheFolderAnalysis, Entry, FolderContents
from whymiss.keys.factors import TRACED_FILES
from whymiss.prefix.analysis.replay import ReplayAnalysis
from whymiss.prefix.options import ReplayOptions
from whymiss.prefix.read import server_log

_JOINED_WHEN_SAVED = (
    StartupLogAnalysis,
    CacheFolderAnalysis,
    RecordingAnalysis,
    InductorCacheAnalysis,
    ReplayAnalysis,
    MetricsAnalysis,
    CaptureAnalysis,
)
_COMPILE_ID = re.compile(
    r'"frame_id": (\d+), "frame_compile_id": (\d+)|\[(\d+)/(\d+)(?:_\d+)?\] \[__recompiles'
)
_MOST_OF_A_LINE = 2_000
_KIND = "compile cache"
_MOST_FACTORS_PLACED = 200


def read_all(inventory: Inventory, options: ReplayOptions) -> LoadedFiles:
    """Read every file of the inventory. `options` are for replaying request logs."""
    loaded, by_kind = inventory.loaded, inventory.by_kind

    def each(
        kind: str,
        groups: Sequence[list[NamedPath]],
        read: Callable[[str, list[NamedPath]], LoadedFile[Analysis]],
    ) -> None:
        for group in groups:
            with _skipping_on_error(loaded, group):
                loaded.results.append(read(kind, group))

    logs, traces = by_kind.pop(formats.startup_log.name, []), by_kind.pop(formats.trace.name, [])
    with_requests = [item for item in logs if _contains(item, server_log.PROMPT_LINE)]
    with_recompiles = [item for item in logs if _contains(item, recompile_log.RECOMPILING)]
    with_recompiles[:0] = by_kind.pop(formats.recompiles.name, [])
    log_files = by_kind.pop(formats.request_log.name, [])
    of_a_cache = (CACHE_ENTRY, formats.factors.name, formats.listing.name)
    cache_folders, factor_files, listings = (by_kind.pop(kind, []) for kind in of_a_cache)
    each(formats.startup_log.name, rotations.group_rotated(logs), _read_startup_log)
    without_a_start = set(loaded.skipped)
    each(formats.trace.name, _group_traces(traces), _read_trace)
    each(formats.recompiles.name, _one_per_group(with_recompiles), _read_recompiles)
    each(INDUCTOR_CACHE, _one_per_group(by_kind[INDUCTOR_CACHE]), _read_inductor_cache)
    for kind in [one.name for one in formats.FORMATS]:  # Those that were not taken above.
        each(kind, _one_per_group(by_kind[kind]), _read_single)
    each(SAVED, _one_per_group(by_kind[SAVED]), _read_saved)
    _add_cache_entries(loaded, cache_folders, factor_files, listings)
    request_logs.add_replays(loaded, log_files, rotations.group_rotated(with_requests), options)
    # A server's log may have given its requests instead.
    read = {name for one in loaded.results for name in one.files}
    loaded.skipped = [
        one for one in loaded.skipped if not (one in without_a_start and one.file in read)
    ]
    return loaded


@contextmanager
def _skipping_on_error(loaded: LoadedFiles, group: Sequence[NamedPath]) -> Iterator[None]:
    try:
        yield
    except WhymissError as error:
        loaded.skipped += [Skipped.for_error(item.name, error) for item in group]


def _one_per_group(items: Sequence[NamedPath]) -> list[list[NamedPath]]:
    return [[item] for item in items]


def _group_traces(traces: Sequence[NamedPath]) -> list[list[NamedPath]]:
    """Group by folder the traces that torch named, one per process. Others stand alone."""

    def run(item: NamedPath) -> str:
        return posixpath.dirname(item.name) if "dedicated_log" in item.path.name else item.name

    return list(grouped(traces, run).values())


def _contains(item: NamedPath, pattern: re.Pattern[str]) -> bool:
    """Search the whole file, since start-up lines can fill the head that was recognised."""
    try:
        with item.opened() as source:
            return any(pattern.search(block.decode("latin-1")) for _, block in source.blocks())
    except WhymissError:
        return False  # Reading it as a start-up log says what is wrong.


def _read_startup_log(kind: str, group: list[NamedPath]) -> LoadedFile[Analysis]:
    return LoadedFile(
        kind, [item.name for item in group], log_reader.read_rotated(open_each(group))
    )


def _read_trace(kind: str, group: list[NamedPath]) -> LoadedFile[Analysis]:
    recording = trace_file.read_run(open_each(group))
    return LoadedFile(kind, [item.name for item in group], recording, _compile_locations(group))


def _read_recompiles(kind: str, group: list[NamedPath]) -> LoadedFile[Analysis]:
    with group[0].opened() as source:
        return LoadedFile(
            kind, [source.name], recompile_log.read(source), _compile_locations(group)
        )


def _compile_locations(group: list[NamedPath]) -> dict[str, str]:
    places: dict[str, str] = {}
    for source in open_each(group):
        for number, line in source.lines():
            if line[0] != "\t" and (found := _COMPILE_ID.search(line, 0, _MOST_OF_A_LINE)):
                name = "/".join(filter(None, found.groups()))
                places.setdefault(name, place(source.name, number))
    return places


def _read_inductor_cache(kind: str, group: list[NamedPath]) -> LoadedFile[Analysis]:
    name, path = group[0]
    try:
        return LoadedFile(kind, [name], inductor_reader.read_folder(path, []))
    except WhymissError as error:
        raise error.with_name(path, name) from None


def _read_single(kind: str, group: list[NamedPath]) -> LoadedFile[Analysis]:
    with group[0].opened() as source:
        return LoadedFile(kind, [source.name], loading.read(source))


def _read_saved(_: str, group: list[NamedPath]) -> LoadedFile[Analysis]:
    with group[0].opened() as source:
        stored = saved.read(source)
        found = loading.reopen(stored, source) if stored.kind in formats.SAVED_KINDS else None
    if not isinstance(found, _JOINED_WHEN_SAVED):
        noun = found.noun if found else stored.kind
        cause = f"is a saved {noun}, which joins nothing here. Open it with load or explain."
        raise WhymissError.at(source, None, cause)
    return LoadedFile(f"saved {found.noun}", [source.name], found, is_saved=True)


class _LocatedEntry(NamedTuple):
    entry: Entry
    within: str
    """The cache root or the file that it was found in."""
    place: str
    factors_file: NamedPath | None = None


def _add_cache_entries(
    loaded: LoadedFiles,
    folders: Sequence[NamedPath],
    factor_files: Sequence[NamedPath],
    lists: Sequence[NamedPath],
) -> None:
    """Add all compile-cache entries as one cache, with the location of each factor."""
    if len(folders) + len(factor_files) > folder_reader.MAX_ENTRIES:
        limit = f"is one of more than the limit of {folder_reader.MAX_ENTRIES:,} cache entries."
        raise WhymissError.at([*folders, *factor_files][-1].name, None, f"{limit} Give fewer.")
    found = [_read_entry_folder(folder, loaded) for folder in folders]
    for items, read in ((factor_files, _read_factors_file), (lists, _read_listing)):
        for item in items:
            try:
                found += read(item)
            except WhymissError as error:
                loaded.skipped.append(Skipped.for_error(item.name, error))
    if not found:
        return
    by_name = _distinct(found)
    # To the minute, since a copy's finer times show only the copying order.
    in_order = sorted(by_name.values(), key=lambda one: (one.entry.written or 0) // 60)
    cache = CacheFolderAnalysis(FolderContents([one.entry for one in in_order]))
    places = {name: one.place for name, one in by_name.items()}
    varying = list(cache.varying["factor"])[:_MOST_FACTORS_PLACED] if cache.factors_by_entry else []
    for name, one in by_name.items():
        places |= {
            f"{name} {factor}": at for factor, at in _factor_lines(varying, one.factors_file)
        }
    roots = list(dict.fromkeys(one.within for one in found))
    loaded.results.append(LoadedFile(_KIND, roots, cache, places))


def factor_locations(
    cache: LoadedFile[CacheFolderAnalysis], names: Sequence[str], finding: Finding
) -> tuple[str, ...]:
    """Return the file and line, in each entry, of the factor that a finding is about."""
    varying = cache.result.varying["factor"] if cache.result.factors_by_entry else ()
    factor = next((one for one in varying if key_findings.is_about(finding, one)), None)
    places = (cache.places.get(f"{name} {factor}") or cache.places.get(name) for name in names)
    return tuple(dict.fromkeys(one or cache.name for one in places))


def _read_entry_folder(folder: NamedPath, loaded: LoadedFiles) -> _LocatedEntry:
    entry, path, errors = folder_reader.read_entry(folder.path, folder.name)
    loaded.notes += damage_notes(f"Left out {error}" for error in errors)
    root = posixpath.dirname(folder.name) or folder.name
    if path is None:
        return _LocatedEntry(entry, root, folder.name)
    entry.written = path.stat().st_mtime
    name = posixpath.normpath(f"{folder.name}/{path.relative_to(folder.path).as_posix()}")
    return _LocatedEntry(entry, root, name, NamedPath(name, path))


def _read_factors_file(item: NamedPath) -> list[_LocatedEntry]:
    with item.opened() as source:
        entry = folder_reader.entry_of_file(source)
    # Someone who copies the file out of its folder tends to keep the key in its name.
    if not folder_reader.KEY.fullmatch(entry.name):
        entry.name = [item.name, *folder_reader.KEY.findall(item.name)][-1]
    entry.written = item.path.stat().st_mtime
    return [_LocatedEntry(entry, item.name, item.name, item)]


def _read_listing(item: NamedPath) -> list[_LocatedEntry]:
    with item.opened() as source:
        listed = listing.entries_in(source)
    return [_LocatedEntry(entry, item.name, place(item.name, line)) for entry, line in listed]


def _distinct(found: Sequence[_LocatedEntry]) -> dict[str, _LocatedEntry]:
    """Keep one entry per key, which several nodes may hold, unless their factors differ."""
    by_name: dict[str, _LocatedEntry] = {}
    for one in sorted(found, key=lambda one: one.entry.factors is None):
        first = by_name.setdefault(one.entry.name, one)
        if one.entry.factors not in (None, first.entry.factors):
            one.entry.name = f"{one.within}/{one.entry.name}"
            by_name[one.entry.name] = one
    return by_name


def _factor_lines(factors: Sequence[str], file: NamedPath | None) -> Iterator[tuple[str, str]]:
    """Yield each factor's file and line, found by searching for its dotted parts in order."""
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
