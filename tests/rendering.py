"""Renders a result in each form, and searches a tree of widgets."""

import ipywidgets

from whymiss.render import html, json_object, widgets
from whymiss.results import report_of


def as_json(result):
    return json_object.render(report_of(result))


def as_page(result):
    return html.render(report_of(result))


def as_widget(result):
    return widgets.render(report_of(result))


def find(widget, kind):
    inside = [found for child in getattr(widget, "children", ()) for found in find(child, kind)]
    return [widget, *inside] if isinstance(widget, kind) else inside


def markup(widget):
    return "".join(found.value for found in find(widget, ipywidgets.HTML))
