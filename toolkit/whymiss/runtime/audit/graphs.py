"""Describe a traced graph as text that changes only when the compiled code would."""

import hashlib
import json
import random
import re
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule

from whymiss.errors import WhymissError
from whymiss.results import analysis_of
from whymiss.runtime.compile_cache import hashing
from whymiss.runtime.internals import inductor
from whymiss.runtime.internals.inputs import Inputs, Model, named_leaves
from whymiss.runtime.recorder import record

_READS_DATA = re.compile(r"data.dependent|\.item\(|tolist", re.I)
_FREED_NAMES = re.compile(r";  (?:\w+ = )+None$")
# Dynamo's own prefixes, as in l_self_modules_mlp_parameters_weight_.
_SOURCE_NOISE = re.compile(r"(?<=_)(?:modules|parameters|buffers)_")


def key_text(key: object) -> str:
    try:
        return json.dumps(hashing.to_json(key, "key"), sort_keys=True)
    except WhymissError:
        return key.hexdigest() if hasattr(key, "hexdigest") else repr(key)


def trace_build(build: Callable[[Any], object], config: object) -> tuple[str, str, bool]:
    """Build and describe the model, and say whether tensor data chose the traced path."""
    # So that a random constant is the same in each variant.
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    built = build(config)
    if not (isinstance(built, tuple | list) and len(built) == 2 and callable(built[0])):
        raise WhymissError("build must return a module or function and a tuple of arguments")
    with record() as recording:
        texts = describe(*built)
    reasons = (
        found.reason for one in analysis_of(recording).trace.compiles for found in one.breaks
    )
    return *texts, any(map(_READS_DATA.search, reasons))


def describe(model: Model, arguments: object) -> tuple[str, str]:
    """Return the graph as readable text, and as text to compare, without variable names."""
    inputs = Inputs.from_example(arguments)
    given = named_leaves(inputs.kwargs or inputs.args)
    before = [f"argument {path}: {_kind(leaf)}" for path, leaf in given.items()]
    named: list[str] = []
    numbered: list[str] = []
    graphs, output = _traced(inductor.uncompiled(model), inputs)
    for number, (graph, kinds) in enumerate(graphs):
        names = [node.name for node in graph.graph.find_nodes(op="placeholder")]
        taken = [f"input {name}: {kind}" for name, kind in zip(names, kinds, strict=False)]
        named += [f"graph {number}", *taken, *_body(graph)]
        numbered += [f"graph {number}", *taken, *_body(_renumbered(graph))]
    # Dynamo's bytecode holds returned constants. After a graph break they may be computed.
    constants = (bool, int, float, str) if len(graphs) == 1 else ()
    after = [
        f"output{path}: {repr(leaf) if isinstance(leaf, constants) else _kind(leaf)}"
        for path, leaf in named_leaves(output).items()
    ]
    readable = _SOURCE_NOISE.sub("", "\n".join(before + named + after))
    return readable, "\n".join(before + numbered + after)


def _traced(model: Model, inputs: Inputs) -> tuple[list[tuple[GraphModule, list[str]]], object]:
    """Trace with Dynamo alone. Return each graph with its input types, and the output."""
    graphs = []

    def keep(graph: GraphModule, examples: Sequence[Any]) -> Any:
        graphs.append((graph, [_kind(example) for example in examples]))
        return graph.forward

    with torch.no_grad():
        try:
            output = inputs.pass_to(torch.compile(model, backend=keep, dynamic=False))
        except Exception:
            inputs.pass_to(model)  # If the model itself is at fault, its own error is plainer.
            raise
    if not graphs:
        raise WhymissError("Dynamo traced no graph")
    return graphs, output


def _renumbered(graph: GraphModule) -> GraphModule:
    for part in graph.modules():
        if isinstance(part, GraphModule):
            for number, node in enumerate(part.graph.nodes):
                node.name = node.name if node.op == "placeholder" else f"v{number}"
            part.recompile()
    return graph


def _body(graph: GraphModule) -> Iterator[str]:
    for line in graph.code.splitlines():
        # The first lines only name the inputs again.
        if line.startswith(" ") and line.strip() and not re.fullmatch(r"\s+(\w+) = (?i:\1)", line):
            yield _FREED_NAMES.sub("", line.strip())
    for node in graph.graph.find_nodes(op="get_attr"):
        held = attrgetter(node.target)(graph)
        if isinstance(held, GraphModule):
            yield from (f"{node.target}: {line}" for line in _body(held))
        else:
            yield f"constant {node.target}: {_kind(held)} {_contents(held)}"


def _kind(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return "None" if value is None else type(value).__name__
    words = [f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}", str(value.device)]
    if value.layout == torch.strided and not value.is_contiguous():
        words.append(f"stride {value.stride()}")
    return " ".join([*words, *(["requires_grad"] if value.requires_grad else [])])


def _contents(value: object) -> str:
    if not isinstance(value, torch.Tensor):
        return ""
    data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
    return hashlib.sha256(data).hexdigest()[:12]
