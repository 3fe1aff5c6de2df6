"""Put something else in place of what `torch.compile` returns, as an edit to the program would.

None of it is undone, so use it only in a worker.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch._dynamo import eval_frame

from whymiss.runtime.internals import compiled


class Compiler(NamedTuple):
    """One call of `torch.compile`, less what it was given to compile."""

    apply: Callable[[Any], Any]
    arguments: str
    """Its keyword arguments, as they would be typed."""


Replace = Callable[[Any, list[torch.nn.Module], Compiler], Any]
"""Takes what was to be compiled and the modules that it holds. None compiles it after all."""


_pauses: list[None] = []


@contextmanager
def paused() -> Iterator[None]:
    """Let `torch.compile` work as usual."""
    _pauses.append(None)
    try:
        yield
    finally:
        _pauses.pop()


def replace_compiles(replace: Replace) -> None:
    """Call `replace` at the first call of each function or module that is compiled from now on."""
    compile_with = eval_frame._TorchDynamoContext.__call__

    def intercept(context: Any, target: Any) -> Any:
        is_torchs = inspect.isfunction(target) and (target.__module__ or "").startswith("torch.")
        if is_torchs or _pauses:
            return compile_with(context, target)

        def apply(what: Any) -> Any:
            with paused():  # torch compiles a module by compiling its `__call__`.
                return compile_with(context, what)

        # Not before it is called: while it is being unpickled, a module may still lack its parts.
        @functools.cache
        def chosen() -> Any:
            compiler = Compiler(apply, compiled.arguments_of(context))
            other = replace(target, _modules_behind(target), compiler)
            return apply(target) if other is None else other

        def call(*args: Any, **kwargs: Any) -> Any:
            return chosen()(*args, **kwargs)

        if not isinstance(target, torch.nn.Module):
            return functools.wraps(target)(call)
        wrapper = apply(target)
        wrapper.forward = call
        return wrapper

    eval_frame.OptimizeContext.__call__ = intercept  # type: ignore[assignment,method-assign]


def compile_in_place(module: torch.nn.Module, compiler: Compiler) -> None:
    """Do what `module.compile()` does."""
    module._compiled_call_impl = compiler.apply(module._call_impl)


def _modules_behind(target: Any) -> list[torch.nn.Module]:
    """List the module that this is or belongs to, or those that a function names."""
    held = [getattr(target, "__self__", target)]
    if inspect.isfunction(target):
        named = inspect.getclosurevars(target)
        held = [*named.nonlocals.values(), *named.globals.values()]
    return [one for one in held if isinstance(one, torch.nn.Module)]
