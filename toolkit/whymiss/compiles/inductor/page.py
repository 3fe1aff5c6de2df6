"""Lay out an Inductor cache's page: its entries, and the graph and key of any one."""

from functools import partial

from whymiss import prose
from whymiss.compiles.inductor.analysis import InductorCacheAnalysis, inputs_of
from whymiss.compiles.inductor.graphs import KeyedGraph
from whymiss.report import Choice, Code, Fold, Heading, Name, Remark, Sections, Table

_MOST_ROWS = 50
_MOST_EXPORTED = 10


def sections(cache: InductorCacheAnalysis) -> Sections:
    if not cache.graphs:
        return [Remark("Nothing has been stored in fxgraph.", "empty")]
    shown = list(zip(cache.data.entries[:_MOST_ROWS], cache.graphs, strict=False))
    rows = [
        (
            Name(graph.id),
            graph.function or "–",
            graph.kind if graph.lines else "unread",
            prose.shorten(inputs_of(graph), 80),
            prose.seconds(entry.seconds) if entry.seconds else "–",
            entry.kernels,
        )
        for entry, graph in shown
    ]
    header = ["entry", "function", "kind", "inputs", "took", "kernels"]
    options = [
        (f"{graph.id} {graph.function}", partial(_details, graph))
        for graph in cache.graphs
        if graph.lines
    ]
    return [
        Heading("Entries"),
        Table(header, rows, len(cache.graphs) - len(rows)),
        Choice("list", options, "Entry", exported=_MOST_EXPORTED),
    ]


def _details(graph: KeyedGraph) -> Sections:
    source = "\n".join(f"{one.code}  # {one.file}:{one.line}" for one in graph.source)
    condition = graph.entry.condition if graph.entry else ""
    return [
        Code(source, "python") if source else None,
        Fold("Graph", [Code(graph.text.strip(), "python")]),
        Fold("The sizes that it holds for", [Code(condition, "python")]) if condition else None,
        Fold("Key", [Code(prose.printable("\n".join(graph.lines)))]),
    ]
