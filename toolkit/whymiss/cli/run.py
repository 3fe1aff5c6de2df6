"""Define `whymiss run`, which records a script, a module or a torchrun job."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from difflib import get_close_matches
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from whymiss.cli import output
from whymiss.compiles.results import Recording
from whymiss.errors import WhymissError
from whymiss.runtime import termination
from whymiss.runtime.scripts.script import Script

if TYPE_CHECKING:
    from whymiss.compiles.analysis import RecordingAnalysis
    from whymiss.runtime.scripts.launching import Rank


def run(
    context: typer.Context,
    script: Annotated[
        str, typer.Argument(help="A Python script, -m MODULE, or torchrun and its arguments.")
    ],
    save: output.Save = None,
    as_json: output.AsJson = False,
    html: output.Html = None,
    redact: output.Redact = False,
    fail_on: output.FailOn = None,
    what_if: Annotated[
        bool,
        typer.Option("--what-if", help="Also run it again with each fix. Side effects repeat."),
    ] = False,
) -> None:
    """Run a script under instrumented compile, and say why it compiled.

    Options that whymiss does not know, and everything after --, go to the script.
    """
    program = Script.from_command(script, *context.args)
    _warn_of_misspelt_options(context)
    launched = [one for one in program.arguments if program.launches_ranks and one.endswith(".py")]
    sources = [Path(name) for name in (script, *launched)]
    destination = output.Destination(as_json, html, redact, save, fail_on, sources)

    from whymiss.runtime.scripts.launching import Rank

    this_rank = None if program.launches_ranks else Rank.from_environment()
    if this_rank and what_if:
        raise WhymissError(
            "One rank cannot run its job again. Put whymiss first: "
            "whymiss run --what-if torchrun ... script.py"
        )
    with _stdout_to_stderr() if as_json else nullcontext():
        if this_rank:
            recording, status = _record_rank(program, this_rank, destination)
        else:
            recording, status = _record(program, destination, what_if)
    try:
        if recording:
            destination.deliver(Recording(recording))
    except typer.Exit:
        if not status:
            raise
    if status:  # A script that failed says more than a finding does.
        raise typer.Exit(status)


def _record(
    script: Script, destination: output.Destination, what_if: bool
) -> "tuple[RecordingAnalysis, int]":
    from whymiss.compiles.analysis import RecordingAnalysis
    from whymiss.compiles.trials import model, verdict
    from whymiss.runtime.scripts import launching
    from whymiss.runtime.trials.run import try_fixes
    from whymiss.runtime.trials.work import Environment, ScriptWork

    environment, began = Environment.current(), time.perf_counter()
    trace, exit_status, first_rank = launching.record_script(script)
    seconds, recording = time.perf_counter() - began, RecordingAnalysis(trace)
    if first_rank:
        destination.add_label(f"rank{first_rank}")
    if what_if and exit_status.status not in (output.INTERRUPTED, termination.TERMINATED):
        typer.echo(f"whymiss: {verdict.SIDE_EFFECTS}", err=True)
        with termination.raising(KeyboardInterrupt()):
            recording.trials = try_fixes(ScriptWork(script), environment, seconds, trace)
        if recording.trials.unfinished == model.CANCELLED:
            return recording, output.INTERRUPTED
    return recording, exit_status.status


def _record_rank(
    script: Script, this_rank: "Rank", destination: output.Destination
) -> "tuple[RecordingAnalysis | None, int]":
    """Record one rank of a job. There is nothing to deliver if rank 0 will do that."""
    from whymiss.compiles.analysis import RecordingAnalysis
    from whymiss.runtime.scripts import rank

    store = this_rank.store()
    trace, (status, _) = rank.record_rank(script)
    if store is not None and this_rank.rank == 0:
        return RecordingAnalysis(this_rank.gather(store, trace, failed=bool(status))), status
    if store is not None and this_rank.send_to_rank_0(store, trace):
        return None, status
    if this_rank.rank:
        destination.add_label(f"rank{this_rank.rank}")
    return RecordingAnalysis(this_rank.label_trace(trace)), status


def _warn_of_misspelt_options(context: typer.Context) -> None:
    """Point out a script's option that is nearly one of ours, such as --failon."""
    ours = [name for parameter in context.command.params for name in parameter.opts]
    for given in (argument.partition("=")[0] for argument in context.args):
        if given not in ours and (near := get_close_matches(given, ours, n=1, cutoff=0.85)):
            typer.echo(f"whymiss: {given} goes to the script. Did you mean {near[0]}?", err=True)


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
