"""What a chosen file may be read as, and reading it with word of how far that has come."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Any

from whymiss import files, loading, saved
from whymiss.app.door.fields import Chosen
from whymiss.errors import WhymissError
from whymiss.files import archives
from whymiss.investigation.result import investigate
from whymiss.prefix.read.sources import rows
from whymiss.prefix.results.replaying import replay
from whymiss.results import Result
from whymiss.views.render.jobs import Say


class ReadAs(StrEnum):
    EVIDENCE = "an investigation of all that it holds"
    ITSELF = "one trace, log or cache"
    REQUESTS = "requests to replay"


def ways_to_read(chosen: Chosen) -> list[ReadAs]:
    """The likeliest comes first."""
    if files.is_folder(chosen.path):
        return list(ReadAs)
    with _opened(chosen, lambda _: None) as source:
        if archives.is_archive(chosen.path):
            return [ReadAs.EVIDENCE]
        if saved.recognises(source):
            return [ReadAs.ITSELF]
        kind = loading.kind_of(source)
        # Any JSON or table may be a request log, once `fields` says where its prompts are.
        if kind == loading.Format.REQUEST_LOG or (not kind and rows.is_json(source.head)):
            return [ReadAs.REQUESTS]
        if not kind:
            return [ReadAs.ITSELF, ReadAs.REQUESTS]
        if rows.recognises(source):  # A server's log, with its requests in it.
            return list(ReadAs)
        return [ReadAs.ITSELF]


def read(chosen: Chosen, way: ReadAs, options: dict[str, Any], say: Say) -> Result:
    def of(given: files.Readable) -> Result:
        return replay(given, **options) if way == ReadAs.REQUESTS else loading.load(given)

    if way != ReadAs.EVIDENCE and not files.is_folder(chosen.path):
        with _opened(chosen, say, "replaying" if way == ReadAs.REQUESTS else "parsing") as source:
            return of(source)
    try:
        return investigate(chosen.path, **options) if way == ReadAs.EVIDENCE else of(chosen.path)
    except WhymissError as error:  # Where an upload lies would mean nothing to its sender.
        raise WhymissError(str(error).replace(str(chosen.path), chosen.name)) from None


@contextmanager
def _opened(chosen: Chosen, say: Say, afterwards: str = "") -> Iterator[files.Source]:
    """A source under the user's own name for it."""
    try:
        # Opening a pipe would wait for a writer, beyond the reach of Cancel.
        if chosen.path.exists() and not chosen.path.is_file():
            raise WhymissError.at(chosen.name, None, "is neither a file nor a folder.")
        file = chosen.path.open("rb")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise WhymissError.at(chosen.name, None, f"cannot be read: {reason}.") from None
    size = os.fstat(file.fileno()).st_size

    def progress() -> str:
        try:
            done = file.raw.tell()
        except ValueError:  # It has just been closed.
            done = size
        return f"{done / size:.0%} read" if done < size else afterwards

    with file:
        say(progress)
        yield files.Source(chosen.name, file, size, chosen.path)
