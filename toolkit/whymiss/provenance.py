"""Tracks which files each result was read from, so that writing it never replaces one of them."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")

_read: ContextVar[set[str] | None] = ContextVar("read", default=None)


class HasSources:
    """Lets a result remember the files that it was read from."""

    _source_files: frozenset[str] = frozenset()
    """The real paths of the files that it was made from."""

    def _was_read_from(self, path: str | os.PathLike[str]) -> bool:
        """Tell whether this is one of its sources, by any name or link."""
        path = os.path.expanduser(path)  # noqa: PTH111 (Path's raises for an unknown user)
        return os.path.isfile(path) and any(_is_same(path, one) for one in self._source_files)  # noqa: PTH113


Made = TypeVar("Made", bound=HasSources)


def add_source(path: str | os.PathLike[str]) -> None:
    """Count a file among the sources of the result that is being made."""
    if (read := _read.get()) is not None:
        with suppress(ValueError):  # A name with a null byte, which its reader refuses.
            read.add(os.path.realpath(path))


def tracked(make: Callable[Arguments, Made]) -> Callable[Arguments, Made]:
    """Give a function's result the files that it reads, and the sources of its arguments."""

    @wraps(make)
    def tracking(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Made:
        read = set(_sources_of([*args, *kwargs.values()]))
        token = _read.set(read)
        try:
            made = make(*args, **kwargs)
        finally:
            _read.reset(token)
        made._source_files |= read
        if (outer := _read.get()) is not None:
            outer |= read
        return made

    return tracking


def inherit(made: Made, parent: HasSources) -> Made:
    """Give a part of a result the sources of the whole."""
    made._source_files |= parent._source_files
    return made


def _sources_of(arguments: Iterable[object]) -> Iterable[str]:
    for argument in arguments:
        for one in argument if isinstance(argument, list | tuple) else [argument]:
            if isinstance(one, HasSources):
                yield from one._source_files
            elif hasattr(one, "fileno"):  # An open file. Not every kind has a name.
                with suppress(OSError, ValueError, TypeError):
                    yield os.path.realpath(f"/dev/fd/{one.fileno()}")
                    yield os.path.realpath(getattr(one, "name", ""))


def _is_same(path: str | os.PathLike[str], source: str) -> bool:
    return os.path.exists(source) and os.path.samefile(path, source)  # noqa: PTH110, PTH121
