"""Recognise what `torch.compile` returned, and pickle it with its options and no graphs.

torch's own pickling drops `Module.compile()` and `fullgraph`, and cannot take a compiled function.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, FunctionType
from typing import Any

import torch
import torch._dynamo
from torch._dynamo import eval_frame, external_utils

from whymiss.runtime.internals import entries, tracing

_INLINING_CODE = external_utils.wrap_inline(len).__code__


def reduce(obj: Any) -> Any:
    """Return the `__reduce__` value of a compiled function or module, or else NotImplemented."""
    kind = type(obj)  # isinstance would run the code of a proxy.
    if issubclass(kind, eval_frame.OptimizeContext):
        return _context, (eval_frame.innermost_backend(obj.callback), _options(obj))
    if issubclass(kind, eval_frame.DisableContext):
        return eval_frame.DisableContext, ()
    if issubclass(kind, eval_frame.OptimizedModule):
        hooks = {name: value for name, value in vars(obj).items() if "_hook" in name}
        return _apply, (obj.dynamo_ctx, obj._orig_mod), hooks, None, None, _update
    if issubclass(kind, torch.nn.Module) and vars(obj).get("_compiled_call_impl"):
        make, arguments, state, *rest = obj.__reduce_ex__(4)
        return make, arguments, {**state, "_compiled_call_impl": obj._compiled_call_impl}, *rest
    return _reduce_function(obj) if kind is FunctionType else NotImplemented


def any_uses_inductor() -> bool:
    """Return whether something in this process has been given to `torch.compile` with Inductor."""
    backends = eval_frame.cached_backends.values()
    return any(getattr(backend, "compiler_name", "") == "inductor" for backend in backends)


def with_default_options(model: Any) -> bool:
    """Return whether this is what plain `torch.compile(model)` returns."""
    if (recipe := reduce(model)) is NotImplemented or recipe[0] is not _apply:
        return False
    context = recipe[1][0]
    backend: Any = eval_frame.innermost_backend(getattr(context, "callback", None) or len)
    return getattr(backend, "compiler_name", "") == "inductor" and not backend.config


def arguments_of(context: Any) -> str:
    """Return the keyword arguments of the `torch.compile` that made a context, as code."""
    backend: Any = eval_frame.innermost_backend(context.callback)
    name = getattr(backend, "compiler_name", "inductor")
    given = {
        "backend": None if name == "inductor" else name,
        "fullgraph": context.fullgraph or None,
        "dynamic": context._dynamic,
        "options": getattr(backend, "config", None) or None,
    }
    return ", ".join(f"{key}={value!r}" for key, value in given.items() if value is not None)


@contextmanager
def logging_calls() -> Iterator[list[str]]:
    """Collect the name of each compiled function or module that is called, in a list."""
    names = _CalledNames()
    with tracing.tapping_calls(names):
        yield names


class _CalledNames(list[str]):
    def began(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], context: Any
    ) -> None:
        target = entries.user_callable(function)
        # torch compiles functions of its own to run `cond` and `flex_attention`.
        if not (inspect.isfunction(target) and (target.__module__ or "").startswith("torch.")):
            self.append(getattr(target, "__name__", type(target).__name__))

    def checked_guards(self, passed: bool) -> None: ...

    def ran_graph(self, frame: FrameType) -> None: ...

    def ended(self, raised: bool) -> None: ...


def _reduce_function(function: Any) -> Any:
    file = function.__code__.co_filename
    if file == eval_frame.__file__ and function.__code__.co_name in ("compile_wrapper", "_fn"):
        closure = _closure(function)
        target = closure["fn"]
        if getattr(target, "__code__", None) is _INLINING_CODE:  # torch adds this frame again.
            target = _closure(target)["fn"]
        return _apply, (closure["self"], target)
    if file == external_utils.__file__ and "disable" in function.__code__.co_name:
        return torch.compiler.disable, (function._torchdynamo_orig_callable, False)
    return NotImplemented


def _closure(function: Any) -> dict[str, Any]:
    cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
    return {name: cells[name].cell_contents for name in ("fn", "self") if name in cells}


def _options(context: Any) -> dict[str, Any]:
    """Return the arguments of `optimize` that are set and that this torch release accepts."""
    options = {
        "nopython": context.fullgraph or None,
        "dynamic": context._dynamic,
        "error_on_graph_break": context.error_on_graph_break,
        "guard_filter_fn": getattr(context._hooks, "guard_filter_fn", None),
        "recompile_limit": getattr(context.callback, "_recompile_limit", None),
        "isolate_recompiles": getattr(context, "_isolate_recompiles_id", -1) >= 0 or None,
        "shapes_spec": getattr(context, "_shapes_spec", None),
    }
    known = inspect.signature(eval_frame._optimize).parameters
    return {name: value for name, value in options.items() if value is not None and name in known}


def _context(backend: Any, options: dict[str, Any]) -> Any:
    return torch._dynamo.optimize(backend, **options)


def _apply(context: Any, target: Any) -> Any:
    return context(target)


def _update(module: torch.nn.Module, attributes: dict[str, Any]) -> None:
    vars(module).update(attributes)
