"""Comparing a compiled model's output with the uncompiled model's."""

import torch

from whymiss.quotes import Quote
from whymiss.runtime.internals.inputs import Inputs, Model, named_leaves
from whymiss.runtime.workers.processes import reason

# Fused kernels round differently. As a share of the largest value, by bits in the type.
_TOLERANCES = {8: 0.25, 16: 0.03}
_USUAL_TOLERANCE = 1e-4


def symptom(compiled: Model, model: Model, inputs: Inputs) -> str | None:
    """How `compiled` goes wrong on these inputs, as the end of a sentence. None if it does not."""
    expected = named_leaves(inputs.mapped(torch.clone).fed_to(model))
    try:
        actual = named_leaves(inputs.mapped(torch.clone).fed_to(compiled))
    except Exception as error:
        return "raised " + Quote(reason(error), type(error).__name__)
    if _layout(actual) != _layout(expected):
        return "returned other shapes or types than the uncompiled model"
    for path, wanted in expected.items():
        if isinstance(wanted, torch.Tensor) and wanted.numel():
            gap = (actual[path].double() - wanted.double()).abs()
            alike = torch.isclose(
                actual[path].double(), wanted.double(), 0, _tolerance(wanted), equal_nan=True
            )
            if not alike.all():
                return f"is off by {gap[~alike].max():.3g} from the uncompiled model"
    return None


def _tolerance(wanted: torch.Tensor) -> float:
    if not wanted.is_floating_point():
        return 0
    share = _TOLERANCES.get(torch.finfo(wanted.dtype).bits, _USUAL_TOLERANCE)
    return share * float(wanted.double().nan_to_num(0, 0, 0).abs().max())


def _layout(output: dict[str, object]) -> dict[str, object]:
    def described(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor):
            return leaf.shape, leaf.dtype
        return leaf if isinstance(leaf, int | str) else type(leaf)

    return {path: described(leaf) for path, leaf in output.items()}
