"""The result of loading an Inductor cache folder."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from whymiss import files, prose, saved
from whymiss.compiles.inductor import comparing, entry_findings, keyed
from whymiss.compiles.inductor.contents import InductorContents
from whymiss.compiles.inductor.keyed import KeyedGraph
from whymiss.compiles.recording import Recording
from whymiss.findings import Cause, Finding, Note, damage_notes
from whymiss.results import Comparison, Result

if TYPE_CHECKING:
    from pandas import DataFrame

_MOST_PRINTED = 30


class InductorCache(Result):
    """The graphs that a torch.compile cache folder holds."""

    _noun = "folder of Inductor graphs"
    _also_diffs_with = (Recording._noun,)

    def __init__(self, contents: InductorContents) -> None:
        self._contents = contents

    @property
    def entries(self) -> "DataFrame":
        """A row an entry, oldest first."""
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
            for entry, graph in zip(self._contents.entries, self._graphs, strict=True)
        ]
        columns = "key function file kind shapes dtypes condition torch seconds bytes kernels"
        return pd.DataFrame(rows, columns=columns.split()).astype({"seconds": float})

    @cached_property
    def _graphs(self) -> list[KeyedGraph]:
        return keyed.of_folder(self._contents)

    def _headline(self) -> str:
        entries = self._contents.entries
        if not entries:
            return "This Inductor cache holds no graph."
        releases = prose.listing(dict.fromkeys(entry.torch for entry in entries if entry.torch))
        seconds = sum(entry.seconds or 0 for entry in entries)
        return (
            f"This Inductor cache holds {prose.count(len(entries), 'entry', 'entries')}"
            + (f" from torch {releases}" if releases else "")
            + (f", which took {prose.seconds(seconds)} to compile" if seconds else "")
            + ". To see why a run misses it, give diff the folder and the run."
        )

    @property
    def _findings(self) -> list[Finding]:
        return list(entry_findings.of_entries(self._contents.entries))

    def _notes(self) -> list[Note]:
        notes = list(self._contents.notes)
        read = (entry for entry in self._contents.entries if entry.lines)
        if unknown := sum(entry.kernels == "unknown" for entry in read):
            notes.append(
                f"Whether {prose.count(unknown, 'entry', 'entries')} still have built kernels is "
                "unknown. Only C++ kernels are checked, and only in a whole cache folder."
            )
        return [*damage_notes(self._contents.damage), *map(Note, notes)]

    def _printed(self) -> str:
        if not self._graphs:
            return ""
        lines = [f"{'Entry':10}{'Function':22}{'Kind':11}{'Kernels':9}Inputs"]
        for entry, graph in zip(self._contents.entries[:_MOST_PRINTED], self._graphs, strict=False):
            name, kind = prose.shorten(graph.function, 20), graph.kind if graph.lines else "unread"
            inputs = prose.shorten(inputs_of(graph), 48)
            lines.append(f"{graph.id:10}{name:22}{kind:11}{entry.kernels:9}{inputs}".rstrip())
        if more := len(self._graphs[_MOST_PRINTED:]):
            lines.append(f"and {more:,} more")
        return "\n".join(lines)

    def _tables(self) -> Mapping[str, "DataFrame"]:
        return {"entries": self.entries}

    def _evidence(self) -> saved.Evidence:
        return saved.Evidence("inductor_cache", self._contents)

    def _diff(self, after: "InductorCache | Recording") -> Comparison:
        return _compared(self, after)

    def _diff_from(self, before: Recording) -> Comparison:
        return _compared(before, self)


def reopen(data: Any, source: files.Source) -> InductorCache:
    return InductorCache(saved.convert(data, InductorContents, source))


def inputs_of(graph: KeyedGraph) -> str:
    return " ".join(f"{one.dtype}[{', '.join(map(str, one.shape))}]" for one in graph.inputs)


def _compared(before: InductorCache | Recording, after: InductorCache | Recording) -> Comparison:
    import pandas as pd

    keys = comparing.KeyComparison(_graphs_of(before), _graphs_of(after))
    findings = keys.findings()
    notes: list[str] = []
    words = ("earlier folder", "later folder")
    if isinstance(before, Recording):
        words = ("run", "folder")
        notes += _unkeyed(before)
    elif isinstance(after, Recording):
        words = ("folder", "run")
        notes += _unkeyed(after)
        findings += [found for found in after._findings if found.cause == Cause.UNCACHED]
    table = pd.DataFrame(keys.rows(), columns=comparing.COLUMNS)
    notes += keys.notes(words[0])
    return Comparison((before, after), keys.headline(*words), findings, table, map(Note, notes))


def _graphs_of(side: InductorCache | Recording) -> list[KeyedGraph]:
    return side._graphs if isinstance(side, InductorCache) else list(keyed.of_run(side._trace))


def _unkeyed(run: Recording) -> Iterator[str]:
    compiles = run._trace.compiles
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
