"""What a sweep measured, as plain data. These fields are the saved format: add, never rename."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct

from whymiss.compiles.model import Trace
from whymiss.errors import WhymissError

Shape = tuple[int, ...]
State = Literal["cold", "portable", "disk", "aot", "memory"]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]

STATES: dict[State, str] = {
    "cold": "a new process and an empty cache folder",
    "portable": "an empty folder, filled by torch.compiler.load_cache_artifacts",
    "disk": "a new process, and the folder that the cold start left",
    "aot": "a new process that loads an ahead-of-time artifact, and does not trace",
    "memory": "a later call in the same process",
}


class Gap(Struct, frozen=True):
    """Why a state has no time."""

    kind: Literal[
        "bad input", "compile failed", "unsupported", "load failed", "crashed", "cancelled"
    ]
    reason: str = ""


class Measurement(Struct, omit_defaults=True):
    """The first call at one shape, in one state."""

    shape: Shape
    state: State
    observed: str | None = None
    """A state, or `partial` where only some graphs hit, or `eager` where none was compiled."""
    phases: dict[str, Seconds] = {}
    trace: Trace | None = None
    gap: Gap | None = None
    built_kernels: bool = False
    """Whether the C++ compiler wrote a library. Its span appears in a trace even when not."""
    note: str = ""

    @property
    def seconds(self) -> float | None:
        return None if self.gap else sum(self.phases.values())


class Measurements(Struct, omit_defaults=True):
    model: str
    shapes: list[Shape]
    states: list[State]
    dynamic: bool = False
    items: list[Measurement] = []
    """Cold is among them even if it was not asked for, because the other states start from it."""
    one_time: dict[str, Seconds] = {}
    machine: dict[str, str] = {}
    """The device, hardware, threads, and torch and Python versions."""
    notes: list[str] = []


def parse_shapes(text: str) -> list[Shape]:
    """Shapes as people type them: `1x8, 1x32` or `(1, 8), (1, 32)`."""
    bracketed = re.findall(r"[(\[]([^()\[\]]*)[)\]]", text)
    outside = re.sub(r"[(\[][^()\[\]]*[)\]]|[][]", " ", text)
    joined = re.split(r"[,;\s]+", re.sub(r"\s*[xX×*]\s*", "x", outside))
    written = [part.replace(",", " ").split() for part in bracketed]
    written += [part.split("x") for part in joined if part]
    if not written or not all(
        sizes and all(re.fullmatch(r"[1-9][0-9]{0,11}", size) for size in sizes)
        for sizes in written
    ):
        raise WhymissError(f"Write shapes like 1x8, 1x32, not {text!r:.80}.")
    return [tuple(map(int, sizes)) for sizes in written]
