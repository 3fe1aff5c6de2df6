"""`Result`: what every result offers its user. It lists findings, shows itself, and is saved."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeAlias, TypeVar

from whymiss import files, provenance, saved
from whymiss.analysis import Analysis, ComparisonAnalysis
from whymiss.errors import WhymissError
from whymiss.findings import Finding
from whymiss.render import terminal
from whymiss.report import Fold, Report, Sections, sanitized

if TYPE_CHECKING:
    from pandas import DataFrame

Wrapped = TypeVar("Wrapped", bound=Analysis, covariant=True)

_OUR_REPORT = re.compile(r"<!doctype html>\n<html.*?<title>whymiss", re.S)


class Result(provenance.HasSources, Generic[Wrapped]):
    """The public face of an analysis. Each member with no underscore is public for good.

    Pages and renderers are imported on first use, so that reading a file loads no drawing library.
    """

    def __init__(self, analysis: Wrapped) -> None:
        self._analysis = analysis

    @property
    def findings(self) -> list[Finding]:
        """Wrong hits first, then the costliest."""
        return sanitized(self._analysis.findings)

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the result: assumptions, limits and damaged input."""
        return sanitized([note.text for note in self._analysis.notes()])

    def to_html(self, path: files.PathLike, *, redact: bool = False) -> Path:
        """Write a report that works offline. `redact` leaves out all input but its names.

        A redacted report keeps the names of functions, variables, modules, files, settings, models,
        adapters and requests. It drops block hashes, dict keys other than a `ModuleDict`'s, the
        keys inside tool schemas and arguments, and each finding's `before`, `after` and `evidence`.
        """
        from whymiss.render import html

        self._check_destination(path)
        report = sanitized(whole_report(self), redact=redact)
        return files.write_atomically(path, html.render(report).encode())

    def save(self, path: files.PathLike) -> Path:
        """Write a file that `load` opens without torch. A name ending in .gz is compressed."""
        return self._save(path)

    def __repr__(self) -> str:
        return terminal.render(report_of(self))

    def _ipython_display_(self) -> None:
        from whymiss.render import notebook

        notebook.display_report(report_of(self))

    def _sections(self) -> Sections:
        """Make the report's body. A result with no page of its own shows its tables."""
        from whymiss.render import tables

        return [
            tables.from_frame(frame) for frame in self._analysis.tables().values() if len(frame)
        ]

    def _lead(self) -> Sections:
        """Make what the report shows before its findings."""
        return []

    def _picture(self) -> Sections:
        """Make what the report shows after its first finding, and before the others."""
        return []

    def _save(self, path: files.PathLike) -> Path:
        contents = self._analysis.to_saved()
        self._check_destination(path, contents.kind)
        return saved.write(path, contents)

    def _check_destination(self, path: files.PathLike, kind: str = "") -> None:
        """Refuse to write over a source. `kind` is that of the saved result to be written."""
        if not isinstance(path, str | os.PathLike) or not self._was_read_from(path):
            return
        with suppress(WhymissError), files.opened(Path(path), warn=False) as source:
            # A folder's earlier report is only looked at, and a reopened result loses nothing.
            if _OUR_REPORT.match(source.head) or (kind and saved.kind_of(source) == kind):
                return
        cause = f"the {self._analysis.noun} was read from this file. Write to another name."
        raise WhymissError.at(path, None, cause)


AnyResult: TypeAlias = Result[Analysis]


class Comparison(Result[ComparisonAnalysis]):
    """What `diff` found between two results."""

    @property
    def table(self) -> "DataFrame":
        return self._analysis.table

    def _lead(self) -> Sections:
        from whymiss.render import splits

        return [splits.of_tokens(*side) for side in self._analysis.shares.items()]

    def _picture(self) -> Sections:
        from whymiss.render import comparison

        times = [side.times() for side in self._analysis.sides]
        return [comparison.picture(*times)] if all(times) else []

    def _sections(self) -> Sections:
        tables = super()._sections()
        return [Fold("Table", tables)] if tables and (self._lead() or self._picture()) else tables


def readable(table: "DataFrame") -> "DataFrame":
    """Make a table show its shares and times in a cell as the prose does."""
    from whymiss.render import tables

    return tables.ReadableFrame(table)


def analysis_of(result: Result[Wrapped]) -> Wrapped:
    """Return what stands behind a result, for whymiss's own use."""
    return result._analysis


def whole_report(result: AnyResult) -> Report:
    """Return a result's report with its sections, still to pass through `sanitized`."""
    return replace(
        result._analysis.report(),
        sections=result._sections,
        lead=result._lead,
        picture=result._picture,
    )


def report_of(result: AnyResult) -> Report:
    """Return a result's report, ready to draw."""
    return sanitized(whole_report(result))
