"""Two keyed graphs as two compiles, so that they are diagnosed just as two runs are.

Both are made from their keys alone. A run knows more than an entry does, and what only one side
has would read as a change.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from whymiss.compiles import guards, names
from whymiss.compiles.inductor import relatives
from whymiss.compiles.inductor.keyed import KeyedGraph, short, split_line
from whymiss.compiles.model import Compile, Input, Lookup


def pair(before: KeyedGraph | None, after: KeyedGraph) -> tuple[list[Compile], Compile]:
    """The earlier run's compiles, and the compile that missed them."""
    function = after.function or (before and before.function) or f"graph {short(after.key)}"
    if before is None:
        return [], _compile(after, after, function)
    return [_compile(before, after, function)], _compile(after, before, function)


def _compile(graph: KeyedGraph, other: KeyedGraph, function: str) -> Compile:
    inputs, open_sizes = _inputs(graph, other)
    lines = (*map(_in_plain_words, graph.lines), *_modes(graph, other))
    comments = [
        f"# File: {line.file}:{line.line} in {line.function}, code: {line.code}\n"
        for line in relatives.lines_of_its_own(graph, other)
    ]
    return Compile(
        graph.id,
        function=function,
        rank=graph.run[0].rank if graph.run else None,
        phases=_cost(graph),
        inputs=inputs,
        lookups=[Lookup("fx", "miss", graph.key, lines, "full_miss")],
        used_inductor=True,
        guards="\n".join(open_sizes),
        graph="".join(comments) + graph.text,
        versions={"torch": graph.torch} if graph.torch else {},
    )


def _cost(graph: KeyedGraph) -> dict[str, float]:
    if graph.run:
        compiled, lookup = graph.run
        return compiled.phases if lookup.result == "miss" else {}
    return {"inductor": graph.entry.seconds} if graph.entry and graph.entry.seconds else {}


def _inputs(graph: KeyedGraph, other: KeyedGraph) -> tuple[list[Input], list[str]]:
    """Its tensors under the names that either side has, and the guards that leave sizes open."""
    if len(graph.inputs) != len(other.inputs):
        return [], []  # Positions have shifted, so no input can be compared.
    run = graph if graph.named_inputs else other
    inputs, open_sizes = [], []
    for position, (own, others) in enumerate(zip(graph.inputs, other.inputs, strict=True)):
        if run.run and run.named_inputs:
            named = run.named_inputs[position]
            source = names.of_source(named.source, run.run[0])
            own = replace(own, source=source, is_weight=named.is_weight)
        if any(isinstance(size, str) for size in (*own.shape, *others.shape)):
            sizes = ", ".join("None" if isinstance(one, str) else str(one) for one in own.shape)
            open_sizes.append(f"check_tensor({own.source}, Tensor, DispatchKeySet size=[{sizes}]")
            own = replace(own, shape=_as_called(own.shape, others.shape), stride=())
        inputs.append(own)
    return inputs, open_sizes


def _as_called(shape: tuple[int | str, ...], other: tuple[int | str, ...]) -> tuple[int | str, ...]:
    """A shape with each dynamic size as the other side has it, which that size would serve."""
    if len(shape) != len(other):
        other = shape
    return tuple(
        size if isinstance(size, int) else seen if isinstance(seen, int) and seen > 1 else "dynamic"
        for size, seen in zip(shape, other, strict=True)
    )


def _modes(graph: KeyedGraph, other: KeyedGraph) -> Iterator[str]:
    """The two modes that this key shows only by their effect, as AOTAutograd's key lists them.

    Where a run's guards show that the effect came about in another way, the mode is left out.
    """
    known = [(one, guards.modes(one.run[0].guards)) for one in (graph, other) if one.run]
    if not any(
        one.kind == "inference" and modes.get("grad_mode") == "True" for one, modes in known
    ):
        tracked = graph.kind != "inference"
        yield f"[{tracked}] grad_enabled: {tracked}"
    cast_by_hand = any(one.half_cast and modes.get("autocast") == "off" for one, modes in known)
    edited = relatives.lines_of_its_own(graph, other) and relatives.lines_of_its_own(other, graph)
    same_dtypes = [one.dtype for one in graph.inputs] == [one.dtype for one in other.inputs]
    if same_dtypes and not cast_by_hand and not edited:
        autocast = graph.half_cast or "off"
        yield f"[{autocast}] autocast_state: {autocast}"


def _in_plain_words(line: str) -> str:
    """A mode's line with its value as guards give it, which is how a diff of runs words it."""
    digest, name, text = split_line(line)
    if name == "default_dtype":
        return f"[{digest}] {name}: {text.removeprefix('torch.')}"
    if name == "deterministic_algorithms_settings":
        return f"[{digest}] {name}: {text.lstrip('(').partition(',')[0]}"
    return line
