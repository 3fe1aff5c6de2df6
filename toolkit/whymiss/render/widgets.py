"""Render a report as widgets. Only the sections that need a kernel become more than markup."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import groupby

import ipywidgets

from whymiss.render import controls, html, jobs, kept, markup, sliders
from whymiss.render.explorer.embed import ExplorerWidget
from whymiss.render.tree import canvas
from whymiss.render.tree.scene import scene_of
from whymiss.report import (
    Choice,
    CompileExplorer,
    Heading,
    Picture,
    Report,
    Section,
    Sections,
    Sliders,
    Table,
    Tree,
)

_NO_KERNEL = ".jupyter-widgets-disconnected"
"""The class of a widget that came from saved state, or whose kernel has stopped."""


def render(report: Report) -> ipywidgets.Widget:
    picture = report.picture()
    first, others = html.findings(report, picture)
    return controls.root(
        controls.text(html.headline(report) + html.sections(report.lead()) + first),
        body(picture),
        controls.text(others),
        body(report.sections()),
        controls.text(html.closing(report)),
    )


def prepared(report: Report) -> Report:
    """Work out a report's slow parts, so that `render` is quick."""
    lead, picture, parts = (
        _with_pictures_drawn(make()) for make in (report.lead, report.picture, report.sections)
    )
    return replace(report, lead=lambda: lead, picture=lambda: picture, sections=lambda: parts)


def body(parts: Sections) -> ipywidgets.Widget:
    children: list[ipywidgets.Widget] = []
    for make, alike in groupby(filter(None, parts), _live_form):
        if make:
            children += map(make, alike)
        else:
            children.append(controls.text(html.sections(list(alike))))
    return ipywidgets.VBox(children)


def makers(choice: Choice) -> controls.Makers:
    made = _made_in_background if choice.takes_long else _made
    return [
        (title, partial(made, make, None if choice.control == "button" else Heading(title)))
        for title, make in choice.options
    ]


def in_place_of(count: int, live: ipywidgets.Box) -> ipywidgets.Box:
    """Make a widget hide the `count` outputs before its own, or itself if it has no kernel."""
    name = f"wm-hides-{count}"
    alive, dead = f".{name}:not({_NO_KERNEL})", f".{name}{_NO_KERNEL}"
    outputs = (f".jp-OutputArea-child:has({'+ * ' * (back + 1)}{alive})" for back in range(count))
    rule = markup.tag("style", f"{', '.join(outputs)}, {dead} {{ display: none; }}")
    hidden_rule = ipywidgets.HTML(rule, layout={"display": "none"})
    live.children = [*live.children, hidden_rule]
    return live.add_class(name)


def _made(make: Callable[[], Sections], title: Heading | None) -> ipywidgets.Widget:
    return _opened(make(), title)


def _opened(parts: Sections, title: Heading | None) -> ipywidgets.Widget:
    """Render sections that the reader asked for, which the cell's still copy then keeps."""
    kept.mark(widget := body(parts), [title, *parts])
    return widget


def _made_in_background(make: Callable[[], Sections], title: Heading | None) -> ipywidgets.Widget:
    job, box = jobs.LongJob(), ipywidgets.VBox()
    again = ipywidgets.Button(description="Work it out")

    def show(parts: Sections) -> None:
        controls.replace(box, _opened(parts, title))

    def start(_button: object = None) -> None:
        job.start("Working it out", lambda _: _with_pictures_drawn(make()), show)

    def offer_again(_change: object) -> None:
        if again.comm:  # The answer has not taken its place.
            controls.reveal(again, not job.is_busy)

    again.on_click(start)
    job.observe(offer_again, "is_busy")
    box.children = [again]
    start()
    return ipywidgets.VBox([job, box])


def _with_pictures_drawn(parts: Sections) -> Sections:
    for part in parts:
        if isinstance(part, Picture):
            html.drawn(part)
    return parts


def _live_form(part: Section) -> Callable[..., ipywidgets.Widget] | None:
    if isinstance(part, Table) and part.page:
        return _pages
    return _LIVE.get(type(part))


def _pages(table: Table) -> ipywidgets.Widget:
    """Show a long table a page at a time, sorted and filtered over all its rows."""
    size, first = len(table.rows), 0
    rows, place = controls.text(), ipywidgets.Label()
    back, on = (ipywidgets.Button(description=f"{way} rows") for way in ("Previous", "Next"))
    wanted = ipywidgets.Text(placeholder="Filter rows", continuous_update=False)
    orders = [
        (f"{name}, {end} first", (column, end == "largest"))
        for column, name in enumerate(table.header)
        for end in ("largest", "smallest")
    ]
    order = ipywidgets.Dropdown(options=[("as listed", (None, False)), *orders], description="Sort")

    def turn(to: int) -> None:
        nonlocal first
        assert table.page
        page = table.page(first := max(to, 0), wanted.value, *order.value)
        last = first + len(page.rows)
        controls.put(rows, html.section(replace(page, rows_left_out=0)))
        span = f"Rows {first + 1:,} to {last:,} of {last + page.rows_left_out:,}"
        place.value = span if page.rows else "No row holds that"
        back.disabled, on.disabled = not first, not page.rows_left_out

    back.on_click(lambda _: turn(first - size))
    on.on_click(lambda _: turn(first + size))
    for control in (wanted, order):
        control.observe(lambda _: turn(0), "value")
    turn(0)
    view = ipywidgets.VBox([controls.row(wanted, order, back, on, place), rows])
    return view.add_class("wm-paged")


def _choice(choice: Choice) -> ipywidgets.Widget:
    if choice.control == "list":
        picker = controls.Picker(choice.label, "choose…")
        picker.offer(makers(choice))
        return picker
    if choice.control == "button":
        ((title, make),) = makers(choice)
        box = ipywidgets.VBox([button := ipywidgets.Button(description=title)])
        button.on_click(lambda _: controls.fill(box, make))
        return box
    kind = ipywidgets.Tab if choice.control == "tabs" else ipywidgets.Accordion
    return controls.lazy(kind, makers(choice))


def _tree(tree: Tree) -> ipywidgets.Widget:
    scene, selected = scene_of(tree), controls.text()

    def select(index: int, phrase: str) -> None:
        with controls.reporting_errors(selected):
            parts = tree.explain(index, phrase) if tree.explain and index >= 0 else []
            controls.put(selected, html.sections(parts))
            kept.mark(selected, parts or None)

    return ipywidgets.VBox([canvas.Canvas(scene, html.section, select), selected])


_LIVE: dict[type, Callable[..., ipywidgets.Widget]] = {
    Sliders: sliders.live,
    Choice: _choice,
    CompileExplorer: ExplorerWidget,
    Tree: _tree,
}
