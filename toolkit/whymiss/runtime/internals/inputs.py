"""Hold a model's arguments, and mark their dynamic dimensions."""

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self

import torch
import torch._dynamo
from torch.utils import _pytree as pytree

Model = Callable[..., Any]
Dims = Sequence[Sequence[int]]
"""Some dimensions of each tensor, in the order of `Inputs.tensors`."""


class Inputs(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @classmethod
    def from_example(cls, given: object) -> Self:
        """Read a tuple or list as arguments, a mapping as keywords, and all else as one."""
        if isinstance(given, Mapping):
            return cls((), dict(given))
        return cls(tuple(given) if isinstance(given, tuple | list) else (given,), {})

    def pass_to(self, model: Model) -> Any:
        return model(*self.args, **self.kwargs)

    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in leaves(tuple(self)) if isinstance(leaf, torch.Tensor)]

    def mapped(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """Apply `change` to each tensor. A tensor that is passed twice stays one object."""
        changed: dict[int, torch.Tensor] = {}
        args, kwargs = pytree.tree_map_only(
            torch.Tensor, lambda tensor: changed.setdefault(id(tensor), change(tensor)), tuple(self)
        )
        return type(self)(args, kwargs)

    def with_copied_state(self) -> Self:
        """Keep the tensors, and copy the objects that a call may change, such as a KV cache."""
        args, kwargs = pytree.tree_map(_own_copy, tuple(self))
        return type(self)(args, kwargs)

    def marked(self, dynamic: Dims) -> Self:
        """Return aliases marked dynamic.

        The originals stay unmarked, as a loaded artifact requires.
        """
        remaining = iter(dynamic)

        def mark(tensor: torch.Tensor) -> torch.Tensor:
            if not (dims := next(remaining, ())):
                return tensor
            alias = tensor.detach().requires_grad_(tensor.requires_grad)
            torch._dynamo.maybe_mark_dynamic(alias, list(dims))
            return alias

        return self.mapped(mark)


def _own_copy(leaf: Any) -> Any:
    is_data = hasattr(leaf, "__dict__") and not (callable(leaf) or isinstance(leaf, torch.Tensor))
    with suppress(Exception):  # Anything may refuse to be copied.
        return copy.deepcopy(leaf) if is_data else leaf
    return leaf


def varying_dims(samples: Sequence[Inputs]) -> Dims:
    """Return the dimensions whose size is not the same in every sample."""
    shapes = ([tensor.shape for tensor in sample.tensors()] for sample in samples)
    return [
        [dim for dim, sizes in enumerate(zip(*alike, strict=False)) if len(set(sizes)) > 1]
        for alike in zip(*shapes, strict=False)
    ]


def leaves(nested: object) -> list[Any]:
    found: list[Any] = pytree.tree_leaves(nested)
    return found


def named_leaves(nested: object) -> dict[str, Any]:
    """Return each leaf by its path, such as `[0]['logits']`."""
    found, _ = pytree.tree_flatten_with_path(nested)
    return {pytree.keystr(path): leaf for path, leaf in found}
