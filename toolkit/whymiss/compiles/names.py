"""Dynamo's names for things, turned back into the user's own."""

import re
from functools import lru_cache
from pathlib import PurePath

from whymiss.compiles.model import Compile

SOURCE = r"""[A-Za-z_]\w*(?:\.[A-Za-z_]\w*(?![\w(])|\[(?:'[^']*'|[^\[\]]*)\])*"""
"""An expression that reaches a value, such as `L['self']._modules['up'].weight`."""

RESULT_OF = "<result of line"
"""How the name starts of a value that crosses a graph break with no name of its own."""

_REWRITES = [
    (re.compile(r"\b[LG]\['([^']+)'\]"), r"\1"),
    (re.compile(r"^kwargs\['(\w+)'\]"), r"\1"),
    (re.compile(r"\._modules\['(\d+)'\]"), r"[\1]"),
    (re.compile(r"\.(?:_modules|_parameters|_buffers|__dict__)\['(\w+)'\]"), r".\1"),
    (re.compile(r"\b__import_(\w+)"), lambda found: found[1].replace("_dot_", ".")),
    (re.compile(r"\b__builtins_dict___\d+\['(\w+)'\]"), r"\1"),
    (re.compile(r"\b___from_numpy\((.+)\)"), r"\1"),
    (re.compile(r"\benviron\._data\[b?('\w+')\]"), r"environ[\1]"),
]
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_(\d{1,9})")
_MODULE_CLASS = re.compile(r"source=L\['(?:self|fn)'\], .*?type=<class '(?:[^']*\.)?(\w+)'>")
_NOTEBOOK_CELL = re.compile(r"ipykernel_\d+|<ipython-input-|__marimo__")


@lru_cache(maxsize=16_384)
def plain(source: str) -> str:
    for pattern, replacement in _REWRITES:
        source = pattern.sub(replacement, source)  # type: ignore[call-overload]
    return source


def of_source(source: str, compiled: Compile) -> str:
    name = plain(source)
    if _wraps_a_module(compiled):
        name = re.sub(r"^fn\b", "self", name)
    if split := resumed(compiled):
        name = re.sub(r"^___stack\d+", f"{RESULT_OF} {split[1]}>", name)
    return compiled.aliases.get(name, name)


def of_function(compiled: Compile) -> str:
    """The frame's name, or the module's class where the frame is only torch's wrapper."""
    return (_wraps_a_module(compiled) and module_class(compiled)) or compiled.function


def of_whole_function(compiled: Compile) -> str:
    """The function's name, even for a piece of it that follows a graph break."""
    return split[0] if (split := resumed(compiled)) else of_function(compiled)


def module_class(compiled: Compile) -> str:
    return _module_class(compiled.guards)


@lru_cache(maxsize=256)
def _module_class(guards: str) -> str:
    found = _MODULE_CLASS.search(guards)
    return found[1] if found else ""


def resumed(compiled: Compile) -> tuple[str, int] | None:
    """For the code after a graph break, the function that was split and the line."""
    found = _RESUMED.fullmatch(compiled.function)
    return (found[1], int(found[2])) if found else None


def in_notebook(file: str) -> bool:
    return _NOTEBOOK_CELL.search(file) is not None


def place(file: str, line: int, function: str) -> str:
    # A cell's file has a made-up name, which would mean nothing to its author.
    return f"{function}, line {line}" if in_notebook(file) else f"{PurePath(file).name}:{line}"


def _wraps_a_module(compiled: Compile) -> bool:
    return compiled.function == "inner" and compiled.file.endswith("external_utils.py")
