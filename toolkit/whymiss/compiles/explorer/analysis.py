"""Answer the explorer's requests about one recording, and make its tables of lines and modules."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING

from whymiss import credentials, prose
from whymiss.analysis import Analysis
from whymiss.compiles import guards, names
from whymiss.compiles.bytecode.analysis import BytecodeAnalysis
from whymiss.compiles.explorer import costs, guard_text, listing, stages, story
from whymiss.compiles.explorer.guard_text import Owner
from whymiss.compiles.explorer.source_map import Place, SourceMap
from whymiss.compiles.model import Trace
from whymiss.compiles.profile import NONE
from whymiss.findings import grouped
from whymiss.render.explorer.data import Entry, Page, Row, Stage, Story

if TYPE_CHECKING:
    from pandas import DataFrame

_MOST_LEADING_GUARDS = 8
_MOST_BODY_ROWS = 8


class CompileBrowser:
    """The pages of a trace's compiles, each made when it is first asked for."""

    def __init__(self, trace: Trace, bytecode: Callable[[int], BytecodeAnalysis | None]) -> None:
        self.trace = trace
        self._bytecode = bytecode
        self._source = cache(lambda position: SourceMap(trace.compiles[position]))
        self._frames = story.frames(trace.compiles)

    @cached_property
    def titles(self) -> list[str]:
        """What to call each compile, such as "Net.forward, 2nd compile"."""
        titles = [""] * len(self.trace.compiles)
        for positions in self._frames.values():
            for number, position in enumerate(positions, 1):
                compiled = self.trace.compiles[position]
                name = names.with_class(names.frame_name(compiled), compiled) or compiled.id
                rank = "" if compiled.rank is None else f"rank {compiled.rank}: "
                ordinal = f", {prose.ordinal(number)} compile" if positions[1:] else ""
                titles[position] = rank + name + ordinal
        # Both branches of an `if` that breaks the graph resume after one line.
        counts = Counter(titles)
        return [
            f"{title} ({compiled.id})" if counts[title] > 1 else title
            for title, compiled in zip(titles, self.trace.compiles, strict=True)
        ]

    def earlier(self, position: int) -> int | None:
        """Return the position of the last compile of the same frame before this one."""
        return max((at for at in self._same_frame(position) if at < position), default=None)

    def page(self, position: int) -> Page:
        source = self._source(position)
        made = [
            stages.guards_stage(source, self._failed_later(position)),
            stages.graph_stage(source),
            stages.aten_stage(source),
            stages.kernels_stage(source),
            stages.bytecode_stage(source, self._bytecode(position), self._targets(position)),
            stages.summary_stage(source.compiled),
        ]
        rows = (row for block in made[0].blocks for row in block.rows)
        return listing.page(source, made, [row for row in rows if row.style], self.trace.live)

    def python(self, position: int) -> Stage:
        return stages.python_stage(
            self._source(position), self._bytecode(position), self._targets(position)
        )

    def story(self, position: int) -> Story:
        return story.story(self.trace, position, self._entry)

    def lines(self, position: int) -> "DataFrame":
        import pandas as pd

        source = self._source(position)
        parts = [grouped(pairs, lambda pair: pair[0]) for pairs in _parts_by_line(source)]
        own = costs.by_frame(source, lambda frame: [source.place(frame)])
        total = costs.by_frame(source, lambda frame: map(source.place, source.chain(frame)))
        rows = [
            (
                *place,
                source.text.get(place, ""),
                own.get(place, costs.Cost()).seconds,
                *([name for _, name in part[place]] for part in parts),
                own.get(place, costs.Cost()).tracing_seconds,
                total.get(place, costs.Cost()).seconds,
            )
            for _, places in listing.places_by_function(source)
            for place in places
        ]
        columns = "file line source seconds guards nodes kernels tracing_seconds total_seconds"
        rows = credentials.Secrets().masked(rows, credentials.hide, by_name=False)
        return pd.DataFrame(rows, columns=columns.split())

    def modules(self) -> "DataFrame":
        import pandas as pd

        instances: dict[str, set[object]] = {}
        nodes, seconds = Counter[str](), defaultdict[str, float](float)
        ranks = [compiled.rank for compiled in self.trace.compiles]
        for position, compiled in enumerate(self.trace.compiles):
            if not compiled.profile or compiled.rank != ranks[0]:  # Other ranks hold copies.
                continue
            modules = compiled.profile.modules
            for module in modules:
                instances.setdefault(module.type, set()).add(module.instance)
            for at, cost in costs.by_module(self._source(position), lambda at: [at]).items():
                nodes[modules[at].type] += cost.nodes
                seconds[modules[at].type] += cost.seconds
        rows = [(kind, len(own), nodes[kind], seconds[kind]) for kind, own in instances.items()]
        rows.sort(key=lambda row: -row[3])
        return pd.DataFrame(rows, columns=["type", "copies", "nodes", "seconds"])

    def _same_frame(self, position: int) -> list[int]:
        return self._frames[story.frame_key(self.trace.compiles, position)]

    @cached_property
    def _reasons(self) -> dict[str, list[tuple[int, str]]]:
        """Each recompile's position and reason, by the id of the compile whose guard failed."""
        numbered = enumerate(self.trace.compiles)
        reasons = ((at, text) for at, one in numbered for text in one.failed_guards)
        return grouped(reasons, lambda reason: guards.compile_named(reason[1]))

    def _failed_later(self, position: int) -> set[str]:
        """Return the guards of a compile that later calls failed, as its own tree writes them."""
        compiles = self.trace.compiles
        alive = set(story.between_resets(compiles, position)[0]) & set(self._same_frame(position))
        failed = {
            names.plain(guards.failure(text).guard)
            for at, text in self._reasons.get(compiles[position].id, ())
            if at > position and at in alive
        }
        tensors = tuple(
            f"check_tensor({name}," for name in map(guards.failed_tensor, failed) if name
        )
        return {
            code
            for code, _ in (self._source(position).guards if failed else ())
            if (plain := names.plain(code)) in failed or plain.startswith(tensors)
        }

    def _targets(self, position: int) -> dict[str, str]:
        """Link the name of each resume function to its first compile."""
        compiles, chosen = self.trace.compiles, self.trace.compiles[position]
        resumes = chosen.profile.resumes if chosen.profile else {}
        first_at = {compiles[at].id: at for at in story.between_resets(compiles, position)[0]}
        return {name: f"compile:{first_at[id]}" for name, id in resumes.items() if id in first_at}

    def _entry(self, position: int) -> Entry:
        source, failed = self._source(position), self._failed_later(position)
        codes = [guard.code for guard in source.guards]
        leading = [
            code for code in codes if code in failed or guard_text.owner(code) == Owner.VALUES
        ]
        leading.sort(key=lambda code: code not in failed)
        rows = [
            Row(guard_text.as_python(code, source.compiled), style="failed" * (code in failed))
            for code in leading[:_MOST_LEADING_GUARDS]
        ]
        return Entry(position, rows, len(codes) - len(rows), _body(self.python(position), source))


class ExplorerAnalysis(Analysis):
    """The explorer alone, opened at one compile."""

    kind = noun = "explorer"

    def __init__(self, browser: CompileBrowser, position: int, cause: str) -> None:
        self.browser, self.position, self.cause = browser, position, cause

    def headline(self) -> str:
        if not self.browser.titles:
            return "There is no compile to explore."
        return "Choose a line to see what it became, or anything on the right to see its line."

    def tables(self) -> dict[str, "DataFrame"]:
        return {"lines": self.browser.lines(self.position)} if self.browser.titles else {}

    def printed(self) -> str:
        return listing.as_text(self.browser.page(self.position)) if self.browser.titles else ""


def _body(python: Stage, source: SourceMap) -> list[Row]:
    """Return what a cache entry runs: its decompiled statements or, without them, a summary."""
    if not python.blocks:
        nodes = prose.count(len(source.graph.nodes), "node")
        return [Row(f"    run a graph of {nodes}", links={"graph": f"stage:{stages.GRAPH}"})]
    rows = [row for row in python.blocks[0].rows if row.text.startswith(" ")]
    if len(rows) <= _MOST_BODY_ROWS:
        return rows
    kept: list[Row] = []
    for row in rows:
        if row.links or re.match(r" +(return|if|else)\b| {4}\)", row.text):
            kept.append(row)
        elif not kept or kept[-1].style != "comment":
            indent = row.text.removesuffix(row.text.lstrip())
            kept.append(Row(f"{indent}…", style="comment", links={"…": "stage:As Python"}))
    return kept


def _parts_by_line(source: SourceMap) -> Iterator[Sequence[tuple[Place, str]]]:
    """Yield the guards, the nodes and the kernels, each with its innermost line."""
    compiled = source.compiled
    for parts in (
        [(guard.frame, guard_text.as_python(guard.code, compiled)) for guard in source.guards],
        [(node.frame, node.name) for node in source.graph.nodes],
    ):
        yield [(source.place(frame), name) for frame, name in parts if frame != NONE]
    calls = (call for calls in source.kernels for call in calls)
    yield list(dict.fromkeys((source.place(at), call.name) for call in calls for at in call.frames))
