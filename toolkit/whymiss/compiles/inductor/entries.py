"""Parse an Inductor cache entry without unpickling it, and check that its kernels are built.

The fields of the structs here are the saved format: add, never rename.
"""

import pickletools
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, NamedTuple

import xxhash
from msgspec import Struct

from whymiss import files, provenance

Kernels = Literal["built", "lost", "none", "unknown"]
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
_BINDINGS = b"// Python bindings to call"
_MOST_BYTES = 16 * files.MIB
_CPP_KERNEL = "async_compile.cpp_pybinding("
_OTHER_KERNEL = re.compile(r"async_compile\.(?!cpp_pybinding|wait)\w+\(|CodeCache\.load")


class SourceLine(Struct, frozen=True, array_like=True):
    file: str
    line: int
    function: str
    code: str


class GraphEntry(Struct, omit_defaults=True):
    """Describes one file under `fxgraph`. A key has several if their size conditions differ."""

    key: str
    size: int = 0
    """In bytes."""
    written: float = 0
    """The file's time, in seconds since the epoch. Copying may have changed it."""
    lines: list[int] = []
    """What the key was made of, as places in the folder's `lines`. Empty if it went unread."""
    function: str = ""
    source: list[SourceLine] = []
    """The user's lines that the graph came from."""
    torch: str = ""
    seconds: float | None = None
    """How long Inductor took to make it."""
    condition: str = ""
    """The dynamic sizes for which it holds."""
    kernels: Kernels = "unknown"
    is_damaged: bool = False


class InductorContents(Struct, omit_defaults=True):
    entries: list[GraphEntry] = []
    lines: list[str] = []
    """Each `[hash] name: text` once. Entries share nearly all of theirs."""
    notes: list[str] = []
    damage: list[str] = []
    is_artifacts: bool = False
    """Whether this is the file that `save_cache_artifacts` makes, and not a folder."""

    def __post_init__(self) -> None:
        if any(max(map(abs, entry.lines), default=-1) >= len(self.lines) for entry in self.entries):
            raise ValueError("an entry names a line that is not there")

    def lines_of(self, entry: GraphEntry) -> tuple[str, ...]:
        return tuple(map(self.lines.__getitem__, entry.lines))


class UnreadableEntry(Exception):
    """Raised with the reason that an entry cannot be read, worded to follow its name."""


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
    """Extract an entry's fields from its pickle's opcodes, none of which is executed."""
    try:
        with warnings.catch_warnings(action="ignore"):  # A damaged string may have odd escapes.
            atoms = list(_atoms(data))
    except (ValueError, OverflowError, MemoryError):
        raise UnreadableEntry("it is cut short or damaged") from None

    def after(name: str, most: int | None = None) -> list[Any]:
        """Return the atoms after an attribute's name. The first is its value."""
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
    """Extract the user's source lines from the comments that torch prints in a graph."""
    found = dict.fromkeys(_SOURCE_LINE.findall(graph))
    return [SourceLine(file, int(line), function, code) for file, line, function, code in found]


def _is_a_key_line(atom: object) -> bool:
    return isinstance(atom, str) and _KEY_LINE.match(atom) is not None


def _atoms(data: bytes) -> Iterator[str | int | None]:
    """Yield a pickle's strings and integers in order, and None for every other value."""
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


class KernelIndex:
    """Finds whether the C++ kernels of an entry are still built.

    An entry holds their source. Their libraries lie elsewhere in the folder, each beside a copy of
    its source, under a name that depends on the compiler's command. So they are matched by source.
    """

    def __init__(self, root: Path | None, is_whole: bool) -> None:
        """Index `root`, if there is one. `is_whole` is False if only `fxgraph` was copied there."""
        self._root, self._is_whole = root, is_whole

    def state_of(self, code: str) -> Kernels:
        """Return whether the kernels in an entry's generated code are built in this folder."""
        sources = [part.split("'''", 2)[1:2] for part in code.split(_CPP_KERNEL)[1:]]
        if not code or not all(sources):
            return "unknown"
        built = [self._built.get(_digest(one.encode(errors="replace"))) for (one,) in sources]
        if False in built:
            return "lost"
        if None in built:
            # Libraries with no source that we can match may be this entry's.
            return "lost" if self._is_whole and not self._has_unmatched_library else "unknown"
        return "unknown" if _OTHER_KERNEL.search(code) else "built" if built else "none"

    @cached_property
    def _built(self) -> dict[bytes, bool]:
        built: dict[bytes, bool] = {}
        for path in self._files("cpp"):
            with suppress(OSError):
                if path.is_file() and path.stat().st_size <= _MOST_BYTES:
                    provenance.add_source(path)
                    digest = _digest(path.read_bytes().partition(_BINDINGS)[0])
                    built[digest] = built.get(digest) or _has_a_library(path)
        return built

    @cached_property
    def _has_unmatched_library(self) -> bool:
        return not all(_is_there(one.with_suffix(".cpp")) for one in self._files("so"))

    def _files(self, suffix: str) -> list[Path]:
        return list(self._root.glob(f"??/c*.{suffix}")) if self._root else []


def _has_a_library(source: Path) -> bool:
    return any(_is_there(source.with_suffix(suffix)) for suffix in (".so", ".pyd"))


def _is_there(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _digest(source: bytes) -> bytes:
    return xxhash.xxh3_128_digest(b"".join(source.split()))
