"""From the files of each kind to results: which belong together, and where each part stands."""

import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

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
from whymiss.findings import grouped
from whymiss.investigation import entries, rotations, traffic
from whymiss.investigation.dossier import Dossier, Exhibit, Skipped, place
from whymiss.investigation.inventory import (
    CACHE_ENTRY,
    INDUCTOR_CACHE,
    SAVED,
    Inventory,
)
from whymiss.investigation.items import Item, opened_in_turn
from whymiss.keys.cache_folder import CacheFolderAnalysis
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


def dossier_of(inventory: Inventory, options: ReplayOptions) -> Dossier:
    """Read all that was found. `options` are for `replay`."""
    dossier, by_kind = inventory.dossier, inventory.by_kind

    def each(
        kind: str,
        groups: Sequence[list[Item]],
        read: Callable[[str, list[Item]], Exhibit[Analysis]],
    ) -> None:
        for group in groups:
            with _skipping_on_error(dossier, group):
                dossier.exhibits.append(read(kind, group))

    logs, traces = by_kind.pop(formats.startup_log.name, []), by_kind.pop(formats.trace.name, [])
    with_requests = [item for item in logs if _holds(item, server_log.PROMPT_LINE)]
    with_recompiles = [item for item in logs if _holds(item, recompile_log.RECOMPILING)]
    with_recompiles[:0] = by_kind.pop(formats.recompiles.name, [])
    request_logs = by_kind.pop(formats.request_log.name, [])
    of_a_cache = (CACHE_ENTRY, formats.factors.name, formats.listing.name)
    cache_folders, factor_files, listings = (by_kind.pop(kind, []) for kind in of_a_cache)
    each(formats.startup_log.name, rotations.of(logs), _start_up_log)
    without_a_start = set(dossier.skipped)
    each(formats.trace.name, _runs(traces), _trace)
    each(formats.recompiles.name, _singly(with_recompiles), _recompiles)
    each(INDUCTOR_CACHE, _singly(by_kind[INDUCTOR_CACHE]), _inductor_cache)
    for kind in [one.name for one in formats.FORMATS]:  # Those that were not taken above.
        each(kind, _singly(by_kind[kind]), _alone)
    each(SAVED, _singly(by_kind[SAVED]), _saved)
    entries.add(dossier, cache_folders, factor_files, listings)
    traffic.add(dossier, request_logs, rotations.of(with_requests), options)
    # A server's log may have given its requests instead.
    read = {name for one in dossier.exhibits for name in one.files}
    dossier.skipped = [
        one for one in dossier.skipped if not (one in without_a_start and one.file in read)
    ]
    return dossier


@contextmanager
def _skipping_on_error(dossier: Dossier, group: Sequence[Item]) -> Iterator[None]:
    try:
        yield
    except WhymissError as error:
        dossier.skipped += [Skipped.for_error(item.name, error) for item in group]


def _singly(items: Sequence[Item]) -> list[list[Item]]:
    return [[item] for item in items]


def _runs(traces: Sequence[Item]) -> list[list[Item]]:
    """torch names one file for each process of a run. Files that were renamed stand alone."""

    def run(item: Item) -> str:
        return posixpath.dirname(item.name) if "dedicated_log" in item.path.name else item.name

    return list(grouped(traces, run).values())


def _holds(item: Item, pattern: re.Pattern[str]) -> bool:
    """Whether any line matches, since a start can fill the head by which a file is recognised."""
    try:
        with item.opened() as source:
            return any(pattern.search(block.decode("latin-1")) for _, block in source.blocks())
    except WhymissError:
        return False  # Reading it as a start-up log says what is wrong.


def _start_up_log(kind: str, group: list[Item]) -> Exhibit[Analysis]:
    return Exhibit(
        kind, [item.name for item in group], log_reader.read_rotated(opened_in_turn(group))
    )


def _trace(kind: str, group: list[Item]) -> Exhibit[Analysis]:
    recording = trace_file.read_run(opened_in_turn(group))
    return Exhibit(kind, [item.name for item in group], recording, _places_of_compiles(group))


def _recompiles(kind: str, group: list[Item]) -> Exhibit[Analysis]:
    with group[0].opened() as source:
        return Exhibit(kind, [source.name], recompile_log.read(source), _places_of_compiles(group))


def _places_of_compiles(group: list[Item]) -> dict[str, str]:
    places: dict[str, str] = {}
    for source in opened_in_turn(group):
        for number, line in source.lines():
            if line[0] != "\t" and (found := _COMPILE_ID.search(line, 0, _MOST_OF_A_LINE)):
                name = "/".join(filter(None, found.groups()))
                places.setdefault(name, place(source.name, number))
    return places


def _inductor_cache(kind: str, group: list[Item]) -> Exhibit[Analysis]:
    name, path = group[0]
    try:
        return Exhibit(kind, [name], inductor_reader.read_folder(path, []))
    except WhymissError as error:
        raise error.with_name(path, name) from None


def _alone(kind: str, group: list[Item]) -> Exhibit[Analysis]:
    with group[0].opened() as source:
        return Exhibit(kind, [source.name], loading.read(source))


def _saved(_: str, group: list[Item]) -> Exhibit[Analysis]:
    with group[0].opened() as source:
        stored = saved.read(source)
        found = loading.reopen(stored, source) if stored.kind in formats.SAVED_KINDS else None
    if not isinstance(found, _JOINED_WHEN_SAVED):
        noun = found.noun if found else stored.kind
        cause = f"is a saved {noun}, which joins nothing here. Open it with load or explain."
        raise WhymissError.at(source, None, cause)
    return Exhibit(f"saved {found.noun}", [source.name], found, is_saved=True)
