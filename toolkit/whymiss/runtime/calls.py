"""Log each call of a compiled function: its arguments, its time and how its guards fared."""

import inspect
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from whymiss import prose
from whymiss.runtime.hooks import HookWatch
from whymiss.runtime.internals import entries

MAX_CALLS = 100_000
"""Past this, only calls that compile are kept, so that a long run's memory stays bounded."""

_MOST_REFUSALS = 1000
"""For how many calls that a stance kept from recompiling the failed guards are looked up."""
_REFUSING_STANCES = ("eager_on_recompile", "fail_on_recompile")
_PLAIN_TYPES = (bool, int, float, str, type(None))


@dataclass
class SeenCall:
    function: str
    positional_names: tuple[str, ...]
    shapes: dict[str, tuple[int, ...]]
    values: dict[str, str]
    start: float = 0
    seconds: float = 0
    checked_guards: bool = False
    failed_guard: bool = False
    ran_graph: bool = False
    served_from: str | None = None
    compile_ids: list[str] = field(default_factory=list)
    raised: bool = False
    context: dict[str, str] = field(default_factory=dict)
    failed_guards: tuple[str, ...] = ()
    ignored_hooks: tuple[str, ...] = ()


class _OpenCall(threading.local):
    """The outermost compiled call that is running on this thread."""

    depth = 0
    call: SeenCall
    invocation: tuple[Any, tuple[Any, ...], dict[str, Any]]
    """The function, its arguments and its keyword arguments."""
    began_at: float


class CallLog:
    def __init__(self) -> None:
        self.calls: list[SeenCall] = []
        self.dropped = 0
        self._open = _OpenCall()
        self._hooks = HookWatch()
        self._refusals = 0

    def began(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._open.depth += 1
        if self._open.depth == 1:
            self._open.invocation = function, args, kwargs
            self._open.call = _describe(entries.user_callable(function), args, kwargs)
            self._open.call.start, self._open.began_at = time.time(), time.perf_counter()

    def checked_guards(self, passed: bool) -> None:
        if not self._open.depth:
            return
        call = self._open.call
        if not passed:
            call.failed_guard = True
            # Only the first frame's arguments are known. Look now, before the call changes them.
            is_refused = not call.checked_guards and entries.stance() in _REFUSING_STANCES
            if is_refused and self._refusals < _MOST_REFUSALS:
                self._refusals += 1
                call.failed_guards = tuple(entries.failed_guards(*self._open.invocation))
        call.checked_guards = True

    def ran_graph(self) -> None:
        if self._open.depth:
            self._open.call.ran_graph = True

    def compiled(self, compile_id: str) -> None:
        if self._open.depth:
            self._open.call.compile_ids.append(compile_id)

    def ended(self, raised: bool) -> None:
        self._open.depth -= 1
        if self._open.depth:
            return
        call, (function, args, kwargs) = self._open.call, self._open.invocation
        del self._open.invocation
        call.seconds, call.raised = time.perf_counter() - self._open.began_at, raised
        if len(self.calls) >= MAX_CALLS and not call.compile_ids:
            self.dropped += 1
            return
        if call.compile_ids or not call.ran_graph:
            call.context = _context(function, call)
        is_reused = call.ran_graph and call.checked_guards and not call.failed_guard
        if is_reused and (entry := entries.last_used(function)):
            call.served_from = str(entry.compile_id)
            call.ignored_hooks = self._hooks.ignored(entry, function, args, kwargs)
        self.calls.append(call)


def _context(function: Any, call: SeenCall) -> dict[str, str]:
    context = {"called": call.function, **entries.circumstances(function)}
    target = entries.user_callable(function)
    if isinstance(module := getattr(target, "__self__", target), torch.nn.Module):
        context["training"] = str(module.training)
    if isinstance(target, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        context["wraps"] = type(target.module).__name__
    return context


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
