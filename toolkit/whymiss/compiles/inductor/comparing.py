"""Comparing a folder with a run or another folder, key by key."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from whymiss import prose
from whymiss.compiles import names
from whymiss.compiles.causes import diagnosis, wording
from whymiss.compiles.inductor import as_compiles, entry_findings
from whymiss.compiles.inductor.keyed import KeyedGraph
from whymiss.compiles.inductor.relatives import Relatives
from whymiss.compiles.model import Compile, Trace
from whymiss.findings import Cause, Finding, grouped, on_slowest_rank

COLUMNS = ["id", "function", "kind", "key", "status", "compared_with"]

_SAME_KEY = "same key"
_CLOCK_SLACK = 2
"""In seconds. Some file systems and archives round a file's time."""


class _Standing(NamedTuple):
    """How one graph of the later side stands to the earlier side."""

    graph: KeyedGraph
    status: str
    baseline: KeyedGraph | None = None
    compiles: tuple[list[Compile], Compile] | None = None
    """What to diagnose, if it missed."""


class KeyComparison:
    def __init__(self, before: Sequence[KeyedGraph], after: Sequence[KeyedGraph]) -> None:
        missed = grouped((one for one in after if _missed(one)), lambda one: one.key)
        self._earlier = [
            one for one in before if not any(_wrote(run, one) for run in missed[one.key])
        ]
        self._missed_keys = {key for key, graphs in missed.items() if graphs}
        self._own_entries = len(before) - len(self._earlier)
        self._by_key = grouped(self._earlier, lambda one: one.key)
        self._later_by_key = grouped(after, lambda one: one.key)
        self._relatives = Relatives(self._earlier, in_use={one.key for one in after})
        new = (one for one in after if not self._by_key[one.key] and one.kind != "backward")
        self._new_forwards = {mark for one in new for mark in _ties_to_backward(one)}
        self._verdicts = [self._verdict(graph) for graph in after]

    def rows(self) -> list[tuple[str | None, ...]]:
        return [
            (
                one.id,
                one.function,
                one.kind if one.lines else None,
                one.key,
                status,
                to.id if to else None,
            )
            for one, status, to, _ in self._verdicts
        ]

    def findings(self) -> list[Finding]:
        pairs = [verdict.compiles for verdict in self._verdicts if verdict.compiles]
        charges = [
            charge for old, new in pairs for charge in diagnosis.between(Trace(old), Trace([new]))
        ]
        # The later folder's entries, or else those that the later run would use.
        used = [one.graph.entry for one in self._verdicts if one.graph.entry] or [
            one.entry for one in self._earlier if one.entry and self._later_by_key[one.key]
        ]
        found = wording.findings(charges, Trace([new for _, new in pairs]))
        return [*found, *self._missed_only_aot(), *entry_findings.of_entries(used)]

    def _missed_only_aot(self) -> Iterator[Finding]:
        compiles = {
            id(graph.run[0]): graph.run[0]
            for graph, status, _, _ in self._verdicts
            if graph.run and status == _SAME_KEY
            if (graph.run[0].aot_cache, graph.run[0].fx_cache) == ("miss", "hit")
        }
        for function, own in grouped(compiles.values(), names.of_whole_function).items():
            slowest = on_slowest_rank(own, lambda one: one.rank, lambda one: one.seconds)
            yield Finding(
                cause=Cause.UNKNOWN,
                subject=function,
                summary=(
                    f"{function} found its graph, but missed the AOTAutograd cache. A folder does "
                    "not keep what those keys were made of."
                ),
                advice="Record both runs with `whymiss run`, which lists AOTAutograd's key.",
                cost=sum(one.phases.get("aot_autograd", 0.0) for one in slowest),
                where=tuple(dict.fromkeys(one.id for one in own)),
            )

    def headline(self, earlier: str, later: str) -> str:
        total = len(self._verdicts)
        if not total:
            return f"The {later} has no graph with a key, so there is nothing to compare."
        same = sum(bool(self._by_key[verdict.graph.key]) for verdict in self._verdicts)
        if total == 1:
            return (
                f"The {later} has 1 graph, and the {earlier} {'had' if same else 'lacked'} its key."
            )
        share = "all" if same == total else f"{same:,}" if same else "none"
        return f"The {later} has {total:,} graphs, and the {earlier} had the keys of {share}."

    def notes(self, earlier: str) -> Iterator[str]:
        if self._own_entries:
            entries = prose.count(self._own_entries, "entry", "entries")
            yield f"Left out {entries} that the run itself wrote to this folder after it missed."
        compared = {verdict.baseline.key for verdict in self._verdicts if verdict.baseline}
        rest = [one.id for one in self._earlier if one.key not in compared]
        if rest and self._verdicts:
            graphs = prose.count(len(rest), "other graph")
            yield f"Only the {earlier} has {graphs}: {prose.listing(dict.fromkeys(rest), most=4)}."
        statuses = Counter(verdict.status for verdict in self._verdicts)
        if unlisted := statuses["unknown"]:
            graphs = prose.count(unlisted, "graph")
            yield f"Nothing says what the key of {graphs} was made of, so its cause is unknown."
        diagnosed = [verdict for verdict in self._verdicts if verdict.compiles]
        if hits := sum(bool(one.graph.run) and not _missed(one.graph) for one in diagnosed):
            yield (
                f"The run found {prose.count(hits, 'graph')} in another cache. The findings say "
                "why this folder would have missed."
            )
        if any(one.baseline and one.baseline.text != one.graph.text for one in diagnosed):
            yield (
                "An entry keeps no Python values and no modes, only their effect on its graph. "
                "grad_mode here is whether a graph needs gradients, and autocast whether it casts "
                "to 16 bits."
            )

    def _verdict(self, graph: KeyedGraph) -> _Standing:
        if twins := self._by_key[graph.key]:
            return self._of_same_key(graph, twins)
        if graph.key in self._missed_keys and not _missed(graph):
            return _Standing(graph, "made by this run")
        if not graph.lines:
            return _Standing(graph, "unknown")
        if graph.kind == "backward" and not self._new_forwards.isdisjoint(_ties_to_backward(graph)):
            return _Standing(graph, "follows its forward")
        baseline = self._relatives.nearest(graph)
        status = "other key" if baseline else "new graph"
        return _Standing(graph, status, baseline, as_compiles.pair(baseline, graph))

    def _of_same_key(self, graph: KeyedGraph, twins: list[KeyedGraph]) -> _Standing:
        whole = [one for one in twins if not (one.entry and one.entry.is_damaged)]
        if not whole:
            return _Standing(graph, "damaged", twins[0])
        twin = whole[-1]
        if graph.run and graph.run[1].status == "guard_miss":
            # torch's own record has the condition, and the sizes that broke it.
            compiled, lookup = graph.run
            alone = replace(compiled, lookups=[lookup], failed_guards=[], breaks=[])
            return _Standing(graph, "other sizes", twin, (as_compiles.pair(twin, graph)[0], alone))
        if _missed(graph):
            return _Standing(graph, _SAME_KEY, twin, as_compiles.pair(twin, graph))
        # An entry is added beside another only once that one's condition has failed.
        conditions = {one.entry.condition for one in whole if one.entry}
        kept = {one.entry.condition for one in self._later_by_key[graph.key] if one.entry}
        if graph.entry and graph.entry.condition not in conditions and conditions & kept:
            old, new = as_compiles.pair(twin, graph)
            new.lookups = [replace(new.lookups[0], status="guard_miss")]
            return _Standing(graph, "other sizes", twin, (old, new))
        return _Standing(graph, _SAME_KEY, twin)


def _missed(graph: KeyedGraph) -> bool:
    return graph.run is not None and graph.run[1].result == "miss"


def _wrote(run: KeyedGraph, stored: KeyedGraph) -> bool:
    """Whether an entry was written by this miss, and so was not there to be found."""
    if not (run.run and stored.entry):
        return False
    compiled, written = run.run[0], stored.entry.written
    if written < compiled.start:
        return False
    # A key's text holds an address, which tells one process from another when a copy's time cannot.
    addresses = [[line for line in one.lines if " at 0x" in line] for one in (run, stored)]
    if all(addresses):
        return addresses[0] == addresses[1]
    return written <= compiled.end + _CLOCK_SLACK


def _ties_to_backward(graph: KeyedGraph) -> list[object]:
    """What a forward graph and its backward have in common."""
    return [id(graph.run[0])] if graph.run else [*graph.source] or [""]
