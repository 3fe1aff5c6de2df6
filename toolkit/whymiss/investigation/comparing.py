"""Two investigations side by side: their last starts, and their hit rates."""

from collections.abc import Iterator

import pandas as pd

from whymiss.deployments.startup import causes
from whymiss.errors import WhymissError
from whymiss.findings import Finding
from whymiss.investigation import timeline
from whymiss.investigation.serving import Serving
from whymiss.investigation.starting import Starting
from whymiss.keys import key_findings
from whymiss.quotes import joined

Sides = tuple[Starting, Serving]


def between(before: Sides, after: Sides) -> tuple[str, list[Finding], pd.DataFrame]:
    """A comparison's headline, findings and table."""
    said, found, rows = [], list[Finding](), list[tuple[str, float | None, float | None]]()
    if before[0].starts and after[0].starts:
        old, new = before[0].starts[-1], after[0].starts[-1]
        if timeline.are_one_start(old, new):
            said.append(f"Both end with the same start, {new.name}.")
        else:
            said.append(old.alone.diff(new.alone).headline())
            found += _of_last_starts(before[0], after[0])
        rows.append(("seconds to start", old.start.seconds, new.start.seconds))
    if (old_rate := before[1].hit_rate()) and (new_rate := after[1].hit_rate()):
        said.append(
            f"The prefix cache's hit rate went from {old_rate[0]:.1%}, by {old_rate[1]}, to "
            f"{new_rate[0]:.1%}, by {new_rate[1]}."
        )
        rows.append(("hit rate", old_rate[0], new_rate[0]))
    if not before[1].caching_off:
        found += after[1].caching_off
    if (first := before[1].longest_replay) and (second := after[1].longest_replay):
        found += map(second.placed, first.result.diff(second.result).findings)
    if not said:
        raise WhymissError("diff needs a start, or a hit rate, in both investigations.")
    return joined(" ", said), found, pd.DataFrame(rows, columns=["kind", "before", "after"])


def _of_last_starts(before: Starting, after: Starting) -> Iterator[Finding]:
    old, new = before.starts[-1], after.starts[-1]
    known = before.factors | after.factors
    old_factors, new_factors = (
        known.get(key or "") for key in (before.key_of(old), after.key_of(new))
    )
    recorded = (
        key_findings.compare_keys(old_factors, new_factors) if old_factors and new_factors else []
    )
    return map(new.priced, causes.attribute_compiles(new.start, old.start, recorded))
