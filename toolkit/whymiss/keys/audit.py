"""Analyses an audit: which settings change the graph but not the key, and the reverse."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from typing import TYPE_CHECKING, Any

from whymiss import credentials, prose
from whymiss.analysis import DataAnalysis
from whymiss.findings import Cause, Finding, Note, grouped, ranked
from whymiss.sensitive import Sensitive

if TYPE_CHECKING:
    from pandas import DataFrame

_VERDICTS = {
    (False, True): "wrong_hit",
    (True, False): "needless_key",
    (True, True): "needed",
    (False, False): "harmless",
}


@dataclass(frozen=True)
class Traced:
    """Holds one config's key, and its graph as text with its inputs, constants and outputs."""

    key: str
    graph: str
    structure: str
    """The graph without its variables' names."""
    branches_on_data: bool


@dataclass(frozen=True)
class Trial:
    """Records one field tried at another value. It is the saved format: add, never rename."""

    field: str
    before: Any
    after: Any
    baseline: Traced | None = None
    variant: Traced | None = None
    problem: str = ""
    """Why there is nothing to compare."""

    @property
    def changed(self) -> tuple[bool, bool] | None:
        """Whether the key changed, and whether the graph did."""
        if self.baseline is None or self.variant is None:
            return None
        return (
            self.baseline.key != self.variant.key,
            self.baseline.structure != self.variant.structure,
        )

    @property
    def verdict(self) -> str:
        if not (self.changed and self.variant):
            return "failed"
        unsettled = self.variant.branches_on_data and not self.changed[1]
        return "unknown" if unsettled else _VERDICTS[self.changed]

    def finding(self, cause: Cause, **words: Any) -> Finding:
        return Finding(
            cause=cause, subject=self.field, before=self.before, after=self.after, **words
        )


class AuditAnalysis(DataAnalysis[list[Trial]]):
    """Reports what changing each setting alone did to the key and to the traced graph."""

    kind = noun = "audit"
    data_type = list[Trial]

    def __init__(self, trials: Sequence[Trial]) -> None:
        secrets = credentials.Secrets([{one.field: [one.before, one.after]} for one in trials])

        def sealed(traced: Traced | None) -> Traced | None:
            return traced and Traced(*secrets.masked(astuple(traced), credentials.hide_with_digest))

        masked = [
            replace(
                trial,
                before=secrets.masked(trial.before, credentials.hide, trial.field),
                after=secrets.masked(trial.after, credentials.hide, trial.field),
                baseline=sealed(trial.baseline),
                variant=sealed(trial.variant),
                problem=secrets.masked(trial.problem, credentials.hide),
            )
            for trial in trials
        ]
        super().__init__(masked)

    @property
    def table(self) -> "DataFrame":
        import pandas as pd

        rows = [
            (
                trial.field,
                trial.after,
                *(trial.changed or (None, None)),
                trial.verdict,
                trial.problem,
            )
            for trial in self.data
        ]
        columns = ["field", "value", "key_changed", "graph_changed", "verdict", "note"]
        table = pd.DataFrame(rows, columns=columns, dtype=object)
        return table.astype({"key_changed": "boolean", "graph_changed": "boolean"})

    @property
    def findings(self) -> list[Finding]:
        by_field = grouped(self.data, lambda trial: trial.field)
        found = [item for trials in by_field.values() for item in _field_findings(trials)]
        return ranked(found)

    def notes(self) -> list[Note]:
        return [
            Note(
                "Only the values in the table were tried, one at a time. A field can still matter "
                "at another value, or together with another field."
            )
        ]

    def headline(self) -> str:
        causes = [found.cause for found in self.findings]
        fields = prose.count(len({trial.field for trial in self.data}), "setting")
        failed = causes.count(Cause.UNKNOWN)
        return (
            f"Of {fields}, {causes.count(Cause.WRONG_HIT)} changed the graph and not the key, and "
            f"{causes.count(Cause.NEEDLESS_KEY)} changed the key and not the graph."
            + (f" {failed} could not be checked in full." if failed else "")
        )

    def tables(self) -> Mapping[str, "DataFrame"]:
        return {"table": self.table}


def _field_findings(trials: Sequence[Trial]) -> list[Finding]:
    """Make one field's findings. It is needless only if none of its values changed the graph."""
    first = {trial.verdict: trial for trial in reversed(trials)}
    found = []
    if "wrong_hit" in first:
        found.append(_wrong_hit(first["wrong_hit"]))
    elif "needless_key" in first and not first.keys() & {"needed", "failed"}:
        found.append(_needless(first["needless_key"]))
    elif "unknown" in first and not first.keys() & {"needed", "failed"}:
        found.append(_inconclusive(first["unknown"]))
    return found + ([_failed(first["failed"])] if "failed" in first else [])


def _wrong_hit(trial: Trial) -> Finding:
    assert trial.baseline and trial.variant
    return trial.finding(
        Cause.WRONG_HIT,
        summary=f"Changing {trial.field} changes what is compiled, and the key stays the same. "
        "Whichever value starts second is given the other's artifact.",
        advice=f"Put {trial.field} in the key.",
        evidence={"graph diff": prose.unified_diff(trial.baseline.graph, trial.variant.graph)},
    )


def _needless(trial: Trial) -> Finding:
    return trial.finding(
        Cause.NEEDLESS_KEY,
        summary=f"Changing {trial.field} changes the key, and what is compiled stays the same.",
        advice=f"Leave {trial.field} out of the key, unless it sets a compiler option.",
    )


def _inconclusive(trial: Trial) -> Finding:
    return trial.finding(
        Cause.UNKNOWN,
        summary=f"Changing {trial.field} changed nothing that was traced, but the model branches "
        "on a tensor's contents, and only the example's path was traced.",
        advice="Audit again with inputs that take the other paths.",
    )


def _failed(trial: Trial) -> Finding:
    return trial.finding(
        Cause.UNKNOWN,
        summary=f"With {trial.field} changed, the model could not be built and traced"
        + Sensitive(f": {trial.problem}.", "."),
        advice="Try a value that the rest of the config allows.",
    )
