"""The variants that the command line and the workbench offer by name. It needs no torch."""

from collections import Counter
from typing import Any

from whymiss.compiles.sweeps.measurements import DEFAULT_VARIANT
from whymiss.errors import WhymissError
from whymiss.runtime.sweep.messages import Variant


def block_by_block(model: Any) -> None:
    """Compile each layer of the model's outermost lists of repeated layers."""
    import torch

    places = _repeated_layers(model) if isinstance(model, torch.nn.Module) else []
    if not places:
        raise WhymissError("the model has no ModuleList or Sequential with a repeated layer")
    for layers, name in places:
        # `Module.compile` would leave torch's own layers, such as TransformerEncoderLayer, eager.
        layers.add_module(name, torch.compile(layers.get_submodule(name)))


def _repeated_layers(module: Any) -> list[tuple[Any, str]]:
    """Each one's list, and its name there."""
    from torch import nn

    kinds = {name: type(child) for name, child in module.named_children()}
    counts = Counter(kinds.values())
    if isinstance(module, nn.ModuleList | nn.Sequential):
        repeated = [
            name for name, kind in kinds.items() if counts[kind] > 1 and kind is not nn.ModuleList
        ]
        if repeated:
            return [(module, name) for name in repeated]
    return [place for child in module.children() for place in _repeated_layers(child)]


PRESETS: dict[str, tuple[Variant, str]] = {
    DEFAULT_VARIANT: ({}, "torch.compile(model)"),
    "blocks": (block_by_block, "Compile each repeated layer, so that one graph serves them all"),
    "reduce-overhead": ({"mode": "reduce-overhead"}, "CUDA graphs, on a GPU"),
    "max-autotune": ({"mode": "max-autotune"}, "Time several kernels for each product"),
}
