"""Define `whymiss sweep`, which times a model's first call from each cache state."""

import os
import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from whymiss.cli import output
from whymiss.errors import WhymissError, check_choice
from whymiss.results import analysis_of


def sweep(
    model: Annotated[
        str,
        typer.Argument(
            help="tiny, a Hugging Face name or folder, or MODULE:NAME of a module or function."
        ),
    ] = "tiny",
    shapes: Annotated[str, typer.Option(help="Such as 1x8,1x32.")] = "1x8,1x32",
    states: Annotated[
        str, typer.Option(help="Any of cold, portable, disk, aot, memory and eager, or all.")
    ] = "cold,disk,memory",
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    dynamic: Annotated[bool, typer.Option("--dynamic", help="Let shapes share a graph.")] = False,
    inputs: Annotated[
        str | None, typer.Option(help="MODULE:NAME of a function from a shape to arguments.")
    ] = None,
    variants: Annotated[
        str | None,
        typer.Option(
            help="Any of default, blocks, reduce-overhead and max-autotune, or MODULE:NAME of a "
            "dict of variants or of a function that compiles the model."
        ),
    ] = None,
    backward: Annotated[bool, typer.Option("--backward", help="Time a training step.")] = False,
    save: output.Save = None,
    as_json: output.AsJson = False,
    html: output.Html = None,
    redact: output.Redact = False,
    fail_on: output.FailOn = None,
) -> None:
    """Time the first call at each shape, from each state of torch.compile's caches."""
    from whymiss.compiles.sweeps.measurements import STATES, parse_shapes
    from whymiss.runtime import termination
    from whymiss.runtime.sweep import sweep as measure

    destination = output.Destination(as_json, html, redact, save, fail_on)
    with termination.raising(KeyboardInterrupt()):
        result = measure(
            _imported(model) if ":" in model and not Path(model).exists() else model,
            parse_shapes(shapes),
            list(STATES) if states == "all" else states.replace(",", " ").split(),
            device,
            inputs=_imported(inputs) if inputs else None,
            dynamic=dynamic,
            variants=_variants(variants) if variants else None,
            backward=backward,
        )
    destination.deliver(result)
    gaps = [item.gap.kind if item.gap else None for item in analysis_of(result).data.items]
    if "cancelled" in gaps:
        raise typer.Exit(output.INTERRUPTED)
    if "crashed" in gaps or all(bar.seconds is None for bar in analysis_of(result).bars()):
        typer.echo(
            f"whymiss: {'a worker crashed' if 'crashed' in gaps else 'nothing was measured'}",
            err=True,
        )
        raise typer.Exit(output.FOUND)


def _variants(text: str) -> dict[str, Any]:
    from whymiss.runtime.sweep.request import PRESETS

    variants: dict[str, Any] = {}
    for name in text.replace(",", " ").split():
        if ":" not in name:
            check_choice("A variant", name, PRESETS)
            variants[name] = PRESETS[name][0]
        elif isinstance(found := _imported(name), Mapping):
            variants |= found
        else:
            variants[name.rpartition(":")[2]] = found
    return variants


def _imported(name: str) -> Any:
    sys.path.insert(0, os.curdir)
    try:
        return pkgutil.resolve_name(name.replace(".py:", ":").replace("/", "."))
    except (ImportError, AttributeError, ValueError) as error:
        raise WhymissError(f"{name} cannot be imported as MODULE:NAME: {error}.") from None
