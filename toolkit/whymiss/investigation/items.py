"""A file or folder of the evidence, under the name that the report gives it."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from whymiss import files


class Item(NamedTuple):
    name: str
    """What the report calls it."""
    path: Path

    def opened(self) -> AbstractContextManager[files.Source]:
        return files.opened(self.path, warn=False, name=self.name)

    def child(self, name: str) -> "Item":
        return Item(f"{self.name}/{name}" if self.name else name, self.path / name)


def opened_in_turn(items: Sequence[Item]) -> Iterator[files.Source]:
    for item in items:
        with item.opened() as source:
            yield source
