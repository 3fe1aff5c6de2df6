"""The table of all that whymiss reads: each format of file, and each kind of saved result.

An entry is a function that imports its reader, so that one format loads no other's libraries.
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

from whymiss.analysis import Analysis
from whymiss.files import Source


class Reader(Protocol):
    """A module that reads one format."""

    def recognises(self, source: Source) -> bool:
        """Tell from the start of a file whether it has this format."""

    def read(self, source: Source) -> Analysis: ...


@runtime_checkable
class FolderReader(Protocol):
    """A reader whose format may also be a whole folder."""

    def files_in(self, folder: Path) -> list[Path]:
        """List the files and folders that `read_folder` would read, which may be none."""

    def read_folder(self, folder: Path, notes: list[str]) -> Analysis: ...


class Format(NamedTuple):
    name: str
    reader: Callable[[], Reader]


FromSaved = Callable[[object, Source], Analysis]

FORMATS: list[Format] = []
"""In the order that they are tried. A server's log can also hold recompile messages and requests,
and vLLM's cache folder holds an Inductor cache, so the former come first."""
SAVED_KINDS: dict[str, Callable[[], FromSaved]] = {}
"""By `Analysis.kind`. A comparison and an investigation hold others, and are reopened from them."""


def _format(name: str) -> Callable[[Callable[[], Reader]], Format]:
    def add(reader: Callable[[], Reader]) -> Format:
        FORMATS.append(Format(name, reader))
        return FORMATS[-1]

    return add


def _saved(kind: str) -> Callable[[Callable[[], FromSaved]], None]:
    return lambda from_saved: SAVED_KINDS.update({kind: from_saved})


@_format("torch trace")
def trace() -> Reader:
    from whymiss.compiles.read import trace_file

    return trace_file


@_format("KV events")
def events() -> Reader:
    from whymiss.deployments.events import capture

    return capture


@_format("compile-cache factors")
def factors() -> Reader:
    from whymiss.keys import folder_reader

    return folder_reader


@_format("Inductor cache entry")
def inductor_entry() -> Reader:
    from whymiss.compiles.inductor import reader

    return reader


@_format("metrics")
def metrics() -> Reader:
    from whymiss.deployments import metrics

    return metrics


@_format("start-up log")
def startup_log() -> Reader:
    from whymiss.deployments.startup import reader

    return reader


@_format("request log")
def request_log() -> Reader:
    from whymiss.prefix.analysis import replaying

    return replaying


@_format("recompile messages")
def recompiles() -> Reader:
    from whymiss.compiles.read import recompile_log

    return recompile_log


@_format("compile-cache listing")
def listing() -> Reader:
    from whymiss.keys import listing

    return listing


@_saved("audit")
def _saved_audit() -> FromSaved:
    from whymiss.keys.audit import AuditAnalysis

    return AuditAnalysis.from_saved


@_saved("buckets")
def _saved_buckets() -> FromSaved:
    from whymiss.compiles.buckets.analysis import BucketsAnalysis

    return BucketsAnalysis.from_saved


@_saved("cache_folder")
def _saved_cache_folder() -> FromSaved:
    from whymiss.keys.cache_folder import CacheFolderAnalysis

    return CacheFolderAnalysis.from_saved


@_saved("capture")
def _saved_capture() -> FromSaved:
    from whymiss.deployments.events.capture import CaptureAnalysis

    return CaptureAnalysis.from_saved


@_saved("generation")
def _saved_generation() -> FromSaved:
    from whymiss.prefix.analysis.generation import GenerationAnalysis

    return GenerationAnalysis.from_saved


@_saved("inductor_cache")
def _saved_inductor_cache() -> FromSaved:
    from whymiss.compiles.inductor.analysis import InductorCacheAnalysis

    return InductorCacheAnalysis.from_saved


@_saved("metrics")
def _saved_metrics() -> FromSaved:
    from whymiss.deployments.metrics import MetricsAnalysis

    return MetricsAnalysis.from_saved


@_saved("recording")
def _saved_recording() -> FromSaved:
    from whymiss.compiles.analysis import RecordingAnalysis

    return RecordingAnalysis.from_saved


@_saved("replay")
def _saved_replay() -> FromSaved:
    from whymiss.prefix.analysis.replay import ReplayAnalysis

    return ReplayAnalysis.from_saved


@_saved("startup_log")
def _saved_startup_log() -> FromSaved:
    from whymiss.deployments.startup.analysis import StartupLogAnalysis

    return StartupLogAnalysis.from_saved


@_saved("sweep")
def _saved_sweep() -> FromSaved:
    from whymiss.compiles.sweeps.analysis import SweepAnalysis

    return SweepAnalysis.from_saved
