"""Write guards as Python in the user's names, and sort them by whose values they check."""

import re
from enum import Enum

from whymiss.compiles import names
from whymiss.compiles.model import Compile

_DYNAMO_SOURCE = re.compile(rf"(?=\b[LG]\['){names.SOURCE}")
_TENSOR = re.compile(
    r"check_tensor\((.+?), \w+, DispatchKeySet\((\w+).*?\), torch\.(\w+), device=(\w+), "
    r"requires_grad=(\w+), size=\[(.*?)\], stride=\[(.*?)\]\)"
)
_CLASS = r"(?:, type=<(?:class|enum) '(?:[^']*\.)?([^'.]+)'>)?.*"
_TYPE = re.compile(rf"___check_type_id\((.+), \d+\){_CLASS}")
_IDENTITY = re.compile(rf"___check_obj_id\((.+), \d+\){_CLASS}")
_CONTAINS = re.compile(r"(not )?___dict_contains\(('[^']*'|\d+), (.+)\)")
_TORCHS = re.compile(
    r"__import_torch|__builtins_dict|'_dynamo_|_hooks\b|check_no_aliasing|\] is L\[|"
    r"___dict_contains\('\w+', .*\.__dict__\)|__nested_|__import_importlib"
)
_STRUCTURE = re.compile(r"\._(?:parameters|buffers)\b|\._modules(?:\[[^]]*\])?[,)]")


class Owner(Enum):
    """Whose value a guard checks, with the title of that group."""

    VALUES = "Your arguments and variables"
    ATTRIBUTES = "Attributes of your modules"
    STRUCTURE = "Parameters, buffers and the classes of submodules"
    CODE = "That functions and imports are still the same objects"
    TORCH = "torch's own checks"


def owner(guard: str) -> Owner:
    if _TORCHS.search(guard) or not _DYNAMO_SOURCE.search(guard):
        return Owner.TORCH
    if _STRUCTURE.search(guard):
        return Owner.STRUCTURE
    if (found := _IDENTITY.fullmatch(guard)) and _is_class(found):
        return Owner.CODE
    is_code = re.search(
        r"\.__(?:code|defaults|kwdefaults|class|mro)__|G\['(?:__import_|torch')", guard
    )
    if is_code or re.search(r"type=<class '(?:module|\w*function\w*|type|method\w*)'", guard):
        return Owner.CODE
    return Owner.ATTRIBUTES if re.search(r"\._modules\[|L\['self'\]\.", guard) else Owner.VALUES


def as_python(guard: str, compiled: Compile) -> str:
    """Rewrite a guard to read as a condition. `_` stands for a size that may be anything."""
    if tensor := _TENSOR.match(guard):
        name, backend, dtype, index, needs_grad, size, stride = tensor.groups()
        device = backend.lower() + ("" if index == "None" else f":{index}")
        grad = ", requires_grad=True" * (needs_grad == "True")
        sizes = f"shape=[{size}], stride=[{stride}]".replace("None", "_")
        guard = f"{name} is Tensor({sizes}, {dtype}, {device}{grad})"
    elif found := _TYPE.fullmatch(guard):
        guard = f"type({found[1]}) is {found[2] or '<the same class>'}"
    elif found := _IDENTITY.fullmatch(guard):
        guard = f"{found[1]} is <the same {'class' if _is_class(found) else found[2] or 'object'}>"
    elif found := _CONTAINS.fullmatch(guard):
        guard = f"{found[2]} {found[1] or ''}in {found[3]}"
    return _DYNAMO_SOURCE.sub(lambda source: _name(source[0], compiled), guard)


def _is_class(identity: re.Match[str]) -> bool:
    """Tell whether a guard is on a class, for which torch gives the class itself as the type."""
    name = names.plain(identity[1])
    return name.rpartition(".")[2] == identity[2] and not identity[1].startswith("L[")


def _name(source: str, compiled: Compile) -> str:
    """Name a source. A guard on a module's dict of children must not pass for one on the module."""
    return names.source_name(source, compiled) + "._modules" * source.endswith("._modules")
