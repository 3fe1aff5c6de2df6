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

    def __post_init__(self) -> None:
        """Refuse a damaged file, whose links would lead nowhere or in a circle."""
        placed = [*((one.frame, one.module) for one in self.samples), *self.nodes.values()]
        calls = (call for one in self.kernels for calls in one.values() for call in calls)
        frames = [frame for frame, _ in placed] + self.guards
        frames += [frame for one in self.aten_nodes for frame in one.values()]
        frames += [frame for call in calls for frame in call]
        links = [(frame, len(self.frames)) for frame in frames]
        links += [(module, len(self.modules)) for _, module in placed]
        links += [(one.caller, at) for at, one in enumerate(self.frames)]
        links += [(one.caller, at) for at, one in enumerate(self.modules)]
        if not all(NONE <= index < end for index, end in links):
            raise ValueError("a link to a line or a module leads nowhere")


def node_key(graph: int, name: str) -> str:
    """Name a node. `graph` counts the subgraphs in the order that they print, from the root's 0."""
    return f"{graph}.{name}" if graph else name
