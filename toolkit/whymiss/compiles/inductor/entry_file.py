"""Reading an entry's pickle as a list of instructions, none of which is ever carried out."""

import pickletools
import re
import warnings
from collections.abc import Iterator
from itertools import takewhile
from typing import Any, NamedTuple

from whymiss.compiles.inductor.contents import SourceLine

MAX_INSTRUCTIONS = 1_000_000
"""An entry has a few thousand, and a few more for each input and each operation."""

_START = re.compile(rb"\x80[\x02-\x05].{0,16}torch\._inductor\.\w+.{1,8}CompiledFxGraph", re.S)
_KEY_LINE = re.compile(r"\[\w+\] ")
_FRAME = re.compile(r'\s*File "[^\n]{0,4096}?", line \d+, in (\S+)')
_SOURCE_LINE = re.compile(
    r"^ *# (?:Backward of forward node: )?File: (.{1,4096}?):(\d{1,9}) in (\S+), code: (.*)", re.M
)
_RELEASE = re.compile(r"^# torch version: (\d[\w.+-]{0,60})$", re.M)

_PUTS = {"MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT"}
_GETS = {"GET", "BINGET", "LONG_BINGET"}
_PUNCTUATION = {"PROTO", "FRAME", "MARK", "EMPTY_LIST", "APPEND", "APPENDS"}


class UnreadableEntry(Exception):
    """The message says why, to follow the file's name."""


class EntryFields(NamedTuple):
    key: str
    lines: list[str]
    function: str
    source: list[SourceLine]
    torch: str
    seconds: float | None
    condition: str
    code: str
    """What Inductor generated, with the source of its kernels."""


def is_an_entry(start: bytes) -> bool:
    return _START.match(start) is not None


def fields_in(data: bytes) -> EntryFields:
    try:
        with warnings.catch_warnings(action="ignore"):  # A damaged string may have odd escapes.
            atoms = list(_atoms(data))
    except (ValueError, OverflowError, MemoryError):
        raise UnreadableEntry("it is cut short or damaged") from None

    def after(name: str, most: int | None = None) -> list[Any]:
        """What follows an attribute's name, which starts with its value."""
        start = atoms.index(name) + 1 if name in atoms else len(atoms)
        return atoms[start : start + most if most else None]

    def text(name: str) -> str:
        return next((atom for atom in after(name, 1) if isinstance(atom, str)), "")

    nanoseconds = next(iter(after("_time_taken_ns", 1)), None)
    frames = (_FRAME.match(atom) for atom in after("cache_linemap", 12) if isinstance(atom, str))
    source = source_lines(text("inductor_post_grad_graph_str"))
    outermost = [*(frame[1] for frame in frames if frame), *(one.function for one in source), ""]
    release = _RELEASE.search(text("runnable_graph_str"))
    return EntryFields(
        text("_fx_graph_cache_key"),
        list(takewhile(_is_a_key_line, after("_fx_graph_cache_debug_lines"))),
        outermost[0],
        source,
        release[1] if release else "",
        nanoseconds / 1e9 if isinstance(nanoseconds, int) and 0 <= nanoseconds < 2**63 else None,
        text("guards_expr"),
        text("source_code"),
    )


def source_lines(graph: str) -> list[SourceLine]:
    """The user's lines, from the comments that torch prints in a graph."""
    found = dict.fromkeys(_SOURCE_LINE.findall(graph))
    return [SourceLine(file, int(line), function, code) for file, line, function, code in found]


def _is_a_key_line(atom: object) -> bool:
    return isinstance(atom, str) and _KEY_LINE.match(atom) is not None


def _atoms(data: bytes) -> Iterator[str | int | None]:
    """A pickle's strings and integers in order, with None for each other thing that it makes."""
    memo: dict[object, str | int | None] = {}
    last: str | int | None = None
    for number, (instruction, argument, _) in enumerate(pickletools.genops(data)):
        name = instruction.name
        if number > MAX_INSTRUCTIONS:
            raise UnreadableEntry(f"it has more than the limit of {MAX_INSTRUCTIONS:,} parts")
        if name in _PUTS:
            memo[len(memo) if argument is None else argument] = last
        elif name in _PUNCTUATION:
            last = last if name == "FRAME" else None
        else:
            value = memo.get(argument) if name in _GETS else argument
            last = value if isinstance(value, str | int) else None
            yield last
