"""Two replays side by side: where the missed tokens went, and what got worse."""

from typing import TYPE_CHECKING

import pandas as pd

from whymiss.findings import Cause
from whymiss.results import Comparison

if TYPE_CHECKING:
    from whymiss.prefix.replay import Replay

_NOTICEABLE = 0.01


def between(before: "Replay", after: "Replay") -> Comparison:
    """In shares of each log's prompt tokens, because two logs are seldom the same length."""
    table = pd.DataFrame({"share_before": _shares(before), "share_after": _shares(after)}).fillna(0)
    table["change"] = table.share_after - table.share_before
    worse = {*table.index[table.change >= _NOTICEABLE], Cause.WRONG_HIT}
    return Comparison(
        f"The share of prompt tokens that hit the cache went from {before.hit_rate:.1%} to "
        f"{after.hit_rate:.1%}.",
        [finding for finding in after.findings if finding.cause in worse],
        table.sort_values("change", ascending=False).reset_index(names="cause"),
        dict.fromkeys([*before.notes, *after.notes]),
    )


def _shares(replay: "Replay") -> "pd.Series[float]":
    return replay.misses.groupby("cause").tokens.sum() / replay.requests.prompt_tokens.sum()
