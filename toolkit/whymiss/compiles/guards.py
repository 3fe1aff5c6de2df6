"""Parse Dynamo's guards: what a compile assumed, and which assumption a later call broke."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from whymiss.changes import Aspect
from whymiss.compiles.names import SOURCE, library_of, place
from whymiss.compiles.read import torch_messages

A_TENSOR = "a tensor"

_LONGEST_GUARD = 1000
MOST_PARSED = 512
"""The size of the parse caches. A recompile may be compared with 256 others, torch's default."""
_GUARD_LINE = re.compile(r"^[| ]*\+- [A-Z_]+: (.*)", re.M)
# A comment starts at a hash sign, unless that is inside the string that a value is compared with.
_COMMENTED = re.compile(
    r"""((?:[^#]*? == (?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"))?.*?)(?: # (.*))?"""
)
_IN_STORE = re.compile(r"nn/modules/module\.py:\d+ in __setattr__")
_COMPILE_ID = re.compile(r"(!?[\d/]+): ")
_HINT = re.compile(r" \(HINT|\. Guard failed on a parameter")
_HINT_TEXT = re.compile(
    r"\(HINT: (?!type )(.*)\)|(?:\(|; )(to avoid .*)\)|\. (Guard failed on a parameter.*)"
)
_MANAGER = re.compile(r"GuardManager: source=(.+?), (?:accessed_by=.*?, )?type=<class '([^']*)'>")
_GLOBAL_STATE = re.compile(r"___check_global_state\(\) against (\{.*\})")
_DISPATCH_KEYS = re.compile(r"check_tensor\(.*?DispatchKeySet\((.*?)\)")
_SIZES = re.compile(r"check_tensor\((.+?), \w+, DispatchKeySet.*? size=\[(.*?)\]")
_SUBJECT = rf"(?P<source>{SOURCE})"
_CLASS = r"type=<class '(?:[^']*\.)?(?P<value>\w+)'>"

# Each form of guard: its pattern, the aspect of the source that it checks, and the value if the
# form implies one. The first match wins.
_FORMS = [
    (re.compile(pattern), aspect, implied)
    for pattern, aspect, implied in [
        (rf"check_tensor\({_SUBJECT},", Aspect.VALUE, A_TENSOR),
        # An object that is some dict's key, which torch writes on either side.
        (rf"{_SUBJECT} (?:==|is) list\(dict\.keys\(", Aspect.OBJECT, None),
        (rf"list\(dict\.keys\(.*\] is {_SUBJECT}$", Aspect.OBJECT, None),
        (rf"{_SUBJECT} (?:==|is) (?!.*\b[LG]\[)(?P<value>.+)", Aspect.VALUE, None),
        (rf"len\({_SUBJECT}\) [=!]= (?P<value>\d+)", Aspect.LENGTH, None),
        (rf"___tuple_iterator_len\({_SUBJECT}\) == (?P<value>\d+)", Aspect.LENGTH, None),
        (rf"___normalize_\w+_iter\({_SUBJECT}\) == (?P<value>.+)", Aspect.ITERATOR, None),
        (rf"not {_SUBJECT}$", Aspect.LENGTH, "0"),
        (rf"___check_type_id\({_SUBJECT}, \d+\)(?:, {_CLASS})?", Aspect.TYPE, None),
        (rf"___check_obj_id\({_SUBJECT}, \d+\)", Aspect.OBJECT, None),
        (rf"list\((?:dict\.keys\()?{_SUBJECT}.*\)(?:\[\d+\])? == (?P<value>.+)", Aspect.KEYS, None),
        (rf"KeyError on {_SUBJECT}(?<=\])", Aspect.VALUE, "present"),
    ]
]
_ATTRIBUTE = re.compile(
    rf"hasattr\((?P<source>{SOURCE}), '(?P<name>\w+)'\)"
    rf"|___dict_contains\((?P<key>'[^']*'|\d+), (?P<holder>{SOURCE})\)"
)

# c10's numbers for the dtypes that a mode can hold.
_DTYPES = {5: "float16", 6: "float32", 7: "float64", 15: "bfloat16"}


class Assumption(NamedTuple):
    """What one guard requires of one object, such as that its length is 3."""

    source: str
    aspect: Aspect
    value: str | None


class GuardFailure(NamedTuple):
    """The first guard of one earlier compile that a call failed."""

    compile_id: str
    guard: str
    comment: str
    """The user's line and its place, or else torch's reason for the guard."""
    hint: str = ""

    @property
    def source_line(self) -> str:
        return source_line(self.comment)


def source_line(comment: str) -> str:
    """Extract the code and its location from a guard's comment, without torch's remarks."""
    line = re.split(r" \((?:HINT|user code shown|\S+\.py:\d+ in \S+\)$)", comment)[0].strip()
    is_torchs = line.startswith("duck sizing") or "in init_ambient_guards" in line
    return "" if is_torchs else line


def compile_named(reason: str) -> str:
    """Return the id of the compile whose guard failed, if the reason starts with one."""
    return found[1] if (found := _COMPILE_ID.match(reason)) else ""


def failure(reason: str) -> GuardFailure:
    """Parse one of torch's recompile reasons, such as `0/1: x == 3  # comment`."""
    compile_id = compile_named(reason)
    text = reason.removeprefix(f"{compile_id}: ") if compile_id else reason
    line = text.partition("\n")[0][: 4 * _LONGEST_GUARD]
    guard, comment = _split_comment(line)
    hint = next(filter(None, found.groups())) if (found := _HINT_TEXT.search(line)) else ""
    frames = [frame for frame in torch_messages.stack(text[: 20 * _LONGEST_GUARD]) if frame.code]
    own = [frame for frame in frames if not library_of(frame.file)]
    if own and own[-1] != frames[-1]:  # The user's own line says more than one deep in a library.
        file, number, function, code = own[-1]
        comment = f"{code}  # {place(file, number, function)}"
    return GuardFailure(compile_id, _HINT.split(guard)[0].strip(), comment, hint)


def _split_comment(line: str) -> tuple[str, str]:
    guard, comment = _COMMENTED.fullmatch(line[: 4 * _LONGEST_GUARD]).groups("")  # type: ignore[union-attr]
    return guard.strip()[:_LONGEST_GUARD], comment


def failed_tensor(reason: str) -> str:
    """Return the tensor that a failure such as `tensor 'x' size mismatch` is about, or ''."""
    return found[1] if (found := re.match(r"tensor '(.+?)' \w", reason)) else ""


def listed(tree: str) -> list[tuple[str, str]]:
    """List each guard of a tree with its comment."""
    return [_split_comment(line) for line in _GUARD_LINE.findall(tree)]


def assumption(guard: str) -> Assumption | None:
    for pattern, aspect, implied in _FORMS:
        if found := pattern.match(guard):
            return Assumption(found["source"], aspect, found.groupdict().get("value") or implied)
    if found := _ATTRIBUTE.search(guard):
        holder = found["source"] or found["holder"]
        absent = guard.startswith("not ") or guard.endswith("False")
        source = f"{holder}.{found['name']}" if found["name"] else f"{holder}[{found['key']}]"
        return Assumption(source, Aspect.VALUE, "unset" if absent else None)
    return None


def assumptions(tree: str, others: tuple[str, ...] = ()) -> list[Assumption]:
    """List what a compile's tree of guards requires. `others` are more guards of that compile."""
    commented = map(_split_comment, [*_GUARD_LINE.findall(tree), *others])
    # A store checks that the name is no parameter or buffer, which says nothing of its value.
    lines = (guard for guard, comment in commented if not _IN_STORE.search(comment))
    # Marks such as mark_dynamic show in the shapes, and would only be counted twice.
    return [found for line in lines if "'_dynamo_" not in line and (found := assumption(line))]


@lru_cache(maxsize=MOST_PARSED)
def types(tree: str) -> dict[str, str]:
    """Map the source of each object that a compile's guards check to its class."""
    return dict(_MANAGER.findall(tree))


def by_source(tree: str) -> Iterator[tuple[str, GuardFailure]]:
    """Yield the source that each guard checks, with the guard as it would read if it failed."""
    for would_fail in map(failure, _GUARD_LINE.findall(tree)):
        if assumed := assumption(would_fail.guard):
            yield assumed.source, would_fail


@lru_cache(maxsize=MOST_PARSED)
def modes(guards: str) -> dict[str, str]:
    """Return torch's modes during a compile, as far as its guards record them."""
    found: dict[str, str] = {}
    if state := _GLOBAL_STATE.search(guards):
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            found = _readable_modes(json.loads(state[1]))
    # No guard records inference mode, but under it no tensor has autograd's dispatch key.
    if "grad_mode" in found and (keys := _DISPATCH_KEYS.findall(guards)):
        untracked = all(inference_state(one) != "off" for one in keys)
        found["inference_mode"] = str(untracked and found["grad_mode"] == "False")
    return found


@lru_cache(maxsize=MOST_PARSED)
def open_dimensions(guards: str) -> dict[str, set[int]]:
    """Map each tensor's source to its dynamic dimensions."""
    return {
        source: {dim for dim, size in enumerate(sizes.split(", ")) if size == "None"}
        for source, sizes in _SIZES.findall(guards)
    }


def inference_state(dispatch_keys: str) -> str:
    """Tell from a tensor's dispatch keys whether inference mode was `on`, `off` or `either`.

    A tensor made under the mode and used outside it has the same keys as the reverse.
    """
    if "Autograd" in dispatch_keys:
        return "off"
    return "either" if "ADInplaceOrView" in dispatch_keys else "on"


def _readable_modes(state: dict[str, Any]) -> dict[str, str]:
    autocast = state.pop("autocast_state")
    active = [dtype for dtype, on in zip(autocast["dtype"], autocast["enabled"], strict=True) if on]
    state["autocast"] = ", ".join(str(_DTYPES.get(dtype, dtype)) for dtype in active) or "off"
    state["default_dtype"] = _DTYPES.get(state["default_dtype"], state["default_dtype"])
    for mode in ("allow_bf16_reduce", "allow_fp16_reduce"):
        if type(state.get(mode)) is int:  # An enum: allowed, not allowed, nor may K be split.
            state[mode] = (True, False, (False, False))[state[mode]]
    return {mode: str(value) for mode, value in state.items()}
