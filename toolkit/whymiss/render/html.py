"""Render a report as HTML: each section's markup, and the page that holds them all."""

import base64
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import singledispatch
from itertools import compress, repeat
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from markupsafe import Markup

from whymiss import prose
from whymiss.findings import Finding, describe_cost
from whymiss.render import figures, markup, palette, splits
from whymiss.render.explorer import embed
from whymiss.render.markup import join, tag
from whymiss.render.tree import canvas, picture
from whymiss.render.tree.scene import Scene
from whymiss.report import (
    Chapter,
    Chip,
    Choice,
    Code,
    CompileExplorer,
    Excerpt,
    Fold,
    Group,
    Heading,
    Name,
    Picture,
    Pointer,
    Remark,
    Report,
    Section,
    Sections,
    Sliders,
    SplitBar,
    Table,
    Tree,
    Value,
)
from whymiss.sensitive import OMITTED

_FINDINGS_IN_SIGHT = 5
_ROWS_WORTH_A_FILTER = 10
_PLACES: dict[type, str] = {CompileExplorer: "the explorer", Tree: "the tree"}
"""The pictures that a finding can lead into."""
_REDACTED = (
    f"This report is redacted. Prompts, source code, values and error messages are left out, or "
    f"shown as {OMITTED}. The names of files, functions, settings, adapters and requests remain."
)
_NO_SCRIPTS = (
    "Scripts are off here, so this tree is a still picture. To zoom and step through it, open the "
    "report in a browser, or press Trust HTML in JupyterLab."
)


class Drawn(NamedTuple):
    png: str
    """In base64."""
    width: int
    hotspots: list[figures.Hotspot]


# A cell shows each picture twice: in its still copy, and in its widget.
_drawn: WeakKeyDictionary[Callable[[], Any], Drawn] = WeakKeyDictionary()


def render(report: Report) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", report.title),
        markup.stylesheet(),
    )
    notice = tag("div.wm-notice", _REDACTED) if report.is_redacted else None
    body = [tag("h1", report.title), notice, opening(report), sections(report.sections())]
    script = tag("script", Markup(markup.SCRIPT), type="module")
    page = tag("body.wm-page", markup.root(*body, closing(report)), script)
    return f"<!doctype html>\n{tag('html', head, page, lang='en')}\n"


def opening(report: Report) -> Markup:
    """Render all that comes before a report's sections."""
    picture = report.picture()
    first, others = findings(report, picture)
    return headline(report) + sections(report.lead()) + first + sections(picture) + others


def headline(report: Report) -> Markup:
    """Render the headline, with the answer, the files that it is about and any warning."""
    origin = tag("div.wm-origin", report.origin) if report.origin else None
    warnings = (section(Remark(warning, "error")) for warning in report.warnings)
    answer = tag("div.wm-answer", tag("b", report.answer)) if report.answer else None
    return join([origin, *warnings, tag("div.wm-headline", report.headline), answer])


def findings(report: Report, picture: Sections) -> tuple[Markup, Markup]:
    """Render the findings that stand before a report's picture, and those that follow it.

    The first that can be acted on is open. Each other is a line that opens. Those that nobody can
    change are left to `closing`.
    """
    explores = next((_PLACES[type(part)] for part in picture if type(part) in _PLACES), "")
    in_order = report.actionable
    lines = [_card(found, explores, is_open=False) for found in in_order[1:]]
    shown, rest = lines[:_FINDINGS_IN_SIGHT], lines[_FINDINGS_IN_SIGHT:]
    folded = _fold(prose.count(len(rest), "more finding"), *rest) if rest else None
    first = (_card(one, explores, is_answered=report.answers(one)) for one in in_order[:1])
    return join(first), join([*shown, folded])


def drawn(part: Picture) -> Drawn:
    """Draw a picture, once."""
    if part.draw not in _drawn:
        chart = part.draw()
        png, width = figures.png(chart)
        _drawn[part.draw] = Drawn(base64.b64encode(png).decode(), width, chart.hotspots())
    return _drawn[part.draw]


def still_tree(tree: Tree, scene: Scene) -> Sections:
    return [
        scene.still_legend(),
        Picture(lambda: picture.draw(scene), tree.description),
    ]


def closing(report: Report) -> Markup:
    """Render what nobody can change, and the notes, each in a fold."""
    cards = [_card(found) for found in report.unavoidable]
    causes = prose.listing(dict.fromkeys(found.cause for found in report.unavoidable))
    notes = [section(Remark(remark)) for remark in report.remarks]
    folds = {f"Nothing to act on: {causes}": cards, prose.count(len(notes), "note"): notes}
    return join(_fold(title, *parts) for title, parts in folds.items() if parts)


def sections(parts: Sections) -> Markup:
    return join(section(part) for part in parts if part)


@singledispatch
def section(part: Section | str) -> Markup:
    """Render a section. Plain text, as in a table's cell, is just escaped."""
    if not isinstance(part, str):
        raise TypeError(
            f"A {type(part).__name__} has not been through redaction. Make it a section."
        )
    return join([part])


@section.register
def _chapter(part: Chapter) -> Markup:
    """Render a chapter as a report is: its first fault open, and each other a line that opens."""
    paragraphs = [tag("p", paragraph) for paragraph in part.paragraphs]
    # Among several files, the place is part of the answer and not only evidence.
    placed = (
        replace(one, summary=f"{one.summary} See {prose.listing(one.where, most=2)}.")
        for one in part.findings
    )
    cards = [_card(one, is_open=not (at or one.expected)) for at, one in enumerate(placed)]
    if cards and paragraphs[1:]:
        paragraphs = [_fold("What each file says", *paragraphs)]
    return join([tag("h2", part.title) if part.title else None, *cards, *paragraphs])


@section.register
def _heading(part: Heading) -> Markup:
    return tag("div.wm-heading", tag("b", part.text), role="heading", aria_level=3)


@section.register
def _remark(part: Remark) -> Markup:
    return tag(f"div.wm-{part.tone}", part.text, role="alert" if part.tone == "error" else None)


@section.register
def _chip(part: Chip) -> Markup:
    # A character and real spaces, so that it still reads where styles are stripped.
    sign = tag("span", part.sign, style=f"color:{part.colour}", aria_hidden="true")
    return tag("span.wm-chip", sign, f" {part.text}") + " "


@section.register
def _name(part: Name) -> Markup:
    return tag("span.wm-value", part.text)


@section.register
def _value(part: Value) -> Markup:
    return tag("b.wm-value.wm-differs" if part.is_marked else "span.wm-value", part.text)


@section.register
def _code(part: Code) -> Markup:
    return _listing(part.text, part.language)


@section.register
def _excerpt(part: Excerpt) -> Markup:
    style = f"background-color:{palette.translucent(part.colour)}" if part.colour else None
    return tag("b" if part.is_bold else "span", part.text, style=style, title=part.tooltip)


@section.register
def _pointer(part: Pointer) -> Markup:
    return tag("span.wm-difference", "▌", title=part.tooltip)


@section.register
def _table(part: Table) -> Markup:
    shown = [not _is_omitted(cells) for cells in zip(*part.rows, strict=True)] or repeat(True)
    head = tag(
        "thead", tag("tr", *(tag("th.wm-cell", name) for name in compress(part.header, shown)))
    )
    rows = (
        tag("tr", *(tag("td.wm-cell", section(cell)) for cell in compress(row, shown)))
        for row in part.rows
    )
    table = tag("div.wm-scroll", tag("table.wm-table", head, tag("tbody", *rows)), tabindex=0)
    if len(part.rows) > _ROWS_WORTH_A_FILTER and not part.page:
        table = tag("input.wm-filter", placeholder="Filter rows", aria_label="Filter rows") + table
    if not part.rows_left_out:
        return table
    return table + section(Remark(f"And {prose.count(part.rows_left_out, 'more row')}."))


@section.register
def _picture(part: Picture) -> Markup:
    png, width, hotspots = drawn(part)
    source = f"data:image/png;base64,{png}"
    image = tag("img.wm-figure", src=source, alt=part.description, width=width)
    buttons = (
        tag(
            "button",
            style="left:{:.2%};top:{:.2%};width:{:.2%};height:{:.2%}".format(*spot[:4]),
            title=spot.tooltip,
            data_choice=spot.choice,
            tabindex=None if spot.choice else -1,
        )
        for spot in hotspots
    )
    return tag("div.wm-spots", image, *buttons) if hotspots else image


@section.register
def _split(part: SplitBar) -> Markup:
    return splits.markup(part)


@section.register
def _tree(part: Tree) -> Markup:
    scene = Scene(part)
    examples = [sections(part.explain(index, "")) for index in part.examples if part.explain]
    still = tag("div.wm-notice", _NO_SCRIPTS) + sections(still_tree(part, scene))
    folded = _fold("An example of each fault", *examples) if examples else None
    return join([canvas.embedded(scene, section, still), folded])


@section.register
def _explorer(part: CompileExplorer) -> Markup:
    return embed.in_page(part, sections(part.still()))


@section.register
def _sliders(part: Sliders) -> Markup:
    return Markup()


@section.register
def _group(part: Group) -> Markup:
    # Text that scrolls can be reached with the keyboard, and keeps its lines without styles.
    if part.layout == "prompt":
        return tag("pre.wm-prompt", sections(part.parts), tabindex=0)
    return tag(f"div.wm-{part.layout}", sections(part.parts))


@section.register
def _folded(part: Fold) -> Markup:
    return _fold(part.title, sections(part.parts))


@section.register
def _choice(part: Choice) -> Markup:
    options = [(title, sections(make())) for title, make in part.options[: part.exported]]
    if part.control == "button":
        return join(body for _, body in options)
    folds = join(_fold(title, body) for title, body in options)
    return _fold(part.label, folds) if part.label and options else folds


def _is_omitted(column: Sequence[Section | str]) -> bool:
    """Tell whether redaction has left nothing in a column."""
    return all(getattr(cell, "text", cell) == OMITTED for cell in column)


def _fold(title: str, *children: Markup) -> Markup:
    return tag("details.wm-fold", tag("summary.wm-summary", title), tag("div.wm-folded", *children))


def _listing(text: str, language: str | None) -> Markup:
    return tag("pre.wm-code", markup.highlighted(text, language), tabindex=0)


def _card(
    finding: Finding, explores: str = "", *, is_open: bool = True, is_answered: bool = False
) -> Markup:
    colour = (palette.TOKENS if finding.unit == "tokens" else palette.CAUSES)[finding.cause]
    explore = None
    if explores and finding.where:
        explore = tag("button.wm-explore", f"Show in {explores}", data_compile=finding.where[0])
    title = [
        tag("span.wm-cost", describe_cost(finding), " ") if finding.cost else None,
        section(Chip(finding.cause, colour)),
        tag("b.wm-subject", finding.subject),
    ]
    advice = [tag("div", tag("b", "Advice: "), markup.with_code(finding.advice))]
    advice, evidence = advice if finding.advice else [], _evidence(finding)
    if advice and is_answered:
        rest = [_fold("Advice", *advice, *evidence)]
    else:
        rest = [*advice, _fold("Evidence", *evidence)] if evidence else advice
    return tag(
        "div.wm-finding" if is_open else "details.wm-finding.wm-fold",
        tag("div" if is_open else "summary", *title),
        tag("div", finding.summary, explore),
        *rest,
        style=f"border-left-color:{colour}",
        data_cause=finding.cause,
    )


def _evidence(finding: Finding) -> list[Markup]:
    where = prose.listing(finding.where, most=20) or None
    facts = {"where": where, "before": finding.before, "after": finding.after}
    parts = [
        tag("div", tag("span.wm-label", f"{label}: "), tag("span.wm-value", str(value)))
        for label, value in facts.items()
        if value is not None
    ]
    for label, excerpt in finding.evidence.items():
        language = "diff" if label.endswith("diff") else None
        parts.append(tag("div.wm-label", f"{label}:") + _listing(excerpt, language))
    return parts
