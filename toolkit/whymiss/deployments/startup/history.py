"""Chooses the earlier start that best explains each one, and matches starts to cache entries."""

import re
from collections.abc import Mapping, Sequence

from whymiss.deployments.startup import causes, settings
from whymiss.deployments.startup.model import ServerStart, Verdict
from whymiss.findings import Finding
from whymiss.keys import key_findings
from whymiss.keys.factors import Factors

_MOST_LOOKED_BACK = 100
_MOST_KEYS_COMPARED = 8
_IN_THE_HUB_CACHE = re.compile(r"models--[^/]*?--([^/]+)/snapshots/.*")


class StartHistory:
    """Pairs each start with a baseline: the earlier start to compare it with."""

    def __init__(
        self, logs: Mapping[ServerStart, object], entries: Mapping[str, Factors] | None = None
    ) -> None:
        """Choose the baselines. `logs` maps each start, oldest first, to its log."""
        self._logs, self._entries = logs, entries or {}
        self._folders: dict[str, str] = {}
        self._differences: dict[tuple[str, str], list[Finding]] = {}
        for one in (one for start in logs for one in start.compiles):
            if one.keys.keys() >= {"aot", "folder"}:
                self._folders[one.keys["aot"]] = one.keys["folder"]
        self.baselines: dict[ServerStart, ServerStart] = {}
        """The earlier start that each is best compared with."""
        earlier: list[ServerStart] = []
        for start in (start for start in logs if start.compiles):
            related = [one for one in earlier[-_MOST_LOOKED_BACK:] if self._is_related(one, start)]
            if related:
                self.baselines[start] = self._nearest(start, related[::-1])
            earlier.append(start)

    def attributions(self, start: ServerStart) -> list[causes.StartupAttribution]:
        baseline = self.baselines.get(start)
        return causes.attribute_compiles(
            start, baseline, self._recorded(baseline, start) if baseline else ()
        )

    def key_of(self, start: ServerStart) -> str | None:
        """Name a start's cache entry. A hit may log only the artifact that another start saved."""
        through_aot = (self._folders.get(key) for key in sorted(start.keys("aot")))
        return next(filter(None, [*sorted(start.keys("folder")), *through_aot]), None)

    def _is_related(self, one: ServerStart, other: ServerStart) -> bool:
        """Tell whether one start could have been meant to fill the cache for the other."""
        is_a_restart = self._logs[one] is self._logs[other] and one.container == other.container
        return is_a_restart or may_be_one_model(one, other)

    def _nearest(self, start: ServerStart, related: Sequence[ServerStart]) -> ServerStart:
        """Choose a start with the same key, or else the fewest changes, preferring the latest."""
        if start.verdict == Verdict.HIT:
            return next((one for one in related if causes.same_key(one, start)), related[0])
        if same := [one for one in related if causes.same_key(one, start)]:
            return next((one for one in same if not causes.parts_never_stored(one, start)), same[0])
        by_key: dict[str | None, ServerStart] = {}
        for one in related:
            by_key.setdefault(self.key_of(one), one)

        def logged(one: ServerStart) -> int:
            return sum(map(settings.may_be_in_the_key, causes.differences(one, start)))

        # Of two that the logs cannot tell apart, one whose entry is at hand says more.
        candidates = sorted(list(by_key.values())[:_MOST_KEYS_COMPARED], key=logged)
        best, fewest = candidates[0], 0
        for one in candidates:
            changes = len(self._recorded(one, start))
            if changes and (changes < fewest or (not fewest and logged(one) == logged(best))):
                best, fewest = one, changes
            if fewest == 1:
                break
        return best

    def _recorded(self, before: ServerStart, after: ServerStart) -> list[Finding]:
        """Compare the factors of two starts' cache entries, if both are available."""
        old, new = self.key_of(before) or "", self.key_of(after) or ""
        if old == new or old not in self._entries or new not in self._entries:
            return []
        if (old, new) not in self._differences:
            found = key_findings.compare_keys(self._entries[old], self._entries[new])
            self._differences[old, new] = found
        return self._differences[old, new]


def may_be_one_model(one: ServerStart, other: ServerStart) -> bool:
    """Compare two starts' models by architecture and base name, since a folder may move."""
    if one.architecture and other.architecture and one.architecture != other.architecture:
        return False
    return not (one.model and other.model) or short_name(one.model) == short_name(other.model)


def short_name(model: str) -> str:
    name = found[1] if (found := _IN_THE_HUB_CACHE.search(model)) else model
    return name.rstrip("/").rpartition("/")[2].lower()
