"""A recording: its calls, its compiles, and any one of them in detail."""

from functools import partial

from whymiss import prose, sensitive
from whymiss.compiles import charts, names
from whymiss.compiles.analysis import RecordingAnalysis, shapes_of
from whymiss.compiles.bytecode import page as bytecode
from whymiss.compiles.causes import differences
from whymiss.compiles.model import AHEAD_OF_TIME, Compile
from whymiss.compiles.trials import verdict
from whymiss.compiles.trials.model import Trials
from whymiss.errors import WhymissError
from whymiss.render import palette
from whymiss.report import (
    Chip,
    Choice,
    Code,
    Fold,
    Heading,
    Name,
    Picture,
    Remark,
    Section,
    Sections,
    Table,
    Value,
)

_CACHES = {"aot": "AOTAutograd cache", "fx": "FX graph cache"}
_NOT_TRACED = "An ahead-of-time artifact holds this itself, and loading one traces nothing."
_MOST_CHOICES = 2000
_MOST_EXPORTED = 50
_MOST_ROWS = 50
_MOST_INPUTS = 30


def sections(recording: RecordingAnalysis) -> Sections:
    calls, compiles = recording.trace.calls, recording.trace.compiles
    parts: list[Section] = []
    if calls:
        chart = Picture(partial(charts.calls_chart, calls), "Each call's time, and what served it")
        parts += [Heading("Calls"), chart]
    if any(compiled.phases for compiled in compiles):
        cut = len(compiles) > charts.MOST_COMPILES
        parts += [
            Heading(f"The {charts.MOST_COMPILES} slowest compiles" if cut else "Compiles"),
            Picture(partial(charts.phases_chart, compiles), "Each compile's time by phase"),
        ]
    if compiles:
        options = [
            (charts.title(compiled), partial(details, recording, position))
            for position, compiled in enumerate(compiles[:_MOST_CHOICES])
        ]
        table = _table(compiles)
        # With no chart, the table is all that there is to see.
        parts.append(Fold("Table of compiles", [table]) if parts else table)
        parts.append(Choice("list", options, "Details of", _MOST_EXPORTED))
    tried = _what_if(recording.trials) if recording.trials else []
    return [*tried, *parts] or [Remark("There is no compile to show.", "empty")]


def details(recording: RecordingAnalysis, position: int) -> Sections:
    """One compile: its inputs and cache results, guards, graph, code and bytecode."""
    compiled = recording.trace.compiles[position]
    guards = compiled.guards.strip() or "\n".join(compiled.broken_guards)
    tabs = {
        "Summary": lambda: _summary(compiled),
        "Guards": lambda: _text(
            Code(guards),
            "What Dynamo checks before it reuses this compile.",
            _NOT_TRACED if compiled.id == AHEAD_OF_TIME else "This attempt made no guards.",
        ),
        "FX graph": lambda: _text(
            Code(compiled.graph, "python"),
            "The tensor operations that Dynamo traced.",
            _NOT_TRACED if compiled.id == AHEAD_OF_TIME else "This attempt made no graph.",
        ),
        "Generated code": lambda: _text(
            Code("\n\n".join(compiled.code), "python"),
            "What Inductor wrote for the graph.",
            "Inductor wrote no code for this compile.",
        ),
        "Bytecode": lambda: _bytecode(recording, position),
    }
    # A report leaves out the bytecode, which it would have to decompile.
    return [Choice("tabs", list(tabs.items()), exported=len(tabs) - 1)]


def _what_if(trials: Trials) -> Sections:
    best = trials.best
    return [
        Heading("What if"),
        Table(verdict.HEADER, verdict.cells(trials)) if trials.rows else None,
        Remark(verdict.PASTE) if best else None,
        Code(best.line, "python") if best else None,
        *map(Remark, verdict.remarks(trials)),
    ]


def _table(compiles: list[Compile]) -> Table:
    rows = [
        (
            compiled.id,
            names.function_name(compiled),
            sensitive.joined(
                ", ",
                (
                    sensitive.expression(name) + f": {differences.shape_text(shape)}"
                    for name, shape in shapes_of(compiled).items()
                ),
            ),
            compiled.aot_cache or "–",
            compiled.fx_cache or "–",
            prose.seconds(compiled.seconds) if compiled.phases else "–",
        )
        for compiled in compiles[:_MOST_ROWS]
    ]
    header = ["id", "function", "shapes", "aot cache", "fx cache", "time"]
    return Table(header, rows, len(compiles) - len(rows))


def _text(code: Code, about: str, otherwise: str) -> Sections:
    return [Remark(about), code] if code.text else [Remark(otherwise, "empty")]


def _bytecode(recording: RecordingAnalysis, position: int) -> Sections:
    try:
        return bytecode.sections(recording.bytecode_at(position))
    except WhymissError as error:
        return [Remark(str(error), "empty")]


def _summary(compiled: Compile) -> Sections:
    lookups = [
        (
            _CACHES[lookup.cache],
            Chip(lookup.result, palette.OUTCOMES[lookup.result]),
            Name(lookup.key) if lookup.key else Value(lookup.detail),
        )
        for lookup in compiled.lookups
    ]
    phases = [
        (Chip(*charts.PHASES[phase]), prose.seconds(compiled.phases[phase]))
        for phase in charts.PHASES
        if phase in compiled.phases
    ]
    tensors = sorted(compiled.inputs, key=lambda tensor: tensor.is_weight)
    inputs = [
        (
            sensitive.expression(names.source_name(tensor.source, compiled)),
            differences.shape_text(differences.traced_shape(tensor, compiled)),
            tensor.dtype,
            tensor.device,
        )
        for tensor in tensors[:_MOST_INPUTS]
    ]
    more = len(tensors) - len(inputs)
    return [
        Table(["cache", "result", "key"], lookups)
        if lookups
        else Remark("No disk cache was consulted."),
        Table(["phase", "time"], phases) if phases else None,
        Table(["input", "shape", "dtype", "device"], inputs, more) if inputs else None,
    ]
