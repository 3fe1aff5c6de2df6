"""Telling code objects apart by what they do."""

import hashlib
from collections.abc import Iterator
from types import CodeType


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def digest(code: CodeType) -> str:
    """The same wherever the code stands, in whichever cell or on whichever line."""

    def stable(constant: object) -> object:
        if isinstance(constant, CodeType):
            return digest(constant)
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)

    names = code.co_qualname, code.co_names, code.co_varnames
    parts = code.co_code, names, [*map(stable, code.co_consts)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()
