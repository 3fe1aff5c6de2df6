"""whymiss replay"""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from whymiss.cli import output
from whymiss.errors import WhymissError


def _option(description: str, **settings: Any) -> Any:
    return typer.Option(help=description, **settings)


def replay(
    logs: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Request logs, in order.")],
    block_size: Annotated[int | None, _option("By default the file's, or the release's.")] = None,
    num_blocks: Annotated[int | None, _option("Counts the null block. Unbounded if unset.")] = None,
    rules: Annotated[str, _option("vllm-0.35, vllm-0.20 or vllm-0.11.")] = "vllm-0.35",
    tokenizer: Annotated[str | None, _option("A Hugging Face name or folder, or words.")] = None,
    chat_template: Annotated[str | None, _option("A path, or the template's text.")] = None,
    replicas: Annotated[int, _option("How many servers share the traffic.")] = 1,
    routing: Annotated[str, _option("round_robin, conversation or adapter.")] = "round_robin",
    adapter: Annotated[
        list[str] | None, _option("An adapter loaded at start. Repeatable.", metavar="NAME=PATH")
    ] = None,
    base_model: Annotated[str | None, _option("The model that is not an adapter.")] = None,
    skip_bad_lines: Annotated[
        bool, typer.Option("--skip-bad-lines", help="Count unreadable lines, and go on.")
    ] = False,
    what_if: Annotated[
        bool, typer.Option("--what-if", help="Also replay with each suggested fix.")
    ] = False,
    as_json: output.AsJson = False,
    html: output.Html = None,
    redact: output.Redact = False,
    save: output.Save = None,
    fail_on: output.FailOn = None,
) -> None:
    """Replay requests through vLLM's prefix cache, and say why each token missed."""
    from whymiss.prefix.results import replay as replaying

    destination = output.Destination(as_json, html, redact, save, fail_on, logs)
    result = replaying.replay(
        logs[0] if len(logs) == 1 else logs,
        block_size,
        num_blocks,
        rules,
        tokenizer,
        chat_template,
        replicas,
        routing,
        adapters=dict(map(_name_and_path, adapter)) if adapter else None,
        base_model=base_model,
        skip_bad_lines=skip_bad_lines,
        progress=sys.stderr.isatty(),
    )
    if what_if:
        result._include_what_if()
    destination.deliver(result)


def _name_and_path(option: str) -> tuple[str, str]:
    name, _, path = option.partition("=")
    if not (name and path):
        raise WhymissError(f"--adapter takes NAME=PATH, not {option!r}.")
    return name, path
