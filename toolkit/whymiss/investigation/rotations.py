"""Group the files of a rotated log, order them, and find those that repeat another."""

import re
from collections.abc import Generator, Sequence
from contextlib import closing

from whymiss.errors import WhymissError
from whymiss.findings import grouped
from whymiss.investigation.loaded import NamedPath

# logrotate numbers its older files, and it and the kubelet may date them instead.
_ROTATED = re.compile(r"(.*\.[a-z]{3,6})(?:\.(\d{1,3})|[.-](\d{4}-?\d\d-?\d\d[-_\d]*))?")
_MOST_COMPARED = 8


def uncompressed(name: str) -> str:
    """Return a file's name without the ending that compression added."""
    return re.sub(r"\.(gz|bz2|xz|zst)$", "", name)


def group_rotated(items: Sequence[NamedPath]) -> list[list[NamedPath]]:
    """Group the files by the log that they were rotated from, oldest first."""

    def parts(item: NamedPath) -> tuple[str, str | None, str | None]:
        match = _ROTATED.fullmatch(name := uncompressed(item.name))
        return (match[1], match[2], match[3]) if match else (name, None, None)

    def age(item: NamedPath) -> tuple[bool, int, str]:
        _, number, date = parts(item)
        return not (number or date), -int(number or 0), date or ""

    return [sorted(one, key=age) for one in grouped(items, lambda item: parts(item)[0]).values()]


def copies(items: Sequence[NamedPath]) -> dict[NamedPath, NamedPath]:
    """Map each file to another of its log that starts with all of it, as `gzip -k` leaves."""
    found: dict[NamedPath, NamedPath] = {}
    for log in (log for log in group_rotated(items) if len(log) > 1):
        for alike in grouped(log, _first_line).values():
            # Of two equal files, the one that needs no unpacking stays.
            few = sorted(alike, key=lambda item: item.name == uncompressed(item.name))[
                -_MOST_COMPARED:
            ]
            for part in few:
                others = (one for one in few if one != part and one not in found)
                if whole := next((one for one in others if _starts_with(one, part)), None):
                    found[part] = whole
    return found


def _blocks(item: NamedPath) -> Generator[bytes]:
    with item.opened() as source:
        yield from (block for _, block in source.blocks(keep_prefixes=True))


def _first_line(item: NamedPath) -> str:
    with item.opened() as source:
        return source.head.partition("\n")[0]


def _starts_with(whole: NamedPath, part: NamedPath) -> bool:
    ahead = b""
    try:
        with closing(_blocks(whole)) as longer, closing(_blocks(part)) as shorter:
            for block in shorter:
                while len(ahead) < len(block) and (more := next(longer, b"")):
                    ahead += more
                if not ahead.startswith(block):
                    return False
                ahead = ahead[len(block) :]
    except WhymissError:
        return False  # Reading it says what is wrong.
    return True
