"""Bytecode before and after Dynamo, side by side, with its source a click away."""

import re

import ipywidgets
from markupsafe import Markup

from whymiss.compiles.bytecode import Bytecode
from whymiss.views import html, widgets
from whymiss.views.html import tag

_READING_AID = (
    "This source is a reading aid, decompiled with depyf. What runs is the transformed bytecode."
)
_PADDED_WIDTH = 24
_REDACTED = "Bytecode and source are left out of this report."


def still(bytecode: Bytecode, redact: bool) -> Markup:
    """Showing bytecode is not asking for source, so this never decompiles."""
    if redact:
        return html.empty(_REDACTED)
    return html.join([_listings(bytecode), bytecode._asked_for_source and _source(bytecode)])


def page(bytecode: Bytecode, redact: bool) -> Markup:
    return html.empty(_REDACTED) if redact else _listings(bytecode) + _source(bytecode)


def live(bytecode: Bytecode) -> ipywidgets.Widget:
    button = ipywidgets.Button(description="Show source", tooltip="Decompile with depyf")
    source = widgets.text()

    def show_source(_: object = None) -> None:
        button.layout.display = "none"
        widgets.put(source, html.note("Decompiling…"))
        with widgets.reporting_errors(source):
            widgets.put(source, _source(bytecode))

    button.on_click(show_source)
    if bytecode._asked_for_source:
        show_source()
    return ipywidgets.VBox([widgets.text(_listings(bytecode)), button, source])


def _listings(bytecode: Bytecode) -> Markup:
    sides = {"Original bytecode": bytecode.original, "Transformed bytecode": bytecode.transformed}
    return tag(
        "div.wm-listings",
        *(
            tag("div", html.heading(title), html.code(_narrow(text)))
            for title, text in sides.items()
        ),
    )


def _narrow(listing: str) -> str:
    """Without the padding that `dis` puts in, so that operands stay in sight."""
    lines = re.sub(r"(\b[A-Z][A-Z_\d]+) {2,}", r"\1 ", listing).splitlines()
    used = {at for line in lines for at, sign in enumerate(line[:_PADDED_WIDTH]) if sign != " "}
    kept = [at for at in range(_PADDED_WIDTH) if at in used or at - 1 in used]
    return "\n".join(
        "".join(line[at : at + 1] for at in kept) + line[_PADDED_WIDTH:] for line in lines
    )


def _source(bytecode: Bytecode) -> Markup:
    title = html.heading("Transformed code as Python")
    if bytecode.source is None or bytecode.raw_source is None:
        return title + html.error(f"{bytecode.failure} The bytecode above is what runs.")
    raw = html.code(bytecode.raw_source, "python")
    return title + tag(
        "div.wm-decompiled",
        html.code(bytecode.source, "python"),
        html.fold("Raw text, with profiler calls and dead statements", raw),
        html.note(_READING_AID),
    )
