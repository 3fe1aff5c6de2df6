"""The one error that bad input raises, and the warnings."""

import operator
from collections.abc import Callable, Collection
from difflib import get_close_matches
from typing import Self, SupportsIndex

from whymiss import credentials, prose


class WhymissError(Exception):
    """Bad input. The message names the file, the line and the cause, which are also fields.

    `option` is the argument that is wrong or, with a file, the one that may get past the error.
    """

    def __init__(
        self,
        reason: str,
        file: str | None = None,
        line: int | None = None,
        option: str | None = None,
    ) -> None:
        super().__init__(reason)
        self.reason, self.file, self.line, self.option = reason, file, line, option

    @classmethod
    def at(cls, source: object, line: int | None, reason: str, option: str | None = None) -> Self:
        return cls(reason, str(source), line, option)

    def __str__(self) -> str:
        return self.message()

    def message(self, name_of: Callable[[str], str] = str) -> str:
        """Return the message, safe to print. `name_of` gives an interface's name for an option."""
        text = self.reason
        if self.file is not None:
            text = f"{self.file}{'' if self.line is None else f', line {self.line}'}: {text}"
        elif self.option:
            text = f"{name_of(self.option)} {text}"
        return prose.printable(credentials.hidden(text))

    def with_name(self, path: object, name: str) -> Self:
        """Return the error with another name for a file or folder, such as a temporary copy's."""
        if self.file is not None and self.file.startswith(str(path)):
            self.file = name + self.file.removeprefix(str(path))
        return self

    def _render_traceback_(self) -> list[str]:
        """Show a notebook the message alone. The fault is in the input, not in these frames."""
        return [f"WhymissError: {self}"]


class DamagedInputWarning(UserWarning):
    """Part of a file could not be read. The result holds the rest, and says so in its notes."""


class HoldsPromptsWarning(UserWarning):
    """A file that was just saved holds prompts, as text or as token ids."""


def checked_count(name: str, value: object, least: int, most: int) -> int:
    """Return a whole number as an int, or refuse one that is outside its limits."""
    is_flag = isinstance(value, bool)
    if isinstance(value, SupportsIndex) and not is_flag and least <= operator.index(value) <= most:
        return operator.index(value)
    reason = f"must be a whole number from {least} to {most:,}, not {value!r}."
    raise WhymissError(reason, option=name)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse a value that is not among `choices`, and suggest the nearest."""
    if isinstance(value, str) and value in choices:
        return
    nearest = get_close_matches(str(value), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    reason = f"must be one of {', '.join(map(repr, choices))}, not {value!r}.{hint}"
    raise WhymissError(reason, option=name)
