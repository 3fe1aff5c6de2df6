"""Analyse an Inductor cache folder: list its entries, and compare them with a run's."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING

from whymiss import prose
from whymiss.analysis import ComparisonAnalysis, DataAnalysis
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.inductor import comparison, graphs
from whymiss.compiles.inductor.entries import InductorContents
from whymiss.compiles.inductor.graphs import KeyedGraph
from whymiss.findings import Cause, Finding, Note, damage_notes

if TYPE_CHECKING:
    from pandas import DataFrame

_MOST_PRINTED = 30


class InductorCacheAnalysis(DataAnalysis[InductorContents]):
    """Reports the graphs that a torch.compile cache folder holds."""

    kind = "inductor_cache"
    noun = "folder of Inductor graphs"
    data_type = InductorContents
    also_compares_with = (RecordingAnalysis,)

    @property
    def entries(self) -> "DataFrame":
        import pandas as pd

        rows = [
            (
                entry.key,
                graph.function or None,
                PurePath(entry.source[0].file).name if entry.source else None,
                graph.kind if graph.lines else None,
                [tensor.shape for tensor in graph.inputs],
                list(dict.fromkeys(tensor.dtype for tensor in graph.inputs)),
                entry.condition or None,
                entry.torch or None,
                entry.seconds,
                entry.size,
                entry.kernels,
            )
            for entry, graph in zip(self.data.entries, self.graphs, strict=True)
        ]
        columns = "key function file kind shapes dtypes condition torch seconds bytes kernels"
        return pd.DataFrame(rows, columns=columns.split()).astype({"seconds": float})

    @cached_property
    def graphs(self) -> list[KeyedGraph]:
        return graphs.graphs_in_folder(self.data)

    @property
    def place(self) -> str:
        return "file" if self.data.is_artifacts else "folder"

    def headline(self) -> str:
        entries = self.data.entries
        if not entries:
            return "This Inductor cache holds no graph."
        releases = prose.listing(dict.fromkeys(entry.torch for entry in entries if entry.torch))
        seconds = sum(entry.seconds or 0 for entry in entries)
        return (
            f"This Inductor cache holds {prose.count(len(entries), 'entry', 'entries')}"
            + (f" from torch {releases}" if releases else "")
            + (f", which took {prose.seconds(seconds)} to compile" if seconds else "")
            + f". To see why a run misses it, give diff the {self.place} and the run."
        )

    @property
    def findings(self) -> list[Finding]:
        return list(comparison.entry_problems(self.data.entries))

    def notes(self) -> list[Note]:
        notes = list(self.data.notes)
        read = (entry for entry in self.data.entries if entry.lines)
        if unknown := sum(entry.kernels == "unknown" for entry in read):
            notes.append(
                f"Whether {prose.count(unknown, 'entry', 'entries')} still have built kernels is "
                "unknown. Only C++ kernels are checked, and only in a whole cache folder."
            )
        return [*damage_notes(self.data.damage), *map(Note, notes)]

    def printed(self) -> str:
        if not self.graphs:
            return ""
        lines = [f"{'Entry':10}{'Function':22}{'Kind':11}{'Kernels':9}Inputs"]
        for entry, graph in zip(self.data.entries[:_MOST_PRINTED], self.graphs, strict=False):
            name, kind = prose.shorten(graph.function, 20), graph.kind if graph.lines else "unread"
            inputs = prose.shorten(inputs_of(graph), 48)
            lines.append(f"{graph.id:10}{name:22}{kind:11}{entry.kernels:9}{inputs}".rstrip())
        if more := len(self.graphs[_MOST_PRINTED:]):
            lines.append(f"and {more:,} more")
        return "\n".join(lines)

    def tables(self) -> Mapping[str, "DataFrame"]:
        return {"entries": self.entries}

    def diff(self, after: "InductorCacheAnalysis | RecordingAnalysis") -> ComparisonAnalysis:
        return _compare(self, after)

    def diff_from(self, before: RecordingAnalysis) -> ComparisonAnalysis:
        return _compare(before, self)


def inputs_of(graph: KeyedGraph) -> str:
    return " ".join(f"{one.dtype}[{', '.join(map(str, one.shape))}]" for one in graph.inputs)


def _compare(
    before: InductorCacheAnalysis | RecordingAnalysis,
    after: InductorCacheAnalysis | RecordingAnalysis,
) -> ComparisonAnalysis:
    import pandas as pd

    keys = comparison.KeyComparison(_graphs_of(before), _graphs_of(after))
    findings = keys.findings()
    notes: list[str] = []
    was, now = (getattr(side, "place", "run") for side in (before, after))
    words = (f"earlier {was}", f"later {now}") if was == now else (was, now)
    if isinstance(before, RecordingAnalysis):
        notes += _unkeyed(before)
    elif isinstance(after, RecordingAnalysis):
        notes += _unkeyed(after)
        findings += [found for found in after.findings if found.cause == Cause.UNCACHED]
    table = pd.DataFrame(keys.rows(), columns=comparison.COLUMNS)
    notes += keys.notes(words[0])
    return ComparisonAnalysis(
        (before, after), keys.headline(*words), findings, table, map(Note, notes)
    )


def _graphs_of(side: InductorCacheAnalysis | RecordingAnalysis) -> list[KeyedGraph]:
    return (
        side.graphs
        if isinstance(side, InductorCacheAnalysis)
        else list(graphs.graphs_in_trace(side.trace))
    )


def _unkeyed(run: RecordingAnalysis) -> Iterator[str]:
    compiles = run.trace.compiles
    unkeyed = [
        one.id
        for one in compiles
        if not any(lookup.cache == "fx" and lookup.key for lookup in one.lookups)
    ]
    if unkeyed:
        yield (
            f"The run shows no Inductor key for {prose.count(len(unkeyed), 'compile')} "
            f"({prose.listing(unkeyed, most=4)}). That takes a recording or a TORCH_TRACE file, of "
            "Inductor with its cache on."
        )
