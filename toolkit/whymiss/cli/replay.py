"""Define `whymiss replay`, which replays a request log and says why each token missed."""

import sys
from collections.abc import Callable
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from whymiss import api
from whymiss.cli import output
from whymiss.errors import WhymissError
from whymiss.prefix.options import INPUTS, Input, ReplayOptions, parse_pairs
from whymiss.results import analysis_of


def _option(description: str, **settings: Any) -> Any:
    return typer.Option(help=description, **settings)


def _flag(name: str, asked: Input) -> Parameter:
    """Make the parameter from which Typer makes an option's flag."""
    kinds: dict[type, Any] = {dict: list[str], list: list[Path], Path: str}
    metavars: dict[type, str] = {dict: "NAME=PATH", list: "FILE"}
    flag = typer.Option(
        *filter(None, [asked.flag]),
        help=asked.help,
        metavar=metavars.get(asked.type),
    )
    annotation = Annotated[kinds.get(asked.type, asked.type) | None, flag]  # type: ignore[valid-type]
    default = getattr(ReplayOptions, name, None)
    return Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _with_replay_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each of replay's options, which it receives as keywords."""
    logs, *own, _ = signature(command).parameters.values()
    flags = (_flag(name, asked) for name, asked in INPUTS.items())
    vars(command)["__signature__"] = Signature([logs, *flags, *own])
    return command


@_with_replay_options
def replay(
    logs: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Request logs or folders, or -.")
    ],
    *,
    what_if: Annotated[
        bool, typer.Option("--what-if", help="Also replay with each suggested fix.")
    ] = False,
    plan: Annotated[bool, typer.Option("--plan", help="Also stack the fixes, best first.")] = False,
    sizing: Annotated[
        bool, typer.Option("--sizing", help="Also find the memory and the replicas that it needs.")
    ] = False,
    fixed_log: Annotated[Path | None, _option("Write the requests as the plan edits them.")] = None,
    explain: Annotated[
        str | None, _option("Show this request beside the closest earlier one.", metavar="ID")
    ] = None,
    min_hit_rate: Annotated[
        float | None,
        _option(
            "Exit with 1 under this rate, such as 0.8: the server's, if the log has it.",
            min=0,
            max=1,
        ),
    ] = None,
    whole: output.Whole = False,
    as_json: output.AsJson = False,
    html: output.Html = None,
    redact: output.Redact = False,
    save: output.Save = None,
    fail_on: output.FailOn = None,
    **given: Any,
) -> None:
    """Replay requests through vLLM's prefix cache, and say why each token missed."""
    inputs = [*logs, *(given["server"] or ())]
    if sum(str(path) == "-" for path in inputs) > 1:
        raise WhymissError("Only one file can be standard input.")
    destination = output.Destination(as_json, html, redact, save, fail_on, inputs, whole)
    if fixed_log:
        output.check_outputs([fixed_log, html, save], inputs)
    for name in (name for name, asked in INPUTS.items() if asked.type is dict):
        given[name] = parse_pairs(name, given[name] or ())
    options = ReplayOptions.from_inputs(given | {"progress": sys.stderr.isatty()})
    result = api.replay_with(logs[0] if len(logs) == 1 else logs, options)
    analysis = analysis_of(result)
    if what_if:
        analysis.include("what_if", result.what_if())
    if plan or fixed_log:
        analysis.include("plan", result.plan())
    if sizing:
        analysis.asked_sizing = analysis.sizing(given["model"])
    if fixed_log:
        result.edited(result.plan()).save(fixed_log, as_log=True)
    destination.deliver(result, shown=None if explain is None else result.explain(explain))
    rate = result.hit_rate if result.observed_hit_rate is None else analysis.observation.bounds[0]
    if min_hit_rate is not None and rate < min_hit_rate:
        typer.echo(
            f"whymiss: failing on a hit rate of {rate:.1%}, under {min_hit_rate:.1%}", err=True
        )
        raise typer.Exit(output.FOUND)
