"""Make example inputs of any size, and find the size of a call."""

from collections.abc import Iterable
from itertools import islice
from numbers import Integral
from typing import Any

import torch

from whymiss.errors import WhymissError
from whymiss.runtime.internals.inputs import Dims, Inputs, varying_dims

MAX_SIZES = 1024
_USUAL_SIZE = 8


class SizedInputs:
    """Makes inputs of any size from an example, or from a function of the size.

    With a function, the dimensions that follow the size are dynamic. With an example, the first
    dimension is, as in vLLM.
    """

    def __init__(self, inputs: object, largest: int) -> None:
        self._make = inputs if callable(inputs) else None
        if self._make is None:
            self.example = Inputs.from_example(inputs)
            tensors = self.example.tensors()
            first = next((len(tensor) for tensor in tensors if tensor.ndim), None)
            self.dims: Dims = [[0] if tensor.shape[:1] == (first,) else [] for tensor in tensors]
        else:
            size = largest if largest > 2 else _USUAL_SIZE
            self.example = self.at(size)
            self.dims = varying_dims([self.example, self.at(size - 1)])
        if not self.example.tensors():
            raise WhymissError("inputs must hold a tensor, or be a function of the size that does.")
        self.device = str(self.example.tensors()[0].device)

    def at(self, size: int) -> Inputs:
        if self._make is not None:
            return Inputs.from_example(self._make(size))
        dims = iter(self.dims)

        def resized(tensor: torch.Tensor) -> torch.Tensor:
            return tensor[torch.arange(size) % len(tensor)] if next(dims) else tensor

        return self.example.mapped(resized)

    def size_of(self, inputs: Inputs) -> int | None:
        for tensor, dims in zip(inputs.tensors(), self.dims, strict=False):
            if dims and dims[0] < tensor.ndim:
                return tensor.shape[dims[0]]
        return None


def checked(name: str, sizes: Iterable[int]) -> list[int]:
    listed: list[Any] = (
        list(islice(sizes, MAX_SIZES + 1)) if isinstance(sizes, Iterable) else [None]
    )
    if len(listed) > MAX_SIZES:
        raise WhymissError(f"{name} has more than {MAX_SIZES:,} sizes, which is the limit.")
    if not all(isinstance(size, Integral) and int(size) > 0 for size in listed):
        raise WhymissError(f"{name} must be a list of positive whole numbers, not {sizes!r}.")
    return sorted(set(map(int, listed)))
