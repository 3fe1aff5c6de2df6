"""Hash settings and traced code, so that the digest is the same in every process.

Files are hashed by their text, and notebook cells by their bytecode. A file is found through its
module's name, so a checkout that moves still hits, and another checkout of that name does not.
"""

import dis
import functools
import hashlib
import inspect
import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from contextlib import suppress
from enum import Enum
from importlib.util import find_spec
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
import psutil
import torch
from torch import nn

from whymiss.errors import WhymissError
from whymiss.keys.configs import fields_of
from whymiss.runtime import code_objects
from whymiss.runtime.internals.inputs import Model

CLASS = "__class__"
MAX_DEPTH = 40
Source = dict[str, str]
"""`path` and `hash`, as vLLM lists a file, and `module` if the code lives in one."""

_CONSTANTS = (bool, int, float, str, bytes, tuple, list, dict, frozenset, set)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def to_json(value: object, name: str, depth: int = 0) -> Any:
    """Convert a value to JSON data. `name` is the dotted field name to use in an error."""
    if depth > MAX_DEPTH:
        field = ".".join(name.split(".")[:3])
        raise WhymissError(f"{field} holds itself, or nests deeper than {MAX_DEPTH} levels.")
    if (fields := fields_of(value)) is not None:
        section = {key: to_json(item, f"{name}.{key}", depth + 1) for key, item in fields.items()}
        return section | class_tag(value)
    match value:
        case Enum():
            return f"{type(value).__qualname__}({to_json(value.value, name, depth + 1)!r})"
        case Mapping():
            return sorted((to_json(pair, name, depth + 1) for pair in value.items()), key=digest)
        case Set():
            return sorted((to_json(item, name, depth + 1) for item in value), key=digest)
        case list() | tuple() | range():
            return [to_json(item, f"{name}[{at}]", depth + 1) for at, item in enumerate(value)]
        case _ if callable(uuid := getattr(value, "uuid", None)) and not isinstance(value, type):
            return to_json(uuid(), name, depth + 1)
    return _scalar(value, name)


def class_tag(section: object) -> dict[str, str]:
    """Return a section's class as a field, since two classes may have the same fields."""
    return {} if isinstance(section, Mapping) else {CLASS: type(section).__qualname__}


def _scalar(value: object, name: str) -> Any:
    match value:
        case np.generic():
            return _scalar(value.item(), name)
        case float() if not math.isfinite(value):
            return f"float('{value}')"
        case None | bool() | int() | float() | str():
            return value
        case bytes():
            return value.hex()
        case os.PathLike():
            return os.fsdecode(value)
        case complex() | torch.dtype() | torch.device():
            return str(value)
        case type() | FunctionType() | BuiltinFunctionType() if "<" not in value.__qualname__:
            return f"{value.__module__}.{value.__qualname__}"
    raise WhymissError(
        f"{name} is a {type(value).__qualname__}, which has no hash that is the same in every "
        "process. Hold plain data there, give it a uuid() method, or opt out with ignore=."
    )


def hashed_sources(model: Model, modules: Iterable[str]) -> list[Source]:
    """Hash these modules' files as they are now, and the model's code that has no file."""
    listed = [_hash_file(name, file) for name in set(modules) if (file := file_of(name))]
    fileless: dict[str, list[str]] = {}
    for item in _fileless_definitions(model):
        fileless.setdefault(_top_level_name(item), []).append(_live_digest(item))
    listed += [
        {"path": name, "hash": digest(sorted(set(parts)))} for name, parts in fileless.items()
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
        "hash": digest(content),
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
                constants[name] = to_json(value, name)
    return digest([code, constants])


def _globals_named(function: FunctionType) -> dict[str, Any]:
    names = {
        instruction.argval
        for code in code_objects.nested(function.__code__)
        for instruction in dis.get_instructions(code)
        if instruction.opname == "LOAD_GLOBAL"
    }
    return {name: function.__globals__[name] for name in names if name in function.__globals__}
