"""An audit as a table of fields against "key changed" and "graph changed"."""

from markupsafe import Markup

from whymiss import prose
from whymiss.compiles.audit import Audit, Trial
from whymiss.views import html, palette

_VERDICTS = {
    "wrong_hit": ("wrong hit", palette.WRONG),
    "needless_key": ("needless in the key", palette.MISS),
    "needed": ("rightly in the key", palette.HIT),
    "harmless": ("rightly left out", palette.HIT),
    "unknown": ("may matter on another path", palette.NEUTRAL),
    "failed": ("could not be checked", palette.NEUTRAL),
}


def still(audit: Audit, redact: bool) -> Markup:
    header = ["field", "change", "key changed", "graph changed", "verdict"]
    return html.grid(header, (_row(trial, redact) for trial in audit._trials))


def _row(trial: Trial, redact: bool) -> list[object]:
    change = " → ".join(prose.shorten(str(value), 30) for value in (trial.before, trial.after))
    answers = ["yes" if changed else "no" for changed in trial.changed or ()] or ["–", "–"]
    return [
        html.tag("span.wm-value", trial.field),
        "–" if redact else html.tag("span.wm-value", change),
        *answers,
        html.chip(*_VERDICTS[trial.verdict]),
    ]
