"""The options that every command shares, and how a result leaves the program."""

import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from whymiss import files, prose, views
from whymiss.errors import WhymissError
from whymiss.findings import Cause
from whymiss.results import Result

FOUND = 1
BAD_INPUT = 2

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object in place of text.")]
Html = Annotated[Path | None, typer.Option(help="Also write a report that works offline.")]
Redact = Annotated[
    bool, typer.Option("--redact", help="Leave prompts, code and values out of that report.")
]
Save = Annotated[Path | None, typer.Option(help="Save the result, for explain and diff.")]
FailOn = Annotated[
    list[Cause] | None,
    typer.Option(metavar="CAUSE", help="Exit with 1 if a finding has this cause. Repeatable."),
]


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path]) -> None:
    """Refuse a path that cannot be written, or that would overwrite an input or another output."""
    taken = {path.expanduser().resolve() for path in inputs if os.path.isfile(path)}  # noqa: PTH113
    for path in filter(None, outputs):
        if str(path) == "-":
            raise WhymissError("Name a file to write to. Standard output is /dev/stdout.")
        files.check_writable(path)
        if path.expanduser().resolve() in taken:
            raise WhymissError.at(path, None, "would overwrite another file of this command.")
        taken.add(path.expanduser().resolve())


class Destination:
    """Where a result goes. Make it before the work, so that a bad option costs none."""

    def __init__(
        self,
        as_json: bool,
        html: Path | None,
        redact: bool,
        save: Path | None,
        fail_on: list[Cause] | None,
        inputs: Sequence[Path] = (),
    ) -> None:
        if redact and not html:
            raise WhymissError("--redact applies to the report, so give --html too.")
        # A script may change folder.
        self._html, self._save = (path and path.expanduser().absolute() for path in (html, save))
        check_outputs([html, save], inputs)
        self._as_json, self._redact, self._fail_on = as_json, redact, set(fail_on or ())

    def deliver(self, result: Result, shown: Result | None = None) -> None:
        """Print a result, or the part of it to be `shown`, and save it even if printing fails."""
        shown = shown or result
        try:
            typer.echo(views.json(shown) if self._as_json else views.text(shown))
            if self._html:
                shown.to_html(self._html, redact=self._redact)
        finally:
            if self._save:
                with warnings.catch_warnings(record=True, action="always") as remarks:
                    result.save(self._save)
                for remark in remarks:
                    typer.echo(f"whymiss: {prose.printable(str(remark.message))}", err=True)
        if failing := {finding.cause for finding in result.findings} & self._fail_on:
            typer.echo(f"whymiss: failing on {', '.join(sorted(failing))}", err=True)
            raise typer.Exit(FOUND)
