"""Walk and hash code objects."""

import hashlib
from collections.abc import Iterator
from types import CodeType


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def digest(code: CodeType) -> str:
    """Hash what code does, so that it is the same in whichever cell and on whichever line."""

    def stable(constant: object) -> object:
        if isinstance(constant, CodeType):
            return digest(constant)
        return sorted(map(repr, constant)) if isinstance(constant, frozenset) else repr(constant)

    names = code.co_qualname, code.co_names, code.co_varnames
    parts = code.co_code, names, [*map(stable, code.co_consts)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()
