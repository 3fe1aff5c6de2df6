"""`whymiss run`: record a script."""

import os
import runpy
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

import typer

import whymiss
from whymiss.cli import output
from whymiss.errors import WhymissError

_INTERRUPTED = 130


def run(
    context: typer.Context,
    script: Annotated[Path, typer.Argument(help="A Python script that uses torch.compile.")],
    save: output.Save = None,
    as_json: output.AsJson = False,
    html: output.Html = None,
    redact: output.Redact = False,
    fail_on: output.FailOn = None,
) -> None:
    """Run a script under instrumented compile, and say why it compiled.

    Options that whymiss does not know, and everything after --, go to the script.
    """
    if not script.is_file():
        raise WhymissError.at(script, None, "there is no such script.")
    _warn_of_misspelt_options(context)
    destination = output.Destination(as_json, html, redact, save, fail_on, [script])
    with _stdout_to_stderr() if as_json else nullcontext(), whymiss.record() as recording:
        status = _run_as_main(script, context.args)
    try:
        destination.deliver(recording)
    except typer.Exit:
        if not status:
            raise
    if status:  # A script that failed says more than a finding does.
        raise typer.Exit(status)


def _warn_of_misspelt_options(context: typer.Context) -> None:
    """Point out a script's option that is nearly one of ours, such as --failon."""
    ours = [name for parameter in context.command.params for name in parameter.opts]
    for given in (argument.partition("=")[0] for argument in context.args):
        if given not in ours and (near := get_close_matches(given, ours, n=1, cutoff=0.85)):
            typer.echo(f"whymiss: {given} goes to the script. Did you mean {near[0]}?", err=True)


def _run_as_main(script: Path, arguments: list[str]) -> int:
    """Run a script as `python` would, and return its exit status."""
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script.absolute()), run_name="__main__")
    except SystemExit as stop:
        if isinstance(stop.code, int | None):
            return stop.code or 0
        typer.echo(stop.code, err=True)
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
    except Exception:
        traceback.print_exc()
        return 1
    return 0


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep the script's output, and its children's, out of the JSON."""
    sys.stdout.flush()
    original = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(original, 1)
        os.close(original)
