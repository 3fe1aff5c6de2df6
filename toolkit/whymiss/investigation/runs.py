"""torch's traces as runs in time order, each explained by the earlier one that is most like it."""

from collections.abc import Sequence

from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.findings import Cause, Finding
from whymiss.investigation.dossier import Exhibit

_MOST_COMPARED = 4


def began(run: Exhibit[RecordingAnalysis]) -> float:
    return float(min((one.start for one in run.result.trace.compiles), default=0))


def findings(in_order: Sequence[Exhibit[RecordingAnalysis]]) -> list[Finding]:
    earlier = {run: _could_have_filled(run, in_order[:at]) for at, run in enumerate(in_order)}
    compared = {other for others in earlier.values() for other in others}
    found: list[Finding] = []
    for run, others in earlier.items():
        own: list[Finding] = run.result.findings
        if others or run in compared:
            own = [one for one in own if one.cause != Cause.FIRST_COMPILE]
        diffs = (other.result.diff(run.result).findings for other in others)
        since: list[Finding] = min(diffs, key=len, default=[])
        named = {(one.cause, one.subject) for one in since}
        own = [one for one in own if (one.cause, one.subject) not in named]
        found += map(run.placed, [*since, *own])
    return found


def _could_have_filled(
    run: Exhibit[RecordingAnalysis], before: Sequence[Exhibit[RecordingAnalysis]]
) -> list[Exhibit[RecordingAnalysis]]:
    """The runs of the same functions that had ended when this one began, latest first."""

    def functions(one: Exhibit[RecordingAnalysis]) -> set[str]:
        return {compiled.function for compiled in one.result.trace.compiles if compiled.lookups}

    def ended(one: Exhibit[RecordingAnalysis]) -> float:
        return float(max((compiled.end for compiled in one.result.trace.compiles), default=0))

    wanted, beginning = functions(run), began(run)
    alike = [one for one in reversed(before) if ended(one) <= beginning and functions(one) & wanted]
    return alike[:_MOST_COMPARED]
