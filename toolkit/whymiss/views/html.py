"""Building markup. A `str` is always escaped and only `Markup` is not, so text stays text."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files

import pandas as pd
import pygments
from markupsafe import Markup, escape
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from whymiss import prose

# MathJax would otherwise typeset whatever lies between two dollar signs in a prompt.
ROOT_CLASSES = ("wm", "tex2jax_ignore", "mathjax_ignore")

_VOID_TAGS = {"img", "br", "meta", "input"}
_MAX_HIGHLIGHTED = 200_000


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """`tag("p.wm-note", text, title=...)`. None and False are left out, as child or attribute."""
    element, *classes = name.split(".")
    if classes:
        attributes["class"] = " ".join(classes)
    opening = element + "".join(
        f' {key.replace("_", "-")}="{escape(value)}"'
        for key, value in attributes.items()
        if value is not None and value is not False
    )
    closing = "" if element in _VOID_TAGS else f"</{element}>"
    return Markup(f"<{opening}>{join(children)}{closing}")


def join(parts: Iterable[object]) -> Markup:
    return Markup("").join(escape(part) for part in parts if part is not None and part is not False)


def with_code(text: str) -> Markup:
    """A sentence whose `backticks` mark code."""
    parts = re.split(r"`([^`]+)`", text)
    return join(tag("code", part) if index % 2 else part for index, part in enumerate(parts))


def heading(text: str) -> Markup:
    return tag("div.wm-heading", text, role="heading", aria_level=3)


def note(*children: object) -> Markup:
    return tag("div.wm-note", *children)


def empty(message: str) -> Markup:
    """What stands where there is nothing to show yet."""
    return tag("div.wm-empty", message)


def error(message: object) -> Markup:
    return tag("div.wm-error", str(message), role="alert")


def chip(text: str, colour: str) -> Markup:
    """A word with its colour beside it, so that the colour is never the only signal."""
    return tag("span.wm-chip", tag("span.wm-swatch", style=f"background:{colour}"), text)


def fold(summary: object, *children: object, unfolded: bool = False) -> Markup:
    return tag("details", tag("summary", summary), *children, open=unfolded and "open")


def code(text: str, language: str | None = None) -> Markup:
    """A scrolling block, highlighted if a Pygments language is named."""
    if language is None or len(text) > _MAX_HIGHLIGHTED:
        return tag("pre.wm-code", text, tabindex=0)
    formatter = HtmlFormatter(nowrap=True, classprefix="wm-")
    spans = pygments.highlight(text, get_lexer_by_name(language), formatter)
    return tag("pre.wm-code", Markup(spans), tabindex=0)


def grid(header: Sequence[object], rows: Iterable[Sequence[object]]) -> Markup:
    head = tag("thead", tag("tr", *(tag("th", name) for name in header)))
    body = tag("tbody", *(tag("tr", *(tag("td", cell) for cell in row)) for row in rows))
    return tag("div.wm-scroll", tag("table.wm-table", head, body), tabindex=0)


def table(frame: pd.DataFrame, most: int = 50) -> Markup:
    rows = frame.head(most).itertuples(index=False)
    header = [str(name).replace("_", " ") for name in frame.columns]
    shown = grid(header, ([_cell(value) for value in row] for row in rows))
    if len(frame) <= most:
        return shown
    return shown + note(f"And {prose.count(len(frame) - most, 'more row')}.")


def styled(body: Markup, *classes: str) -> Markup:
    """Markup that carries its own styles, for an output that must stand alone."""
    return tag(".".join(["div", *ROOT_CLASSES, *classes]), stylesheet(), body)


def document(title: str, body: Markup) -> str:
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
    )
    page = tag("body.wm-page", styled(tag("h1", title) + body))
    return f"<!doctype html>\n{tag('html', head, page, lang='en')}\n"


@cache
def stylesheet() -> Markup:
    sheets = sorted((files(__package__) / "styles").iterdir(), key=lambda sheet: sheet.name)
    return tag("style", Markup("".join(sheet.read_text("utf-8") for sheet in sheets)))


def _cell(value: object) -> object:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_cell(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return f"({', '.join(str(_cell(item)) for item in value)})"
    if pd.isna(value) is True:
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else value
