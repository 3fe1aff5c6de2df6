"""Capture and replay a CUDA graph for one input size."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from whymiss.errors import WhymissError
from whymiss.runtime.internals.inputs import Inputs, leaves, named_leaves


class CudaGraph:
    """Replays a capture. Its addresses are fixed, so inputs are copied in and outputs out."""

    def __init__(
        self,
        run: Callable[[Inputs], Any],
        example: Inputs,
        module: torch.nn.Module,
        pool: Any,
    ) -> None:
        """Capture `run`. Graphs may share a memory `pool`, since no output stays in it."""
        self._device = example.tensors()[0].device
        self._slots = list(_slots(module))
        held = [holder[key] for holder, key, _ in self._slots]
        if any(one.device != self._device for one in Inputs((example, held), {}).tensors()):
            raise WhymissError("a tensor is on another device, and a graph would fix its value")
        # An inference tensor would not count its changes.
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = example.mapped(torch.clone)
        versions = [tensor._version for tensor in self._inputs.tensors()]
        with torch.cuda.device(self._device):
            # Autotuning and allocation cannot be captured, so they happen first.
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                run(self._inputs)
                # A wait for the GPU ruins a capture and much else, so look for one beforehand.
                with _forbid_sync():
                    run(self._inputs)
            torch.cuda.current_stream().wait_stream(stream)
            self._graph = torch.cuda.CUDAGraph()
            # Left to itself, torch captures on one stream for all devices. After a failure it
            # would also stay on that stream, but for the outer block.
            with torch.cuda.stream(stream), torch.cuda.graph(self._graph, pool=pool, stream=stream):
                self._output = Inputs((run(self._inputs),), {})
        self._mutates = [
            tensor._version != version
            for tensor, version in zip(self._inputs.tensors(), versions, strict=True)
        ]

    def fits(self, inputs: Inputs) -> bool:
        """Return whether the inputs match the example, and the weights have not moved."""
        alike = _signature(inputs) == _signature(self._inputs)
        try:
            return alike and all(_identity(held[key]) == was for held, key, was in self._slots)
        except LookupError:
            return False

    def __call__(self, inputs: Inputs) -> Any:
        pairs = list(zip(self._inputs.tensors(), inputs.tensors(), strict=True))
        for fixed, given in pairs:
            fixed.copy_(given)
        with torch.cuda.device(self._device):
            self._graph.replay()
        for (fixed, given), mutates in zip(pairs, self._mutates, strict=True):
            if mutates:
                given.copy_(fixed)
        return self._output.mapped(torch.clone).args[0]


@contextmanager
def _forbid_sync() -> Iterator[None]:
    """Make whatever waits for the GPU raise, as `.item()` and `nonzero` do."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch calls this switch a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


def _slots(module: torch.nn.Module) -> Iterator[tuple[Any, Any, int]]:
    """Yield each container and key that holds a tensor or a submodule, with its identity."""
    holders: list[Any] = [vars(one) for one in module.modules()]
    seen = set(map(id, holders))
    for holder in holders:
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(value, torch.Tensor | torch.nn.Module):
                yield holder, key, _identity(value)
            elif isinstance(value, dict | list | tuple) and id(value) not in seen:
                if any(isinstance(one, torch.Tensor) for one in leaves(value)):
                    yield holder, key, _identity(value)
                seen.add(id(value))
                holders.append(value)


def _identity(value: object) -> int:
    return value.data_ptr() if isinstance(value, torch.Tensor) else id(value)


def _signature(inputs: Inputs) -> dict[str, object]:
    return {
        path: (leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, torch.Tensor) else leaf
        for path, leaf in named_leaves(tuple(inputs)).items()
    }
