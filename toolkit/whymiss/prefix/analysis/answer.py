"""Words what a replay, or a comparison of two, comes down to."""

from collections.abc import Sequence

import pandas as pd

from whymiss import prose
from whymiss.findings import Cause, Note
from whymiss.prefix.analysis import summary
from whymiss.prefix.fixes.planner import FixResult

_RIGHTLY_APART = (Cause.ADAPTER, Cause.SALT, Cause.MEDIA)
"""Other weights, tenants or images need other blocks, unless a fix shows that they are the same."""
_LARGE_GAIN = 0.02


def unavoidable_causes(helpful: Sequence[FixResult]) -> list[str]:
    fixed = {result.cause for result in helpful}
    ordinary = (cause for cause in summary.ORDINARY if cause not in _ordinary_savings(helpful))
    return [*ordinary, *(cause for cause in _RIGHTLY_APART if cause not in fixed)]


def _ordinary_savings(helpful: Sequence[FixResult]) -> dict[str, int]:
    """Return what a fix saves of each cause that a healthy cache has too, where that is much."""
    large = (one for one in helpful if one.gain >= _LARGE_GAIN)
    return {one.cause: one.saved_tokens for one in large if one.cause in summary.ORDINARY}


def best_fix(helpful: Sequence[FixResult]) -> FixResult | None:
    """Return the best fix, unless its gain is too small to show in a hit rate."""
    return helpful[0] if helpful and abs(helpful[0].gain) >= 0.001 else None


def of_replay(shares: summary.Shares, helpful: Sequence[FixResult], is_predicted: bool) -> str:
    """Say what share of the tokens missed for a fault, and what the best measured fix gains."""
    total, faults = sum(shares.values()), summary.faults(shares)
    wrong, unknown = faults.pop(Cause.WRONG_HIT, 0), faults.pop(Cause.UNKNOWN, 0)
    apart = unavoidable_causes(helpful)
    avoidable = sum(tokens for cause, tokens in faults.items() if cause not in apart)
    avoidable += sum(
        min(n, shares.get(cause, 0)) for cause, n in _ordinary_savings(helpful).items()
    )
    sentences = []
    if wrong:
        sentences.append(f"{prose.percent(wrong / total)} of prompt tokens were wrong hits.")
    if avoidable:
        sentences.append(
            f"{prose.percent(avoidable / total)} of prompt tokens missed for a fixable cause."
        )
    if best := best_fix(helpful):
        sentences.append(f'The best fix, "{best.fix}", gives a hit rate of {best.hit_rate:.1%}.')
    elif helpful:
        sentences.append("No fix that was replayed gains as much as 0.1 points.")
    elif not (wrong or avoidable or unknown or is_predicted):
        sentences.append("No miss was found to be avoidable.")
    return "In the replay: " * bool(is_predicted and sentences) + " ".join(sentences)


def of_comparison(table: pd.DataFrame, noticeable: float) -> str:
    """Name the cause whose share of the prompt tokens changed most."""
    if table.empty or table.change.abs().max() < noticeable:
        return ""
    most = table.loc[table.change.abs().idxmax()]
    return (
        f"What changed most is {most.cause}, from {most.share_before:.1%} of prompt tokens to "
        f"{most.share_after:.1%} ({100 * most.change:+.1f} points)."
    )


def notes_by_side(before: Sequence[Note], after: Sequence[Note]) -> list[Note]:
    """List two sides' notes. One that is not true of both names its side."""
    own = [
        note._replace(text=f"{side}: " + note.text)
        for side, notes, others in (("Before", before, after), ("After", after, before))
        for note in notes
        if note not in others
    ]
    return [*(note for note in before if note in after), *own]
