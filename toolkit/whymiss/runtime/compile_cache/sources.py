"""Hash the code that Dynamo traced: files by their text, notebook cells by their bytecode.

A file is found through its module's name, so a checkout that moves still hits, and another
checkout under the same name does not pass for it.
"""

import dis
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import FunctionType, MethodType
from typing import Any

import psutil
from torch import nn

from whymiss.runtime import code_objects
from whymiss.runtime.compile_cache import hashing
from whymiss.runtime.internals.inputs import Model

Source = dict[str, str]
"""`path` and `hash`, as vLLM lists a file, and `module` if the code lives in one."""

_CONSTANTS = (bool, int, float, str, bytes, tuple, list, dict, frozenset, set)


def hashed_sources(model: Model, modules: Iterable[str]) -> list[Source]:
    """Hash these modules' files as they are now, and the model's code that has no file."""
    listed = [_hash_file(name, file) for name in set(modules) if (file := file_of(name))]
    fileless: dict[str, list[str]] = {}
    for item in _fileless_definitions(model):
        fileless.setdefault(_top_level_name(item), []).append(_live_digest(item))
    listed += [
        {"path": name, "hash": hashing.digest(sorted(set(parts)))}
        for name, parts in fileless.items()
    ]
    return sorted(listed, key=lambda source: source["path"])


def rehash(model: Model, earlier: Iterable[Source]) -> list[Source]:
    """Hash the current contents of the sources that an earlier compile listed."""
    return hashed_sources(model, (source["module"] for source in earlier if "module" in source))


def definition(model: Model) -> Any:
    """Return the function or class that gives a model its name."""
    while isinstance(model, functools.partial):
        model = model.func
    return model if inspect.isroutine(model) else type(model)


def name_of(model: Model) -> str:
    return f"{definition(model).__module__}.{definition(model).__qualname__}"


def file_of(module: str) -> Path | None:
    origin = getattr(sys.modules.get(module), "__file__", None)
    if module not in sys.modules:
        with suppress(ImportError, ValueError):
            origin = getattr(find_spec(module), "origin", None)
    return Path(origin) if origin and origin.endswith(".py") and Path(origin).is_file() else None


def _hash_file(module: str, file: Path) -> Source:
    text = file.read_bytes()
    depth = module.count(".") + (2 if file.name == "__init__.py" else 1)
    content = [hashlib.sha256(text).hexdigest(), *_stale_code(module, file, text)]
    return {
        "path": "/".join(file.parts[-depth:]),
        "module": module,
        "hash": hashing.digest(content),
    }


def _stale_code(module: str, file: Path, text: bytes) -> list[str]:
    """Hash running code that was edited in its file since, so it is not stored as the edit."""
    if module not in sys.modules or file.stat().st_mtime < psutil.Process().create_time():
        return []
    written: set[str] = set()
    with suppress(SyntaxError, ValueError):
        compiled = compile(text, file, "exec", dont_inherit=True)
        written = {code_objects.digest(code) for code in code_objects.nested(compiled)}
    members = list(vars(sys.modules[module]).values())
    members += [item for cls in members if isinstance(cls, type) for item in vars(cls).values()]
    running = {
        code_objects.digest(function.__code__)
        for member in members
        if isinstance(member, FunctionType | staticmethod | classmethod)
        and isinstance(function := inspect.unwrap(member), FunctionType)  # type: ignore[arg-type]
        and function.__code__.co_filename == str(file)
    }
    return sorted(running - written)


def _fileless_definitions(model: Model) -> Iterator[Any]:
    """Yield the functions and classes that the model uses and that have no file."""
    seen: dict[int, object] = {}
    waiting: list[object] = [model]
    while waiting:
        if id(item := waiting.pop()) not in seen:
            seen[id(item)] = item
            if isinstance(item, FunctionType | type) and _has_no_file(item):
                yield item
            waiting.extend(_code_references(item))


def _code_references(item: Any) -> Iterable[object]:
    """Return the members that can refer to user code.

    Following every attribute would traverse the whole interpreter.
    """
    match item:
        case FunctionType():
            cells = []
            for cell in item.__closure__ or ():
                with suppress(ValueError):
                    cells.append(cell.cell_contents)
            named = _globals_named(item).values() if _has_no_file(item) else ()
            return [*cells, *(item.__defaults__ or ()), *named]
        case type():
            return [*item.__bases__, *vars(item).values()] if _has_no_file(item) else ()
        case MethodType() | staticmethod() | classmethod():
            return [item.__func__, getattr(item, "__self__", None)]
        case property():
            return [item.fget]
        case functools.partial():
            return [item.func, item.args, item.keywords]
        case dict():
            return list(item.values())
        case list() | tuple():
            return item
    if isinstance(item, nn.Module) or _has_no_file(type(item)):
        return [type(item), getattr(item, "__dict__", None)]
    return ()


def _has_no_file(item: FunctionType | type) -> bool:
    if isinstance(item, type):
        methods = [member for member in vars(item).values() if isinstance(member, FunctionType)]
        in_a_cell = item.__module__ == "__main__" and not file_of("__main__")
        return in_a_cell or any(map(_has_no_file, methods))
    module = sys.modules.get(item.__globals__.get("__name__", ""))
    return getattr(module, "__dict__", None) is not item.__globals__ or not hasattr(
        module, "__file__"
    )


def _top_level_name(item: Any) -> str:
    return str(item.__qualname__.partition(".")[0])


def _live_digest(item: Any) -> str:
    """Hash a definition that has no file, with the constants that it uses."""
    if isinstance(item, type):
        code, around = item.__qualname__, dict(vars(item))
    else:
        code = code_objects.digest(item.__code__)
        around = _globals_named(item) | {"defaults": (item.__defaults__, item.__kwdefaults__)}
    constants = {}
    for name, value in around.items():
        if isinstance(value, _CONSTANTS) and not name.startswith("__"):
            with suppress(Exception):
                constants[name] = hashing.to_json(value, name)
    return hashing.digest([code, constants])


def _globals_named(function: FunctionType) -> dict[str, Any]:
    names = {
        instruction.argval
        for code in code_objects.nested(function.__code__)
        for instruction in dis.get_instructions(code)
        if instruction.opname == "LOAD_GLOBAL"
    }
    return {name: function.__globals__[name] for name in names if name in function.__globals__}
