"""`load` and `diff`: recognise an input by its content, and hand it to its reader."""

import os
from collections.abc import Iterator, Sequence
from enum import StrEnum
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

from whymiss import files, prose, provenance, saved
from whymiss.errors import WhymissError
from whymiss.files import archives
from whymiss.results import Comparison, Result

# Modules go by name, so that reading one format imports no other's libraries.


class Format(StrEnum):
    """The kinds of file that can be read."""

    TRACE = "torch trace"
    INDUCTOR_ENTRY = "Inductor cache entry"
    EVENTS = "KV events"
    FACTORS = "compile-cache factors"
    METRICS = "metrics"
    STARTUP_LOG = "start-up log"
    REQUEST_LOG = "request log"
    RECOMPILES = "recompile messages"
    LISTING = "compile-cache listing"


# Each has `recognises(source)` and `read(source)`. The strictest come first: a server's log can
# also hold recompile messages and requests.
_READERS = {
    Format.TRACE: "compiles.read.trace_file",
    Format.INDUCTOR_ENTRY: "compiles.inductor.reader",
    Format.EVENTS: "deployments.events.capture",
    Format.FACTORS: "keys.folder_reader",
    Format.METRICS: "deployments.metrics",
    Format.STARTUP_LOG: "deployments.startup.reader",
    Format.REQUEST_LOG: "prefix.results.replaying",
    Format.RECOMPILES: "compiles.read.recompile_log",
    Format.LISTING: "keys.listing",
}
# Each has `files_in(folder)`, the files and folders that it reads, and `read_folder`. vLLM's
# cache comes before Inductor's, because it holds one.
_FOLDER_READERS = ("compiles.read.trace_file", "keys.folder_reader", "compiles.inductor.reader")
# Each has `reopen(data, source)`. A comparison is saved as its two sides.
_SAVED_KINDS = {
    "audit": "keys.audit",
    "buckets": "compiles.padding.result",
    "cache_folder": "keys.cache_folder",
    "capture": "deployments.events.capture",
    "generation": "prefix.results.generation",
    "inductor_cache": "compiles.inductor.result",
    "investigation": "investigation.result",
    "metrics": "deployments.metrics",
    "recording": "compiles.recording",
    "replay": "prefix.results.replay",
    "startup_log": "deployments.startup.result",
    "sweep": "compiles.sweeps.result",
}
_READABLE = (
    "a TORCH_TRACE file or folder, TORCH_LOGS=recompiles text, an Inductor cache folder, a saved "
    "result, a request log, or vLLM's start-up log, compile cache, KV events or metrics"
)
_UNKNOWN_TEXT = "this is not a trace or a log"
_MOST_FILES_COUNTED = 10_000
_MOST_FILES_TRIED = 50


@provenance.tracked
def load(path: files.Readable) -> Any:
    """Open a trace, a log, a cache folder, an event capture or a saved result.

    `path` may also be a pipe, "-" for standard input, or pasted text.
    """
    if not isinstance(path, str | os.PathLike | files.Source) or path == "":
        raise WhymissError(f"load takes a path, not {prose.shorten(repr(path), 40)}.")
    if not isinstance(path, files.Source) and files.is_folder(path):
        return _load_folder(Path(path).expanduser())
    if not isinstance(path, files.Source) and _is_an_archive(path):
        raise WhymissError.at(path, None, "is an archive. Give it to investigate, or unpack it.")
    with files.opened(path) as source:
        if saved.recognises(source):
            return reopen(saved.read(source), source)
        if kind := kind_of(source):
            return _module(_READERS[kind]).read(source)
        raise WhymissError.at(source, None, f"{_describe(source.head)}. whymiss reads {_READABLE}.")


@provenance.tracked
def diff(before: files.PathLike | Result, after: files.PathLike | Result) -> Comparison:
    """Say why `after` missed what `before` had cached. Each is a path or a result."""
    if all(not isinstance(side, Result) and str(side) == "-" for side in (before, after)):
        raise WhymissError("Only one side of a diff can be standard input.")
    old, new = (side if isinstance(side, Result) else load(side) for side in (before, after))
    comparison: Comparison
    if new._noun in (old._noun, *old._also_diffs_with):
        comparison = old._diff(new)
    elif old._noun in new._also_diffs_with:
        comparison = new._diff_from(old)
    else:
        raise WhymissError(f"diff needs two of a kind, not a {old._noun} and a {new._noun}.")
    return comparison


def kind_of(source: files.Source) -> Format | None:
    return next((kind for kind, name in _READERS.items() if _module(name).recognises(source)), None)


def why_unknown(head: str) -> str:
    """What can be said of a file that no reader recognises, without quoting it."""
    if not head.strip():
        return "the file is empty"
    if "\x00" in head or head.count("\ufffd") > len(head) / 10:
        return files.NOT_TEXT
    return _UNKNOWN_TEXT


def reopen(evidence: saved.Evidence, source: files.Source) -> Result:
    if evidence.kind == "comparison":
        pair = saved.convert(evidence.data, saved.Pair, source)
        return diff(reopen(pair.before, source), reopen(pair.after, source))
    if evidence.kind not in _SAVED_KINDS:
        raise WhymissError.at(source, None, f"holds a {evidence.kind!r}, which this whymiss lacks.")
    try:
        result: Result = _module(_SAVED_KINDS[evidence.kind]).reopen(evidence.data, source)
        result._report()  # Fields of the right types can still contradict each other.
    except MemoryError:
        raise WhymissError.at(source, None, "needs more memory than is free.") from None
    except (LookupError, ValueError, ArithmeticError, TypeError, StopIteration) as error:
        raise saved.damaged(source, f"its parts do not fit together ({error!r})") from error
    return result


def _is_an_archive(given: files.PathLike) -> bool:
    path = os.path.expanduser(given)  # noqa: PTH111 (pasted text may be too long for a Path)
    return os.path.isfile(path) and archives.is_archive(Path(path))  # noqa: PTH113


def _load_folder(folder: Path) -> Any:
    for reader in map(_module, _FOLDER_READERS):
        if read := reader.files_in(folder):
            return reader.read_folder(folder, list(_folder_notes(folder, read)))
    kinds = dict(_readable_files(folder))
    if set(kinds.values()) == {Format.REQUEST_LOG}:
        return _module(_READERS[Format.REQUEST_LOG]).replay(folder)
    if found := [f"{name} ({kind})" for name, kind in kinds.items()]:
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


def _folder_notes(folder: Path, read: Sequence[Path]) -> Iterator[str]:
    # torch names its own files, so others have probably been gathered from several runs.
    renamed = [path for path in read if path.is_file() and "dedicated_log" not in path.name]
    if len(renamed) > 1:
        names = prose.listing(path.relative_to(folder) for path in read)
        yield f"Read {names} as one run. To compare two runs, give their files to diff."
    if skipped := [path.relative_to(folder) for path in _files_under(folder, set(read))]:
        at_least = "at least " if len(skipped) == _MOST_FILES_COUNTED else ""
        others = prose.count(len(skipped), "other file")
        yield f"Skipped {at_least}{others} in this folder: {prose.listing(skipped)}."


def _readable_files(folder: Path) -> Iterator[tuple[Path, Format]]:
    """Each of a folder's first files that can be read, with its kind."""
    for path in _files_under(folder, set())[:_MOST_FILES_TRIED]:
        try:
            with files.opened(path, warn=False) as source:
                kind = kind_of(source)
        except WhymissError:
            continue
        if kind:
            yield path.relative_to(folder), kind


def _files_under(folder: Path, apart_from: set[Path]) -> list[Path]:
    def is_listed(path: Path) -> bool:
        return path not in apart_from and not path.name.startswith(".")

    def walk() -> Iterator[Path]:
        for parent, subfolders, names in os.walk(folder):
            subfolders[:] = sorted(name for name in subfolders if is_listed(Path(parent, name)))
            paths = (Path(parent, name) for name in sorted(names))
            yield from (path for path in paths if is_listed(path) and path.is_file())

    is_inside = not apart_from.isdisjoint([folder, *folder.parents])
    return [] if is_inside else list(islice(walk(), _MOST_FILES_COUNTED))


def _describe(head: str) -> str:
    why = why_unknown(head)
    return f"{why} (it starts {prose.shorten(head[:200], 50)!r})" if why == _UNKNOWN_TEXT else why


def _module(name: str) -> Any:
    return import_module(f"whymiss.{name}")
