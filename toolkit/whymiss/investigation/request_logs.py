"""Group request files into logs, and replay each with the settings of its likeliest server."""

import posixpath
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from whymiss import formats, loading, prose
from whymiss.deployments.metrics import MetricsAnalysis
from whymiss.deployments.startup.analysis import StartupLogAnalysis
from whymiss.deployments.startup.history import short_name
from whymiss.errors import WhymissError
from whymiss.findings import Note, grouped
from whymiss.investigation import rotations, timeline
from whymiss.investigation.loaded import (
    LoadedFile,
    LoadedFiles,
    NamedPath,
    Skipped,
    open_each,
    place,
)
from whymiss.prefix.analysis.replay import ReplayAnalysis
from whymiss.prefix.options import ReplayOptions

MAX_REPLAYS = 16

_FEWEST_CALLS = 3
"""JSON files in a folder, before each is taken for one call of a log."""
_SERIAL = re.compile(r"[0-9a-f]{8}[0-9a-f-]*|\d+")
_ROTATION = re.compile(r"[.-]#[-_#]*$")
_MODEL = re.compile(r'"model\\*"\s*:\s*\\*"([^"\\]{1,300})')
_ITEM = re.compile(r", item \d+$")


class _ServerSource(NamedTuple):
    """Holds a start or a metrics page that may describe the server of some requests."""

    name: str
    result: StartupLogAnalysis | MetricsAnalysis
    models: set[str]
    file: str


def add_replays(
    loaded: LoadedFiles,
    request_logs: Sequence[NamedPath],
    server_logs: Sequence[list[NamedPath]],
    options: ReplayOptions,
) -> None:
    """Replay each log. `server_logs` are start-up logs that hold requests too."""
    groups = [*server_logs, *_group_logs(request_logs)]
    starts, pages = _starts(loaded), _pages(loaded)
    by_fingerprint: dict[tuple[object, ...], list[tuple[LoadedFile[ReplayAnalysis], list[str]]]] = (
        defaultdict(list)
    )
    for group in groups[:MAX_REPLAYS]:
        try:
            replay, remarks = _replay_on_its_server(group, starts, pages, options)
            by_fingerprint[_fingerprint(replay.result)].append((replay, remarks))
        except WhymissError as error:
            _check_options(options)
            failed = (Skipped.for_error(item.name, error) for item in group)
            part = "its requests cannot be replayed: " if group in server_logs else ""
            loaded.skipped += [one._replace(why=part + one.why) for one in failed]
    for alike in by_fingerprint.values():
        (kept, remarks), *repeats = sorted(
            alike, key=lambda one: one[0].result.observed_hit_rate is None
        )
        loaded.results.append(kept)
        loaded.notes += map(Note, remarks)
        why = f"its requests are those of {kept.name}."
        loaded.skipped += [Skipped(name, why) for one, _ in repeats for name in one.files]
    why = f"only {MAX_REPLAYS} request logs are replayed at once. Give this one alone."
    loaded.skipped += [Skipped(item.name, why) for group in groups[MAX_REPLAYS:] for item in group]


def _check_options(options: ReplayOptions) -> None:
    """Raise if an option is at fault, so that a file is not skipped for it."""
    loading.replay([{"prompt_token_ids": [0]}], replace(options, fields=None))


def _fingerprint(result: ReplayAnalysis) -> tuple[object, ...]:
    """Return a value that two logs of the same requests share, such as a gateway's copy."""
    requests = result.simulation.log.requests
    prompts = sorted(zlib.crc32(one.ids(0, one.prompt_length).data) for one in requests)
    return result.hit_rate, *prompts


def _group_logs(items: Sequence[NamedPath]) -> list[list[NamedPath]]:
    """Group files that differ only by serial number, or that each hold one call or batch."""

    def series(item: NamedPath) -> str | None:
        is_a_document = rotations.uncompressed(item.name).endswith(".json")
        return _SERIAL.sub("#", posixpath.dirname(item.name)) if is_a_document else None

    documents = Counter(map(series, items))

    def log_of(item: NamedPath) -> tuple[str, str]:
        folder, name = posixpath.split(rotations.uncompressed(item.name))
        if (calls := series(item)) is not None and documents[calls] >= _FEWEST_CALLS:
            return calls, "calls"
        with item.opened() as source:
            is_a_batch = '"custom_id"' in source.head
        return folder, "batch" if is_a_batch else _ROTATION.sub("", _SERIAL.sub("#", name), count=1)

    in_order = [item for log in rotations.group_rotated(items) for item in log]
    return list(grouped(in_order, log_of).values())


def _starts(loaded: LoadedFiles) -> list[_ServerSource]:
    served = (one for one in timeline.dated_starts(loaded) if one.start.came_up is not False)
    return [
        _ServerSource(
            one.name, one.as_own_log, _names(one.start.model_names), one.locate(one.start.line)[0]
        )
        for one in served
    ]


def _pages(loaded: LoadedFiles) -> list[_ServerSource]:
    pages = sorted(loaded.with_type(MetricsAnalysis), key=lambda page: page.result.recency)
    return [
        _ServerSource(one.name, one.result, _names(one.result.model_names), one.name)
        for one in pages
    ]


def _names(models: Sequence[str]) -> set[str]:
    return set(map(short_name, models))


def _replay_on_its_server(
    group: list[NamedPath],
    starts: list[_ServerSource],
    pages: list[_ServerSource],
    options: ReplayOptions,
) -> tuple[LoadedFile[ReplayAnalysis], list[str]]:
    """Replay a log. Return it with notes on the server settings that were used."""
    name = group[0].name
    remarks: list[str] = []
    servers = [] if options.server else list(_match_servers(group, starts, pages, remarks))
    server = [one.result for one in servers]
    on_server = replace(options, server=server) if server else options
    sources = prose.listing(one.name for one in servers)
    try:
        result = _replay(group, on_server)
        # A size that the requests' own file gives outranks one that had to be assumed.
        own, used = result.simulation.log.block_size, result.simulation.setup.block_size
        known = any("block_size" in one.result.server_facts().arguments for one in servers)
        if server and not (known or options.block_size) and own not in (None, used):
            result = _replay(group, replace(on_server, block_size=own))
        remarks += [f"{name} was replayed with the settings in {sources}."] if server else []
    except WhymissError:
        if not server:
            raise
        result = _replay(group, options)
        remarks = [
            f"The settings in {sources} cannot serve {name}, so it was replayed without them. "
            "Give replay both to see why."
        ]
    if len(rotations.group_rotated(group)) > 1:
        names = prose.listing((item.name for item in group), 3)
        remarks.append(f"{names} were replayed as one log. If they are separate runs, use diff.")
    log, size = result.simulation.log, result.simulation.setup.block_size
    if not (servers or log.block_size or options.block_size or options.server):
        remarks.append(
            f"Nothing here gives the server's block size, so {size} tokens, vLLM's default, was "
            "assumed. Add its metrics page or start-up log."
        )
    places = {
        request.id: place(_ITEM.sub("", file), line)
        for request, (file, line) in zip(log.requests, log.origins, strict=True)
    }
    return LoadedFile(
        formats.request_log.name, [item.name for item in group], result, places
    ), remarks


def _replay(group: list[NamedPath], options: ReplayOptions) -> ReplayAnalysis:
    options = replace(options, skip_bad_lines=options.skip_bad_lines is not False)
    if len(group) > 1:
        return loading.replay(open_each(group), options)
    with group[0].opened() as source:
        return loading.replay(source, options)


def _match_servers(
    group: list[NamedPath],
    starts: list[_ServerSource],
    pages: list[_ServerSource],
    remarks: list[str],
) -> Iterator[_ServerSource]:
    """Yield the start and the page that best match a log. Doubts go in `remarks`."""
    name = group[0].name
    with group[0].opened() as source:
        asked = _names(_MODEL.findall(source.head))
    own = [one for one in starts if one.file in {item.name for item in group}]
    if not own and any(one.models & asked for one in [*starts, *pages]):
        starts, pages = (
            [one for one in kind if one.models & asked or not one.models]
            for kind in (starts, pages)
        )
    starts, pages = own or _nearest(starts, name), _nearest(pages, name)
    if starts and any(_are_of_two_models(one, starts[-1]) for one in starts):
        remarks.append(
            f"The starts are of several models, and {name} does not say which took its requests. "
            "The last was assumed."
        )
    if starts and pages and _are_of_two_models(starts[-1], pages[-1]):
        remarks.append(f"{starts[-1].name} and {pages[-1].name} are of different models.")
        # Prefer the metrics page: it dates from serving time, and states the pool's size.
        starts, pages = (starts, []) if own else ([], pages)
    yield from [*starts[-1:], *pages[-1:]]


def _nearest(servers: list[_ServerSource], name: str) -> list[_ServerSource]:
    """Return the sources whose paths share the most folders with a file's."""

    def shared(one: _ServerSource) -> int:
        folders = [posixpath.dirname(path).lstrip("/") for path in (name, one.name)]
        return len(posixpath.commonpath(folders))

    most = max(map(shared, servers), default=0)
    return [one for one in servers if shared(one) == most]


def _are_of_two_models(one: _ServerSource, other: _ServerSource) -> bool:
    return bool(one.models and other.models) and one.models.isdisjoint(other.models)
