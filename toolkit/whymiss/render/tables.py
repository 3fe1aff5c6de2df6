"""Turn a DataFrame into a table. Its text is private, unless its column is known to hold names."""

import re
from collections.abc import Callable

import pandas as pd
from pandas.api.types import is_float_dtype, is_numeric_dtype

from whymiss import sensitive
from whymiss.report import Table
from whymiss.sensitive import Sensitive

_PUBLIC_COLUMNS = {
    *("id", "function", "adapter", "parts"),
    *("entry", "before_entry", "after_entry", "shape", "size", "compared_with"),
    # whymiss's own words
    *("run", "cause", "status", "outcome", "aot_cache", "fx_cache", "may_be_in_key"),
    *("state", "observed", "observed_before", "observed_after", "kind", "variant"),
}


_SETTING_COLUMNS = {"factor", "setting", "follows_from"}
_SHARE = re.compile(r"hit_rate|^share(_|$)")


def from_frame(frame: pd.DataFrame, most: int = 50) -> Table:
    quoters = [_quoter(frame, name) for name in frame.columns]
    header = [str(name).replace("_", " ") for name in frame.columns]

    def from_row(first: int) -> Table:
        rows = [
            [_cell(value, quote) for value, quote in zip(row, quoters, strict=True)]
            for row in _with_percentages(frame.iloc[first : first + most]).itertuples(index=False)
        ]
        turn = from_row if len(frame) > most else None
        return Table(header, rows, len(frame) - first - len(rows), turn)

    return from_row(0)


def _with_percentages(frame: pd.DataFrame) -> pd.DataFrame:
    shares = [name for name in frame if _SHARE.search(str(name)) and is_float_dtype(frame[name])]
    written = {name: frame[name].map("{:.1%}".format, na_action="ignore") for name in shares}
    if "share_before" in written and "change" in frame:
        written["change"] = (100 * frame.change).map("{:+.1f} points".format)
    return frame.assign(**written)


def _quoter(frame: pd.DataFrame, column: str) -> Callable[[str], str]:
    if column in _SETTING_COLUMNS:
        return sensitive.setting
    is_a_count = is_numeric_dtype(frame[column]) and column not in ("before", "after", "value")
    return str if column in _PUBLIC_COLUMNS or is_a_count else Sensitive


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
