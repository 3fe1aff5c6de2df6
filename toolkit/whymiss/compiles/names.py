"""Turn Dynamo's names for variables, frames and files back into the user's own."""

import re
from functools import lru_cache
from pathlib import PurePath

from whymiss.compiles import callees
from whymiss.compiles.model import Compile
from whymiss.compiles.profile import NONE, Profile

SOURCE = r"""[^\W\d]\w*(?:\.[^\W\d]\w*(?![\w(])|\[(?:'[^']*'|[^\[\]]*)\])*"""
"""An expression that reaches a value, such as `L['self']._modules['up'].weight`."""

RESULT_OF = "<result of line"
"""The prefix of the name given to an unnamed value that crosses a graph break."""

IN_CLOSURE = ".<locals>."
"""What stands between a function and a variable that it closes over."""

_REWRITES = [
    (re.compile(r"\b[LG]\['([^']+)'\]"), r"\1"),
    (re.compile(r"(?<![\w.])kwargs\['(\w+)'\]"), r"\1"),
    (re.compile(r"\bdict\((type\([^()]*\))(?:\.__mro__\[\d+\])?\.__dict__\)\['(\w+)'\]"), r"\1.\2"),
    (re.compile(r"\.__dict__\['(\w+)'\]"), r".\1"),
    (re.compile(r"\._(?:modules|parameters|buffers)\['(\d+)'\]"), r"[\1]"),
    (re.compile(r"\._(?:modules|parameters|buffers)\['(\w+)'\]"), r".\1"),
    (re.compile(r"\._modules\b"), ""),
    (re.compile(r"\b__import_(\w+)"), lambda found: found[1].replace("_dot_", ".")),
    (re.compile(r"\b__builtins_dict___\d+\['(\w+)'\]"), r"\1"),
    (re.compile(r"\b___(?:from_numpy|as_tensor)\(([^()]+)\)"), r"\1"),
    (re.compile(r"\benviron\.data\[b?('\w+')\]"), r"environ[\1]"),
]
_RESUMED = re.compile(r"torch_dynamo_resume_in_(.+)_at_(\d{1,9})")
_LIBRARY = re.compile(
    r".*[/\\](?:site|dist)-packages[/\\](\w+)|.*[/\\](?:lib/python3[\d.t]*|Lib)[/\\]"
)
_LAST_CELL = re.compile(r"(.*)\.__closure__\[\d+\]\.cell_contents")
_CLOSURE = re.compile(r".*\.cell_contents")
_CLOSURE_HINT = re.compile(
    r"((?:dict\(|type\()*[LG]\[(?:'[^']*'|[^\s,'])*\.cell_contents)"
    r'.*\(HINT: guard on "(\w+)"'
)
_LAYER_NUMBER = re.compile(r"(?<!^args)\[\d+\](?=\.|$)")
_NOTEBOOK_CELL = re.compile(r"^In\[\d+\]$|ipykernel_\d+|<ipython-input-|__marimo__")


@lru_cache(maxsize=16_384)
def plain(source: str) -> str:
    """Rewrite a source as the user would write it: `L['self']._modules['up']` as `self.up`."""
    for pattern, replacement in _REWRITES:
        source = pattern.sub(replacement, source)  # type: ignore[call-overload]
    return source


def source_name(source: str, compiled: Compile) -> str:
    """Return the user's name for a source, seeing through a wrapper's frame or a graph break."""
    name = plain(source)
    if name.startswith(("fn", "args[0]")) and (owner := _wrapped_owner(source, compiled)):
        name = re.sub(rf"^{re.escape(owner)}(?!\w)", "self", name)
    if split := resumed(compiled):
        name = re.sub(r"^___stack\d+", f"{RESULT_OF} {split[1]}>", name)
    if ".cell_contents" in source and (cell := _CLOSURE.match(plain(source))):
        # The function stays in the name, since two closures may each have a variable called so.
        variable = _closure_variables(compiled.guards).get(cell[0])
        name = _LAST_CELL.sub(rf"\1{IN_CLOSURE}{variable}", name) if variable else name
    return compiled.aliases.get(name, name)


def across_layers(name: str) -> str:
    """Mask the indices in a name, so that `layers[0].p` equals `layers[1].p`."""
    return _LAYER_NUMBER.sub("[*]", name)


def function_name(compiled: Compile) -> str:
    """Return the frame's name or, if the frame is only a wrapper, the name of what it wraps."""
    if callees.is_torchs_wrapper(compiled) or callees.is_decorators_wrapper(compiled):
        return module_class(compiled) or compiled.context.get("called") or compiled.function
    return compiled.function


def frame_name(compiled: Compile) -> str:
    """Return the function's name, with the line of the graph break that this frame follows."""
    split = resumed(compiled)
    return f"{split[0]} after line {split[1]}" if split else function_name(compiled)


def whole_function_name(compiled: Compile) -> str:
    """Return the function's name, even for a resume function that follows a graph break in it."""
    return split[0] if (split := resumed(compiled)) else function_name(compiled)


def with_class(function: str, compiled: Compile) -> str:
    """Put the module's class before `forward`, since every module has a method of that name."""
    is_unnamed = function.partition(" ")[0] in ("forward", "__call__")
    owner = is_unnamed and (module_class(compiled) or _profiled_class(compiled))
    return f"{owner}.{function}" if owner else function


def _profiled_class(compiled: Compile) -> str:
    """Name the module of a frame that has no guard on `self`, as one with no parameters."""
    profile = compiled.profile or Profile()
    # A frame with time outside every module is no method: it only calls the first module.
    is_in_module = all(one.module != NONE for one in profile.samples)
    if profile.modules and is_in_module and not resumed(compiled):
        return profile.modules[0].type
    own = (one for one in profile.functions if one.file == compiled.file)
    around = (one for one in own if 0 <= compiled.line - one.first_line < len(one.lines))
    return next((one.name.rpartition(".")[0] for one in around), "")


def module_class(compiled: Compile) -> str:
    return callees.find_callee(compiled).owner_class


def resumed(compiled: Compile) -> tuple[str, int] | None:
    """For a resume function, return the function that the graph break split, and the line."""
    found = _RESUMED.fullmatch(compiled.function)
    return (found[1], int(found[2])) if found else None


def before_breaks(function: str) -> str:
    """Return the name of the function that a resume function continues, or any other as it is."""
    return found[1] if (found := _RESUMED.fullmatch(function)) else function


def in_notebook(file: str) -> bool:
    return _NOTEBOOK_CELL.search(file) is not None


def place(file: str, line: int, function: str) -> str:
    """Name a line for a sentence. A trace has only a cell's made-up file, which means nothing."""
    if file.startswith("In["):
        return f"{file}, line {line}"
    return f"{function}, line {line}" if in_notebook(file) else f"{PurePath(file).name}:{line}"


def library_of(file: str) -> str:
    """Return the installed package that holds a file, `Python` for the standard library, or ''."""
    found = _LIBRARY.match(file)
    return (found[1] or "Python") if found else ""


@lru_cache(maxsize=64)
def _closure_variables(guards: str) -> dict[str, str]:
    """Map the name of each closure's cell to its variable, which torch gives in a hint."""
    hinted = (_CLOSURE_HINT.search(line) for line in guards.splitlines() if "guard on" in line)
    return {plain(found[1]): found[2] for found in hinted if found}


def _wrapped_owner(source: str, compiled: Compile) -> str:
    """Return a wrapper's name for the module that its user knows as `self`."""
    if callees.is_torchs_wrapper(compiled):
        return "" if compiled.guards and callees.find_callee(compiled).owner != "fn" else "fn"
    is_module = callees.find_callee(compiled).owner == "args[0]" or "[0]._modules[" in source
    return "args[0]" if is_module and callees.is_decorators_wrapper(compiled) else ""
