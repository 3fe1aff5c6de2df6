"""The `whymiss` command. Each subcommand imports what it needs when it runs, so help is quick."""

import sys

import typer

from whymiss.cli.lab import lab
from whymiss.cli.output import BAD_INPUT
from whymiss.errors import WhymissError

app = typer.Typer(
    help="Why did the cache miss? For torch.compile's caches and vLLM-style prefix caching.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(lab)


@app.callback()
def _options() -> None:
    pass


def main() -> None:
    try:
        app(prog_name="whymiss")
    except WhymissError as error:
        typer.echo(f"whymiss: {error}", err=True)
        sys.exit(BAD_INPUT)
