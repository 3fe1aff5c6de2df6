"""Render a report as a cell's outputs: a still copy that outlives the kernel, then a widget.

The still copy has to survive two sanitisers. An untrusted notebook loses its <style> elements, and
JupyterLab's HTML export also loses style attributes and prints most tags as text. So it has inline
styles, few kinds of tag, and its pictures as outputs of their own.
"""

import re
from collections.abc import Iterator
from functools import cache, partial
from importlib.resources import files
from typing import Any, NamedTuple

import ipywidgets
from IPython.display import display
from markupsafe import Markup

from whymiss.render import frontends, html, kept, markup, splits, terminal, widgets
from whymiss.render.tree.scene import scene_of
from whymiss.report import (
    Chapter,
    Choice,
    CompileExplorer,
    Fold,
    Picture,
    Remark,
    Report,
    Section,
    SplitBar,
    Table,
    Tree,
)

_RUN_AGAIN = Remark(
    "This is a still copy. Its widget needs a kernel, so run the cell to get it back."
)
_HIDES_A_DEAD_WIDGET = (files(__package__) / "dead_widget.js").read_text("utf-8")
_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_NOTHING = {"text/plain": ""}
_SPARE_OUTPUTS = 13
"""Room for six pictures, with text before, between and after them."""
# Each tag that the export lacks, and what stands in for its opening and its closing.
_STAND_INS = {
    "details": ("<div{}>", "</div>"),
    "summary": ("<div{}><i>", "</i></div>"),
    "th": ("<td{}><b>", "</b></td>"),
    "thead": ("", ""),
    "tbody": ("", ""),
}
_TAG = re.compile(rf"<(/?)({'|'.join(_STAND_INS)})\b([^>]*)>")
_CONTROL = re.compile(r"<input [^>]*>")
_CLASSES = re.compile(r'(<\w+ class="([^"]*)")(?: style="([^"]*)")?')
_RULE = re.compile(r"^(\.wm[\w, .-]*) \{ (.*) \}$", re.M)


class CellOutput(NamedTuple):
    data: dict[str, str]
    metadata: dict[str, Any]


def display_report(report: Report) -> None:
    report = widgets.prepared(report)
    is_interactive = (
        report.findings
        or report.remarks
        or any(
            isinstance(part, Chapter | Choice | CompileExplorer | Fold | Picture | Tree)
            or (isinstance(part, Table) and part.page)
            for part in (*report.picture(), *report.sections())
        )
    )
    live = widgets.render(report) if is_interactive else None
    display_both(still_outputs(report, [_RUN_AGAIN] if live else []), live)


def display_both(stills: list[CellOutput], live: ipywidgets.Widget | None) -> None:
    """Display a widget, and still outputs that take its place when it cannot be shown."""
    if live and not frontends.hides_outputs():
        # Of the forms of one output, a front end shows the best that it can.
        still = "".join(map(_as_markup, stills))
        forms = {"text/html": still, "text/plain": stills[0].data["text/plain"]}
        display(_view_of(live) | forms, raw=True)
        return
    for output in stills:
        display(output.data, metadata=output.metadata, raw=True)
    if live:
        _keep_what_it_shows(live)
        # A script and not a <style>, which an export would print as text.
        display({"application/javascript": _HIDES_A_DEAD_WIDGET} | _NOTHING, raw=True)
        display(
            _view_of(widgets.in_place_of(len(stills) + _SPARE_OUTPUTS + 1, live)) | _NOTHING,
            raw=True,
        )


def _view_of(widget: ipywidgets.Widget) -> dict[str, Any]:
    """Make the output that shows a widget, for which ipywidgets 7 has no method."""
    return {_WIDGET_VIEW: {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}}


def _keep_what_it_shows(live: ipywidgets.Widget) -> None:
    """Display spare outputs, which follow what is opened in a widget.

    A cell that has ended can change its outputs, but cannot add one.
    """
    handles = [display(_NOTHING, raw=True, display_id=True) for _ in range(_SPARE_OUTPUTS)]
    shown = _fitted([])
    made: dict[int, tuple[kept.Content, list[CellOutput]]] = {}

    def save(contents: list[kept.Content]) -> None:
        nonlocal made
        made = {id(one): made.get(id(one)) or (one, _outputs_of(one)) for one in contents}
        outputs = [output for _, own in made.values() for output in own]
        for at, output in enumerate(_fitted(outputs)):
            if output != shown[at]:
                handles[at].update(output.data, metadata=output.metadata, raw=True)
                shown[at] = output

    if handles[0]:  # Without a kernel, `display` gives no handle.
        kept.watch(live, save)


def _outputs_of(content: kept.Content) -> list[CellOutput]:
    if isinstance(content, Report):
        return still_outputs(content, [])
    pieces = (piece for part in content for piece in _still(part))
    return [markup_output(piece) if isinstance(piece, Markup) else piece for piece in pieces]


def _fitted(outputs: list[CellOutput]) -> list[CellOutput]:
    """Fill the spare outputs in order. A picture that has no room leaves its description."""
    fitted: list[CellOutput] = []
    for output in outputs:
        if "image/png" in output.data and len(fitted) < _SPARE_OUTPUTS - 1:
            fitted.append(output)
            continue
        text = output.data.get("text/html") or _in_words(output)
        before = fitted.pop().data["text/html"] if fitted and "text/html" in fitted[-1].data else ""
        fitted.append(CellOutput({"text/html": f"{before}{text}"} | _NOTHING, {}))
    return fitted + [CellOutput(_NOTHING, {})] * (_SPARE_OUTPUTS - len(fitted))


def _in_words(picture: CellOutput) -> str:
    remark = Remark(f"This copy had no room for a picture: {picture.data['text/plain']}")
    return markup_output(html.section(remark)).data["text/html"]


def still_outputs(report: Report, afterword: list[Remark]) -> list[CellOutput]:
    lead, picture, body = (
        [piece for part in parts for piece in _still(part)]
        for parts in (report.lead(), report.picture(), report.sections())
    )
    outputs, pending = [], [html.headline(report)]
    first, others = html.findings(report, picture=())
    for piece in (*lead, first, *picture, others, *body):
        if isinstance(piece, Markup):
            pending.append(piece)
            continue
        outputs += [markup_output(markup.join(pending)), piece] if any(pending) else [piece]
        pending = []
    if ending := markup.join([*pending, html.closing(report), html.sections(afterword)]):
        outputs.append(markup_output(ending))
    outputs[0].data["text/plain"] = terminal.render(report)
    return outputs


def markup_output(body: Markup, text: str = "") -> CellOutput:
    styled = _CLASSES.sub(_with_inline_style, _CONTROL.sub("", markup.root(body)))
    return CellOutput({"text/html": _TAG.sub(_stand_in, styled), "text/plain": text}, {})


def _still(part: Section | None) -> Iterator[Markup | CellOutput]:
    """Render a section without a kernel or a script, leaving out what must be opened first."""
    if isinstance(part, Tree):
        scene = scene_of(part)
        for piece in (*html.still_tree(part, scene), scene.guide(stepping=False)):
            yield from _still(piece)
    elif isinstance(part, CompileExplorer):
        yield html.sections(part.still())
    elif isinstance(part, SplitBar):
        yield from _still(Picture(partial(splits.picture, part), splits.describe(part)))
    elif isinstance(part, Picture):
        png, width, _ = html.drawn(part)
        data = {"image/png": png, "text/plain": part.description}
        yield CellOutput(data, {"image/png": {"width": width}})
    elif part and not isinstance(part, Choice):
        yield html.section(part)


def _as_markup(output: CellOutput) -> str:
    if "image/png" not in output.data:
        return output.data["text/html"]
    source = f"data:image/png;base64,{output.data['image/png']}"
    return markup.tag(
        "img", src=source, alt=output.data["text/plain"], **output.metadata["image/png"]
    )


def _stand_in(tag: re.Match[str]) -> str:
    opening, closing = _STAND_INS[tag[2]]
    return closing if tag[1] else opening.format(tag[3])


def _with_inline_style(tag: re.Match[str]) -> str:
    opening, classes, own = tag.groups("")
    style = "".join(_styles().get(name, "") for name in classes.split()) + own
    return f'{opening} style="{style}"' if style else tag[0]


@cache
def _styles() -> dict[str, str]:
    styles: dict[str, str] = {}
    for selectors, declarations in _RULE.findall(markup.css("sections", "still")):
        for name in re.findall(r"[\w-]+", selectors):
            styles[name] = styles.get(name, "") + declarations
    return styles
