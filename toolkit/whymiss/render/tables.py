"""Turn a DataFrame into a table. Its text is private, unless its column is known to hold names."""

import re
from collections.abc import Callable
from numbers import Integral
from typing import Any, Self

import pandas as pd
from pandas.api.types import is_float_dtype, is_numeric_dtype

from whymiss import prose, sensitive
from whymiss.report import Report, Table, sanitized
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
_TIME = re.compile(r"(^|_)seconds$|(^|_)ttft$")


class ReadableFrame(pd.DataFrame):
    """A DataFrame that a cell shows with figures as in the prose. Its values are untouched."""

    def _repr_html_(self) -> str | None:
        shown: str | None = _in_words(self).map(_as_text)._repr_html_()
        return shown


class IllustratedFrame(ReadableFrame):
    """A DataFrame that a cell shows as a report, until it is changed. Its slices are plain."""

    _shown: tuple[pd.DataFrame, Callable[[], Report]] | None = None

    @classmethod
    def of(cls, table: pd.DataFrame, report: Callable[[], Report]) -> Self:
        frame = cls(table.copy())
        frame._shown = table, report
        return frame

    def _ipython_display_(self) -> None:
        from IPython.display import display

        from whymiss.render import notebook

        if self._shown and self.equals(self._shown[0]):
            notebook.display_report(sanitized(self._shown[1]()))
        else:
            display(ReadableFrame(self))


def from_frame(frame: pd.DataFrame, most: int = 50) -> Table:
    quoters = [_quoter(frame, name) for name in frame.columns]
    header = [str(name).replace("_", " ") for name in frame.columns]

    def page(first: int, wanted: str, column: int | None, descending: bool) -> Table:
        chosen = _holding(frame, wanted) if wanted else frame
        if column is not None:
            chosen = chosen.sort_values(
                frame.columns[column], ascending=not descending, kind="stable", key=_comparable
            )
        rows = [
            [_cell(value, quote) for value, quote in zip(row, quoters, strict=True)]
            for row in _in_words(chosen.iloc[first : first + most]).itertuples(index=False)
        ]
        turn = page if len(frame) > most else None
        return Table(header, rows, len(chosen) - first - len(rows), turn)

    return page(0, "", None, False)


def _holding(frame: pd.DataFrame, wanted: str) -> pd.DataFrame:
    cells = frame.astype(str).apply(lambda own: own.str.contains(wanted, case=False, regex=False))
    return frame[cells.any(axis="columns")]


def _comparable(column: "pd.Series[Any]") -> "pd.Series[Any]":
    return column if is_numeric_dtype(column) else column.map(_in_natural_order)


def _in_natural_order(value: object) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), _as_text(value))


def _in_words(frame: pd.DataFrame) -> pd.DataFrame:
    """Write shares, their changes and times as the prose does."""
    written = {}
    for name in filter(lambda name: is_float_dtype(frame[name]), frame):
        if _SHARE.search(str(name)):
            written[name] = frame[name].map("{:.1%}".format, na_action="ignore")
        elif name == "gain" or (name == "change" and "share_before" in frame):
            written[name] = (100 * frame[name]).map("{:+.1f} points".format)
        elif _TIME.search(str(name)):
            written[name] = frame[name].map(prose.seconds, na_action="ignore")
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
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return ", ".join(value)
    if isinstance(value, list | tuple):
        return f"({', '.join(map(_as_text, value))})"
    if pd.isna(value) is True:
        return "–"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}".replace("inf", "∞") if abs(value) >= 1000 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, Integral) else str(value)
