"""A report as widgets. Sections that need a kernel get one, and the rest are plain markup."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

import ipywidgets

from whymiss.report import Choice, Report, Sections, Tree
from whymiss.views.render import controls, html, markup
from whymiss.views.tree import canvas
from whymiss.views.tree.scene import Scene


def render(report: Report) -> ipywidgets.Widget:
    opening, closing = controls.text(html.opening(report)), controls.text(html.closing(report))
    return controls.root(opening, body(report.sections()), closing)


def body(parts: Sections) -> ipywidgets.Widget:
    children: list[ipywidgets.Widget] = []
    for kind, alike in groupby(filter(None, parts), type):
        if kind in _LIVE:
            children += map(_LIVE[kind], alike)
        else:
            children.append(controls.text(html.sections(list(alike))))
    return ipywidgets.VBox(children)


def makers(choice: Choice) -> controls.Makers:
    return [(title, partial(_made, make)) for title, make in choice.options]


def in_place_of(count: int, live: ipywidgets.Box) -> ipywidgets.Box:
    """Make a widget hide the `count` outputs before its own. Hosts other than Jupyter show both."""
    name = f"wm-hides-{count}"
    outputs = (f".jp-OutputArea-child:has({'+ * ' * (back + 1)}.{name})" for back in range(count))
    rule = markup.tag("style", f"{', '.join(outputs)} {{ display: none; }}")
    hidden_rule = ipywidgets.HTML(rule, layout={"display": "none"})
    live.children = [*live.children, hidden_rule]
    return live.add_class(name)


def _made(make: Callable[[], Sections]) -> ipywidgets.Widget:
    return body(make())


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
    scene, selected = Scene(tree), controls.text()

    def select(index: int) -> None:
        with controls.reporting_errors(selected):
            parts = tree.explain(index) if tree.explain and index >= 0 else []
            controls.put(selected, html.sections(parts))

    legend = controls.text(scene.legend(stepping=True))
    return ipywidgets.VBox([legend, canvas.live(scene, select), selected])


_LIVE: dict[type, Callable[..., ipywidgets.Widget]] = {Choice: _choice, Tree: _tree}
