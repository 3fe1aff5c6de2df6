"""Define the commands that explain files: `explain`, `diff` and `investigate`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from whymiss import api
from whymiss.cli import output


def explain(
    path: Annotated[Path, typer.Argument(help="A trace, log, cache folder or saved result, or -.")],
    whole: output.Whole = False,
    as_json: output.AsJson = False,
    html: output.Html = None,
    redact: output.Redact = False,
    save: output.Save = None,
    fail_on: output.FailOn = None,
) -> None:
    """Say what happened in a trace, a log, a cache folder or a saved result."""
    destination = output.Destination(as_json, html, redact, save, fail_on, [path], whole)
    destination.deliver(api.load(path))


def diff(
    before: Annotated[Path, typer.Argument(help="The run that filled the cache.")],
    after: Annotated[Path, typer.Argument(help="The run that missed it.")],
    whole: output.Whole = False,
    as_json: output.AsJson = False,
    html: output.Html = None,
    redact: output.Redact = False,
    save: output.Save = None,
    fail_on: output.FailOn = None,
) -> None:
    """Say why the second of two runs missed what the first had cached."""
    destination = output.Destination(as_json, html, redact, save, fail_on, [before, after], whole)
    destination.deliver(api.diff(before, after))


def investigate(
    paths: Annotated[
        list[Path], typer.Argument(metavar="PATH...", help="Folders, archives and files, or -.")
    ],
    tokenizer: Annotated[
        str | None, typer.Option(help="For requests: a Hugging Face name or folder.")
    ] = None,
    chat_template: Annotated[
        str | None, typer.Option(help="For requests: a path, or the template's text.")
    ] = None,
    whole: output.Whole = False,
    as_json: output.AsJson = False,
    html: output.Html = None,
    redact: output.Redact = False,
    save: output.Save = None,
    fail_on: output.FailOn = None,
) -> None:
    """Join a server's logs, caches, metrics and requests into one report."""
    destination = output.Destination(as_json, html, redact, save, fail_on, paths, whole)
    found = api.investigate(
        paths, tokenizer=tokenizer, chat_template=chat_template, progress=sys.stderr.isatty()
    )
    destination.deliver(found)
