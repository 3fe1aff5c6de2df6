"""Build and load torch's AOT artifacts: Dynamo's bytecode, guards and graph in one file."""

import inspect
import io
import logging
import pickle
import pickletools
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch._dynamo
from torch._dynamo.guards import CheckFunctionManager

from whymiss import credentials
from whymiss.runtime import code_objects
from whymiss.runtime.internals.inputs import Dims, Inputs, Model

# Guards on an object's identity mean nothing in another process.
_UNSAVEABLE = frozenset(CheckFunctionManager.UNSUPPORTED_SERIALIZATION_GUARD_TYPES)
# By default torch does not notice a new hook. A load builds the guards again, so it needs this too.
_GUARD_HOOKS: dict[str, Any] = {"skip_nnmodule_hook_guards": False}
_CONSTANTS = (bool, int, float, str, type(None))
_SOURCE = re.compile(r"(?:L\['\w+'\]|G\['\w+'\])(?:\.\w+(?!\w*\()|\[[^\[\]]+\])*")


@dataclass(frozen=True)
class Built:
    """Holds an artifact's bytes, its guard counts and the modules that were traced."""

    data: bytes
    guards_kept: int
    guards_total: int
    traced_modules: frozenset[str]


class FailedGuard(NamedTuple):
    """Describes a guard that failed, in the model's own names."""

    subject: str
    guard: str


class Artifact:
    """Runs a loaded artifact without checking guards, so call `failed_guard` first."""

    def __init__(self, data: bytes) -> None:
        serialized, installed, expected = pickle.loads(data)
        load: Any = torch.compiler.load_compiled_function
        with torch._dynamo.config.patch(_GUARD_HOOKS):
            self._function = load(io.BytesIO(serialized), f_globals=installed)
        self._function.disable_guard_check()
        self._expected = [
            (source, compile(source, "<guard>", "eval"), value) for source, value in expected
        ]

    def __call__(self, model: Model, inputs: Inputs) -> Any:
        return self._function(model, *inputs)

    def failed_guard(self, model: Model, inputs: Inputs) -> FailedGuard | None:
        scope = {"model": model, "args": inputs.args, "kwargs": inputs.kwargs}
        guards = self._function._artifacts.guard_manager
        if not guards.check(scope):
            failures = guards.check_verbose(scope).verbose_code_parts or ["a guard failed"]
            return _with_user_names(failures[0].split("  #")[0].strip(), model)
        scopes = {"L": scope, "G": self._function.fn.__globals__}
        for source, expression, value in self._expected:
            with suppress(Exception):
                now = _stable_repr(eval(expression, scopes))
                if value in (now, credentials.hidden_with_digest(now, source)):
                    continue
            return _with_user_names(f"{source} == {value}", model)
        return None


def build(model: Model, inputs: Inputs, dynamic: Dims, *, guards: bool = True) -> Built:
    """Compile for these inputs, keeping as many guards as torch can save and load, or none."""
    marked = inputs.marked(dynamic)
    for policy in (_all_that_can_be_saved, _inputs_only) if guards else ():
        guard_filter = _GuardFilter(policy)
        try:
            with _quiet_guard_errors():
                built = _build(model, marked, guard_filter)
                if Artifact(built.data).failed_guard(model, inputs) is None:
                    return built
        except Exception:
            if not guard_filter.total:  # It failed before guards came into it.
                raise
    return _build(model, marked, _GuardFilter(lambda guards: [False] * len(guards)))


def _call(model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call the model. Compiling this wrapper keeps the weights and closures out of the file."""
    return model(*args, **kwargs)


class _GuardFilter:
    """Chooses the guards to save, and counts them.

    torch cannot save a guard on a function's identity, and rebuilds one on a global from the value
    it finds at load, which always passes. For those, `expected` holds what was compiled in.
    """

    def __init__(self, policy: Callable[[Sequence[Any]], list[bool]]) -> None:
        self._policy = policy
        self.kept = self.total = 0
        self.expected: dict[str, str] = {}
        self.modules: set[str] = set()

    def __call__(self, guards: Sequence[Any]) -> list[bool]:
        keep = self._policy(guards)
        self.kept, self.total = sum(keep), len(guards)
        for guard, kept in zip(guards, keep, strict=True):
            if isinstance(guard.value, ModuleType):
                self.modules.add(guard.value.__name__)
            elif not kept and any(keep) and _specializes_on_value(guard):
                self.expected[guard.orig_guard.name] = _masked_repr(guard)
                self.kept += 1
        return keep


def _build(model: Model, inputs: Inputs, guard_filter: _GuardFilter) -> Built:
    with torch._dynamo.config.patch(
        enable_aot_compile=True, automatic_dynamic_shapes=False, **_GUARD_HOOKS
    ):
        compiler: Any = torch.compile(
            _call, fullgraph=True, options={"guard_filter_fn": guard_filter}
        )
        function = compiler.aot_compile(((model, *inputs), {}))
    sources = function.source_info().inlined_sources
    modules = {source.module for source in sources}
    # torch would save the text of each traced file, and every attribute of a guarded object.
    sources.clear()
    saved = function._artifacts
    saved.guards_state = _without_credentials(saved.guards_state)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "artifact")
        function.save_compiled_function(str(path))
        parts = (
            path.read_bytes(),
            _installed_globals(function.fn),
            list(guard_filter.expected.items()),
        )
    data = cloudpickle.dumps(parts)
    traced = frozenset((modules | guard_filter.modules) - {__name__})
    return Built(data, guard_filter.kept, guard_filter.total, traced)


def _without_credentials(pickled: bytes) -> bytes:
    """Overwrite each credential in a pickle with as many stars, so that it still loads."""
    secrets, memo, pushed = credentials.Secrets(), [], list[object]([None] * 2)
    for operation, argument, _ in pickletools.genops(pickled):
        if operation.name == "MEMOIZE":
            memo.append(pushed[-1])
        elif operation.name.endswith("BINGET") and argument < len(memo):  # type: ignore[operator]
            pushed.append(memo[argument])  # type: ignore[index]
        elif operation.name != "FRAME":
            if isinstance(argument, str):
                name = pushed[-2] if pushed[-1] == "value" else pushed[-1]
                secrets.add({name if isinstance(name, str) else "": argument})
            pushed.append(argument)
    for secret in secrets.known:
        spelled = secret.encode(errors="surrogatepass")
        pickled = pickled.replace(spelled, b"*" * len(spelled))
    return pickled


def _installed_globals(function: FunctionType) -> dict[str, ModuleType | type]:
    """Return the modules and classes that Dynamo's bytecode names, which torch does not save."""
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    return {name: value for name, value in named.items() if isinstance(value, ModuleType | type)}


def _all_that_can_be_saved(guards: Sequence[Any]) -> list[bool]:
    # A class defined inside a function cannot be named in a file, nor can anything reached by it.
    local_class = any(map(_is_on_local_class, guards))
    return [
        _can_be_saved(guard) and not (local_class and "type(" in guard.name) for guard in guards
    ]


def _inputs_only(guards: Sequence[Any]) -> list[bool]:
    """Keep the guards on inputs, and the unnamed ones, which are on sizes and modes."""
    return [
        _can_be_saved(guard) and re.match(r"args|kwargs|$", guard.name) is not None
        for guard in guards
    ]


def _can_be_saved(guard: Any) -> bool:
    kinds = [guard.guard_type, *guard.derived_guard_types]
    if (
        guard.has_value
        and type(guard.value) is str
        and _masked_repr(guard) != _stable_repr(guard.value)
    ):
        return False  # Its checksum is checked instead.
    return not guard.is_global and not _is_on_local_class(guard) and _UNSAVEABLE.isdisjoint(kinds)


def _is_on_local_class(guard: Any) -> bool:
    return bool(getattr(guard.orig_guard, "_unserializable", False))


def _specializes_on_value(guard: Any) -> bool:
    # Of the globals that Dynamo installs, only its imports are there again after a load.
    source = guard.orig_guard.name
    if not (_SOURCE.fullmatch(source) and source.startswith(("L[", "G['__import_"))):
        return False
    by_value = guard.guard_type in ("CONSTANT_MATCH", "EQUALS_MATCH")
    pinned = by_value or not _UNSAVEABLE.isdisjoint([guard.guard_type, *guard.derived_guard_types])
    return bool(pinned and guard.has_value and _stable_repr(guard.value))


def _masked_repr(guard: Any) -> str:
    text = _stable_repr(guard.value)
    return (
        str(credentials.hidden_with_digest(text, guard.orig_guard.name))
        if type(guard.value) is str
        else text
    )


def _stable_repr(value: object) -> str:
    """Return text that identifies a constant or a function in any process, or else ""."""
    if isinstance(value, FunctionType) and "<" in value.__qualname__:
        value = value.__code__
    if isinstance(value, CodeType):
        # Lambdas share a name, and so may the functions that one factory defines.
        name = value.co_qualname
        return f"{name} ({code_objects.digest(value)[:10]})" if "<" in name else name
    if isinstance(value, FunctionType | BuiltinFunctionType | type):
        return value.__qualname__
    return repr(value) if type(value) in _CONSTANTS else ""


@contextmanager
def _quiet_guard_errors() -> Iterator[None]:
    """Silence torch's traceback for a guard that it cannot save, since `build` tries again."""
    logger = logging.getLogger("torch._guards")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before


def _with_user_names(guard: str, model: Model) -> FailedGuard:
    names: list[str] = []
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(getattr(model, "forward", model)).parameters.values()
        names = [item.name for item in parameters if item.kind <= item.POSITIONAL_OR_KEYWORD]

    def rename(source: re.Match[str]) -> str:
        text = source[0]
        for position, name in enumerate(names):
            text = text.replace(f"L['args'][{position}]", name)
        text = re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", text)
        text = re.sub(r"^G\['__import_\w+'\]\.", "", text)
        return re.sub(r"^(?:L\['kwargs'\]|L|G)\['(\w+)'\]", r"\1", text)

    first = _SOURCE.search(guard)
    return FailedGuard(rename(first) if first else guard.split()[0], _SOURCE.sub(rename, guard))
