"""What a live recording learns of the source behind a compile. These fields are saved."""

from msgspec import Struct

NONE = -1
"""In place of the index of a frame or a module, where there is none."""


class Frame(Struct, array_like=True, frozen=True):
    """A line of source, as reached through one chain of calls."""

    caller: int
    file: str
    line: int
    function: str


class Module(Struct, array_like=True, frozen=True):
    """An `nn.Module`, as reached through the modules that called it."""

    caller: int
    type: str
    instance: str
    """The same for one object, however it is reached."""


class Sample(Struct, array_like=True):
    """The time that Dynamo spent tracing one frame in one module, without the calls it made."""

    frame: int
    module: int
    seconds: float
    iterations: int
    """How often a `for` loop on this line went round."""


class Function(Struct):
    """The source of a function that Dynamo traced."""

    file: str
    name: str
    first_line: int
    lines: list[str]


class Profile(Struct, omit_defaults=True):
    """Where in the source a compile's time, nodes, guards and kernels came from."""

    frames: list[Frame] = []
    """Each stands after its caller. torch's own frames are left out wherever there are others."""
    modules: list[Module] = []
    functions: list[Function] = []
    samples: list[Sample] = []
    nodes: dict[str, tuple[int, int]] = {}
    """The frame and the module of each node of Dynamo's graph, by `node_key`."""
    aten_nodes: list[dict[str, int]] = []
    """For each of `Compile.aten`, its nodes' frames. A graph from a disk cache has none."""
    guards: list[int] = []
    """The frame of each guard, in the order of `Compile.guards`."""
    kernels: list[dict[str, list[list[int]]]] = []
    """For each of `Compile.code`, the frames behind each call of a kernel, by the kernel's name.

    A call of a library goes by the name of its result.
    """
    resumes: dict[str, str] = {}
    """The id of the first compile of each resume function, by its name in the bytecode."""


def node_key(graph: int, name: str) -> str:
    """Name a node. `graph` counts the subgraphs in the order that they print, from the root's 0."""
    return f"{graph}.{name}" if graph else name
