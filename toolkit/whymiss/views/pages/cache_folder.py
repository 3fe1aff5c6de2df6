"""A compile cache's entries, and the factors that vary among them."""

import pandas as pd

from whymiss import prose, quotes
from whymiss.keys import values
from whymiss.keys.cache_folder import CacheFolder
from whymiss.report import Heading, Name, Remark, Section, Sections, Table, Value
from whymiss.views.pages import tables

_MOST_FACTORS = 30
_MOST_ENTRIES = 6


def sections(folder: CacheFolder) -> Sections:
    if folder.entries.empty:
        return [Remark("No entry here records its key.", "empty")]
    return [*_varying(folder.varying), Heading("Entries"), tables.of_frame(folder.entries)]


def _varying(varying: pd.DataFrame) -> Sections:
    if varying.empty:
        return []
    shown = varying.iloc[:_MOST_FACTORS, : 2 + _MOST_ENTRIES]
    left_out = {"factor": len(varying) - len(shown), "column": varying.shape[1] - shown.shape[1]}
    more = [prose.count(number, f"more {noun}") for noun, number in left_out.items() if number]
    return [
        Heading("Factors that vary"),
        Table(list(shown.columns), [_row(*row) for row in shown.itertuples(index=False)]),
        Remark("A marked value differs from the first entry's."),
        Remark(f"`varying` has {prose.listing(more)}.") if more else None,
    ]


def _row(name: str, count: int, *in_each_entry: object) -> list[Section | str]:
    texts = [values.shown(name, value) for value in in_each_entry]
    return [
        Name(quotes.setting(name)),
        str(count),
        *(Value(text, text != texts[0]) for text in texts),
    ]
