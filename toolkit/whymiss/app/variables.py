"""The notebook's own models and recordings."""

import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from IPython.core.getipython import get_ipython

from whymiss.compiles.results import Recording


def models() -> list[str]:
    """The names of modules, and then of the functions that the notebook defines."""
    nn = sys.modules.get("torch.nn")
    functions = _named(lambda value: type(value) is FunctionType and value.__module__ == "__main__")
    return [*_named(lambda value: bool(nn and issubclass(type(value), nn.Module))), *functions]


def recordings() -> list[str]:
    return _named(lambda value: type(value) is Recording)


def model(name: str) -> object:
    """The variable of this name, such as `net` or `net.encoder`, or else the name itself."""
    first, *path = name.split(".")
    found = namespace().get(first)
    for part in path:
        found = getattr(found, part, None)
    return found if callable(found) and name != "tiny" else name


def _named(suits: Callable[[Any], bool]) -> list[str]:
    return [name for name, value in namespace().items() if name[:1] != "_" and suits(value)]


def namespace() -> dict[str, Any]:
    return dict(getattr(get_ipython(), "user_ns", {}))
