"""Log each call of a compiled function: its arguments, its time and how its guards fared."""

import inspect
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from whymiss import prose
from whymiss.compiles.model import AHEAD_OF_TIME, StaleValue
from whymiss.runtime.hooks import HookWatch
from whymiss.runtime.internals import assumptions, entries

MAX_CALLS = 100_000
"""How many calls of each outcome are kept, so that a long run's memory stays bounded."""

_MOST_STALE_VALUES = 8
_MOST_REFUSALS = 1000
"""For how many calls that a stance kept from recompiling the failed guards are looked up."""
_REFUSING_STANCES = ("eager_on_recompile", "fail_on_recompile")
_PLAIN_TYPES = (bool, int, float, str, type(None))


@dataclass(slots=True)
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
    compile_ids: tuple[str, ...] = ()
    raised: bool = False
    context: dict[str, str] = field(default_factory=dict)
    failed_guards: tuple[str, ...] = ()
    ignored_hooks: tuple[str, ...] = ()
    stale_values: tuple[StaleValue, ...] = ()

    @property
    def outcome(self) -> str:
        if self.ignored_hooks or self.stale_values:
            return "stale"
        if self.raised:
            return "error"
        if self.failed_guard or not self.ran_graph:
            return "eager"
        return "stale" if self.failed_guards else "memory"


class _Callee(NamedTuple):
    """What is the same in every call of one compiled function."""

    name: str
    parameters: tuple[str, ...]
    is_artifact: bool
    filters_guards: bool


class _OpenCall:
    """The outermost compiled call that is running on a thread."""

    __slots__ = ("args", "began_at", "call", "callee", "depth", "function", "is_reused", "kwargs")

    def __init__(
        self, function: Any, callee: _Callee, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.function, self.callee, self.args, self.kwargs = function, callee, args, kwargs
        self.call, self.depth = _describe(callee, args, kwargs), 1
        self.is_reused = False
        """Whether the guards that were checked last passed."""
        self.call.start, self.began_at = time.time(), time.perf_counter()


class _Thread(threading.local):
    open: _OpenCall | None = None


class CallLog:
    def __init__(self) -> None:
        self.calls: list[SeenCall] = []
        self.outcomes: Counter[str] = Counter()
        """Counts the calls that compiled nothing, whether or not they were kept."""
        self.unchecked: set[str] = set()
        """The functions whose guards were filtered where no recording saw what was dropped."""
        self._thread = _Thread()
        self._hooks = HookWatch()
        self._callees: WeakKeyDictionary[Any, _Callee] = WeakKeyDictionary()
        self._refusals = 0

    def began(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], context: Any
    ) -> None:
        if running := self._thread.open:
            running.depth += 1
        else:
            self._thread.open = _OpenCall(function, self._callee(function, context), args, kwargs)

    def checked_guards(self, passed: bool) -> None:
        if not (running := self._thread.open):
            return
        call, running.is_reused = running.call, passed
        if not passed:
            call.failed_guard = True
            # Only the first frame's arguments are known. Look now, before the call changes them.
            is_refused = not call.checked_guards and entries.stance() in _REFUSING_STANCES
            if is_refused and self._refusals < _MOST_REFUSALS:
                self._refusals += 1
                call.failed_guards = tuple(
                    entries.failed_guards(running.function, running.args, running.kwargs)
                )
        call.checked_guards = True

    def ran_graph(self, frame: FrameType) -> None:
        """Check what the guards of a graph that is about to run, in any frame, have not."""
        if not (running := self._thread.open):
            return
        call, is_reused, running.is_reused = running.call, running.is_reused, False
        call.ran_graph = True
        if not is_reused:
            return
        if hooked := self._hooks.ignored(frame, running.function):
            call.ignored_hooks = tuple(dict.fromkeys(call.ignored_hooks + hooked))
        if entries.skips_guards():
            call.failed_guards += entries.skipped_guards_that_fail(frame)
        if assumed := assumptions.of_code(frame.f_code):
            call.stale_values = (*call.stale_values, *assumed.broken(frame))[:_MOST_STALE_VALUES]
        elif running.callee.filters_guards:
            self.unchecked.add(call.function)

    def compiled(self, compile_id: str) -> None:
        if running := self._thread.open:
            running.call.compile_ids += (compile_id,)
            running.is_reused = False

    def ended(self, raised: bool) -> None:
        running = self._thread.open
        assert running
        running.depth -= 1
        if running.depth:
            return
        call, function, self._thread.open = running.call, running.function, None
        call.seconds, call.raised = time.perf_counter() - running.began_at, raised
        if running.callee.is_artifact:
            refusals = entries.refusals(function, running.args, running.kwargs) if raised else ()
            call.failed_guards, call.ran_graph = tuple(refusals), not refusals
        if not call.compile_ids:
            self.outcomes[outcome := call.outcome] += 1
            if self.outcomes[outcome] > MAX_CALLS:
                return
        if running.callee.is_artifact:
            call.context, call.served_from = {"artifact": "True"}, AHEAD_OF_TIME
        elif call.compile_ids or not call.ran_graph:
            call.context = _context(function, call)
        is_reused = call.ran_graph and call.checked_guards and not call.failed_guard
        if is_reused and (entry := entries.last_used(function)):
            call.served_from = str(entry.compile_id)
        self.calls.append(call)

    def dropped(self, outcome: str) -> int:
        return max(self.outcomes[outcome] - MAX_CALLS, 0)

    def _callee(self, function: Any, context: Any) -> _Callee:
        filters_guards = bool(getattr(getattr(context, "_hooks", None), "guard_filter_fn", None))
        try:
            known = self._callees.get(function)
            if known is None or known.filters_guards != filters_guards:
                known = self._callees[function] = _find_callee(function, filters_guards)
        except TypeError:  # It cannot be hashed, or be referred to weakly.
            return _find_callee(function, filters_guards)
        return known


def _context(function: Any, call: SeenCall) -> dict[str, str]:
    context = {"called": call.function, **entries.circumstances(function)}
    target = entries.user_callable(function)
    if isinstance(module := getattr(target, "__self__", target), torch.nn.Module):
        context["training"] = str(module.training)
    if isinstance(target, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        context["wraps"] = type(target.module).__name__
    return context


def _find_callee(function: Any, filters_guards: bool) -> _Callee:
    if code := entries.artifact_code(function):
        return _Callee(code.co_name, code.co_varnames[: code.co_argcount], True, False)
    target = entries.user_callable(function)
    is_module = isinstance(target, torch.nn.Module)
    name = "" if is_module else getattr(target, "__name__", "")
    parameters = _parameter_names(target.forward if is_module else target)
    return _Callee(name or type(target).__name__, parameters, False, filters_guards)


def _describe(callee: _Callee, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SeenCall:
    names = callee.parameters[: len(args)]
    if len(names) < len(args):
        names += tuple(f"args[{index}]" for index in range(len(names), len(args)))
    call = SeenCall(callee.name, names, {}, {})
    for parameter, value in (*zip(names, args, strict=True), *kwargs.items()):
        if type(value) in _PLAIN_TYPES:
            call.values[parameter] = _brief(value)
        elif (shape := _plain_shape(value)) is not None:
            call.shapes[parameter] = shape
    return call


def _plain_shape(value: Any) -> tuple[int, ...] | None:
    if not isinstance(value, torch.Tensor) or value.is_nested or torch.nn.parameter.is_lazy(value):
        return None
    shape = tuple(value.shape)
    return None if torch.SymInt in map(type, shape) else shape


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
