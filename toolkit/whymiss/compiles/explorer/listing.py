"""Lay out a compile's source with its margin, and its time as icicles by line and by module."""

from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from whymiss import prose
from whymiss.compiles.explorer import costs
from whymiss.compiles.explorer.costs import Cost
from whymiss.compiles.explorer.source_map import Place, SourceMap
from whymiss.compiles.explorer.stages import FAILED_LATER
from whymiss.compiles.profile import NONE
from whymiss.findings import grouped
from whymiss.render.explorer.data import Cell, Function, Line, Page, Row, Stage

_ONLY_QUOTED = "A trace holds only the lines that torch's comments quote, and not their callers."
_NOT_RECORDED = "This compile has only the lines that torch's comments quote."
_NO_SOURCE = "Python has no source for this function, as for any made by exec."


def page(source: SourceMap, stages: list[Stage], failed: Sequence[Row], is_live: bool) -> Page:
    """Make a compile's page. Call it after the stages, which may add frames to the source map."""
    broke = {frame: found.reason for found, frame in source.breaks if frame != NONE}
    by_function = places_by_function(source)
    places = [place for _, own in by_function for place in own]
    index = {place: number for number, place in enumerate(places)}
    lines = [Line(place[1], source.text.get(place, "")) for place in places]

    def lines_of(frame: int) -> list[int]:
        return [index[source.place(one)] for one in source.chain(frame)]

    for number, cost in costs.by_frame(source, lines_of).items():
        line = lines[number]
        line.tracing_seconds, line.backend_seconds, line.nodes = _figures(cost)
    for frame, count in Counter(guard.frame for guard in source.guards).items():
        for number in set(lines_of(frame)):
            lines[number].guards += count
    for frame in range(len(source.profile.frames or source.frames)):
        lines[index[source.place(frame)]].traced = True
    for frame, reason in broke.items():
        for number in lines_of(frame):
            lines[number].broke = reason
    for row in reversed(failed):  # A line shows its first.
        for frame in row.frames:
            lines[index[source.place(frame)]].failed = row.text.removesuffix(FAILED_LATER)
    by_function.sort(key=lambda one: _is_incidental([lines[index[place]] for place in one[1]]))
    return Page(
        lines,
        [
            Function(name, _short(own[0][0]), [*map(index.__getitem__, own)])
            for name, own in by_function
        ],
        [(frame.caller, index[frame.file, frame.line]) for frame in source.frames],
        _about_source(source, lines, is_live),
        stages,
        {"By line": _line_icicle(source, index), "By module": _module_icicle(source)},
        _about_time(source),
    )


def as_text(shown: Page) -> str:
    """Write a page's source with its margin, for a terminal."""
    texts = []
    for function in shown.functions:
        texts.append(f"{'time':>8} {'nodes':>5} {'guards':>6}  {function.name} in {function.file}")
        for line in map(shown.lines.__getitem__, function.lines):
            seconds = line.tracing_seconds + line.backend_seconds
            time = prose.seconds(seconds) if seconds >= 0.0005 else ""
            margin = f"{time:>8} {line.nodes or '':>5} {line.guards or '':>6}"
            flags = f"  # failed: {line.failed}" * bool(line.failed) + "  # break" * bool(
                line.broke
            )
            texts.append(f"{margin}  {line.number:>4} {line.text}{flags}")
    return "\n".join([*texts, shown.about_time])


def places_by_function(source: SourceMap) -> list[tuple[str, list[Place]]]:
    """List each function's lines, in the order that the functions were first reached."""
    whole = {
        (one.file, number): one
        for one in source.profile.functions
        for number in range(one.first_line, one.first_line + len(one.lines))
    }

    def function_of(frame: int) -> tuple[str, str, int]:
        one = whole.get(source.place(frame))
        name = one.name if one else source.frames[frame].function
        return name, source.frames[frame].file, one.first_line if one else 0

    listed = []
    for (name, file, first), frames in grouped(range(len(source.frames)), function_of).items():
        numbers = {source.frames[frame].line for frame in frames}
        numbers.update(range(first, first + len(whole[file, first].lines)) if first else ())
        listed.append((name, [(file, number) for number in sorted(numbers)]))
    return listed


def _is_incidental(lines: list[Line]) -> bool:
    """Tell whether a function can go last: it made nothing, or it only wraps another."""
    if any(line.failed or line.broke for line in lines):
        return False
    making = [line.text for line in lines if line.nodes]
    return all("*args" in text and "**kwargs" in text for text in making)


def _line_icicle(source: SourceMap, index: dict[Place, int]) -> list[Cell]:
    total = costs.by_frame(source, source.chain)
    return [
        Cell(
            frame.caller,
            source.text.get((frame.file, frame.line), "").strip() or f"line {frame.line}",
            *_figures(total.get(number, Cost())),
            index[frame.file, frame.line],
        )
        for number, frame in enumerate(source.frames)
    ]


def _module_icicle(source: SourceMap) -> list[Cell]:
    """Merge the modules of one class under one parent, so that 24 copies make one box."""
    modules = source.profile.modules
    paths = [
        tuple(modules[one].type for one in costs.module_chain(source, number))
        for number in range(len(modules))
    ]
    total = costs.by_module(source, lambda at: [paths[i] for i in costs.module_chain(source, at)])
    members = grouped(range(len(modules)), paths.__getitem__)
    position = {path: number for number, path in enumerate(members)}
    cells = []
    for path, alike in members.items():
        count = len({modules[one].instance for one in alike})
        label = f"{path[-1]} ×{count}" if count > 1 else path[-1]
        cells.append(Cell(position.get(path[:-1], NONE), label, *_figures(total.get(path, Cost()))))
    return cells


def _about_source(source: SourceMap, lines: list[Line], is_live: bool) -> str:
    if not source.compiled.profile:
        return _NOT_RECORDED if is_live else _ONLY_QUOTED
    return _NO_SOURCE if lines and not any(line.text for line in lines) else ""


def _about_time(source: SourceMap) -> str:
    compiled = source.compiled
    if not compiled.phases:
        return "This log has no times."
    if compiled.limit and not compiled.graph:
        return f"Dynamo had reached {compiled.limit}, so it traced nothing."
    dynamo = compiled.phases.get("dynamo", 0)
    backend = f"The backend took {prose.seconds(compiled.seconds - dynamo)}"
    estimate = f"{backend}. Its share is an estimate, by the number of nodes."
    if not compiled.profile:
        return f"Dynamo's {prose.seconds(dynamo)} were not measured by line. {estimate}"
    traced = sum(one.seconds for one in source.profile.samples)
    rest = prose.seconds(max(dynamo - traced, 0))
    return (
        f"Tracing took {prose.seconds(traced)}, measured by line. {estimate} "
        f"Guards and other work of Dynamo's took {rest}, which belongs to no line."
    )


def _figures(cost: Cost) -> tuple[float, float, int]:
    return round(cost.tracing_seconds, 6), round(cost.backend_seconds, 6), cost.nodes


def _short(file: str) -> str:
    return PurePath(file).name or file
