"""How results look. Views compute nothing: they draw what a result already holds.

A result names its view, a module here, which defines:

- `still(result, redact)`: markup that needs no kernel and no script. It follows the headline
  and the findings, which every view shares.
- optionally `live(result)`: a widget that takes the still's place while a kernel runs.
- optionally `page(result, redact)`: markup with scripts that takes its place in a report.
"""

from importlib import import_module
from types import ModuleType

import ipywidgets
from IPython.display import display

from whymiss.results import Result
from whymiss.views import html, overview, widgets


def show(result: Result) -> None:
    """Display a result in the current cell."""
    if hasattr(view_of(result), "live"):
        display(widget(result))
        # A second output, because a widget's own fallback is lost with its kernel.
        display(_bundle(result, "wm-still"), raw=True)
    else:
        display(_bundle(result), raw=True)


def widget(result: Result) -> ipywidgets.Widget:
    """A result as one widget, to stand alone or inside the workbench."""
    view = view_of(result)
    body = view.live(result) if hasattr(view, "live") else widgets.text(view.still(result, False))
    return widgets.root(
        widgets.text(overview.opening(result)), body, widgets.text(overview.closing(result))
    )


def report(result: Result, *, redact: bool) -> str:
    """A result as a page that needs nothing else."""
    view = view_of(result)
    body = getattr(view, "page", view.still)(result, redact)
    return html.document(f"whymiss: {result._kind}", overview.around(result, body, redact))


def _bundle(result: Result, *classes: str) -> dict[str, str]:
    body = overview.around(result, view_of(result).still(result, False), redact=False)
    return {"text/html": str(html.styled(body, *classes)), "text/plain": repr(result)}


def view_of(result: Result) -> ModuleType:
    return import_module(f"whymiss.views.{result._view}")
