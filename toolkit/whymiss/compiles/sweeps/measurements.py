"""Hold a sweep's measurements. These fields are the saved format: add, never rename."""

import re
from collections.abc import Iterable
from itertools import product, starmap
from typing import Annotated, Literal, NamedTuple, Self

from msgspec import Meta, Struct, field

from whymiss.compiles.model import Trace
from whymiss.errors import WhymissError

Shape = tuple[int, ...]
State = Literal["cold", "portable", "disk", "aot", "memory", "eager"]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Ratio = Annotated[float, Meta(ge=0, le=1e18)]

STATES: dict[State, str] = {
    "cold": "a new process and an empty cache folder",
    "portable": "an empty folder, filled by torch.compiler.load_cache_artifacts",
    "disk": "a new process, and the folder that the cold start left",
    "aot": "a new process that loads an ahead-of-time artifact, and does not trace",
    "memory": "a later call in the same process",
    "eager": "the model uncompiled, to show after how many calls compiling pays off",
}
FIRST_CALL_STATES: tuple[State, ...] = ("cold", "portable", "disk", "aot")

DEFAULT_VARIANT = "default"


class Cell(NamedTuple):
    """Identifies one measurement of a sweep."""

    shape: Shape
    variant: str
    state: State

    @classmethod
    def create(cls, shape: Shape, variant: str, state: State) -> Self:
        """Make a cell. Eager compiles nothing, so all variants share its cell."""
        return cls(shape, DEFAULT_VARIANT if state == "eager" else variant, state)


class Gap(Struct, frozen=True):
    """Says why a measurement is missing."""

    kind: Literal[
        "bad input",
        "compile failed",
        "unsupported",
        "not applicable",
        "load failed",
        "crashed",
        "cancelled",
    ]
    reason: str = ""


class Quartiles(Struct, frozen=True):
    low: Ratio
    median: Ratio
    high: Ratio


class Measurement(Struct, omit_defaults=True):
    """Records a call at one shape, in one cache state."""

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
    variant: str = DEFAULT_VARIANT
    over_eager: Quartiles | None = None
    """For a later call, how many times as fast it was as the eager calls it took turns with."""
    settling: Seconds = 0
    """For a later call, what those between it and the first took beyond its own time."""
    busy: bool = False
    """Whether other processes took much of the machine meanwhile."""

    @property
    def cell(self) -> Cell:
        return Cell.create(self.shape, self.variant, self.state)

    @property
    def seconds(self) -> float | None:
        return None if self.gap else sum(self.phases.values())


class Measurements(Struct, omit_defaults=True):
    model: str
    shapes: list[Shape]
    states: list[State]
    dynamic: bool = False
    items: list[Measurement] = []
    """With those that others depend on: cold for any cache, and memory for a break-even."""
    one_time: dict[str, Seconds] = {}
    machine: dict[str, str] = {}
    """The device, hardware, threads, and torch and Python versions."""
    notes: list[str] = []
    variants: list[str] = field(default_factory=lambda: [DEFAULT_VARIANT])
    backward: bool = False

    def cells(self, shapes: Iterable[Shape]) -> list[Cell]:
        """List the cells that were asked for at these shapes."""
        cells = product(shapes, self.variants, self.states)
        return list(dict.fromkeys(starmap(Cell.create, cells)))


def parse_shapes(text: str) -> list[Shape]:
    """Parse shapes as people type them: `1x8, 1x32` or `(1, 8), (1, 32)`."""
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
