"""Parse a compile's graphs, guards and generated code, and find the source line behind each part.

A live recording has a profile, with whole stacks and the source. A trace has only what torch's
comments quote: the innermost line. A link that neither gives stays unknown.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile
from typing import NamedTuple

from whymiss.compiles import guards, names
from whymiss.compiles.model import Compile, GraphBreak
from whymiss.compiles.profile import NONE, Frame, Profile, node_key
from whymiss.compiles.read import torch_messages
from whymiss.findings import grouped

Place = tuple[str, int]
"""A file and a line in it."""

_FILE_COMMENT = re.compile(r"# (?:.*? )??File: (.+?):(\d{1,9}) in (\S+), code: ?(.*)")
_GUARD_COMMENT = re.compile(r"(.*?)  # (\S+):(\d{1,9}) in (\S+)")
_ASSIGNMENT = re.compile(r'(\w+)(?:: "([^"]*)")? = (.*?)(?:;  [\w =]+ = None)?')
_PARAMETER = re.compile(r'(\w+): "([^"]*)"')
_DEFINITION = re.compile(
    r"^((?:#[^\n]*\n)*)(\w+) = async_compile\.\w+\([^\n]*?'{3}\n?(.*?)^'{3}[^\n]*\n", re.M | re.S
)
_SOURCE_NODES = re.compile(r"# (?:Topologically Sorted )?Source Nodes: \[(.*?)\]")
_LIBRARY_CALL = re.compile(r"(?:(\w+) = )?((?:extern_kernels|torch\.ops|aten)\.[\w.]+)\(")


class Node(NamedTuple):
    key: str
    name: str
    type: str
    expression: str
    frame: int
    module: int


@dataclass
class Graph:
    name: str = ""
    inputs: dict[str, str] = field(default_factory=dict)
    """The type of each parameter."""
    aliases: dict[str, str] = field(default_factory=dict)
    """The parameter behind each variable that only renames one, as in `l_x_ = L_x_`."""
    own_nodes: list[Node] = field(default_factory=list)
    returns: str = ""
    subgraphs: list["Graph"] = field(default_factory=list)
    """The bodies of higher-order operators, such as the branches of `torch.cond`."""

    @cached_property
    def nodes(self) -> list[Node]:
        return [node for graph in (self, *self.subgraphs) for node in graph.own_nodes]

    @property
    def is_backward(self) -> bool:
        return any(name.startswith("tangents_") for name in self.inputs)


class Guard(NamedTuple):
    code: str
    frame: int


class KernelCall(NamedTuple):
    name: str
    statement: str
    definition: str
    """Empty for a call of a library, such as a matrix multiplication."""
    frames: tuple[int, ...]


class SourceMap:
    """A compile's parts with their frames. `frames` and `text` grow as links are resolved."""

    def __init__(self, compiled: Compile) -> None:
        self.compiled = compiled
        self.profile = compiled.profile or Profile()
        self.frames = list(self.profile.frames)
        self.text: dict[Place, str] = {
            (function.file, number): text
            for function in self.profile.functions
            for number, text in enumerate(function.lines, function.first_line)
        }
        self._first_at: dict[Place, int] = {}
        self._count_at = Counter((frame.file, frame.line) for frame in self.frames)
        for index, frame in enumerate(self.frames):
            if self._count_at[frame.file, frame.line] == 1 or frame.caller == NONE:
                self._first_at[frame.file, frame.line] = index

    @cached_property
    def graph(self) -> Graph:
        return self._parse_graph(self.compiled.graph, self.profile.nodes)

    @cached_property
    def aten(self) -> list[Graph]:
        known = [
            {key: (frame, NONE) for key, frame in one.items()} for one in self.profile.aten_nodes
        ]
        known += [{}] * len(self.compiled.aten)
        return list(map(self._parse_graph, self.compiled.aten, known))

    @cached_property
    def guards(self) -> list[Guard]:
        listed = guards.listed(self.compiled.guards)
        listed = listed or [guards.failure(one)[1:3] for one in self.compiled.broken_guards]
        known = self.profile.guards + [NONE] * len(listed)
        found = []
        for (code, comment), frame in zip(listed, known, strict=False):
            tensor = code.removeprefix("check_tensor(").partition(", ")[0]
            frame = self.first_uses.get(tensor, frame)
            found.append(Guard(code, self.frame_of_comment(comment) if frame == NONE else frame))
        return found

    @cached_property
    def input_sources(self) -> dict[str, str]:
        """Dynamo's source for each parameter of the graph, whose name was made from it."""
        by_name = grouped((one.source for one in self.compiled.inputs), _mangled)
        alike = {name: by_name[_mangled(name)] for name in self.graph.inputs}
        return {name: sources[0] for name, sources in alike.items() if len(sources) == 1}

    @cached_property
    def first_uses(self) -> dict[str, int]:
        """The frame of the first operation on each input tensor, by its source.

        That says more than where Dynamo guarded it, which may be a decorator that only looked.
        """
        uses: dict[str, int] = {}
        for node in self.graph.own_nodes:
            for name in re.findall(r"\w+", node.expression) if node.frame != NONE else ():
                if source := self.input_sources.get(self.graph.aliases.get(name, name)):
                    uses.setdefault(source, node.frame)
        return uses

    @cached_property
    def kernels(self) -> list[list[KernelCall]]:
        """For each of the compile's generated modules, the calls that it makes in order."""
        return [list(self._parse_code(*each)) for each in enumerate(self.compiled.code)]

    @cached_property
    def breaks(self) -> list[tuple[GraphBreak, int]]:
        return [(found, self._frame_of_break(found)) for found in self.compiled.breaks]

    def chain(self, frame: int) -> Iterator[int]:
        """Yield a frame and each of its callers, innermost first."""
        while frame != NONE:
            yield frame
            frame = self.frames[frame].caller

    def place(self, frame: int) -> Place:
        return self.frames[frame].file, self.frames[frame].line

    def frame_at(self, file: str, line: int, function: str, code: str | None = None) -> int:
        """Find or add the frame of a line that torch quotes.

        A graph from a disk cache quotes the source of whichever run stored it, which may differ.
        """
        place = file, line
        if self.compiled.profile:
            if place not in self.text or code not in (None, self.text[place].strip()):
                return NONE
        elif not self.text.get(place):
            self.text[place] = code or ""
        if place not in self._first_at:
            self._first_at[place] = len(self.frames)
            self.frames.append(Frame(NONE, file, line, names.before_breaks(function)))
        return self._first_at[place]

    def frame_of_comment(self, comment: str) -> int:
        """Find the frame that a guard's comment names, in a path whose front was cut off."""
        if not (found := _GUARD_COMMENT.match(guards.source_line(comment))):
            return NONE
        code, ending, line, function = found.groups()
        files = [file for file in self._files if file.endswith(ending)]
        if len(files) != 1 or (names.library_of(files[0]) == "torch" and not self.profile.frames):
            return NONE
        return self.frame_at(files[0], int(line), function, code.strip())

    @cached_property
    def _files(self) -> set[str]:
        _ = self.graph  # A trace knows its files from the graph's comments.
        return {self.compiled.file, *(file for file, _ in self.text)}

    def _frame_of_break(self, found: GraphBreak) -> int:
        frames = torch_messages.stack(found.message.rpartition("User code traceback:")[2])
        own = [one for one in frames if names.library_of(one.file) != "torch"]
        for file, line, function, code in reversed(own or frames):
            quoted = None if self.compiled.profile else code
            if (frame := self.frame_at(file, line, function, quoted)) != NONE:
                return frame
        return self.frame_at(found.file, found.line, found.function)

    def _parse_graph(self, text: str, known: Mapping[str, tuple[int, int]]) -> Graph:
        graphs, name, commented = list[Graph](), "", NONE
        lines = map(str.strip, text.splitlines())
        for line in lines:
            if line.startswith("class "):
                name = line.removeprefix("class ").partition("(")[0]
            elif line.startswith("def forward"):
                while not line.endswith(":"):
                    line += next(lines, ":")
                graphs.append(Graph(name, dict(_PARAMETER.findall(line))))
                commented = NONE
            elif not graphs:
                continue
            elif comment := _FILE_COMMENT.match(line):
                file, at, function, code = comment.groups()
                commented = NONE if known else self.frame_at(file, int(at), function, code)
            elif line.startswith("# No stacktrace"):
                commented = NONE
            elif line in ("return (", "return ["):  # A line for each value, with a comment.
                values = takewhile(lambda value: value not in (")", "]"), lines)
                listed = " ".join(value.partition("  #")[0] for value in values)
                graphs[-1].returns = f"return ({listed})"
            elif line.startswith("return "):
                graphs[-1].returns = line
            elif (node := _ASSIGNMENT.fullmatch(line)) and node[3].isidentifier():
                graphs[-1].aliases[node[1]] = node[3]
            elif node:
                key = node_key(len(graphs) - 1, node[1])
                link = known.get(key, (commented, NONE))
                graphs[-1].own_nodes.append(Node(key, node[1], node[2] or "", node[3], *link))
        root, *subgraphs = graphs or [Graph()]
        return replace(root, subgraphs=subgraphs)

    def _parse_code(self, index: int, code: str) -> Iterator[KernelCall]:
        defined = {name: (head, body) for head, name, body in _DEFINITION.findall(code)}
        observed = self.profile.kernels[index] if index < len(self.profile.kernels) else {}
        remaining = {name: iter(calls) for name, calls in observed.items()}
        aten = self.aten[index] if len(self.aten) == len(self.compiled.code) else Graph()
        by_aten = {node.key: node.frame for node in aten.nodes}
        by_graph = {} if aten.is_backward else {node.key: node.frame for node in self.graph.nodes}
        comment: list[str] = []
        for line in map(str.strip, without_kernels(code).splitlines()):
            if found := _SOURCE_NODES.match(line):
                comment = found[1].split(", ")
            elif (name := re.split(r"[.(]", line, maxsplit=1)[0]) in defined and "(" in line:
                head, body = defined[name]
                nodes = self.compiled.kernel_nodes.get(index, {}).get(name, [])
                # A kernel that is called again has the comment of its first use.
                is_only_use = code.count(f" {name}.run(") + code.count(f" {name}(") == 1
                nodes = nodes or re.findall(r"^#   %(\w+) : .*call_", head * is_only_use, re.M)
                frames = [by_aten.get(node, NONE) for node in nodes]
                frames = frames or [by_graph.get(node, NONE) for node in comment]
                yield KernelCall(
                    name, line, body, _known(next(remaining.get(name, iter(())), frames))
                )
                comment = []
            elif call := _LIBRARY_CALL.match(line):
                result = call[1] or "".join(re.findall(r"\bout=(\w+)", line))
                # The comment also lists the nodes that made the inputs. The call's own is last.
                frames = [by_graph.get(node, NONE) for node in comment[-1:]]
                frames = next(remaining.get(result, iter(())), frames)
                yield KernelCall(call[2], line, "", _known(frames))
                comment = []


def without_kernels(code: str) -> str:
    """Return Inductor's module with the kernels' definitions left out."""
    return _DEFINITION.sub("", code)


def _mangled(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")


def _known(frames: list[int]) -> tuple[int, ...]:
    return tuple(sorted(set(frames) - {NONE}))
