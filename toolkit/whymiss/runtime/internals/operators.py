"""Observe the operators that uncompiled code runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from whymiss.runtime.internals.inputs import leaves


class OutputWatch(TorchDispatchMode):
    """Calls `see` with the name of each operator and each tensor that it returns."""

    def __init__(self, see: Callable[[str, torch.Tensor], object]) -> None:
        super().__init__()
        self._see = see

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        output = func(*args, **(kwargs or {}))
        for leaf in leaves(output):
            if isinstance(leaf, torch.Tensor):
                self._see(str(func), leaf)
        return output
