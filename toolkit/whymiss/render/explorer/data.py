"""The plain data that the compile explorer draws. It knows lines and rows, and nothing of torch."""

from msgspec import Struct


class Row(Struct, array_like=True, omit_defaults=True):
    """One line of a stage, such as a guard, a node or an instruction."""

    text: str
    frames: tuple[int, ...] = ()
    """Where in the source it came from. Empty if that is not known."""
    style: str = ""
    """`failed`, `comment` or `cause`."""
    links: dict[str, str] = {}
    """Where parts of the text lead: to `stage:NAME` or to `compile:POSITION`."""


class Block(Struct, omit_defaults=True):
    """Rows under a title, which may be folded."""

    title: str
    rows: list[Row] = []
    is_folded: bool = False
    frames: tuple[int, ...] = ()
    """Set where the block as a whole came from some lines, as a kernel does."""
    same_as: int | None = None
    """The index of an earlier block of the stage, whose rows are this one's too."""


class Stage(Struct):
    """What the source became at one step of a compile."""

    name: str
    about: str
    blocks: list[Block]
    noun: str = "row"
    """What to call the rows that a line became."""


class Line(Struct, omit_defaults=True):
    """A line of source with its margin. Its figures include the functions that it calls."""

    number: int
    text: str
    traced: bool = False
    tracing_seconds: float = 0
    backend_seconds: float = 0
    """An estimate."""
    nodes: int = 0
    guards: int = 0
    failed: str = ""
    """The guard of this line that a call failed."""
    broke: str = ""
    """Why the graph broke here."""


class Function(Struct):
    name: str
    file: str
    lines: list[int]
    """Indexes into `Page.lines`."""


class Cell(Struct, array_like=True):
    """A box of an icicle chart, which comes after its parent. Its figures include its children."""

    parent: int
    label: str
    tracing_seconds: float
    backend_seconds: float
    nodes: int
    line: int | None = None


class Page(Struct):
    """One compile."""

    lines: list[Line]
    functions: list[Function]
    frames: list[tuple[int, int]]
    """Each frame's caller, or -1, and its line."""
    remark: str
    """What the source lacks."""
    stages: list[Stage]
    icicles: dict[str, list[Cell]]
    about_time: str


class Entry(Struct):
    """One of a function's cache entries: the guards that must hold, and the code that then runs."""

    position: int
    guards: list[Row]
    other_guards: int
    body: list[Row]


class Piece(Struct):
    """A function, or what is left of it after a graph break."""

    title: str
    positions: list[int]
    breaks: list[tuple[str, list[int]]]
    """Each break in words, with the pieces that go on from it."""


class Story(Struct):
    """All that Dynamo made of one function."""

    about: str
    pieces: list[Piece]
    entries: list[Entry]


class Listed(Struct):
    """A compile as the explorer's list and its timeline show it."""

    id: str
    title: str
    outcome: str
    colour: str
    time: str
    lane: str
    spans: list[tuple[str, float, float]]
    """Each phase, with its start and end in seconds after the first compile began."""
    earlier: int | None
    """The position of the last compile of the same frame before it."""


class Index(Struct):
    compiles: list[Listed]
    phases: dict[str, tuple[str, str]]
    """Each phase's label and colour."""
    opens_at: tuple[int, str]
    """The position of a compile, and the cause to show in it."""
