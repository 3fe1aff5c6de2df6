"""Comparing a compiled model's output with the uncompiled model's."""

from typing import Any

import torch

from whymiss.quotes import Quote
from whymiss.runtime import rounding
from whymiss.runtime.internals.inputs import Inputs, Model, named_leaves
from whymiss.runtime.workers.processes import reason


def symptom(compiled: Model, model: Model, inputs: Inputs) -> str | None:
    """How `compiled` goes wrong on these inputs, as the end of a sentence. None if it does not."""
    expected = named_leaves(inputs.mapped(torch.clone).fed_to(model))
    try:
        actual = named_leaves(inputs.mapped(torch.clone).fed_to(compiled))
    except Exception as error:
        return "raised " + Quote(reason(error), type(error).__name__)
    if _layout(actual) != _layout(expected):
        return "returned other shapes or types than the uncompiled model"
    if (gap := _excess(expected, actual, 0)) is not None:
        # Watching each operator is slow, so it waits until there is something to explain.
        coarsest = rounding.of_run(lambda: inputs.mapped(torch.clone).fed_to(model))
        gap = _excess(expected, actual, coarsest)
    return None if gap is None else f"is off by {gap:.3g} from the uncompiled model"


def _excess(expected: dict[str, Any], actual: dict[str, Any], least_share: float) -> float | None:
    """The largest difference in the first output that rounding does not explain."""
    for path, wanted in expected.items():
        if isinstance(wanted, torch.Tensor) and wanted.numel():
            share = max(least_share, rounding.of_type(wanted.dtype)) * wanted.is_floating_point()
            found, wanted = actual[path].double(), wanted.double()
            tolerance = share * float(wanted.nan_to_num(0, 0, 0).abs().max())
            if not (alike := torch.isclose(found, wanted, 0, tolerance, equal_nan=True)).all():
                return float((found - wanted).abs()[~alike].max())
    return None


def _layout(output: dict[str, object]) -> dict[str, object]:
    def described(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor):
            return leaf.shape, leaf.dtype
        return leaf if isinstance(leaf, int | str) else type(leaf)

    return {path: described(leaf) for path, leaf in output.items()}
