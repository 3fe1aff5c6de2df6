"""How results look. A result's `Report` gets its sections from `pages`, and `render` draws it.

Each medium is imported when it is used, so that printing a result loads no drawing library.
"""

from dataclasses import replace
from typing import Any

from whymiss.report import Report, Sections, for_showing
from whymiss.results import Result
from whymiss.views.render import json_object, terminal


def whole_report(result: Result) -> Report:
    """A result's report with its sections, still to pass through `for_showing`."""

    def sections() -> Sections:
        from whymiss.views import pages

        return pages.sections(result)

    def lead() -> Sections:
        from whymiss.views import pages

        return pages.lead(result)

    return replace(result._report(), sections=sections, lead=lead, origin=result._origin)


def report_of(result: Result) -> Report:
    """A result's report, ready to draw."""
    return for_showing(whole_report(result))


def text(result: Result) -> str:
    return terminal.render(report_of(result))


def json(result: Result) -> str:
    return json_object.render(report_of(result))


def page(report: Report) -> str:
    """A report as an HTML page that needs nothing else."""
    from whymiss.views.render import html

    return html.render(report)


def widget(result: Result) -> Any:
    """A result as one widget, to stand alone or inside the workbench."""
    from whymiss.views.render import widgets

    return widgets.render(report_of(result))


def show(result: Result) -> None:
    """Display a result in the current cell."""
    from whymiss.deployments.events.listener import Listener
    from whymiss.views.render import following, notebook

    if isinstance(result, Listener):
        following.display_live(result, lambda: report_of(result))
    else:
        notebook.display_report(report_of(result))


def plot(result: Result, *arguments: Any) -> Any:
    """The matplotlib figure for a result's `plot` method."""
    from whymiss.views import pages

    return pages.plot(result, *arguments)
