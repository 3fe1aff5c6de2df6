"""Describe a graph from its cache key, and find the earlier graph to compare it with."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import PurePath

from whymiss.compiles import names
from whymiss.compiles.inductor import entries
from whymiss.compiles.inductor.entries import GraphEntry, InductorContents, SourceLine
from whymiss.compiles.model import Compile, Input, Lookup, Trace

_LINE = re.compile(r"\[(\w+)\] ([^:\n]+): ?(.*)", re.S)
_TENSOR = re.compile(
    r"TensorMetadata\(dtype=torch\.(\w+), shape=torch\.Size\(\[(.*?)\]\), stride=\((.*?)\), "
    r"device=device\(type='(\w+)'(?:, index=(\d+))?\)"
)
_TOP_LEVEL_COMMA = re.compile(r",(?![^(]*\))")
_OPERATION = re.compile(r"= torch\.ops\.(\w+\.\w+)")
_HALF_CAST = re.compile(r"convert_element_type\.default\(\w+, torch\.(bfloat16|float16)\)")
_PARAMETER = re.compile(r'(\w+): "\w+\[')
# These come and go with dynamic sizes and with autocast, in code that is the same.
_INCIDENTAL = ("aten.sym_", "prims.convert_element_type")
_GRAPH_FIELDS = ("gm", "example_inputs[", "inputs_to_check[", "fx_kwargs[static_input_idxs]")
_MOST_CANDIDATES = 256


@dataclass(eq=False)
class KeyedGraph:
    """Describes a graph by the lines of its key, whether from a cache entry or a run."""

    id: str
    key: str
    lines: tuple[str, ...]
    function: str
    source: Sequence[SourceLine]
    torch: str
    entry: GraphEntry | None = None
    run: tuple[Compile, Lookup] | None = None

    @cached_property
    def _own(self) -> dict[str, str]:
        """The lines that describe the graph and its inputs, by name."""
        parts = map(split_line, self.lines)
        return {name: text for _, name, text in parts if not name.startswith("inductor_config")}

    @property
    def text(self) -> str:
        """The graph's code, without the line that names its class."""
        return self._own.get("gm", "").partition("\n")[2]

    @property
    def kind(self) -> str:
        """`inference`, or for a graph that needs gradients `forward` or `backward`."""
        if self._own.get("fx_kwargs[is_backward]") == "True":
            return "backward"
        return "inference" if self._own.get("fx_kwargs[is_inference]") == "True" else "forward"

    @cached_property
    def operations(self) -> tuple[str, ...]:
        found = _OPERATION.findall(self.text)
        return tuple(name for name in found if not name.startswith(_INCIDENTAL))

    @cached_property
    def half_cast(self) -> str:
        """The 16-bit dtype that it casts to although no input has it, as autocast makes it do."""
        given = {tensor.dtype for tensor in self.inputs}
        return next((dtype for dtype in _HALF_CAST.findall(self.text) if dtype not in given), "")

    @cached_property
    def settings(self) -> frozenset[tuple[str, str]]:
        """The names and hashes of all in the key that does not follow from the graph."""
        return _intern(frozenset(filter(None, map(_setting, self.lines))))

    @cached_property
    def inputs(self) -> list[Input]:
        """Its tensors, which have only their positions for names."""
        texts = (text for name, text in self._own.items() if name.startswith("example_inputs["))
        tensors = filter(None, map(_TENSOR.match, texts))
        return [
            Input(
                f"input {position}",
                _sizes(found[2]),
                _sizes(found[3]),
                found[1],
                f"{found[4]}:{found[5]}" if found[5] else found[4],
            )
            for position, found in enumerate(tensors)
        ]

    @cached_property
    def named_inputs(self) -> list[Input] | None:
        """Dynamo's record of each tensor, if a run has one that lines up with the key."""
        if not self.run or self.kind == "backward":
            return None
        compiled = self.run[0]
        by_letters = {_letters(tensor.source): tensor for tensor in compiled.inputs}
        signature = next((one for one in compiled.graph.splitlines() if "def forward" in one), "")
        found = [by_letters.get(_letters(name)) for name in _PARAMETER.findall(signature)]
        named = [tensor for tensor in found if tensor]
        if len(named) != len(found) or len(named) != len(self.inputs):
            return None
        return named if all(map(_could_be, named, self.inputs)) else None


def graphs_in_folder(contents: InductorContents) -> list[KeyedGraph]:
    return [
        KeyedGraph(
            short_key(entry.key),
            entry.key,
            contents.lines_of(entry),
            names.whole_function_name(Compile("", function=entry.function)),
            entry.source,
            entry.torch,
            entry=entry,
        )
        for entry in contents.entries
    ]


def graphs_in_trace(trace: Trace) -> Iterator[KeyedGraph]:
    for compiled in trace.compiles:
        lookups = [one for one in compiled.lookups if one.cache == "fx" and one.key]
        source = entries.source_lines(compiled.graph) if lookups else []
        for lookup in lookups:
            yield KeyedGraph(
                compiled.id,
                lookup.key,
                lookup.components,
                names.whole_function_name(compiled),
                source,
                compiled.versions.get("torch", ""),
                run=(compiled, lookup),
            )


def short_key(key: str) -> str:
    return key[:8]


@lru_cache(maxsize=8192)
def split_line(line: str) -> tuple[str, str, str]:
    """Split a line of a key into its hash, its name and its text."""
    found = _LINE.match(line)
    return (found[1], found[2], found[3]) if found else ("", "", "")


@lru_cache(maxsize=8192)
def _setting(line: str) -> tuple[str, str] | None:
    digest, name, _ = split_line(line)
    return None if name.startswith(_GRAPH_FIELDS) else (name, digest)


@lru_cache(maxsize=256)
def _intern(settings: frozenset[tuple[str, str]]) -> frozenset[tuple[str, str]]:
    """Return one shared object for equal settings, so that comparing them is quick."""
    return settings


def _sizes(text: str) -> tuple[int | str, ...]:
    sizes = (size.strip() for size in _TOP_LEVEL_COMMA.split(text))
    return tuple(int(one) if one.isdecimal() and len(one) < 19 else one for one in sizes if one)


def _letters(name: str) -> str:
    """Normalise a name, so that `L['self']._modules['up']` matches `L_self_modules_up_`."""
    return re.sub(r"[\W_]", "", name).lower()


def _could_be(named: Input, keyed: Input) -> bool:
    sizes = zip(named.shape, keyed.shape, strict=False)
    same_sizes = all(isinstance(size, str) or size == seen for seen, size in sizes)
    return named.dtype == keyed.dtype and len(named.shape) == len(keyed.shape) and same_sizes


class BaselineIndex:
    """Finds the earlier graph of the same code. Entries do not name their frames."""

    def __init__(self, graphs: Iterable[KeyedGraph], in_use: set[str]) -> None:
        """Index the graphs. Keys `in_use` on the later side cannot have been edited."""
        self._in_use = in_use
        self._graphs = [graph for graph in graphs if graph.lines]
        self._releases = {graph.torch for graph in self._graphs}
        self._by_index_key: defaultdict[object, list[KeyedGraph]] = defaultdict(list)
        for graph in self._graphs:
            for index_key in _index_keys(graph):
                self._by_index_key[index_key].append(graph)

    def nearest(self, graph: KeyedGraph) -> KeyedGraph | None:
        """Return the graph of the same code whose key differs least, if there is one."""
        candidates = dict.fromkeys(
            one
            for index_key in _index_keys(graph)
            for one in self._by_index_key[index_key][-_MOST_CANDIDATES:]
        )
        related = [
            one
            for one in candidates
            if _are_related(one, graph) or (one.key not in self._in_use and _is_edit_of(one, graph))
        ]
        if related:
            return min(reversed(related), key=lambda one: _distance(one, graph))
        # No entry of another release can serve, whatever its graph.
        if self._graphs and graph.torch and not self._releases & {graph.torch, ""}:
            return self._graphs[-1]
        return None


def lines_only_in(graph: KeyedGraph, other: KeyedGraph) -> list[SourceLine]:
    """Return the source lines of `graph` that `other` lacks, ignoring moved lines."""
    shared = {line.code for line in other.source}
    return [line for line in graph.source if line.code not in shared]


def _index_keys(graph: KeyedGraph) -> list[object]:
    """Return the features by which related graphs are looked up, most specific first."""
    is_backward = graph.kind == "backward"
    inputs = tuple((tensor.shape, tensor.dtype) for tensor in graph.inputs)
    marks = [(graph.operations, inputs), graph.operations, inputs, graph.function]
    return [(is_backward, place, index_key) for place, index_key in enumerate(marks)]


def _are_related(one: KeyedGraph, other: KeyedGraph) -> bool:
    """Return whether two graphs come from the same code. A shared name is not enough."""
    same_count = len(one.inputs) == len(other.inputs)
    same_lines = _overlap(*([line.code for line in side.source] for side in (one, other))) >= 0.5
    same_operations = one.operations == other.operations and same_count
    return same_lines or (same_operations and not _are_different_functions(one, other))


def _is_edit_of(old: KeyedGraph, new: KeyedGraph) -> bool:
    """Return whether one graph is the other after an edit."""
    if not _places(old, new).isdisjoint(_places(new, old)):
        return True
    origins = [(one.function, {_file_name(line.file) for line in one.source}) for one in (old, new)]
    same_name = bool(old.function) and origins[0] == origins[1]
    alike = same_name or _overlap(old.operations, new.operations) > 0.7
    return alike and old.inputs == new.inputs


def _are_different_functions(one: KeyedGraph, other: KeyedGraph) -> bool:
    """Return whether the graphs differ in both function name and inputs."""
    named_apart = bool(one.function and other.function) and one.function != other.function
    return named_apart and one.inputs != other.inputs


def _places(graph: KeyedGraph, other: KeyedGraph) -> set[tuple[str, str, int]]:
    """Locate the lines that only `graph` has. A place that both graphs have was edited."""
    own = lines_only_in(graph, other)
    return {(_file_name(line.file), line.function, line.line) for line in own}


@lru_cache(maxsize=1024)
def _file_name(path: str) -> str:
    # A cell's file has a new name after each edit.
    return "" if "ipykernel_" in path else PurePath(path).name


def _overlap(one: Sequence[str], other: Sequence[str]) -> float:
    first, second = Counter(one), Counter(other)
    return (first & second).total() / ((first | second).total() or 1)


def _distance(one: KeyedGraph, other: KeyedGraph) -> tuple[int, ...]:
    """Rank a pair of graphs: by source edits, then kinds of change, then inputs changed."""
    pairs = list(zip(one.inputs, other.inputs, strict=False))
    inputs = [
        sum(getattr(old, field) != getattr(new, field) for old, new in pairs)
        for field in ("shape", "dtype", "device")
    ]
    graph_changed = one.operations != other.operations or one.half_cast != other.half_cast
    changes = sum(map(bool, inputs)) + _settings_apart(one.settings, other.settings)
    changes += graph_changed and one.kind == other.kind
    return bool(_places(one, other) and _places(other, one)), changes, sum(inputs)


@lru_cache(maxsize=1024)
def _settings_apart(one: frozenset[tuple[str, str]], other: frozenset[tuple[str, str]]) -> int:
    return len({name for name, _ in one ^ other})
