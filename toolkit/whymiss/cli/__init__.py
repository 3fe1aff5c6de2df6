"""Define the `whymiss` command. Subcommands import what they need late, so help is quick."""

import sys
import warnings

import typer

from whymiss.cli.explain import diff, explain, investigate
from whymiss.cli.lab import lab
from whymiss.cli.output import BAD_INPUT
from whymiss.cli.replay import replay
from whymiss.cli.run import run
from whymiss.cli.sweep import sweep
from whymiss.errors import DamagedInputWarning, WhymissError

_PASSES_OPTIONS_ON = {"allow_extra_args": True, "ignore_unknown_options": True}

app = typer.Typer(
    help="Why did the cache miss? For torch.compile's caches and vLLM-style prefix caching.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings=_PASSES_OPTIONS_ON)(lab)
app.command(context_settings=_PASSES_OPTIONS_ON)(run)
app.command()(investigate)
app.command()(explain)
app.command()(diff)
app.command()(replay)
app.command()(sweep)


def _flag_for(option: str) -> str:
    """Return the flag that sets one of the API's options, or its own name if none does."""
    commands = getattr(typer.main.get_command(app), "commands", {}).values()
    flags = (one.opts[0] for command in commands for one in command.params if one.name == option)
    return next((flag for flag in flags if flag.startswith("--")), option)


def main() -> None:
    # The same words are printed among the result's notes.
    warnings.simplefilter("ignore", DamagedInputWarning)
    try:
        app(prog_name="whymiss")
    except WhymissError as error:
        typer.echo(f"whymiss: {error.message(_flag_for)}", err=True)
        sys.exit(BAD_INPUT)
