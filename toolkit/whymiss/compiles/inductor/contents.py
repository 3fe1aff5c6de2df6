"""What an Inductor cache folder holds, as plain data. These fields are saved: add, never rename."""

from typing import Literal

from msgspec import Struct

Kernels = Literal["built", "lost", "none", "unknown"]


class SourceLine(Struct, frozen=True, array_like=True):
    file: str
    line: int
    function: str
    code: str


class GraphEntry(Struct, omit_defaults=True):
    """One file under `fxgraph`. A key has several if their conditions on sizes differ."""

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

    def __post_init__(self) -> None:
        if any(max(map(abs, entry.lines), default=-1) >= len(self.lines) for entry in self.entries):
            raise ValueError("an entry names a line that is not there")

    def lines_of(self, entry: GraphEntry) -> tuple[str, ...]:
        return tuple(map(self.lines.__getitem__, entry.lines))
