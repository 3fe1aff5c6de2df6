"""Show trials as a DataFrame that also prints the verdict and the line to paste."""

from html import escape
from textwrap import indent

import pandas as pd

from whymiss import credentials, prose
from whymiss.compiles.trials import starts, verdict
from whymiss.compiles.trials.model import Trials

_SECONDS = "{:.2f}".format
_TYPES = {
    "fix": object,
    "graphs": "Int64",
    "eager_calls": "Int64",
    "seconds": float,
    "error": object,
    "agrees": object,
    "helps": bool,
    "line": object,
}


class TrialTable(pd.DataFrame):
    """Prints its verdict with its rows. A table derived from it is a plain DataFrame."""

    def __repr__(self) -> str:
        # The lines are long, so only the best is printed whole.
        brief = self.to_string(float_format=_SECONDS, formatters={"line": _start_of})
        paragraphs = [
            brief if len(self) else "",
            verdict.wrapped(self.attrs.get("verdict", "")),
            _ways(self).to_string(float_format=_SECONDS) if self.attrs.get("starts") else "",
            *(f"{where}\n{indent(code, '    ')}" for where, code in self.attrs.get("pastes", ())),
            *map(verdict.wrapped, self.attrs.get("notes", ())),
        ]
        return prose.printable("\n\n".join(filter(None, paragraphs)))

    def _repr_html_(self) -> str:
        parts = [
            _element("p", self.attrs.get("verdict", "")),
            *(
                _element("p", where) + _element("pre", code)
                for where, code in self.attrs.get("pastes", ())
            ),
            self.to_html(float_format=_SECONDS, na_rep="–") if len(self) else "",
            _ways(self).to_html(float_format=_SECONDS, na_rep="–")
            if self.attrs.get("starts")
            else "",
            *(_element("p", note) for note in self.attrs.get("notes", ())),
        ]
        return "".join(parts)


def to_frame(trials: Trials) -> pd.DataFrame:
    rows = [
        (
            row.fix,
            row.graphs,
            row.eager_calls,
            row.seconds,
            credentials.hidden(row.error) or None,
            row.agrees,
            row.improves_on(trials.rows[0]),
            row.line,
        )
        for row in trials.rows
    ]
    table = TrialTable(pd.DataFrame(rows, columns=list(_TYPES), dtype=object).astype(_TYPES))
    table.attrs["verdict"] = credentials.hidden(str(verdict.summary(trials)))
    table.attrs["line"] = trials.best.line if trials.best else ""
    table.attrs["pastes"] = verdict.pastes(trials)
    table.attrs["starts"] = [
        {
            "way": way.way,
            "first_seconds": way.first_seconds,
            "first_saved": starts.saved(way.first_seconds, trials.starts[0]),
            "later_seconds": way.later_seconds,
            "later_saved": starts.saved(way.later_seconds, trials.starts[0]),
            "slowdown": starts.slowdown(way, trials.starts[0]),
            "agrees": way.agrees,
            "error": credentials.hidden(way.error) or None,
            "paste": way.paste,
        }
        for way in trials.starts
    ]
    table.attrs["notes"] = verdict.remarks(trials)
    return table


def _ways(table: TrialTable) -> pd.DataFrame:
    return (
        pd.DataFrame(table.attrs["starts"])
        .drop(columns="paste")
        .fillna({"error": ""})
        .set_index("way")
    )


def _start_of(line: str) -> str:
    return prose.shorten(line, 24)


def _element(tag: str, text: str) -> str:
    return f"<{tag}>{escape(prose.printable(text))}</{tag}>"
