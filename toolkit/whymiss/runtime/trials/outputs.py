"""Whether two runs of the work returned the same values."""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping, Set
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch

from whymiss.runtime import rounding

Leaves = list[tuple[str, Any]]
"""Each value that can be compared, with the path to it."""


def leaves(returned: object) -> Leaves:
    """The values inside what was returned. It is empty if there is none but None."""
    found = list(_leaves(returned, "", ()))
    return found if any(leaf is not None for _, leaf in found) else []


def agree(expected: Leaves, actual: Leaves) -> bool:
    if [path for path, _ in expected] != [path for path, _ in actual]:
        return False
    return all(_alike(one, two) for (_, one), (_, two) in zip(expected, actual, strict=True))


def _leaves(value: Any, path: str, holders: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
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
    elif id(value) not in holders:
        for key, part in _parts(value):
            yield from _leaves(part, f"{path}/{key}", (*holders, id(value)))


def _parts(value: Any) -> Any:
    """The named parts of a container. An object that shows none cannot be compared."""
    if isinstance(value, torch.Tensor):
        return enumerate(value.unbind())
    if isinstance(value, torch.nn.Module):
        return value.state_dict().items()
    if type(value).__name__ in ("DataFrame", "Series"):  # By name, to spare a worker the import.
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


def _alike(expected: Any, actual: Any) -> bool:
    if isinstance(expected, float | complex) and isinstance(actual, float | complex):
        expected, actual = (torch.from_numpy(np.array(number)) for number in (expected, actual))
    if not (isinstance(expected, torch.Tensor) and isinstance(actual, torch.Tensor)):
        return type(expected) is type(actual) and bool(expected == actual)
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    if not (expected.numel() and (expected.is_floating_point() or expected.is_complex())):
        return torch.equal(expected, actual)
    share = rounding.of_type(expected.dtype)
    wide = torch.complex128 if expected.is_complex() else torch.float64
    expected, actual = expected.to(wide), actual.to(wide)
    largest = float(expected.abs().nan_to_num(0, 0, 0).max())
    return torch.allclose(actual, expected, rtol=0, atol=share * largest, equal_nan=True)
