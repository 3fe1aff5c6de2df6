"""Turn settings into JSON that is the same in every process, and hash it."""

import hashlib
import json
import math
import os
from collections.abc import Mapping, Set
from enum import Enum
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch

from whymiss.errors import WhymissError
from whymiss.keys.configs import fields_of

CLASS = "__class__"
MAX_DEPTH = 40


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
