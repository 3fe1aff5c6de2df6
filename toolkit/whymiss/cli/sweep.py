"""`whymiss sweep`."""

import os
import pkgutil
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from whymiss.cli import output
from whymiss.errors import WhymissError


def sweep(
    model: Annotated[
        str,
        typer.Argument(
            help="tiny, a Hugging Face name or folder, or MODULE:NAME of a module or function."
        ),
    ] = "tiny",
    shapes: Annotated[str, typer.Option(help="Such as 1x8,1x32.")] = "1x8,1x32",
    states: Annotated[
        str, typer.Option(help="Any of cold, portable, disk, aot and memory, or all.")
    ] = "cold,disk,memory",
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    dynamic: Annotated[bool, typer.Option("--dynamic", help="Let shapes share a graph.")] = False,
    inputs: Annotated[
        str | None, typer.Option(help="MODULE:NAME of a function from a shape to arguments.")
    ] = None,
    save: output.Save = None,
    as_json: output.AsJson = False,
    html: output.Html = None,
    redact: output.Redact = False,
    fail_on: output.FailOn = None,
) -> None:
    """Time the first call at each shape, from each state of torch.compile's caches."""
    from whymiss.compiles.sweeps.measurements import STATES, parse_shapes
    from whymiss.runtime.sweep import sweep as measure

    destination = output.Destination(as_json, html, redact, save, fail_on)
    result = measure(
        _imported(model) if ":" in model and not Path(model).exists() else model,
        parse_shapes(shapes),
        list(STATES) if states == "all" else states.replace(",", " ").split(),
        device,
        inputs=_imported(inputs) if inputs else None,
        dynamic=dynamic,
    )
    destination.deliver(result)
    if any(item.gap and item.gap.kind == "cancelled" for item in result._data.items):
        raise typer.Exit(output.INTERRUPTED)


def _imported(name: str) -> Any:
    sys.path.insert(0, os.curdir)
    try:
        return pkgutil.resolve_name(name.replace(".py:", ":").replace("/", "."))
    except (ImportError, AttributeError, ValueError) as error:
        raise WhymissError(f"{name} cannot be imported as MODULE:NAME: {error}.") from None
