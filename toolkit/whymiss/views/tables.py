"""The view of a result that has no picture of its own: its tables."""

from markupsafe import Markup

from whymiss.results import Result
from whymiss.views import html


def still(result: Result, redact: bool) -> Markup:
    hidden = ["before", "after"] if redact else []
    frames = (frame.drop(columns=hidden, errors="ignore") for frame in result._tables().values())
    return html.join(html.table(frame) for frame in frames if len(frame))
