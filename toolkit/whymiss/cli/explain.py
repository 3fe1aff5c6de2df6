"""`whymiss explain` and `whymiss diff`: findings from files."""

from pathlib import Path
from typing import Annotated

import typer

from whymiss import api
from whymiss.cli import output


def explain(
    path: Annotated[Path, typer.Argument(help="A trace, log, cache folder or saved result, or -.")],
    as_json: output.AsJson = False,
    html: output.Html = None,
    redact: output.Redact = False,
    save: output.Save = None,
    fail_on: output.FailOn = None,
) -> None:
    """Say what happened in a trace, a log, a cache folder or a saved result."""
    destination = output.Destination(as_json, html, redact, save, fail_on, [path])
    destination.deliver(api.load(path))


def diff(
    before: Annotated[Path, typer.Argument(help="The run that filled the cache.")],
    after: Annotated[Path, typer.Argument(help="The run that missed it.")],
    as_json: output.AsJson = False,
    html: output.Html = None,
    redact: output.Redact = False,
    save: output.Save = None,
    fail_on: output.FailOn = None,
) -> None:
    """Say why the second of two runs missed what the first had cached."""
    destination = output.Destination(as_json, html, redact, save, fail_on, [before, after])
    destination.deliver(api.diff(before, after))
