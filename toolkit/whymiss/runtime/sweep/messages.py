"""Define the messages between a sweep's caller and its subprocess. It needs no torch."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from whymiss.compiles.sweeps.measurements import State
from whymiss.runtime.workers.pickling import Payload

Variant = Mapping[str, Any] | Callable[[Any], Any]
"""Keyword arguments for torch.compile, or a function that compiles the model its own way."""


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
