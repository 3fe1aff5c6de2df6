"""Lay out a recording: the explorer, any trials of fixes, and charts of its calls and compiles."""

from functools import partial

from whymiss import prose, sensitive
from whymiss.compiles import charts, names
from whymiss.compiles.analysis import RecordingAnalysis, shapes_of
from whymiss.compiles.causes import differences
from whymiss.compiles.explorer.analysis import CompileBrowser, ExplorerAnalysis
from whymiss.compiles.model import Compile
from whymiss.compiles.trials import starts, verdict
from whymiss.compiles.trials.chart import starts_chart
from whymiss.compiles.trials.model import Trials
from whymiss.render import palette
from whymiss.render.explorer.data import Index, Listed
from whymiss.report import (
    Code,
    CompileExplorer,
    Fold,
    Heading,
    Picture,
    Remark,
    Section,
    Sections,
    Table,
)

ROOM_IN_A_REPORT = 8_000_000
"""The most characters of the explorer's data that one saved report holds."""

_OUTCOMES = {
    "hit": "from the disk cache",
    "miss": "missed the disk cache",
    "bypass": "bypassed the disk cache",
    "eager": "left to run eagerly",
    "error": "failed",
}
_MOST_EXPORTED = 50
_MOST_ROWS = 50


def sections(recording: RecordingAnalysis) -> Sections:
    calls, compiles = recording.trace.calls, recording.trace.compiles
    titles, parts = recording.browser.titles, list[Section]()
    if calls:
        chart = Picture(
            partial(charts.calls_chart, calls, compiles, titles),
            "Each call's time, and what served it",
        )
        parts += [Heading("Calls"), chart]
    if any(compiled.phases for compiled in compiles):
        cut = len(compiles) > charts.MOST_COMPILES
        parts += [
            Heading(f"The {charts.MOST_COMPILES} slowest compiles" if cut else "Compiles"),
            Picture(partial(charts.phases_chart, compiles, titles), "Each compile's time by phase"),
        ]
    if compiles:
        table = _table(compiles)
        # With no chart, the table is all that there is to see.
        parts.append(Fold("Table", [table]) if parts else table)
    tried = _what_if(recording.trials) if recording.trials else []
    return [*tried, *parts] or [Remark("There is no compile to show.", "empty")]


def explorer(opened: ExplorerAnalysis, room: int = ROOM_IN_A_REPORT) -> Sections:
    browser, compiles = opened.browser, opened.browser.trace.compiles
    if not compiles:
        return []
    began = min(compiled.start for compiled in compiles)
    listed = [_listed(browser, position, began) for position in range(len(compiles))]
    makers = {"page": browser.page, "python": browser.python, "story": browser.story}

    def fetch(key: str) -> object:
        kind, _, position = key.partition("/")
        return makers[kind](int(position))

    by_time = sorted(range(len(compiles)), key=lambda at: -compiles[at].seconds)
    exported = list(dict.fromkeys([opened.position, *by_time]))[:_MOST_EXPORTED]
    keys = [f"{kind}/{position}" for position in exported for kind in makers]
    index = Index(listed, charts.PHASES, (opened.position, opened.cause))
    return [CompileExplorer(index, fetch, keys, partial(_still, opened), room)]


def _listed(browser: CompileBrowser, position: int, began: float) -> Listed:
    compiled = browser.trace.compiles[position]
    offset = compiled.start - began
    spans = compiled.spans or [("other", 0, compiled.seconds)] * bool(compiled.phases)
    outcome = compiled.outcome if compiled.lookups or compiled.outcome != "miss" else "compiled"
    return Listed(
        compiled.id,
        browser.titles[position],
        _OUTCOMES.get(outcome, outcome),
        palette.OUTCOMES[compiled.outcome],
        prose.seconds(compiled.seconds) if compiled.phases else "",
        f"process {compiled.process}" if compiled.rank is None else f"rank {compiled.rank}",
        [(phase, round(offset + start, 4), round(offset + end, 4)) for phase, start, end in spans],
        browser.earlier(position),
    )


def _still(opened: ExplorerAnalysis) -> Sections:
    title = opened.browser.titles[opened.position]
    return [Heading(title), Code(opened.printed())]


def _what_if(trials: Trials) -> Sections:
    pastes = verdict.pastes(trials)
    chart = Picture(partial(starts_chart, trials.starts), "Each way's first and later starts")
    return [
        Heading("What if"),
        Table(verdict.HEADER, verdict.cells(trials)) if trials.rows else None,
        *([chart, Table(starts.HEADER, starts.cells(trials))] if trials.starts else []),
        *(part for where, code in pastes for part in (Remark(where), Code(code, "python"))),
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
