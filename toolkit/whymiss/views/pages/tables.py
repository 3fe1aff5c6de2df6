"""A DataFrame as a table. Its text is private, unless its column is known to hold names."""

import pandas as pd
from pandas.api.types import is_numeric_dtype

from whymiss.quotes import Quote
from whymiss.report import Table

_PUBLIC_COLUMNS = {
    *("id", "function", "adapter", "factor", "setting", "follows_from", "parts"),
    *("entry", "before_entry", "after_entry", "shape", "size"),
    # whymiss's own words
    *("run", "cause", "status", "outcome", "aot_cache", "fx_cache", "may_be_in_key"),
    *("state", "observed", "observed_before", "observed_after"),
}


def of_frame(frame: pd.DataFrame, most: int = 50) -> Table:
    public = [name in _PUBLIC_COLUMNS or is_numeric_dtype(frame[name]) for name in frame.columns]
    rows = [
        [_cell(value, is_public) for value, is_public in zip(row, public, strict=True)]
        for row in frame.head(most).itertuples(index=False)
    ]
    header = [str(name).replace("_", " ") for name in frame.columns]
    return Table(header, rows, len(frame) - len(rows))


def _cell(value: object, is_public: bool) -> str:
    text = _as_text(value)
    return text if is_public or text in ("", "–") else Quote(text)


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
