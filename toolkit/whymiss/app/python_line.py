"""Write the Python that makes a workbench's result, and bind the result to a variable."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from itertools import count
from pathlib import Path
from types import EllipsisType

from IPython.core.getipython import get_ipython

from whymiss.errors import WhymissError


class Source(str):
    """Python source, which `call` writes as it is."""


def call(function: str, *arguments: object, **options: object) -> Source:
    named = (f"{name}={_written(value)}" for name, value in options.items())
    return Source(f"wm.{function}({', '.join([*map(_written, arguments), *named])})")


def changed_fields(settings: object) -> dict[str, object]:
    """Return the fields of a dataclass that are not at their defaults."""
    assert is_dataclass(settings)
    values = {field: getattr(settings, field.name) for field in fields(settings)}
    return {field.name: value for field, value in values.items() if value != field.default}


def bind(result: object) -> str:
    """Give a result a name in the notebook, unless it has one from here. No name is overwritten."""
    if (shell := get_ipython()) is None:
        raise WhymissError("Variables need a notebook.")
    names = (f"result{f'_{number}' * (number > 1)}" for number in count(1))
    return next(name for name in names if shell.user_ns.setdefault(name, result) is result)


def _written(value: object) -> str:
    match value:
        case Source():
            return value
        case EllipsisType():
            return "..."
        case Path():
            return repr(str(value))
        case list():
            return f"[{', '.join(map(_written, value))}]"
        case Mapping():
            return f"{{{', '.join(f'{key!r}: {_written(item)}' for key, item in value.items())}}}"
    if is_dataclass(value):
        return call(type(value).__name__, **changed_fields(value))
    return repr(value)
