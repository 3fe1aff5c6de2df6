"""Identify the model or function behind a wrapper: torch's own around a module, or a decorator.

Dynamo caches by code object, so everything that one wrapper wraps shares a frame.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from whymiss.compiles.model import Compile

_CLASS = r"[^\n]*?type=<class '([^']*)'>"
_FIRST_ARGUMENT = "L['args'][0]"
_OWNER = re.compile(rf"source=(L\['(?:self|fn)'\]|{re.escape(_FIRST_ARGUMENT)}), {_CLASS}")
_DATA = re.compile(r"\w+$|(?:torch\.(?:Tensor|nn\.parameter)|numpy|collections)\b")
_WRAPPED_CODE = re.compile(
    r"___check_obj_id\((L\['\w+'\](?:\.__closure__\[\d+\]\.cell_contents)*)\.__code__, (\d+)\)"
)
_COLLECTION = re.compile(r"source=L\['(\w+)'\], [^\n]*?type=<class '(tuple|dict)'>")
_CHILD = re.compile(rf"source=L\['fn'\]\._modules\[('[^']*')\], {_CLASS}")
_MODULE_MEMBERS = ("._modules", "._parameters", "._buffers", ".__dict__['_modules']", ".training")


class Callee(NamedTuple):
    """What a frame calls, as far as its guards show."""

    passes_arguments_on: bool = False
    owner: str = ""
    """The frame's name for the object whose method runs, such as `args[0]`."""
    owner_class: str = ""
    receiver: str = ""
    """The full class name of the owner, or of a first argument that may be the owner."""
    functions: tuple[tuple[str, str], ...] = ()
    """Each function that the frame calls through a variable, with the id of its code."""
    children: tuple[tuple[str, str], ...] = ()
    starred: str = ""
    """The frame's name for `*args`."""


def is_torchs_wrapper(compiled: Compile) -> bool:
    return compiled.function == "inner" and compiled.file.endswith("external_utils.py")


def is_decorators_wrapper(compiled: Compile) -> bool:
    callee = find_callee(compiled)
    is_method = compiled.function in ("forward", "__call__")
    return callee.passes_arguments_on and bool(callee.functions) and not is_method


def find_callee(compiled: Compile) -> Callee:
    return _parse_guards(compiled.guards)


def differ(before: Compile, after: Compile) -> bool:
    """Tell whether two compiles of one frame are of different models or functions."""
    old, new = find_callee(before), find_callee(after)
    if not (old.passes_arguments_on and new.passes_arguments_on):
        return False
    if old.receiver != new.receiver:
        return True
    if is_torchs_wrapper(after):
        sizes = {tensor.source: tensor.shape for tensor in before.inputs if tensor.is_weight}
        resized = any(sizes.get(one.source, one.shape) != one.shape for one in after.inputs)
        if resized or old.children != new.children:
            return True
    code_ids = dict(old.functions)
    return any(code_ids.get(name, code_id) != code_id for name, code_id in new.functions)


@lru_cache(maxsize=512)
def _parse_guards(guards: str) -> Callee:
    classes = dict(_OWNER.findall(guards))
    modules = [one for one in classes if any(one + member in guards for member in _MODULE_MEMBERS)]
    selves = [one for one, kind in classes.items() if one != _FIRST_ARGUMENT and kind != "function"]
    owner = next(iter([one for one in selves if one in modules] or modules or selves), "")
    named = re.sub(r"L\['(\w+)'\]", r"\1", owner), classes.get(owner, "").rpartition(".")[2]
    collections = {kind: name for name, kind in _COLLECTION.findall(guards)}
    if len(collections) < 2 and {"args", "kwargs"}.isdisjoint(collections.values()):
        return Callee(False, *named)
    # A frame that breaks at once has not looked inside its first argument, which may be `self`.
    receiver = classes.get(owner or _FIRST_ARGUMENT, "")
    receiver = "" if _DATA.match(receiver) and not owner else receiver
    functions, children = _WRAPPED_CODE.findall(guards), _CHILD.findall(guards)
    starred = "args" if "source=L['args']," in guards else collections.get("tuple", "")
    return Callee(True, *named, receiver, tuple(functions), tuple(children), starred)
