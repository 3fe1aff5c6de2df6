"""A DataFrame as a table. Its text is private, unless its column is known to hold names."""

from collections.abc import Callable

import pandas as pd
from pandas.api.types import is_numeric_dtype

from whymiss import quotes
from whymiss.quotes import Quote
from whymiss.report import Table

_PUBLIC_COLUMNS = {
    *("id", "function", "adapter", "parts"),
    *("entry", "before_entry", "after_entry", "shape", "size", "compared_with"),
    # whymiss's own words
    *("run", "cause", "status", "outcome", "aot_cache", "fx_cache", "may_be_in_key"),
    *("state", "observed", "observed_before", "observed_after", "kind", "variant"),
}


_SETTING_COLUMNS = {"factor", "setting", "follows_from"}


def of_frame(frame: pd.DataFrame, most: int = 50) -> Table:
    quoters = [_quoter(frame, name) for name in frame.columns]
    rows = [
        [_cell(value, quote) for value, quote in zip(row, quoters, strict=True)]
        for row in frame.head(most).itertuples(index=False)
    ]
    header = [str(name).replace("_", " ") for name in frame.columns]
    return Table(header, rows, len(frame) - len(rows))


def _quoter(frame: pd.DataFrame, column: str) -> Callable[[str], str]:
    if column in _SETTING_COLUMNS:
        return quotes.setting
    is_a_count = is_numeric_dtype(frame[column]) and column not in ("before", "after", "value")
    return str if column in _PUBLIC_COLUMNS or is_a_count else Quote


def _cell(value: object, quote: Callable[[str], str]) -> str:
    text = _as_text(value)
    return text if text in ("", "–") else quote(text)


def _as_text(value: object) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key}: {_as_text(item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_as_text, value))})"
    if pd.isna(value) is True:
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)
