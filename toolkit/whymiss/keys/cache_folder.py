"""Analyses the entries of a compile cache, to explain why there is more than one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from msgspec import Struct

from whymiss import prose, sensitive
from whymiss.analysis import ComparisonAnalysis, DataAnalysis
from whymiss.changes import fingerprint
from whymiss.findings import Cause, Finding, Note, merged
from whymiss.keys import factors, key_findings
from whymiss.keys.factors import Factors
from whymiss.keys.key_findings import format_value, masked_pair, masked_value
from whymiss.sensitive import fill

_MIN_ENTRIES_FOR_ALWAYS_NEW = 3
_SHORTLIST = 8


class Entry(Struct):
    """Describes the files that a compile cache holds under one key."""

    name: str
    factors: Factors | None
    ranks: int = 1
    parts: tuple[str, ...] = ()
    written: float | None = None
    """When its factors were written, in seconds since the epoch. Only an investigation keeps it."""


class FolderContents(Struct):
    """Holds what was read from a folder. It is the saved format: add, never rename."""

    entries: list[Entry]
    aot_artifacts: int = 0
    notes: list[Note] = []


class CacheFolderAnalysis(DataAnalysis[FolderContents]):
    """Compares the key factors of the entries in a compile cache."""

    kind = "cache_folder"
    noun = "compile-cache folder"
    data_type = FolderContents

    def __init__(self, data: FolderContents) -> None:
        super().__init__(data)
        self.stored_entries = data.entries
        self.factors_by_entry = {
            one.name: one.factors for one in data.entries if one.factors is not None
        }

    @cached_property
    def entries(self) -> pd.DataFrame:
        rows = [
            (
                entry.name,
                masked_value("", flat.get("config.model.model")),
                entry.ranks,
                entry.parts,
                len(flat),
            )
            for entry in self.stored_entries
            for flat in [self._flat.get(entry.name, {})]
        ]
        return pd.DataFrame(rows, columns=["entry", "model", "ranks", "parts", "factors"])

    @cached_property
    def factors(self) -> pd.DataFrame:
        names = self._codes.index
        columns = {
            entry: pd.Series([masked_value(name, flat.get(name)) for name in names], dtype=object)
            for entry, flat in self._flat.items()
        }
        counts = self._codes.nunique(axis="columns").to_numpy()
        return pd.DataFrame({"factor": names, "values": counts} | columns)

    @cached_property
    def varying(self) -> pd.DataFrame:
        rows = self.factors[self.factors["values"] > 1]
        return rows.sort_values("values", ascending=False, kind="stable", ignore_index=True)

    @cached_property
    def findings(self) -> list[Finding]:
        found = [
            replace(finding, where=(before, after))
            for before, after in self._nearest_pairs()
            for finding in key_findings.compare_keys(
                self.factors_by_entry[before], self.factors_by_entry[after]
            )
        ]
        found = [self._across_entries(finding) for finding in merged(found)]
        found.sort(key=lambda finding: -len(finding.where))
        bare = tuple(entry.name for entry in self.stored_entries if entry.factors is None)
        return found + ([_no_factors(bare)] if bare and len(self.stored_entries) > 1 else [])

    def notes(self) -> list[Note]:
        notes = []
        if self.data.aot_artifacts:
            artifacts = prose.count(self.data.aot_artifacts, "AOT artifact")
            notes.append(
                f"torch_aot_compile holds {artifacts}, with no factors beside them. The log of the "
                "start that wrote one names its entry here."
            )
        if pinned := self.host_specific_factors:
            names = prose.listing(map(sensitive.setting, pinned), 4)
            notes.append(fill("These look specific to a host, so another may miss: {}.", names))
        if len(self.stored_entries) == 1 and self.factors_by_entry:
            notes.append("Compare it with another entry, using diff, to see why one missed.")
        return [*self.data.notes, *map(Note, notes)]

    def headline(self) -> str:
        count = prose.count(len(self.stored_entries), "entry", "entries")
        if not self.factors_by_entry:
            return f"This cache has {count}, and no record of the factors in any key."
        if len(self.factors_by_entry) == 1:
            return f"This cache has {count}, keyed on {prose.count(len(self.factors), 'factor')}."
        if always_new := self._new_in_every_entry:
            others = self._codes.drop(always_new).T
            configurations = len(others.drop_duplicates()) or 1
            return (
                f"This cache has {count} for {prose.count(configurations, 'configuration')}: "
                + prose.listing(map(sensitive.setting, always_new), 3)
                + " is new in every one."
            )
        if not self.findings:
            return f"This cache has {count}, which differ in no recorded factor."
        return f"This cache has {count}, which differ in {prose.count(len(self.findings), 'way')}."

    def tables(self) -> Mapping[str, pd.DataFrame]:
        return {"entries": self.entries, "varying": self.varying}

    def diff(self, after: Self) -> ComparisonAnalysis:
        """Compare each entry of `after` with the nearest entry of this cache."""
        found, rows = [], []
        for name, new in after.factors_by_entry.items() if self.factors_by_entry else ():
            if self._fingerprints.get(name) == after._fingerprints[name]:
                continue
            nearest = self._nearest(new, after._fingerprints[name])
            for root, consequences in factors.root_causes(
                factors.changes(self.factors_by_entry[nearest], new)
            ):
                found.append(replace(key_findings.finding(root, consequences), where=(name,)))
                rows += [
                    (change.subject, *masked_pair(change), cause, nearest, name)
                    for change, cause in [(root, None), *((c, root.subject) for c in consequences)]
                ]
        found = merged(found)
        old_names = {entry.name for entry in self.stored_entries}
        unexplained = [entry.name for entry in after.stored_entries if entry.name not in old_names]
        comparable = bool(self.factors_by_entry and after.factors_by_entry)
        if unexplained and not comparable:
            found.append(_no_factors(tuple(unexplained)))
        columns = ["factor", "before", "after", "follows_from", "before_entry", "after_entry"]
        table = pd.DataFrame(rows, columns=columns, dtype=object)
        return ComparisonAnalysis((self, after), _diff_headline(found, comparable), found, table)

    def _nearest(self, new: Factors, prints: set[tuple[str, str]]) -> str:
        """Find the entry with the fewest root causes, among those with few changes."""
        prints = prints - self._common
        counts = {name: len(prints ^ own) for name, own in self._distinctive.items()}
        few = sorted(counts, key=lambda name: counts[name])[:_SHORTLIST]
        return few[factors.nearest(new, [self.factors_by_entry[name] for name in few])]

    @cached_property
    def _common(self) -> set[tuple[str, str]]:
        """What all entries have alike, which cannot make one nearer than another."""
        return set.intersection(*self._fingerprints.values())

    @cached_property
    def _distinctive(self) -> dict[str, set[tuple[str, str]]]:
        return {name: prints - self._common for name, prints in self._fingerprints.items()}

    @cached_property
    def _fingerprints(self) -> dict[str, set[tuple[str, str]]]:
        return {
            entry: {(name, fingerprint(value)) for name, value in flat.items()}
            for entry, flat in self._flat.items()
        }

    @cached_property
    def _flat(self) -> dict[str, dict[str, Any]]:
        return {name: factors.flatten(known) for name, known in self.factors_by_entry.items()}

    @cached_property
    def _codes(self) -> pd.DataFrame:
        """Factors by entries, with a number for each distinct value and 0 for none."""
        numbers: dict[str, int] = {}
        columns = {
            entry: {name: numbers.setdefault(value, len(numbers) + 1) for name, value in prints}
            for entry, prints in self._fingerprints.items()
        }
        return pd.DataFrame(columns).fillna(0).astype(int).sort_index()

    @cached_property
    def _new_in_every_entry(self) -> list[str]:
        if len(self.factors_by_entry) < _MIN_ENTRIES_FOR_ALWAYS_NEW:
            return []
        distinct = self._codes.nunique(axis="columns")
        return list(distinct.index[distinct == len(self.factors_by_entry)])

    @property
    def host_specific_factors(self) -> list[str]:
        """Factors that look specific to a host, but are the same in every entry so far."""
        first = next(iter(self._flat.values()), {})
        names = (name for name, value in first.items() if factors.names_a_host(name, value))
        return [name for name in names if (name, fingerprint(first[name])) in self._common]

    def _nearest_pairs(self) -> Iterator[tuple[str, str]]:
        """Yield the edges of a minimum spanning tree over the entries (Prim).

        The distance between two entries is the number of factors that differ.
        """
        names, codes = list(self.factors_by_entry), self._codes.to_numpy()
        if len(names) < 2:
            return
        codes = codes[(codes != codes[:, :1]).any(axis=1)]
        linked = np.zeros(len(names), dtype=bool)
        distance, closest = np.full(len(names), np.inf), np.zeros(len(names), dtype=int)
        latest = 0
        for _ in names[1:]:
            linked[latest] = True
            to_latest = (codes != codes[:, [latest]]).sum(axis=0)
            closest[to_latest < distance] = latest
            distance = np.where(linked, np.inf, np.minimum(distance, to_latest))
            latest = int(distance.argmin())
            yield names[closest[latest]], names[latest]

    def _across_entries(self, finding: Finding) -> Finding:
        name = str(finding.subject)
        if name in self._new_in_every_entry and finding.cause == Cause.SETTING:
            extra = (
                f"It is new in every one of the {len(self.factors_by_entry):,} entries. While "
                "it changes at each start, this cache can never hit."
            )
        elif len(finding.where) > 2 and name in self._codes.index:
            extra = f"It takes {self._codes.loc[name].nunique():,} values in this cache."
        else:
            return finding
        each = [f"{key}: " + format_value(name, flat.get(name)) for key, flat in self._flat.items()]
        evidence = {**finding.evidence, "value in each entry": "\n".join(each)}
        return replace(finding, summary=finding.summary + f" {extra}", evidence=evidence)


def _no_factors(entries: tuple[str, ...]) -> Finding:
    return Finding(
        cause=Cause.UNKNOWN,
        subject="cache_key_factors.json",
        summary="The keys differ, but their factors were not all recorded, so no more can be "
        "known from these folders. vLLM wrote no such file before late 2025.",
        advice="Compare the start-up logs with diff.",
        where=entries,
    )


def _diff_headline(found: Sequence[Finding], comparable: bool) -> str:
    if not comparable:
        return "The factors of these keys were not recorded, so they cannot be compared."
    if not found:
        return "No factor differs: the key is the same, so the key is not why a start missed."
    subjects = prose.listing((finding.subject for finding in found), 3)
    return fill("The key differs for {}: {}.", prose.count(len(found), "reason"), subjects)
