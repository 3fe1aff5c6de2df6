"""An audit as a table of fields against "key changed" and "graph changed"."""

from whymiss import prose
from whymiss.keys.audit import Audit, Trial
from whymiss.report import Chip, Name, Section, Sections, Table, Value
from whymiss.views import palette

_VERDICTS = {
    "wrong_hit": ("wrong hit", palette.WRONG),
    "needless_key": ("needless in the key", palette.MISS),
    "needed": ("rightly in the key", palette.HIT),
    "harmless": ("rightly left out", palette.HIT),
    "unknown": ("may matter on another path", palette.NEUTRAL),
    "failed": ("could not be checked", palette.NEUTRAL),
}


def sections(audit: Audit) -> Sections:
    header = ["field", "change", "key changed", "graph changed", "verdict"]
    return [Table(header, [_row(trial) for trial in audit._trials])]


def _row(trial: Trial) -> list[Section | str]:
    change = " → ".join(prose.shorten(str(value), 30) for value in (trial.before, trial.after))
    answers = ["yes" if changed else "no" for changed in trial.changed or ()] or ["–", "–"]
    return [Name(trial.field), Value(change), *answers, Chip(*_VERDICTS[trial.verdict])]
