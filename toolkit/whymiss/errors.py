"""The one error that bad input raises, and the warnings."""

import operator
from collections.abc import Collection
from difflib import get_close_matches
from typing import Self, SupportsIndex

from whymiss import credentials, prose


class WhymissError(Exception):
    """Bad input. The message names the file, the line and the cause."""

    def __str__(self) -> str:
        """The message, safe to print although it may quote the input."""
        return prose.printable(credentials.hidden(super().__str__()))

    @classmethod
    def at(cls, source: object, line: int | None, cause: str) -> Self:
        place = source if line is None else f"{source}, line {line}"
        return cls(f"{place}: {cause}")

    def _render_traceback_(self) -> list[str]:
        """In a notebook, show the message alone. The fault is in the input, not in these frames."""
        return [f"WhymissError: {self}"]


class DamagedInputWarning(UserWarning):
    """Part of a file could not be read. The result holds the rest, and says so in its notes."""


class HoldsPromptsWarning(UserWarning):
    """A file that was just saved holds prompts, as text or as token ids."""


def checked_count(name: str, value: object, least: int, most: int) -> int:
    """A whole number within its limits, as an int."""
    is_flag = isinstance(value, bool)
    if isinstance(value, SupportsIndex) and not is_flag and least <= operator.index(value) <= most:
        return operator.index(value)
    raise WhymissError(f"{name} must be a whole number from {least} to {most:,}, not {value!r}.")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value that is not among `choices`, and suggest the nearest."""
    if isinstance(value, str) and value in choices:
        return
    nearest = get_close_matches(str(value), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise WhymissError(
        f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.{hint}"
    )
