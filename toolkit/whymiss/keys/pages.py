"""Lays out the pages of a compile-cache folder and of an audit."""

import pandas as pd

from whymiss import prose, sensitive
from whymiss.keys.audit import AuditAnalysis, Trial
from whymiss.keys.cache_folder import CacheFolderAnalysis
from whymiss.keys.key_findings import format_value
from whymiss.render import palette, tables
from whymiss.report import Chip, Fold, Name, Remark, Section, Sections, Table, Value

_MOST_FACTORS = 30
_MOST_ENTRIES = 6


def cache_folder_sections(folder: CacheFolderAnalysis) -> Sections:
    if folder.entries.empty:
        return [Remark("No entry here records its key.", "empty")]
    entries = tables.from_frame(folder.entries)
    if folder.varying.empty:
        return [entries]
    return [Fold("Factors that vary", _varying(folder.varying)), Fold("Entries", [entries])]


def _varying(varying: pd.DataFrame) -> Sections:
    shown = varying.iloc[:_MOST_FACTORS, : 2 + _MOST_ENTRIES]
    left_out = {"factor": len(varying) - len(shown), "column": varying.shape[1] - shown.shape[1]}
    more = [prose.count(number, f"more {noun}") for noun, number in left_out.items() if number]
    return [
        Table(list(shown.columns), [_row(*row) for row in shown.itertuples(index=False)]),
        Remark("A marked value differs from the first entry's."),
        Remark(f"`varying` has {prose.listing(more)}.") if more else None,
    ]


def _row(name: str, count: int, *in_each_entry: object) -> list[Section | str]:
    texts = [format_value(name, value) for value in in_each_entry]
    return [
        Name(sensitive.setting(name)),
        str(count),
        *(Value(text, text != texts[0]) for text in texts),
    ]


_VERDICTS = {
    "wrong_hit": ("wrong hit", palette.WRONG),
    "needless_key": ("needless in the key", palette.MISS),
    "needed": ("rightly in the key", palette.HIT),
    "harmless": ("rightly left out", palette.HIT),
    "unknown": ("may matter on another path", palette.NEUTRAL),
    "failed": ("could not be checked", palette.NEUTRAL),
}


def audit_sections(audit: AuditAnalysis) -> Sections:
    header = ["field", "change", "key changed", "graph changed", "verdict"]
    return [Table(header, [_trial_row(trial) for trial in audit.data])]


def _trial_row(trial: Trial) -> list[Section | str]:
    change = " → ".join(prose.shorten(str(value), 30) for value in (trial.before, trial.after))
    answers = ["yes" if changed else "no" for changed in trial.changed or ()] or ["–", "–"]
    return [Name(trial.field), Value(change), *answers, Chip(*_VERDICTS[trial.verdict])]
