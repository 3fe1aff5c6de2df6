"""Recognise an input by its content, and hand it to its reader."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

from whymiss import files, formats, prose, saved
from whymiss.analysis import Analysis, compare
from whymiss.errors import WhymissError
from whymiss.files import archives
from whymiss.formats import FolderReader, Format, FromSaved
from whymiss.prefix.options import ReplayOptions
from whymiss.results import Result, analysis_of

if TYPE_CHECKING:
    from whymiss.prefix.analysis.replay import ReplayAnalysis

SavedKinds = Mapping[str, Callable[[], FromSaved]]

_READABLE = (
    "a TORCH_TRACE file or folder, TORCH_LOGS=recompiles text, an Inductor cache folder, a saved "
    "result, a request log, or vLLM's start-up log, compile cache, KV events or metrics"
)
_UNKNOWN_TEXT = "this is not a trace or a log"
_MOST_FILES_COUNTED = 10_000
_MOST_FILES_TRIED = 50


def read(given: files.Readable, kinds: SavedKinds = formats.SAVED_KINDS) -> Analysis:
    """Read a file or a folder of any format, or a saved result of one of these kinds."""
    if not isinstance(given, files.Source) and files.is_folder(given):
        return _read_folder(Path(given).expanduser())
    if not isinstance(given, files.Source) and _is_an_archive(given):
        raise WhymissError.at(given, None, "is an archive. Give it to investigate, or unpack it.")
    with files.opened(given) as source:
        if saved.recognises(source):
            return reopen(saved.read(source), source, kinds)
        if found := format_of(source):
            return found.reader().read(source)
        raise WhymissError.at(source, None, f"{_describe(source.head)}. whymiss reads {_READABLE}.")


def replay(requests: object, options: ReplayOptions) -> "ReplayAnalysis":
    """Replay a request log, after reading any files among the options that describe its server."""
    from whymiss.prefix.analysis import replaying

    def as_read(part: object) -> object:
        if isinstance(part, str | os.PathLike | files.Source):
            return read(part)
        return analysis_of(part) if isinstance(part, Result) else part

    server = options.server
    server = list(map(as_read, server)) if isinstance(server, list | tuple) else as_read(server)
    return replaying.replay(requests, replace(options, server=server))


def format_of(source: files.Source) -> Format | None:
    return next((one for one in formats.FORMATS if one.reader().recognises(source)), None)


def why_unknown(head: str) -> str:
    """Describe a file that no reader recognises, without quoting it."""
    if not head.strip():
        return "the file is empty"
    if "\x00" in head or head.count("\ufffd") > len(head) / 10:
        return files.NOT_TEXT
    return _UNKNOWN_TEXT


def reopen(
    stored: saved.SavedResult, source: files.Source, kinds: SavedKinds = formats.SAVED_KINDS
) -> Analysis:
    if stored.kind == "comparison":
        pair = saved.convert(stored.data, saved.Pair, source)
        return compare(reopen(pair.before, source, kinds), reopen(pair.after, source, kinds))
    if stored.kind not in kinds:
        raise WhymissError.at(source, None, f"holds a {stored.kind!r}, which this whymiss lacks.")
    try:
        analysis = kinds[stored.kind]()(stored.data, source)
        analysis.report()  # Fields of the right types can still contradict each other.
    except MemoryError:
        raise WhymissError.at(source, None, "needs more memory than is free.") from None
    except (LookupError, ValueError, ArithmeticError, TypeError, StopIteration) as error:
        raise saved.damaged(source, f"its parts do not fit together ({error!r})") from error
    return analysis


def _is_an_archive(given: files.PathLike) -> bool:
    path = os.path.expanduser(given)  # noqa: PTH111 (pasted text may be too long for a Path)
    return os.path.isfile(path) and archives.is_archive(Path(path))  # noqa: PTH113


def _read_folder(folder: Path) -> Analysis:
    for reader in (one.reader() for one in formats.FORMATS):
        if isinstance(reader, FolderReader) and (taken := reader.files_in(folder)):
            return reader.read_folder(folder, list(_folder_notes(folder, taken)))
    readable = dict(_readable_files(folder))
    if set(readable.values()) == {formats.request_log}:
        return replay(folder, ReplayOptions())
    if found := [f"{name} ({one.name})" for name, one in readable.items()]:
        cause = (
            f"this folder is no trace and no compile cache. Name one of {prose.listing(found)}. "
            "To read them together, give the folder to investigate."
        )
    else:
        cause = (
            "this folder holds no torch trace, no fxgraph folder and no cache_key_factors.json. "
            "TORCH_TRACE must be set before torch is imported, and something must compile."
        )
    raise WhymissError.at(folder, None, cause)


def _folder_notes(folder: Path, taken: Sequence[Path]) -> Iterator[str]:
    # torch names its own files, so others have probably been gathered from several runs.
    renamed = [path for path in taken if path.is_file() and "dedicated_log" not in path.name]
    if len(renamed) > 1:
        names = prose.listing(path.relative_to(folder) for path in taken)
        yield f"Read {names} as one run. To compare two runs, give their files to diff."
    is_all_taken = not set(taken).isdisjoint([folder, *folder.parents])
    others = () if is_all_taken else files.visible_files(folder, set(taken))
    if skipped := [path.relative_to(folder) for path in islice(others, _MOST_FILES_COUNTED)]:
        at_least = "at least " if len(skipped) == _MOST_FILES_COUNTED else ""
        count = prose.count(len(skipped), "other file")
        yield f"Skipped {at_least}{count} in this folder: {prose.listing(skipped)}."


def _readable_files(folder: Path) -> Iterator[tuple[Path, Format]]:
    """Yield each of a folder's first files that can be read, with its format."""
    for path in islice(files.visible_files(folder), _MOST_FILES_TRIED):
        with suppress(WhymissError), files.opened(path, warn=False) as source:
            if found := format_of(source):
                yield path.relative_to(folder), found


def _describe(head: str) -> str:
    why = why_unknown(head)
    return f"{why} (it starts {prose.shorten(head[:200], 50)!r})" if why == _UNKNOWN_TEXT else why
