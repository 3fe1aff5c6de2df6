"""Walking a folder, in the order that a person would sort its names."""

import os
import re
from collections.abc import Callable, Container, Iterator
from pathlib import Path


def in_natural_order(name: str) -> list[str]:
    """Return a key that sorts call-9 before call-10."""
    return [part.zfill(20) for part in re.split(r"(\d+)", name)]


def walk(
    top: Path, on_error: Callable[[OSError], None] | None = None
) -> Iterator[tuple[Path, list[str], list[str]]]:
    """Yield each folder with the names of its subfolders and files, as `os.walk` does.

    Take names out of the subfolders to pass over them. A link to a folder is never entered.
    """
    for folder, subfolders, names in os.walk(top, onerror=on_error):
        subfolders.sort(key=in_natural_order)
        yield Path(folder), subfolders, sorted(names, key=in_natural_order)


def visible_files(top: Path, apart_from: Container[Path] = ()) -> Iterator[Path]:
    """Yield the regular files under a folder, at any depth, that are not hidden."""
    for folder, subfolders, names in walk(top):
        subfolders[:], names = (
            [name for name in listed if name[0] != "." and folder / name not in apart_from]
            for listed in (subfolders, names)
        )
        yield from filter(Path.is_file, map(folder.joinpath, names))
