"""The options that every command shares, and how a result leaves the program."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated, Any

import typer

from whymiss.errors import WhymissError
from whymiss.findings import Cause
from whymiss.results import Result

FOUND = 1
BAD_INPUT = 2

AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON object in place of text.")]
Html = Annotated[Path | None, typer.Option(help="Also write a report that works offline.")]
Redact = Annotated[
    bool, typer.Option("--redact", help="Leave prompt text and source code out of that report.")
]
FailOn = Annotated[
    list[Cause] | None,
    typer.Option(metavar="CAUSE", help="Exit with 1 if a finding has this cause. Repeatable."),
]


def finish(
    result: Result, as_json: bool, html: Path | None, redact: bool, fail_on: list[Cause] | None
) -> None:
    if redact and not html:
        raise WhymissError("--redact applies to the report, so give --html too.")
    typer.echo(json.dumps(_plain(result), indent=2, default=str) if as_json else repr(result))
    if html:
        result.to_html(html, redact=redact)
    if failing := {finding.cause for finding in result.findings} & set(fail_on or ()):
        typer.echo(f"whymiss: failing on {', '.join(sorted(failing))}", err=True)
        raise typer.Exit(FOUND)


def _plain(result: Result) -> dict[str, Any]:
    tables = {
        name: json.loads(frame.to_json(orient="records", default_handler=str))
        for name, frame in result._tables().items()
    }
    return {
        "summary": result._headline(),
        "findings": [dataclasses.asdict(finding) for finding in result.findings],
        "notes": result.notes,
        **tables,
    }
