"""The variants that the command line and the workbench offer by name. It needs no torch."""

from typing import Any

from whymiss.compiles.sweeps.measurements import DEFAULT_VARIANT
from whymiss.errors import WhymissError
from whymiss.runtime.sweep.messages import Variant


def block_by_block(model: Any) -> None:
    """Compile each layer of the model's outermost lists of repeated layers."""
    if not (blocks := _repeated_layers(model) if hasattr(model, "children") else []):
        raise WhymissError("the model has no ModuleList or Sequential with a repeated layer")
    for block in blocks:
        block.compile()


def _repeated_layers(module: Any) -> list[Any]:
    from torch import nn

    children = list(module.children())
    kinds = [type(child) for child in children]
    is_a_list = isinstance(module, nn.ModuleList | nn.Sequential)
    repeated = [
        child
        for child in children
        if is_a_list and kinds.count(type(child)) > 1 and not isinstance(child, nn.ModuleList)
    ]
    return repeated or [block for child in children for block in _repeated_layers(child)]


PRESETS: dict[str, tuple[Variant, str]] = {
    DEFAULT_VARIANT: ({}, "torch.compile(model)"),
    "blocks": (block_by_block, "Compile each repeated layer, so that one graph serves them all"),
    "reduce-overhead": ({"mode": "reduce-overhead"}, "CUDA graphs, on a GPU"),
    "max-autotune": ({"mode": "max-autotune"}, "Time several kernels for each product"),
}
