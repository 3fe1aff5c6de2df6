"""whymiss replay"""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from whymiss.cli import output
from whymiss.errors import WhymissError


def _option(description: str, **settings: Any) -> Any:
    return typer.Option(help=description, **settings)


def _server_option(description: str, **settings: Any) -> Any:
    return _option(description, rich_help_panel="The server", **settings)


def replay(
    logs: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="Request logs or folders, or -.")
    ],
    block_size: Annotated[int | None, _option("By default the file's, or the release's.")] = None,
    num_blocks: Annotated[int | None, _option("Counts the null block. Unbounded if unset.")] = None,
    rules: Annotated[
        str | None,
        _option("vllm-0.35, vllm-0.20 or vllm-0.11. By default the log's, or the latest."),
    ] = None,
    tokenizer: Annotated[str | None, _option("A Hugging Face name or folder, or words.")] = None,
    chat_template: Annotated[str | None, _option("A path, or the template's text.")] = None,
    replicas: Annotated[int, _option("How many servers share the traffic.")] = 1,
    routing: Annotated[str, _option("round_robin, conversation or adapter.")] = "round_robin",
    adapter: Annotated[
        list[str] | None, _option("An adapter loaded at start. Repeatable.", metavar="NAME=PATH")
    ] = None,
    base_model: Annotated[str | None, _option("The model that is not an adapter.")] = None,
    skip_bad_lines: Annotated[
        bool | None,
        typer.Option(
            "--skip-bad-lines/--strict",
            help="Go on even if most lines are bad, or stop at the first.",
            show_default=False,
        ),
    ] = None,
    what_if: Annotated[
        bool, typer.Option("--what-if", help="Also replay with each suggested fix.")
    ] = False,
    plan: Annotated[bool, typer.Option("--plan", help="Also stack the fixes, best first.")] = False,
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
    field: Annotated[
        list[str] | None, _option("Where rows hold a thing. Repeatable.", metavar="NAME=PATH")
    ] = None,
    order: Annotated[str, _option("Serve by time, or in the order of the file.")] = "time",
    server: Annotated[
        list[Path] | None,
        _server_option("Its start-up log or metrics page. Repeatable.", metavar="FILE"),
    ] = None,
    model: Annotated[
        str | None, _server_option("A Hugging Face name, folder or config.json, for the groups.")
    ] = None,
    groups: Annotated[str | None, _server_option("Such as full,sliding:128,recurrent.")] = None,
    retention_interval: Annotated[
        str | None,
        _server_option("Also keep a window or a state this often, or all.", metavar="TOKENS"),
    ] = None,
    max_num_seqs: Annotated[int | None, _server_option("The most requests at once.")] = None,
    max_num_batched_tokens: Annotated[
        int | None, _server_option("The most tokens in a step.")
    ] = None,
    max_loras: Annotated[int | None, _server_option("The most adapters at once.")] = None,
    step_seconds: Annotated[float | None, _server_option("A step's modelled time.")] = None,
    token_seconds: Annotated[float | None, _server_option("What each token adds to it.")] = None,
    as_json: output.AsJson = False,
    html: output.Html = None,
    redact: output.Redact = False,
    save: output.Save = None,
    fail_on: output.FailOn = None,
) -> None:
    """Replay requests through vLLM's prefix cache, and say why each token missed."""
    from whymiss.prefix.configured import options
    from whymiss.prefix.results import replaying

    inputs = [*logs, *(server or ())]
    if sum(str(path) == "-" for path in inputs) > 1:
        raise WhymissError("Only one file can be standard input.")
    destination = output.Destination(as_json, html, redact, save, fail_on, inputs)
    if fixed_log:
        output.check_outputs([fixed_log, html, save], inputs)
    result = replaying.replay(
        logs[0] if len(logs) == 1 else logs,
        block_size,
        num_blocks,
        rules,
        tokenizer,
        chat_template,
        replicas,
        routing,
        adapters=_by_name("--adapter", adapter),
        base_model=base_model,
        skip_bad_lines=skip_bad_lines,
        fields=_by_name("--field", field),
        order=order,
        server=options.as_server(
            server or (),
            retention_interval,
            model=model,
            groups=groups,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            max_loras=max_loras,
            step_seconds=step_seconds,
            token_seconds=token_seconds,
        ),
        progress=sys.stderr.isatty(),
    )
    if what_if:
        result._include("what_if", result.what_if())
    if plan or fixed_log:
        result._include("plan", result.plan())
    if fixed_log:
        result.edited(result.plan()).save(fixed_log, as_log=True)
    destination.deliver(result, shown=None if explain is None else result.explain(explain))
    rate = result.hit_rate if result.observed_hit_rate is None else result._observation.bounds[0]
    if min_hit_rate is not None and rate < min_hit_rate:
        typer.echo(
            f"whymiss: failing on a hit rate of {rate:.1%}, under {min_hit_rate:.1%}", err=True
        )
        raise typer.Exit(output.FOUND)


def _by_name(flag: str, options: list[str] | None) -> dict[str, str] | None:
    pairs = {}
    for option in options or ():
        name, _, path = option.partition("=")
        if not (name and path):
            raise WhymissError(f"{flag} takes NAME=PATH, not {option!r}.")
        pairs[name] = path
    return pairs or None
