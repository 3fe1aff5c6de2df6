"""Check whether two runs returned the same values, allowing for rounding."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping, Set
from enum import Enum
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from whymiss.runtime import rounding
from whymiss.runtime.internals.inputs import Inputs, Model, named_leaves
from whymiss.runtime.workers.processes import reason
from whymiss.sensitive import Sensitive

Leaves = list[tuple[str, Any]]
"""Each value that can be compared, with the path to it."""


def leaves(returned: object) -> Leaves:
    """Flatten a returned value for `agree`. The list is empty if it holds nothing but None."""
    found = list(_leaves(returned, "", ()))
    return found if any(leaf is not None for _, leaf in found) else []


def agree(expected: Leaves, actual: Leaves) -> bool:
    if [path for path, _ in expected] != [path for path, _ in actual]:
        return False
    return all(_are_equal(one, two) for (_, one), (_, two) in zip(expected, actual, strict=True))


def _leaves(value: Any, path: str, ancestors: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, np.ndarray | np.generic):
        is_numeric = value.dtype.kind in "biufc"
        value = torch.from_numpy(np.array(value)) if is_numeric else value.tolist()
    if isinstance(value, torch.Tensor) and not value.is_nested:
        if not value.is_meta:
            yield path, value.detach().to_dense().cpu()
    elif isinstance(value, Enum):
        yield path, value.name
    elif isinstance(value, int | float | complex | str | bytes | None):
        yield path, value
    elif id(value) not in ancestors:
        for key, part in _children(value):
            yield from _leaves(part, f"{path}/{key}", (*ancestors, id(value)))


def _children(value: Any) -> Any:
    """Return a container's named parts. An object with none cannot be compared."""
    if isinstance(value, torch.Tensor):
        return enumerate(value.unbind())
    if isinstance(value, torch.nn.Module):
        return value.state_dict().items()
    if type(value).__name__ in ("DataFrame", "Series"):  # By name, to avoid importing pandas.
        return value.to_dict().items()
    if isinstance(value, Mapping):
        # Any other key may print as an address, which differs from run to run.
        return (
            (key if isinstance(key, str | int) else at, item)
            for at, (key, item) in enumerate(value.items())
        )
    if isinstance(value, list | tuple | deque):
        return enumerate(value)
    if isinstance(value, Set):
        return enumerate(sorted(value, key=repr))
    if isinstance(value, ModuleType) or callable(value):
        return ()
    if dataclasses.is_dataclass(value):
        return ((field.name, getattr(value, field.name)) for field in dataclasses.fields(value))
    return getattr(value, "__dict__", {}).items()


def _are_equal(expected: Any, actual: Any) -> bool:
    if isinstance(expected, float | complex) and isinstance(actual, float | complex):
        expected, actual = (torch.from_numpy(np.array(number)) for number in (expected, actual))
    if not (isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor)):
        return type(expected) is type(actual) and bool(expected == actual)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    return _largest_error(expected, actual) is None


def _largest_error(
    expected: torch.Tensor, actual: torch.Tensor, least_tolerance: float = 0
) -> float | None:
    """Return the largest difference that rounding does not explain, or None if there is none."""
    if not expected.numel():
        return None
    wide = torch.complex128 if expected.is_complex() else torch.float64
    wanted, found = expected.to(wide), actual.to(wide)
    if expected.is_floating_point() or expected.is_complex():
        share = max(least_tolerance, rounding.dtype_tolerance(expected.dtype))
        tolerance = share * float(wanted.abs().nan_to_num(0, 0, 0).max())
        is_close = torch.isclose(found, wanted, 0, tolerance, equal_nan=True)
    else:
        is_close = actual == expected
    return None if is_close.all() else float((found - wanted).abs()[~is_close].max())


class Mismatch(NamedTuple):
    """Says how a compiled model differs from the uncompiled one, in words that end a sentence."""

    description: str
    raised: bool = False


def find_mismatch(compiled: Model, model: Model, inputs: Inputs) -> Mismatch | None:
    """Run both models on the inputs. Return None if they agree."""
    expected = named_leaves(inputs.mapped(torch.clone).pass_to(model))
    try:
        actual = named_leaves(inputs.mapped(torch.clone).pass_to(compiled))
    except Exception as error:
        return Mismatch("raised " + Sensitive(reason(error), type(error).__name__), raised=True)
    if _layout(actual) != _layout(expected):
        return Mismatch("returned other shapes or types than the uncompiled model")
    if (difference := _first_error(expected, actual, 0)) is not None:
        # Watching each operator is slow, so it waits until there is something to explain.
        coarsest = rounding.run_tolerance(lambda: inputs.mapped(torch.clone).pass_to(model))
        difference = _first_error(expected, actual, coarsest)
    if difference is None:
        return None
    return Mismatch(f"is off by {difference:.3g} from the uncompiled model")


def _first_error(
    expected: dict[str, Any], actual: dict[str, Any], least_tolerance: float
) -> float | None:
    """Return the error of the first output that differs by more than rounding, if any."""
    for path, wanted in expected.items():
        is_tensor = isinstance(wanted, torch.Tensor)
        if (
            is_tensor
            and (error := _largest_error(wanted, actual[path], least_tolerance)) is not None
        ):
            return error
    return None


def _layout(output: dict[str, object]) -> dict[str, object]:
    def described(leaf: object) -> object:
        if isinstance(leaf, torch.Tensor):
            return leaf.shape, leaf.dtype
        return leaf if isinstance(leaf, int | str) else type(leaf)

    return {path: described(leaf) for path, leaf in output.items()}
