"""Share out a compile's time among lines and modules, and find what dominates it.

Tracing time was measured. The backend's cannot be, so it is shared by the number of graph nodes.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from whymiss.compiles.explorer.source_map import Place, SourceMap
from whymiss.compiles.profile import NONE

Key = TypeVar("Key", bound=Hashable)

_DOMINANT_SHARE = 0.5
_FEWEST_COPIES = 3
_FEWEST_NODES_IN_A_BLOCK = 3
_FEWEST_ITERATIONS = 8


@dataclass
class Cost:
    tracing_seconds: float = 0
    backend_seconds: float = 0
    nodes: int = 0

    @property
    def seconds(self) -> float:
        return self.tracing_seconds + self.backend_seconds


class Repetition(NamedTuple):
    """A class of module with many copies, or an unrolled loop, that makes most of a graph."""

    times: int
    nodes: int
    module: str = ""
    loop: Place | None = None


def by_frame(source: SourceMap, keys: Callable[[int], Iterable[Key]]) -> dict[Key, Cost]:
    """Add each frame's own cost to all of the keys that it maps to."""
    return _sum(source, lambda frame, _: () if frame == NONE else keys(frame))


def by_module(source: SourceMap, keys: Callable[[int], Iterable[Key]]) -> dict[Key, Cost]:
    """Add each module's own cost to all of the keys that it maps to."""
    return _sum(source, lambda _, module: () if module == NONE else keys(module))


def module_chain(source: SourceMap, module: int) -> list[int]:
    """List a module and those that called it, outermost first."""
    caller = source.profile.modules[module].caller
    return [*(module_chain(source, caller) if caller != NONE else ()), module]


def copies(source: SourceMap) -> Counter[str]:
    """Count the distinct objects of each class of module."""
    return Counter(kind for kind, _ in {(one.type, one.instance) for one in source.profile.modules})


def dominant_repetition(source: SourceMap) -> Repetition | None:
    """Find the repeated block, or else the unrolled loop, that makes most of the graph."""
    modules, counts = source.profile.modules, copies(source)
    by_type = by_module(source, lambda at: [modules[i].type for i in module_chain(source, at)])
    blocks = [
        Repetition(counts[kind], cost.nodes, module=kind)
        for kind, cost in by_type.items()
        if _FEWEST_COPIES <= counts[kind] <= cost.nodes / _FEWEST_NODES_IN_A_BLOCK
    ]
    for candidates in (blocks, _loops(source)):
        best = max(candidates, key=lambda one: one.nodes, default=None)
        if best and best.nodes > _DOMINANT_SHARE * len(source.graph.nodes):
            return best
    return None


def _loops(source: SourceMap) -> list[Repetition]:
    iterations: Counter[Place] = Counter()
    for sample in source.profile.samples:
        if sample.frame != NONE:
            iterations[source.place(sample.frame)] += sample.iterations
    bodies = {
        loop: _body(source, loop)
        for loop, times in iterations.items()
        if times >= _FEWEST_ITERATIONS
    }

    def loops_around(frame: int) -> list[Place]:
        places = set(map(source.place, source.chain(frame)))
        return [loop for loop, body in bodies.items() if body & places]

    found = by_frame(source, loops_around).items()
    return [Repetition(iterations[loop], cost.nodes, loop=loop) for loop, cost in found]


def _body(source: SourceMap, loop: Place) -> set[Place]:
    """Return a loop's line and the lines indented under it."""
    (file, number), body = loop, {loop}
    head = source.text.get(loop, "")
    indented = head.removesuffix(head.lstrip()) + " ", head.removesuffix(head.lstrip()) + "\t"
    while (text := source.text.get((file, number := number + 1))) is not None:
        if text.strip() and not text.startswith(indented):
            break
        body.add((file, number))
    return body


def _sum(source: SourceMap, keys: Callable[[int, int], Iterable[Key]]) -> dict[Key, Cost]:
    compiled, nodes = source.compiled, source.graph.nodes
    per_node = (compiled.seconds - compiled.phases.get("dynamo", 0)) / max(len(nodes), 1)
    costs: defaultdict[Key, Cost] = defaultdict(Cost)
    for sample in source.profile.samples:
        for key in dict.fromkeys(keys(sample.frame, sample.module)):
            costs[key].tracing_seconds += sample.seconds
    for (frame, module), count in Counter((one.frame, one.module) for one in nodes).items():
        for key in dict.fromkeys(keys(frame, module)):
            costs[key].nodes += count
            costs[key].backend_seconds += count * per_node
    return dict(costs)
