"""From the files of each kind to results: which belong together, and where each part stands."""

import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from whymiss import loading
from whymiss.compiles.inductor import reader as inductor_reader
from whymiss.compiles.inductor.result import InductorCache
from whymiss.compiles.read import recompile_log, trace_file
from whymiss.compiles.recording import Recording
from whymiss.deployments.events.capture import Capture
from whymiss.deployments.metrics import Metrics
from whymiss.deployments.startup import reader as log_reader
from whymiss.deployments.startup.result import StartupLog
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
from whymiss.keys.cache_folder import CacheFolder
from whymiss.loading import Format
from whymiss.prefix.read.sources import server_log
from whymiss.prefix.results.replay import Replay

_JOINED_WHEN_SAVED = (StartupLog, CacheFolder, Recording, InductorCache, Replay, Metrics, Capture)
_COMPILE_ID = re.compile(
    r'"frame_id": (\d+), "frame_compile_id": (\d+)|\[(\d+)/(\d+)(?:_\d+)?\] \[__recompiles'
)
_MOST_OF_A_LINE = 2_000


def dossier_of(inventory: Inventory, options: Mapping[str, Any]) -> Dossier:
    """Read all that was found. `options` are for `replay`."""
    dossier, by_kind = inventory.dossier, inventory.by_kind

    def each(kind: str, groups: Sequence[list[Item]], read: Callable[..., Exhibit]) -> None:
        for group in groups:
            with _skipping_on_error(dossier, group):
                dossier.exhibits.append(read(kind, group))

    logs = by_kind[Format.STARTUP_LOG]
    with_requests = [item for item in logs if _holds(item, server_log.PROMPT_LINE)]
    with_recompiles = [item for item in logs if _holds(item, recompile_log.RECOMPILING)]
    each(Format.STARTUP_LOG, rotations.of(logs), _start_up_log)
    without_a_start = set(dossier.skipped)
    each(Format.TRACE, _runs(by_kind[Format.TRACE]), _trace)
    each(Format.RECOMPILES, _singly(by_kind[Format.RECOMPILES] + with_recompiles), _recompiles)
    each(INDUCTOR_CACHE, _singly(by_kind[INDUCTOR_CACHE]), _inductor_cache)
    for kind in (Format.INDUCTOR_ENTRY, Format.METRICS, Format.EVENTS, SAVED):
        each(kind, _singly(by_kind[kind]), _alone)
    entries.add(dossier, by_kind[CACHE_ENTRY], by_kind[Format.FACTORS], by_kind[Format.LISTING])
    traffic.add(dossier, by_kind[Format.REQUEST_LOG], rotations.of(with_requests), options)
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


def _start_up_log(kind: str, group: list[Item]) -> Exhibit:
    return Exhibit(
        kind, [item.name for item in group], log_reader.read_rotated(opened_in_turn(group))
    )


def _trace(kind: str, group: list[Item]) -> Exhibit:
    recording = trace_file.read_run(opened_in_turn(group))
    return Exhibit(kind, [item.name for item in group], recording, _places_of_compiles(group))


def _recompiles(kind: str, group: list[Item]) -> Exhibit:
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


def _inductor_cache(kind: str, group: list[Item]) -> Exhibit:
    name, path = group[0]
    try:
        return Exhibit(kind, [name], inductor_reader.read_folder(path, []))
    except WhymissError as error:
        raise WhymissError(str(error).replace(str(path), name)) from None


def _alone(kind: str, group: list[Item]) -> Exhibit:
    with group[0].opened() as source:
        result = loading.load(source)
    if not isinstance(result, _JOINED_WHEN_SAVED):
        cause = (
            f"is a saved {result._noun}, which joins nothing here. Open it with load or explain."
        )
        raise WhymissError.at(source, None, cause)
    is_saved = kind == SAVED
    return Exhibit(
        f"saved {result._noun}" if is_saved else kind, [source.name], result, {}, is_saved
    )
