"""Finding things in a tree of widgets, wherever they stand."""

import ipywidgets


def find(widget, kind):
    inside = [found for child in getattr(widget, "children", ()) for found in find(child, kind)]
    return [widget, *inside] if isinstance(widget, kind) else inside


def markup(widget):
    return "".join(found.value for found in find(widget, ipywidgets.HTML))
