"""Lay out each stage of a compile as rows, each with the frames of source that it came from."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from whymiss import prose
from whymiss.compiles import guards, names
from whymiss.compiles.bytecode.analysis import NOT_IN_A_TRACE, BytecodeAnalysis
from whymiss.compiles.causes import differences
from whymiss.compiles.explorer import guard_text
from whymiss.compiles.explorer.guard_text import Owner
from whymiss.compiles.explorer.source_map import Graph, SourceMap, without_kernels
from whymiss.compiles.model import AHEAD_OF_TIME, Compile
from whymiss.compiles.phases import PHASES
from whymiss.compiles.profile import NONE
from whymiss.findings import grouped
from whymiss.render.explorer.data import Block, Row, Stage

GRAPH = "Graph"
FAILED_LATER = "  # a later call failed this"
_CACHES = {"aot": "AOTAutograd cache", "fx": "FX graph cache"}
_MOST_UNFOLDED = 12
_LONGEST_ROW = 600
_INSTRUCTION = re.compile(r"\s*(\d+|--)?\s*(>>|L\d+:)?\s+(\d+ )?([A-Z][A-Z_\d]+)\s*(.*)")
_GENERATED_NAME = re.compile(r"(__compiled_fn_\d+|__resume_at_\d+_\d+)\w*")


def guards_stage(source: SourceMap, failed_later: set[str]) -> Stage:
    compiled = source.compiled
    blocks = [Block("Why it compiled again: these guards failed", failed_rows(source))]
    by_owner = grouped(source.guards, lambda guard: guard_text.owner(guard.code))
    for owner in Owner:
        rows = [
            Row(
                guard_text.as_python(code, compiled)[:_LONGEST_ROW]
                + FAILED_LATER * (code in failed_later),
                _linked(frame),
                "failed" * (code in failed_later),
            )
            for code, frame in by_owner[owner]
        ]
        is_short = owner == Owner.ATTRIBUTES and len(rows) <= _MOST_UNFOLDED
        is_open = owner == Owner.VALUES or is_short or any(row.style for row in rows)
        blocks.append(Block(owner.value, rows, is_folded=not is_open))
    about = "What Dynamo checks before it reuses this compile."
    return _stage("Guards", about, blocks, "guard", _lacking(compiled, "made no guards"))


def failed_rows(source: SourceMap) -> list[Row]:
    """List the guards of earlier compiles that the call failed, each once."""
    rows = {}
    for failure in map(guards.failure, source.compiled.failed_guards):
        check = f"check_tensor({guards.failed_tensor(names.plain(failure.guard))},"
        own = (at for code, at in source.guards if names.plain(code).startswith(check))
        frame = next(own, source.frame_of_comment(failure.comment))
        text = guard_text.as_python(failure.guard, source.compiled)
        rows[text] = Row(text, _linked(frame), "cause")
    return list(rows.values())


def graph_stage(source: SourceMap) -> Stage:
    compiled = source.compiled
    renamed = {name: names.source_name(one, compiled) for name, one in source.input_sources.items()}
    # A node may be called x too, after `x = x + 1`.
    taken = set(renamed.values())
    renamed |= {node.name: f"{node.name}_0" for node in source.graph.nodes if node.name in taken}
    blocks = list(_graph_blocks(source, source.graph, "", renamed))
    about = "The tensor operations that Dynamo traced."
    return _stage(GRAPH, about, blocks, "node", _lacking(compiled, "made no graph"))


def aten_stage(source: SourceMap) -> Stage:
    blocks = [
        block
        for graph in source.aten
        for block in _graph_blocks(source, graph, _direction(graph), {})
    ]
    about = "The graph in torch's core operators, as the backend took it."
    return _stage("ATen", about, blocks, "node", _lacking(source.compiled, "has no ATen graph"))


def kernels_stage(source: SourceMap) -> Stage:
    compiled, blocks = source.compiled, list[Block]()
    for code, calls in zip(compiled.code, source.kernels, strict=True):
        direction = "Backward: " if re.search(r"AOT ID: \['\d+_backward", code[:200]) else ""
        first_at: dict[str, int] = {}
        for call in calls:
            is_repeat = call.definition and call.name in first_at
            rows = [] if is_repeat else _rows(call.definition or call.statement)
            same_as = first_at[call.name] if is_repeat else None
            first_at.setdefault(call.name, len(blocks))
            blocks.append(Block(direction + call.name, rows, True, call.frames, same_as))
        blocks.append(
            Block(f"{direction}The code that calls them", _rows(without_kernels(code)), True)
        )
    about = "What Inductor wrote, in the order that it runs."
    if any(not call.frames for calls in source.kernels for call in calls):
        about += " Where no lines are shown, they are not known"
        if compiled.fx_cache == "hit":
            about += ": the code came from the disk cache, so Inductor did not say."
        else:
            about += "." if compiled.profile else ": a trace links C++ kernels to none."
    return _stage("Kernels", about, blocks, "kernel", _lacking(compiled, "has no code by Inductor"))


def bytecode_stage(
    source: SourceMap, bytecode: BytecodeAnalysis | None, targets: dict[str, str]
) -> Stage:
    """`targets` says where each of Dynamo's generated names leads."""
    if bytecode is None:
        return Stage("Bytecode", NOT_IN_A_TRACE, [])
    listings = {
        "As Python compiled it": bytecode.original,
        "As Dynamo rewrote it": bytecode.transformed,
    }
    blocks = [
        Block(title, list(_instructions(source, text, bytecode.python, targets)))
        for title, text in listings.items()
    ]
    about = "The function's instructions, before and after Dynamo."
    if not bytecode.transformed:
        about = f"The function's instructions. {bytecode.failure}"
    return _stage("Bytecode", about, blocks, "instruction", about)


def python_stage(
    source: SourceMap, bytecode: BytecodeAnalysis | None, targets: dict[str, str]
) -> Stage:
    """Decompile the rewritten bytecode, which imports depyf."""
    if bytecode is None or bytecode.source is None:
        why = bytecode.failure if bytecode else NOT_IN_A_TRACE
        return Stage("As Python", why or "", [])
    outermost = {
        list(source.chain(node.frame))[-1] for node in source.graph.nodes if node.frame != NONE
    }
    at_break = {list(source.chain(frame))[-1] for _, frame in source.breaks if frame != NONE}
    rows = []
    for text in bytecode.source.splitlines():
        frames = outermost if "__compiled_fn" in text else set()
        frames = frames | at_break if "__resume_at" in text else frames
        rows.append(_with_links(text, tuple(sorted(frames)), targets))
    raw = Block("With profiler calls and temporaries", _rows(bytecode.raw_source or ""), True)
    about = "The rewritten bytecode, decompiled with depyf as a reading aid."
    return Stage("As Python", about, [Block("", rows), raw], "statement")


def summary_stage(compiled: Compile) -> Stage:
    lookups = [
        Row(f"{_CACHES[one.cache]}: {one.result}  {one.key or one.detail}")
        for one in compiled.lookups
    ]
    phases = [
        Row(f"{prose.seconds(compiled.phases[phase]):>8}  {label}")
        for phase, label in PHASES.items()
        if phase in compiled.phases
    ]
    inputs: list[list[Row]] = [[], []]
    for tensor in compiled.inputs:
        shape = differences.shape_text(differences.traced_shape(tensor, compiled))
        name = names.source_name(tensor.source, compiled)
        inputs[tensor.is_weight].append(Row(f"{name}: {shape}, {tensor.dtype}, {tensor.device}"))
    blocks = [
        Block("Error", _rows(compiled.error)),
        Block("Disk caches", lookups or [Row("None was consulted.", style="comment")]),
        Block("Time by phase", phases),
        Block("Inputs", inputs[0]),
        Block("Weights", inputs[1], is_folded=True),
        *(Block(f"Graph break: {one.reason}", _rows(one.message), True) for one in compiled.breaks),
    ]
    return _stage("Summary", f"torch calls this compile {compiled.id}.", blocks, "row", "")


def _stage(name: str, about: str, blocks: Sequence[Block], noun: str, otherwise: str) -> Stage:
    kept = [block for block in blocks if block.rows or block.same_as is not None]
    return Stage(name, about if kept else otherwise, kept, noun)


def _lacking(compiled: Compile, what: str) -> str:
    if compiled.id == AHEAD_OF_TIME:
        return "An ahead-of-time artifact holds this itself, and loading one traces nothing."
    return f"This compile {what}."


def _graph_blocks(
    source: SourceMap,
    graph: Graph,
    direction: str,
    renamed: dict[str, str],
    is_subgraph: bool = False,
) -> Iterator[Block]:
    renamed = renamed | {alias: renamed.get(name, name) for alias, name in graph.aliases.items()}

    def readable(text: str) -> str:
        if renamed:
            text = re.sub(
                r"(?<![\w.'])[A-Za-z_]\w*\b(?! ?=[^=])",
                lambda name: renamed.get(name[0], name[0]),
                text,
            )
        return text.replace("torch.ops.", "")[:_LONGEST_ROW]

    inputs = [Row(f"{readable(name)}: {_brief(kind)}") for name, kind in graph.inputs.items()]
    if is_subgraph:
        direction += f"{graph.name}({', '.join(map(readable, graph.inputs))})"
    else:
        yield Block(f"{direction} inputs".strip().capitalize(), inputs, is_folded=True)
    rows = []
    for frame, nodes in groupby(graph.own_nodes, lambda node: node.frame):
        if frame != NONE:
            code = source.text.get(source.place(frame), "").strip()
            rows.append(Row(f"# {source.frames[frame].line}: {code}", (frame,), "comment"))
        for node in nodes:
            target = readable(node.name) + (f": {_brief(node.type)}" if node.type else "")
            rows.append(Row(f"{target} = {readable(node.expression)}", _linked(frame)))
    yield Block(direction, rows + _rows(readable(graph.returns)))
    for subgraph in graph.subgraphs:
        yield from _graph_blocks(source, subgraph, direction and f"{direction}: ", renamed, True)


def _direction(graph: Graph) -> str:
    return "Backward" if graph.is_backward else "Forward"


def _brief(tensor_type: str) -> str:
    """Drop the strides and the device from a type such as `f32[2, 8][8, 1]cpu`."""
    return re.sub(r"(?<=\])\[.*", "", tensor_type)


def _instructions(
    source: SourceMap, listing: str, python: tuple[int, int], targets: dict[str, str]
) -> Iterator[Row]:
    compiled, frame = source.compiled, NONE
    for text in filter(str.strip, listing.splitlines()):
        if not (found := _INSTRUCTION.fullmatch(text)):
            yield Row(text, style="comment")
            continue
        line, label, offset, opname, operand = found.groups("")
        if python < (3, 13) and not offset:  # A lone number is then the offset.
            line, offset = "", line
        if line:
            number = int(line) if line.isdigit() else 0
            frame = source.frame_at(compiled.file, number, compiled.function)
        row = f"{line:>4} {label:>4} {offset.strip():>4} {opname:<20} {operand}"
        yield _with_links(row.rstrip(), _linked(frame), targets)


def _with_links(text: str, frames: tuple[int, ...], targets: dict[str, str]) -> Row:
    text = _GENERATED_NAME.sub(r"\1", text)
    links = {
        name: f"stage:{GRAPH}" if name.startswith("__compiled_fn") else targets.get(name, "")
        for name in _GENERATED_NAME.findall(text)
    }
    return Row(text, frames, "", {name: target for name, target in links.items() if target})


def _rows(text: str) -> list[Row]:
    return [Row(line[:_LONGEST_ROW]) for line in text.splitlines() if line.strip()]


def _linked(frame: int) -> tuple[int, ...]:
    return () if frame == NONE else (frame,)
