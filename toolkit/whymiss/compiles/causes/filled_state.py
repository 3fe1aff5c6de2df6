"""Recognise state that compiled code fills in itself, as an optimizer does in its first step."""

import re

from whymiss.compiles import names
from whymiss.compiles.model import Compile, Write

# Guards that hold while something is empty. A failed guard on a length has the opposite sign.
_EMPTY = [
    re.compile(pattern)
    for pattern in (
        r"len\((?P<source>.+)\) [=!]= 0",
        r"not ___dict_contains\('(?P<member>\w+)', (?P<source>.+?)(?:\.__dict__)?\)",
        r"not hasattr\((?P<source>.+), '(?P<member>\w+)'\)",
        r"(?P<source>.+) (?:is|==) (?:None|False)",
        r"not (?P<source>.+)",
    )
]


def is_filled(guard: str, before: Compile, after: Compile) -> bool:
    """Tell whether a guard failed because `before` filled something empty, which then stays so."""
    empty = next(filter(None, (form.fullmatch(names.plain(guard)) for form in _EMPTY)), None)
    if not empty:
        return False
    member = empty.groupdict().get("member")
    name = f"{empty['source']}.{member}" if member else empty["source"]
    # A second store to a key leaves a dict as it was. A second append does not so leave a list.
    keeps_growing = any(
        names.plain(one.source) == name and "dict" not in one.type.lower() for one in after.writes
    )
    return not keeps_growing and any(_changes(one, name) for one in before.writes)


def _changes(write: Write, name: str) -> bool:
    """Tell whether a write is to this container, or to the object of which this is a member."""
    owner = names.plain(write.source)
    if not (member := re.fullmatch(rf"{re.escape(owner)}(?:\.(\w+)|\[[^\[\]]+\])?", name)):
        return False
    return not member[1] or re.search(rf"\b{member[1]}\b", write.code) is not None
