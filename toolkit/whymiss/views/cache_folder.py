"""A compile cache's entries, and the factors that vary among them."""

from markupsafe import Markup

from whymiss import prose
from whymiss.deployments import changes
from whymiss.deployments.cache_folder import CacheFolder
from whymiss.views import html
from whymiss.views.html import tag

_MOST_FACTORS = 30
_MOST_ENTRIES = 6


def still(folder: CacheFolder, redact: bool) -> Markup:
    """Factors hold neither prompts nor source, so there is nothing to redact."""
    if folder.entries.empty:
        return html.empty("No entry here records its key.")
    return html.join([_varying(folder), html.heading("Entries"), html.table(folder.entries)])


def _varying(folder: CacheFolder) -> Markup | None:
    varying = folder.varying
    if varying.empty:
        return None
    shown = varying.iloc[:_MOST_FACTORS, : 2 + _MOST_ENTRIES]
    rows = [_row(*row) for row in shown.itertuples(index=False)]
    left_out = {"factor": len(varying) - len(shown), "column": varying.shape[1] - shown.shape[1]}
    more = [prose.count(number, f"more {noun}") for noun, number in left_out.items() if number]
    return html.join(
        [
            html.heading("Factors that vary"),
            html.grid(list(shown.columns), rows),
            html.note("A marked value differs from the first entry's."),
            html.note(f"`varying` has {prose.listing(more)}.") if more else None,
        ]
    )


def _row(name: str, count: int, *values: object) -> list[object]:
    texts = [changes.shown(name, value) for value in values]
    cells = [tag("span" if text == texts[0] else "span.wm-differs", text) for text in texts]
    return [tag("span.wm-value", name), count, *cells]
