"""Build HTML. A `str` is always escaped and only `Markup` is not, so text stays text."""

import re
from collections.abc import Iterable
from functools import cache
from importlib.resources import files

import pygments
from markupsafe import Markup, escape
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name

from whymiss import prose

# MathJax would otherwise typeset whatever lies between two dollar signs in a prompt.
ROOT_CLASSES = ("wm", "tex2jax_ignore", "mathjax_ignore")

SCRIPT = (files(__package__) / "page.js").read_text("utf-8")

_VOID_TAGS = {"img", "input", "meta"}
_MAX_HIGHLIGHTED = 200_000


def tag(name: str, /, *children: object, **attributes: object) -> Markup:
    """Build an element, as in `tag("div.wm-note", text, title=...)`. Any None is left out."""
    element, *classes = name.split(".")
    attributes = {"class": " ".join(classes) or None} | attributes
    opening = element + "".join(
        f' {key.replace("_", "-")}="{join([value])}"'
        for key, value in attributes.items()
        if value is not None
    )
    closing = "" if element in _VOID_TAGS else f"</{element}>"
    return Markup(f"<{opening}>{join(children)}{closing}")


def join(parts: Iterable[object]) -> Markup:
    return Markup("").join(
        part if isinstance(part, Markup) else escape(prose.printable(f"{part}"))
        for part in parts
        if part is not None
    )


def root(*children: object) -> Markup:
    return tag(".".join(["div", *ROOT_CLASSES]), *children)


def with_code(text: str) -> Markup:
    """Render a sentence whose `backticks` mark code."""
    parts = re.split(r"`([^`]+)`", text)
    return join(tag("code", part) if index % 2 else part for index, part in enumerate(parts))


def highlighted(text: str, language: str | None) -> Markup:
    if language is None or len(text) > _MAX_HIGHLIGHTED:
        return join([text])
    formatter = HtmlFormatter(nowrap=True, classprefix="wm-")
    return Markup(pygments.highlight(prose.printable(text), get_lexer_by_name(language), formatter))


def joined_modules(*names: str) -> str:
    """Join ES modules into one. anywidget loads a blob, from which nothing can be imported."""
    texts = ((files(__package__) / f"{name}.js").read_text("utf-8") for name in names)
    return re.sub(r"^import .*\n|^export (?!default)", "", "".join(texts), flags=re.M)


@cache
def css(*names: str) -> str:
    styles = files(__package__) / "styles"
    return "".join((styles / f"{name}.css").read_text("utf-8") for name in names)


def stylesheet(extra: str = "") -> Markup:
    return tag(
        "style", Markup(css("sections", "interactive", "explorer", "tree", "workbench") + extra)
    )
