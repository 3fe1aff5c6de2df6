"""Noting each call of a compiled function: its arguments, its time and how its guards fared."""

import inspect
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from whymiss import prose
from whymiss.runtime.internals import tracing

MAX_CALLS = 100_000
"""Past this, only calls that compile are kept, so that a long run's memory stays bounded."""

_PLAIN_TYPES = (bool, int, float, str, type(None))


@dataclass
class SeenCall:
    function: str
    positional_names: tuple[str, ...]
    shapes: dict[str, tuple[int, ...]]
    values: dict[str, str]
    start: float = 0
    seconds: float = 0
    guard_results: set[bool] = field(default_factory=set)
    """Whether each frame found a compile in memory. A frame that has none is not counted."""
    served_from: str | None = None
    compile_ids: list[str] = field(default_factory=list)
    raised: bool = False


class _OpenCall(threading.local):
    """The outermost compiled call that is running on this thread."""

    depth = 0
    call: SeenCall
    function: Any
    began_at: float


class CallLog:
    def __init__(self) -> None:
        self.calls: list[SeenCall] = []
        self.dropped = 0
        self._open = _OpenCall()

    def began(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._open.depth += 1
        if self._open.depth == 1:
            self._open.function = function
            self._open.call = _describe(tracing.user_callable(function), args, kwargs)
            _wait_for_gpu()
            self._open.call.start, self._open.began_at = time.time(), time.perf_counter()

    def checked_guards(self, passed: bool) -> None:
        if self._open.depth:
            self._open.call.guard_results.add(passed)

    def compiled(self, compile_id: str) -> None:
        if self._open.depth:
            self._open.call.compile_ids.append(compile_id)

    def ended(self, raised: bool) -> None:
        self._open.depth -= 1
        if self._open.depth:
            return
        call, function, self._open.function = self._open.call, self._open.function, None
        if not raised:
            _wait_for_gpu()
        call.seconds, call.raised = time.perf_counter() - self._open.began_at, raised
        if call.guard_results == {True}:
            call.served_from = tracing.last_used_compile(function)
        if len(self.calls) < MAX_CALLS or call.compile_ids:
            self.calls.append(call)
        else:
            self.dropped += 1


def _describe(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SeenCall:
    is_module = isinstance(target, torch.nn.Module)
    name = type(target).__name__ if is_module else getattr(target, "__name__", "")
    known = _parameter_names(target.forward if is_module else target)
    names = (*known[: len(args)], *(f"args[{index}]" for index in range(len(known), len(args))))
    call = SeenCall(name or type(target).__name__, names, {}, {})
    for parameter, value in (*zip(names, args, strict=True), *kwargs.items()):
        if type(value) in _PLAIN_TYPES:
            call.values[parameter] = _brief(value)
        elif _has_plain_shape(value):
            call.shapes[parameter] = tuple(value.shape)
    return call


def _has_plain_shape(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or value.is_nested or torch.nn.parameter.is_lazy(value):
        return False
    return all(type(size) is int for size in value.shape)


def _brief(value: Any) -> str:
    if type(value) is int and value.bit_length() > 128:
        return "a huge integer"  # Python refuses to print the largest.
    return prose.shorten(repr(value[:40] if type(value) is str else value), 40)


def _parameter_names(function: Callable[..., Any]) -> tuple[str, ...]:
    inner = inspect.unwrap(getattr(function, "__func__", function))
    if not inspect.isfunction(inner):
        return ()
    code = inner.__code__
    first = 1 if inspect.ismethod(function) else 0
    return code.co_varnames[first : code.co_argcount]


def _wait_for_gpu() -> None:
    """Wait for queued kernels, unless that would abort a CUDA graph's capture."""
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()
