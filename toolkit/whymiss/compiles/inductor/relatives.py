"""Finding the graph that another is fairly compared with. An entry does not name its frame."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import PurePath

from whymiss.compiles.inductor.contents import SourceLine
from whymiss.compiles.inductor.keyed import KeyedGraph

_MOST_CANDIDATES = 256


class Relatives:
    def __init__(self, graphs: Iterable[KeyedGraph], in_use: set[str]) -> None:
        """`in_use` are the keys that the later side has too, whose code cannot have been edited."""
        self._in_use = in_use
        self._graphs = [graph for graph in graphs if graph.lines]
        self._releases = {graph.torch for graph in self._graphs}
        self._by_mark: defaultdict[object, list[KeyedGraph]] = defaultdict(list)
        for graph in self._graphs:
            for mark in _marks(graph):
                self._by_mark[mark].append(graph)

    def nearest(self, graph: KeyedGraph) -> KeyedGraph | None:
        """The graph of the same code whose key differs least, if there is one."""
        candidates = dict.fromkeys(
            one for mark in _marks(graph) for one in self._by_mark[mark][-_MOST_CANDIDATES:]
        )
        related = [
            one
            for one in candidates
            if _are_related(one, graph) or (one.key not in self._in_use and _replaces(one, graph))
        ]
        if related:
            return min(reversed(related), key=lambda one: _distance(one, graph))
        # No entry of another release can serve, whatever its graph.
        if self._graphs and graph.torch and not self._releases & {graph.torch, ""}:
            return self._graphs[-1]
        return None


def lines_of_its_own(graph: KeyedGraph, other: KeyedGraph) -> list[SourceLine]:
    """Its source lines whose code the other lacks. A line that only moved is no edit."""
    shared = {line.code for line in other.source}
    return [line for line in graph.source if line.code not in shared]


def _marks(graph: KeyedGraph) -> list[object]:
    """What its relatives may share with it, from the most telling."""
    is_backward = graph.kind == "backward"
    inputs = tuple((tensor.shape, tensor.dtype) for tensor in graph.inputs)
    marks = [(graph.operations, inputs), graph.operations, inputs, graph.function]
    return [(is_backward, place, mark) for place, mark in enumerate(marks)]


def _are_related(one: KeyedGraph, other: KeyedGraph) -> bool:
    """Whether two graphs are of one piece of code. A name such as `forward` is not enough."""
    same_count = len(one.inputs) == len(other.inputs)
    same_lines = _overlap(*([line.code for line in side.source] for side in (one, other))) >= 0.5
    same_operations = one.operations == other.operations and same_count
    return same_lines or (same_operations and not _clash(one, other))


def _replaces(old: KeyedGraph, new: KeyedGraph) -> bool:
    """Whether one graph is the other after an edit."""
    if not _places(old, new).isdisjoint(_places(new, old)):
        return True
    homes = [(one.function, {_file_name(line.file) for line in one.source}) for one in (old, new)]
    namesakes = bool(old.function) and homes[0] == homes[1]
    alike = namesakes or _overlap(old.operations, new.operations) > 0.7
    return alike and old.inputs == new.inputs


def _clash(one: KeyedGraph, other: KeyedGraph) -> bool:
    """Whether all but the operations says that these are different functions."""
    named_apart = bool(one.function and other.function) and one.function != other.function
    return named_apart and one.inputs != other.inputs


def _places(graph: KeyedGraph, other: KeyedGraph) -> set[tuple[str, str, int]]:
    """Where its own lines are. One that the other also has at this place was edited."""
    own = lines_of_its_own(graph, other)
    return {(_file_name(line.file), line.function, line.line) for line in own}


@lru_cache(maxsize=1024)
def _file_name(path: str) -> str:
    # A cell's file has a new name after each edit.
    return "" if "ipykernel_" in path else PurePath(path).name


def _overlap(one: Sequence[str], other: Sequence[str]) -> float:
    first, second = Counter(one), Counter(other)
    return (first & second).total() / ((first | second).total() or 1)


def _distance(one: KeyedGraph, other: KeyedGraph) -> tuple[int, ...]:
    """How many things changed, and then in how many inputs."""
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
