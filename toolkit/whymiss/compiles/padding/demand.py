"""The sizes that were asked for, as plain data. These fields are saved: add, never rename."""

from msgspec import Struct

from whymiss import quotes

DEFAULT_LIMIT = 8
"""torch's own `recompile_limit`."""
LARGEST = 2**53
"""Past this, a float cannot tell one whole number from the next."""


class Slot(Struct, frozen=True, omit_defaults=True):
    """Where a size appears: in a dimension of an argument, or as an argument's value."""

    function: str = ""
    argument: str = ""
    dim: int | None = None

    def label(self, with_function: bool) -> str:
        parts = [f"dim {self.dim}"] if self.dim is not None else []
        parts += [quotes.expression(self.argument)] if self.argument else []
        label = quotes.joined(" of ", parts) or "size"
        return label + f" in {self.function}" if with_function else label


class Tie(Struct, frozen=True, omit_defaults=True):
    """A size that follows one of the dimensions that vary."""

    dimension: int
    times: int = 1
    plus: int = 0

    def at(self, size: int) -> int:
        return self.times * size + self.plus


class Case(Struct, omit_defaults=True):
    """Calls that differ only in their sizes, and so share a graph once these are the same."""

    sizes: dict[int, list[int]]
    """By dimension, a column with a row for each distinct call."""
    counts: list[int]
    """How often each row occurred. 0 is for a call that may belong here, and counts elsewhere."""
    shapes: dict[str, list[int | Tie]]
    function: str = ""
    values: dict[str, str | Tie] = {}
    """The plain arguments that vary and that the graph depends on."""
    state: dict[str, str] = {}
    """What else sets this case apart, such as a dtype or grad mode."""
    frame: str = ""
    """Cases of one frame share a recompile limit."""
    pieces: int = 1
    """The graphs that one shape takes. Graph breaks make it more than one."""
    limit: int | None = None
    """The recompile limit, if it was recorded."""

    def __post_init__(self) -> None:
        columns = [self.counts, *self.sizes.values()]
        if not self.counts or any(len(column) != len(self.counts) for column in columns):
            raise ValueError("sizes and counts must be as many, and at least one")
        if any(min(column) < 0 or max(column) > LARGEST for column in columns) or self.pieces < 1:
            raise ValueError("a size or a count is out of range")
        slots = [*self.values.values(), *(size for one in self.shapes.values() for size in one)]
        if any(isinstance(slot, Tie) and slot.dimension not in self.sizes for slot in slots):
            raise ValueError("a shape follows a dimension that has no sizes")


class Demand(Struct, omit_defaults=True):
    dimensions: list[list[Slot]]
    """For each dimension that varies, the slots that move together. The first names it."""
    cases: list[Case]
    unseen: list[str] = []
    """Tensors that changed shape, and that no call shows."""
    notes: list[str] = []
    damage: list[str] = []

    def __post_init__(self) -> None:
        used = {dimension for case in self.cases for dimension in case.sizes}
        if not self.cases or not all(self.dimensions) or used != set(range(len(self.dimensions))):
            raise ValueError("its cases and its dimensions do not match")

    @property
    def functions(self) -> list[str]:
        return list(dict.fromkeys(case.function for case in self.cases))

    @property
    def fewest_graphs(self) -> int:
        return sum(case.pieces for case in self.cases)

    @property
    def unpadded_graphs(self) -> int:
        return sum(case.pieces * len(case.counts) for case in self.cases)

    def label(self, slot: Slot) -> str:
        return slot.label(with_function=len(self.functions) > 1)

    @property
    def labels(self) -> list[str]:
        return [self.label(slots[0]) for slots in self.dimensions]
