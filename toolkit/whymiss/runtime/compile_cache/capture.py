"""A CUDA graph for one size."""

from collections.abc import Callable
from typing import Any

import torch

from whymiss.runtime.internals.inputs import Inputs, named_leaves


class Captured:
    """A CUDA graph. It replays fixed addresses, so inputs are copied in and outputs out."""

    def __init__(
        self,
        run: Callable[[Inputs], Any],
        example: Inputs,
        module: torch.nn.Module,
        pool: Any,
    ) -> None:
        """Graphs may share a memory `pool`, because no output is left in it."""
        self._module, self._device = module, example.tensors()[0].device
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
            torch.cuda.current_stream().wait_stream(stream)
            self._graph = torch.cuda.CUDAGraph()
            # Left to itself, torch captures on one stream for all devices.
            with torch.cuda.graph(self._graph, pool=pool, stream=stream):
                self._output = Inputs((run(self._inputs),), {})
        self._mutates = [
            tensor._version != version
            for tensor, version in zip(self._inputs.tensors(), versions, strict=True)
        ]
        self._addresses = _addresses(module)

    def fits(self, inputs: Inputs) -> bool:
        """Whether the inputs are like the example, and the weights are still where they were."""
        alike = _signature(inputs) == _signature(self._inputs)
        return alike and _addresses(self._module) == self._addresses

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


def _addresses(module: torch.nn.Module) -> list[int]:
    """Of its parameters, buffers and other tensors, which `vars` holds alone or in containers."""
    held = Inputs(tuple(map(vars, module.modules())), {})
    return [tensor.data_ptr() for tensor in held.tensors()]


def _signature(inputs: Inputs) -> dict[str, object]:
    return {
        path: (leaf.shape, leaf.dtype, leaf.device) if isinstance(leaf, torch.Tensor) else leaf
        for path, leaf in named_leaves(tuple(inputs)).items()
    }
