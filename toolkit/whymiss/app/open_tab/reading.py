"""Decide how a selected file can be read, and read it while reporting progress."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum

from whymiss import api, files, formats, loading, saved
from whymiss.app.open_tab.fields import SelectedFile
from whymiss.errors import WhymissError
from whymiss.files import archives
from whymiss.prefix.options import ReplayOptions
from whymiss.prefix.read import rows
from whymiss.render.jobs import ReportProgress
from whymiss.results import AnyResult


class ReadAs(StrEnum):
    EVIDENCE = "an investigation of all that it holds"
    ITSELF = "one trace, log or cache"
    REQUESTS = "requests to replay"


def read_modes(selected: SelectedFile) -> list[ReadAs]:
    """List the ways to read a file, the likeliest first."""
    if files.is_folder(selected.path):
        return list(ReadAs)
    with _opened(selected, lambda _: None) as source:
        if archives.is_archive(selected.path):
            return [ReadAs.EVIDENCE]
        if saved.recognises(source):
            return [ReadAs.ITSELF]
        kind = loading.format_of(source)
        # Any JSON or table may be a request log, once `fields` says where its prompts are.
        if kind == formats.request_log or (not kind and rows.is_json(source.head)):
            return [ReadAs.REQUESTS]
        if not kind:
            return [ReadAs.ITSELF, ReadAs.REQUESTS]
        if rows.recognises(source):  # A server's log, with its requests in it.
            return list(ReadAs)
        return [ReadAs.ITSELF]


def read(
    selected: SelectedFile, mode: ReadAs, options: ReplayOptions, report_progress: ReportProgress
) -> AnyResult:
    def read_one(given: files.Readable) -> AnyResult:
        return api.replay_with(given, options) if mode == ReadAs.REQUESTS else api.load(given)

    if mode != ReadAs.EVIDENCE and not files.is_folder(selected.path):
        with _opened(
            selected, report_progress, "replaying" if mode == ReadAs.REQUESTS else "parsing"
        ) as source:
            return read_one(source)
    try:
        if mode == ReadAs.EVIDENCE:
            return api.investigate_with([selected.path], options)
        return read_one(selected.path)
    except WhymissError as error:  # Where an upload lies would mean nothing to its sender.
        raise error.with_name(selected.path, selected.name) from None


@contextmanager
def _opened(
    selected: SelectedFile, report_progress: ReportProgress, afterwards: str = ""
) -> Iterator[files.Source]:
    """Open a file under the user's own name for it."""
    try:
        # Opening a pipe would wait for a writer, beyond the reach of Cancel.
        if selected.path.exists() and not selected.path.is_file():
            raise WhymissError.at(selected.name, None, "is neither a file nor a folder.")
        file = selected.path.open("rb")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise WhymissError.at(selected.name, None, f"cannot be read: {reason}.") from None
    size = os.fstat(file.fileno()).st_size

    def progress() -> str:
        try:
            done = file.raw.tell()
        except ValueError:  # It has just been closed.
            done = size
        return f"{done / size:.0%} read" if done < size else afterwards

    with file:
        report_progress(progress)
        yield files.Source(selected.name, file, size, selected.path)
