"""Check the arguments of `sweep`, and define the messages to and from its subprocess.

It does not import torch, so that a sweep's caller need not.
"""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from numbers import Integral
from typing import Any, NamedTuple

from whymiss.compiles.sweeps.measurements import DEFAULT_VARIANT, STATES, Shape, State
from whymiss.errors import WhymissError, check_choice
from whymiss.runtime.workers.pickling import Payload

Variant = Mapping[str, Any] | Callable[[Any], Any]
"""Keyword arguments for torch.compile, or a function that compiles the model its own way."""
MAX_SHAPES = 1000
MAX_VARIANTS = 50


class SweepRequest(NamedTuple):
    payload: Payload
    """The model or its name, the function that makes its inputs, and the variants by name."""
    states: list[State]
    """Those asked for, and those that they depend on."""
    device: str
    dynamic: bool
    backward: bool
    variants: list[str]
    has_variants: bool
    """Whether any is more than plain `torch.compile`."""
    may_use_inductor: bool
    matmul_precision: str | None
    """The caller's, if it changed that. TF32 can decide whether compiling pays off."""
    is_compiled: bool = False
    """Whether the model compiles itself, which only running it shows."""

    @property
    def compiles(self) -> bool:
        return "cold" in self.states


class Activity(NamedTuple):
    text: str


class SetupCost(NamedTuple):
    step: str
    seconds: float


class Machine(NamedTuple):
    facts: dict[str, str]


class Notice(NamedTuple):
    text: str


def checked_model(model: object, inputs: object) -> tuple[object, str]:
    if inputs is not None and not callable(inputs):
        raise WhymissError("inputs must be a function from a shape to the model's arguments.")
    if isinstance(model, str | os.PathLike):
        return os.path.expanduser(model), os.fspath(model)  # noqa: PTH111 (it may be a hub name)
    if isinstance(model, type) or not callable(model):
        raise WhymissError(
            "model must be 'tiny', a Hugging Face name or folder, a module or a function, "
            f"not {model!r:.80}."
        )
    from whymiss.runtime.internals import inductor

    inner = inductor.uncompiled(model)
    return model, getattr(inner, "__name__", type(inner).__name__)


def checked_shapes(shapes: object) -> list[Shape]:
    listed: list[Any] = list(islice(shapes, MAX_SHAPES + 1)) if isinstance(shapes, Iterable) else []
    if len(listed) > MAX_SHAPES:
        raise WhymissError(f"A sweep takes at most {MAX_SHAPES:,} shapes. Split it into several.")
    if not listed or not all(map(_is_shape, listed)):
        raise WhymissError(
            "shapes must be a list of tuples of positive whole numbers, such as "
            f"[(1, 8), (1, 32)], not {shapes!r:.80}."
        )
    return list(dict.fromkeys(tuple(map(int, shape)) for shape in listed))


def _is_shape(shape: object) -> bool:
    sizes = list(shape) if isinstance(shape, Sequence) else []
    return bool(sizes) and all(isinstance(size, Integral) and int(size) > 0 for size in sizes)


def checked_states(states: Iterable[str]) -> list[State]:
    many = isinstance(states, Iterable) and not isinstance(states, str)
    listed: list[Any] = list(states) if many else [states]
    for state in listed or [None]:
        check_choice("A state", state, STATES)
    return list(dict.fromkeys(listed))


def checked_variants(variants: object) -> dict[str, Variant]:
    if variants is None:
        return {DEFAULT_VARIANT: {}}
    if not (isinstance(variants, Mapping) and variants):
        raise WhymissError(
            "variants must map names to torch.compile's options or to functions, such as "
            f"{{'plain': {{}}, 'tuned': {{'mode': 'max-autotune'}}}}, not {variants!r:.80}."
        )
    if len(variants) > MAX_VARIANTS:
        raise WhymissError(f"A sweep takes at most {MAX_VARIANTS} variants.")
    for name, variant in variants.items():
        if not (isinstance(name, str) and name):
            raise WhymissError(f"A variant's name must be text, not {name!r:.80}.")
        if not (variant is None or isinstance(variant, Mapping) or callable(variant)):
            raise WhymissError(
                f"The variant {name!r} must be a dict of torch.compile's options, such as "
                f"{{'mode': 'max-autotune'}}, or a function of the model, not {variant!r:.80}."
            )
    return {name: {} if variant is None else variant for name, variant in variants.items()}


def with_prerequisites(states: Sequence[State]) -> list[State]:
    """Add the states that these need: cold fills every cache, and eager needs memory."""
    if list(states) == ["eager"]:
        return ["eager"]
    later: list[State] = ["memory"] if "eager" in states else []
    return list(dict.fromkeys(["cold", *states, *later]))


def block_by_block(model: Any) -> None:
    """Compile each layer of the model's outermost lists of repeated layers."""
    import torch

    places = _repeated_layers(model) if isinstance(model, torch.nn.Module) else []
    if not places:
        raise WhymissError("the model has no ModuleList or Sequential with a repeated layer")
    for layers, name in places:
        # `Module.compile` would leave torch's own layers, such as TransformerEncoderLayer, eager.
        layers.add_module(name, torch.compile(layers.get_submodule(name)))


def _repeated_layers(module: Any) -> list[tuple[Any, str]]:
    """Return each repeated layer as its container and its name there."""
    from torch import nn

    kinds = {name: type(child) for name, child in module.named_children()}
    counts = Counter(kinds.values())
    if isinstance(module, nn.ModuleList | nn.Sequential):
        repeated = [
            name for name, kind in kinds.items() if counts[kind] > 1 and kind is not nn.ModuleList
        ]
        if repeated:
            return [(module, name) for name in repeated]
    return [place for child in module.children() for place in _repeated_layers(child)]


PRESETS: dict[str, tuple[Variant, str]] = {
    DEFAULT_VARIANT: ({}, "torch.compile(model)"),
    "blocks": (block_by_block, "Compile each repeated layer, so that one graph serves them all"),
    "reduce-overhead": ({"mode": "reduce-overhead"}, "CUDA graphs, on a GPU"),
    "max-autotune": ({"mode": "max-autotune"}, "Time several kernels for each product"),
}
