"""Define the options that every command shares, and print or save a result by them."""

import os
import sys
import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from whymiss import files, prose
from whymiss.errors import WhymissError, check_choice
from whymiss.findings import Cause, Finding
from whymiss.render import json_object, terminal
from whymiss.results import AnyResult, report_of

FOUND = 1
BAD_INPUT = 2
INTERRUPTED = 130

_ANY_FAULT = "any"

Whole = Annotated[
    bool, typer.Option("--all", help="Print every finding in full and the notes, as a pipe gets.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object in place of text.")]
Html = Annotated[Path | None, typer.Option(help="Also write a report that works offline.")]
Redact = Annotated[
    bool, typer.Option("--redact", help="Leave prompts, code and values out of that report.")
]
Save = Annotated[Path | None, typer.Option(help="Save the result, for explain and diff.")]
FailOn = Annotated[
    list[str] | None,
    typer.Option(
        metavar="CAUSE",
        help="Exit with 1 if a finding has this cause, or with `any` on any fault. Repeatable.",
    ),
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
    """Prints and saves a result. Create it before the work, so that a bad option fails early."""

    def __init__(
        self,
        as_json: bool,
        html: Path | None,
        redact: bool,
        save: Path | None,
        fail_on: list[str] | None,
        inputs: Sequence[Path] = (),
        whole: bool = True,
    ) -> None:
        if redact and not html:
            raise WhymissError("--redact applies to the report, so give --html too.")
        for cause in fail_on or ():
            check_choice("--fail-on", cause, [_ANY_FAULT, *map(str, Cause)])
        # A script may change folder.
        self._html, self._save = (path and path.expanduser().absolute() for path in (html, save))
        check_outputs([html, save], inputs)
        # Unfolding takes a second run, which only reading files is quick enough for.
        can_be_read_again = all(path.is_file() or path.is_dir() for path in inputs)
        self._is_folded = sys.stdout.isatty() and not whole and can_be_read_again
        self._as_json, self._redact, self._fail_on = as_json, redact, set(fail_on or ())

    def add_label(self, label: str) -> None:
        """Put a label in each file's name, where other processes were given the same names."""
        self._html, self._save = (
            path and _labelled(path, label) for path in (self._html, self._save)
        )
        if paths := [str(path) for path in (self._html, self._save) if path]:
            told = f"whymiss: writing {prose.listing(paths)}, to overwrite no other rank's."
            typer.echo(prose.printable(told), err=True)

    def deliver(self, result: AnyResult, shown: AnyResult | None = None) -> None:
        """Print a result, or the part of it to be `shown`, and save it even if printing fails."""
        shown = shown or result
        try:
            report = report_of(shown)
            as_text = partial(terminal.render, is_folded=self._is_folded)
            typer.echo(json_object.render(report) if self._as_json else as_text(report))
            if self._html:
                shown.to_html(self._html, redact=self._redact)
        finally:
            if self._save:
                with warnings.catch_warnings(record=True, action="always") as remarks:
                    result.save(self._save)
                for remark in remarks:
                    typer.echo(f"whymiss: {prose.printable(str(remark.message))}", err=True)
        if failing := {found.cause for found in result.findings if self._fails_on(found)}:
            typer.echo(f"whymiss: failing on {', '.join(sorted(failing))}", err=True)
            raise typer.Exit(FOUND)

    def _fails_on(self, found: Finding) -> bool:
        return found.cause in self._fail_on or (_ANY_FAULT in self._fail_on and not found.expected)


def _labelled(path: Path, label: str) -> Path:
    if path.exists() and not path.is_file():  # A pipe or a device.
        return path
    stem, dot, suffixes = path.name.partition(".")
    return path.with_name(f"{stem}.{label}{dot}{suffixes}")
