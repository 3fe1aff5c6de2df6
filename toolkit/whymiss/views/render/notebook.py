"""A report as a cell's outputs: a still copy that outlives the kernel, then a widget.

The still copy has to survive two sanitisers. An untrusted notebook loses its <style> elements, and
JupyterLab's HTML export also loses style attributes and prints most tags as text. So it has inline
styles, few kinds of tag, and its pictures as outputs of their own.
"""

import base64
import re
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import ipywidgets
from IPython.display import display
from markupsafe import Markup

from whymiss.report import Chapter, Choice, Fold, Picture, Remark, Report, Section, Tree
from whymiss.views.charts import figures
from whymiss.views.render import html, markup, terminal, widgets
from whymiss.views.tree import picture
from whymiss.views.tree.scene import Scene

_RUN_AGAIN = Remark("This is a still copy. Run the cell for the interactive view.")
# Each tag that the export lacks, and what stands in for its opening and its closing.
_STAND_INS = {
    "details": ("<div{}>", "</div>"),
    "summary": ("<div{}><i>", "</i></div>"),
    "th": ("<td{}><b>", "</b></td>"),
    "thead": ("", ""),
    "tbody": ("", ""),
}
_TAG = re.compile(rf"<(/?)({'|'.join(_STAND_INS)})\b([^>]*)>")
_CLASSES = re.compile(r'(<\w+ class="([^"]*)")(?: style="([^"]*)")?')
_RULE = re.compile(r"^(\.wm[\w, .-]*) \{ (.*) \}$", re.M)


class CellOutput(NamedTuple):
    data: dict[str, str]
    metadata: dict[str, Any]


def display_report(report: Report) -> None:
    parts = [part for part in report.sections() if part]
    is_interactive = report.findings or any(
        isinstance(part, Chapter | Choice | Fold | Picture | Tree) for part in parts
    )
    live = widgets.render(report) if is_interactive else None
    display_both(still_outputs(report, [_RUN_AGAIN] if live else []), live)


def display_both(stills: list[CellOutput], live: ipywidgets.Widget | None) -> None:
    """Display still outputs, and after them a widget that hides them for as long as it lives."""
    for output in stills:
        display(output.data, metadata=output.metadata, raw=True)
    if live:
        display(widgets.in_place_of(len(stills), live))


def still_outputs(report: Report, afterword: list[Remark]) -> list[CellOutput]:
    outputs, pending = [], [html.opening(report)]
    for part in report.sections():
        for piece in _still(part):
            if isinstance(piece, Markup):
                pending.append(piece)
                continue
            outputs += [markup_output(markup.join(pending)), piece] if pending else [piece]
            pending = []
    if ending := markup.join([*pending, html.closing(report), html.sections(afterword)]):
        outputs.append(markup_output(ending))
    outputs[0].data["text/plain"] = terminal.render(report)
    return outputs


def markup_output(body: Markup, text: str = "") -> CellOutput:
    styled = _CLASSES.sub(_with_inline_style, markup.root(body))
    return CellOutput({"text/html": _TAG.sub(_stand_in, styled), "text/plain": text}, {})


def _still(part: Section | None) -> Iterator[Markup | CellOutput]:
    """A section without a kernel or a script. What has to be opened first is left out."""
    if isinstance(part, Tree):
        scene = Scene(part)
        yield html.section(scene.legend(stepping=False))
        part = Picture(lambda: picture.draw(scene), part.description)
    if isinstance(part, Picture):
        png, width = figures.png(part.draw())
        data = {"image/png": base64.b64encode(png).decode(), "text/plain": part.description}
        yield CellOutput(data, {"image/png": {"width": width}})
    elif part and not isinstance(part, Choice | Fold):
        yield html.section(part)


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
