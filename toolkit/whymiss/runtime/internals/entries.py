"""Inspect Dynamo's in-memory cache entries, and find why a call could not use them."""

import inspect
import re
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

import torch
from torch._C._dynamo import eval_frame as dynamo_c
from torch._dynamo import eval_frame, guards, trace_rules
from torch._dynamo.utils import orig_code_map
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_global_hooks = attrgetter(*(f"_global{hooks}" for hooks in _HOOKS))
# Dynamo checks this of each module that it calls and traces into.
_INLINED = re.compile(r"CONTAINS: not ___dict_contains\('forward', ([LG]\[\S+)\.__dict__\)(.*)")


def user_callable(function: Any) -> Any:
    """Unwrap Dynamo's wrappers, to find the module or function that the user compiled."""
    if (module := _called_module(function)) is not None:
        return module
    with suppress(ValueError):
        inner = inspect.unwrap(function, stop=lambda inner: not inspect.isfunction(inner))
        return inner if (module := _called_module(inner)) is None else module
    return function


def last_used(function: Any) -> Any:
    """Return the cache entry that last served a function, which Dynamo keeps first, or None."""
    return next(iter(_entries(function)), None)


def stance() -> str:
    return str(eval_frame._stance.stance)


def failed_guards(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """Return why each cache entry cannot serve a call, worded as in a recompile's log."""
    variables = _frame_variables(function, args, kwargs)
    return [reason for entry in _entries(function) for reason in _first_failure(entry, variables)]


def skips_guards() -> bool:
    return bool(eval_frame._stance.skip_guard_eval_unsafe)


def skipped_guards_that_fail(frame: FrameType) -> tuple[str, ...]:
    """Run all the guards of the entry that a frame came from, and return the first that fails."""
    return tuple(_first_failure(of_code(frame.f_code), frame.f_locals))


def _first_failure(entry: Any, variables: dict[str, Any]) -> Iterator[str]:
    with suppress(Exception):  # It only explains, and must not fail the user's call.
        if failed := entry.guard_manager.check_verbose(variables).verbose_code_parts:
            yield guards.strip_local_scope(f"{entry.compile_id}: {failed[0]}")


def of_code(code: CodeType) -> Any:
    """Return the cache entry that holds this bytecode of Dynamo's, or None."""
    original = orig_code_map.get(code)
    listed = dynamo_c._debug_get_cache_entry_list(original) if original else []
    return next((entry for entry in listed if entry.code is code), None)


def refusals(artifact: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """Return the guard for which a loaded AOT function refuses a call, if it does."""
    with suppress(Exception):  # It only explains, and must not fail the user's call.
        variables = artifact.prepare_f_locals(*args, **kwargs)
        failed = artifact._artifacts.guard_manager.check_verbose(variables).verbose_code_parts
        return [
            guards.strip_local_scope(one) for one in failed[:1] if artifact._guard_check_enabled
        ]
    return []


def artifact_code(function: Any) -> CodeType | None:
    """Return the code that an AOT function was made from, or None for any other callable."""
    is_artifact = type(function).__name__ == "AOTCompiledFunction"
    return function._artifacts.original_code if is_artifact else None


def inlined_modules(entry: Any, variables: dict[str, Any]) -> Iterator[tuple[str, torch.nn.Module]]:
    """Yield each module that the graph inlined with no guard on its hooks, by source."""
    manager = entry.guard_manager
    tree = str(manager)  # Its `code_parts` leave out the layers of a ModuleList.
    guarded = "\n".join(line for line in tree.splitlines() if "_hooks" in line)
    scope = {"L": variables, **(manager.global_scope or {})}
    for source, comment in _INLINED.findall(tree):
        skips_hooks = ".forward(" in comment  # Eager does too, when `forward` is called directly.
        if not skips_hooks and not any(f"{source}.{hooks}" in guarded for hooks in _HOOKS):
            with suppress(Exception):
                # Dynamo wrote this expression in this process, and its guards just followed it.
                if isinstance(module := eval(source, scope), torch.nn.Module):
                    yield source, module


def has_hooks(module: torch.nn.Module) -> bool:
    return any(vars(module).get(hooks) for hooks in _hooks_that_would_run())


def ignores_global_hooks(entry: Any) -> bool:
    """Return whether a kind of global hook is set that the entry was compiled without."""
    kinds = [f"_global{hooks}" for hooks in _hooks_that_would_run()]
    if not (registered := [kind for kind in kinds if getattr(torch.nn.modules.module, kind, None)]):
        return False
    tree = str(entry.guard_manager)
    return any(not re.search(rf"\.{kind}\)|\.{kind}\[", tree) for kind in registered)


def _hooks_that_would_run() -> tuple[str, ...]:
    return _HOOKS if torch.is_grad_enabled() else _HOOKS[:2]


def count_global_hooks() -> int:
    return sum(map(len, _global_hooks(torch.nn.modules.module)))


def hooks_registered() -> int:
    """Return how many hooks this process has ever registered."""
    return torch.utils.hooks.RemovableHandle.next_id


def circumstances(function: Any) -> dict[str, str]:
    """Describe the modes that decide whether Dynamo compiles now, for `Call.context`."""
    found = {}
    if stance() != "default":
        found["stance"] = stance()
    if torch._dynamo.config.disable:
        found["turned_off"] = "torch._dynamo.config.disable"
    for mode in _get_current_dispatch_mode_stack():
        found["dispatch_mode"] = type(mode).__name__.lstrip("_")
    for mode in torch.overrides._get_current_function_mode_stack():
        if type(mode).__name__ == "DeviceContext":
            found["default_device"] = str(mode.device)
        else:
            found["torch_function_mode"] = type(mode).__name__
    entered = _entered(function)
    if isinstance(code := getattr(entered, "__code__", None), CodeType):
        found["frame"] = f"{code.co_name}:{code.co_firstlineno}"
        if _is_skipped(code):
            found["skipped"] = "rules"
    if getattr(entered, "_torchdynamo_disable", False):
        found["skipped"] = "disable"
    return found


def _is_skipped(code: CodeType) -> bool:
    return code.co_name != "inner" and bool(trace_rules.check(code))


def _called_module(function: Any) -> torch.nn.Module | None:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, torch.nn.Module) and function.__name__.endswith("_call_impl"):
        return owner
    return None


def _entered(function: Any) -> Any:
    """Return the first function that Dynamo would compile in a call."""
    return function if (module := _called_module(function)) is None else module.forward


def _entries(function: Any) -> list[Any]:
    code = getattr(_entered(function), "__code__", None)
    return dynamo_c._debug_get_cache_entry_list(code) if isinstance(code, CodeType) else []


def _frame_variables(
    function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """Return the variables that a call's frame starts with, which its guards know as `L`."""
    entered = _entered(function)
    if inspect.ismethod(entered):
        bound_to = entered.__self__
        entered, args = entered.__func__, (bound_to, *args)
    variables: dict[str, Any] = {}
    with suppress(TypeError, ValueError, AttributeError):
        bound = inspect.signature(entered, follow_wrapped=False).bind(*args, **kwargs)
        bound.apply_defaults()
        variables |= bound.arguments
        for name, cell in zip(entered.__code__.co_freevars, entered.__closure__ or (), strict=True):
            with suppress(ValueError):  # A cell may still be empty.
                variables[name] = cell.cell_contents
    return variables
