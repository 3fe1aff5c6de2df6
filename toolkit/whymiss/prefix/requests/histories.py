"""Finding the earlier list of messages that a later one extends, to work only on what is new."""

from collections.abc import Sequence
from operator import is_
from typing import Generic, TypeVar

Value = TypeVar("Value")

LONG = 24
"""A history with fewer messages than this is as quickly done again."""


class Histories(Generic[Value]):
    """Keeps a value for the latest turn of each long conversation.

    Messages are compared by identity, since equal objects may list their keys in another order.
    """

    def __init__(self) -> None:
        self._latest: dict[tuple[int, int], tuple[Sequence[object], Value]] = {}

    def add(self, messages: Sequence[object], value: Value) -> None:
        if len(messages) >= LONG:
            self._latest[len(messages), id(messages[-1])] = messages, value

    def pop(self, messages: Sequence[object], default: Value) -> tuple[int, Value]:
        """Take out the longest history that these messages start with: its length and value."""
        for length in range(len(messages), LONG - 1, -1) if self._latest else ():
            key = length, id(messages[length - 1])
            if key in self._latest and all(map(is_, self._latest[key][0], messages)):
                return length, self._latest.pop(key)[1]
        return 0, default
