"""Compare an Inductor cache folder with a run or another folder, key by key.

An entry shows only the effect of two modes: `grad_mode` is whether its graph needs gradients, and
`autocast` whether it casts to 16 bits. It does not list AOTAutograd's key, so a miss of that cache
alone is `unknown`.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from whymiss import prose
from whymiss.compiles import guards, names
from whymiss.compiles.causes import diagnosis, wording
from whymiss.compiles.inductor import graphs
from whymiss.compiles.inductor.entries import GraphEntry
from whymiss.compiles.inductor.graphs import BaselineIndex, KeyedGraph, short_key, split_line
from whymiss.compiles.model import Compile, Input, Lookup, Trace
from whymiss.findings import Cause, Finding, grouped, on_slowest_rank

COLUMNS = ["id", "function", "kind", "key", "status", "compared_with"]

_SAME_KEY = "same key"
_CLOCK_SLACK = 2
"""In seconds. Some file systems and archives round a file's time."""


class _KeyStatus(NamedTuple):
    """Says whether the earlier side has one later graph's key, and what it is compared with."""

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
        self._baselines = BaselineIndex(self._earlier, in_use={one.key for one in after})
        new = (one for one in after if not self._by_key[one.key] and one.kind != "backward")
        self._new_forwards = {
            index_key for one in new for index_key in _forward_backward_links(one)
        }
        self._statuses = [self._classify(graph) for graph in after]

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
            for one, status, to, _ in self._statuses
        ]

    def findings(self) -> list[Finding]:
        pairs = [key_status.compiles for key_status in self._statuses if key_status.compiles]
        charges = [
            charge for old, new in pairs for charge in diagnosis.between(Trace(old), Trace([new]))
        ]
        # The later folder's entries, or else those that the later run would use.
        used = [one.graph.entry for one in self._statuses if one.graph.entry] or [
            one.entry for one in self._earlier if one.entry and self._later_by_key[one.key]
        ]
        found = wording.findings(charges, Trace([new for _, new in pairs]))
        return [*found, *self._missed_only_aot(), *entry_problems(used)]

    def _missed_only_aot(self) -> Iterator[Finding]:
        compiles = {
            id(graph.run[0]): graph.run[0]
            for graph, status, _, _ in self._statuses
            if graph.run and status == _SAME_KEY
            if (graph.run[0].aot_cache, graph.run[0].fx_cache) == ("miss", "hit")
        }
        for function, own in grouped(compiles.values(), names.whole_function_name).items():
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
        total = len(self._statuses)
        if not total:
            return f"The {later} has no graph with a key, so there is nothing to compare."
        same = sum(bool(self._by_key[key_status.graph.key]) for key_status in self._statuses)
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
        compared = {key_status.baseline.key for key_status in self._statuses if key_status.baseline}
        rest = [one.id for one in self._earlier if one.key not in compared]
        if rest and self._statuses:
            graphs = prose.count(len(rest), "other graph")
            yield f"Only the {earlier} has {graphs}: {prose.listing(dict.fromkeys(rest), most=4)}."
        statuses = Counter(key_status.status for key_status in self._statuses)
        if unlisted := statuses["unknown"]:
            graphs = prose.count(unlisted, "graph")
            yield f"Nothing says what the key of {graphs} was made of, so its cause is unknown."
        diagnosed = [key_status for key_status in self._statuses if key_status.compiles]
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

    def _classify(self, graph: KeyedGraph) -> _KeyStatus:
        if same_key := self._by_key[graph.key]:
            return self._classify_same_key(graph, same_key)
        if graph.key in self._missed_keys and not _missed(graph):
            return _KeyStatus(graph, "made by this run")
        if not graph.lines:
            return _KeyStatus(graph, "unknown")
        if graph.kind == "backward" and not self._new_forwards.isdisjoint(
            _forward_backward_links(graph)
        ):
            return _KeyStatus(graph, "follows its forward")
        baseline = self._baselines.nearest(graph)
        status = "other key" if baseline else "new graph"
        return _KeyStatus(graph, status, baseline, to_compile_pair(baseline, graph))

    def _classify_same_key(self, graph: KeyedGraph, same_key: list[KeyedGraph]) -> _KeyStatus:
        whole = [one for one in same_key if not (one.entry and one.entry.is_damaged)]
        if not whole:
            return _KeyStatus(graph, "damaged", same_key[0])
        stored = whole[-1]
        if graph.run and graph.run[1].status == "guard_miss":
            # torch's own record has the condition, and the sizes that broke it.
            compiled, lookup = graph.run
            alone = replace(compiled, lookups=[lookup], failed_guards=[], breaks=[])
            return _KeyStatus(
                graph, "other sizes", stored, (to_compile_pair(stored, graph)[0], alone)
            )
        if _missed(graph):
            return _KeyStatus(graph, _SAME_KEY, stored, to_compile_pair(stored, graph))
        # An entry is added beside another only once that one's condition has failed.
        conditions = {one.entry.condition for one in whole if one.entry}
        kept = {one.entry.condition for one in self._later_by_key[graph.key] if one.entry}
        if graph.entry and graph.entry.condition not in conditions and conditions & kept:
            old, new = to_compile_pair(stored, graph)
            new.lookups = [replace(new.lookups[0], status="guard_miss")]
            return _KeyStatus(graph, "other sizes", stored, (old, new))
        return _KeyStatus(graph, _SAME_KEY, stored)


def _missed(graph: KeyedGraph) -> bool:
    return graph.run is not None and graph.run[1].result == "miss"


def _wrote(run: KeyedGraph, stored: KeyedGraph) -> bool:
    """Return whether this miss itself wrote the entry, which so could not have been found."""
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


def _forward_backward_links(graph: KeyedGraph) -> list[object]:
    """Return the identifiers that a forward graph shares with its backward."""
    return [id(graph.run[0])] if graph.run else [*graph.source] or [""]


def to_compile_pair(before: KeyedGraph | None, after: KeyedGraph) -> tuple[list[Compile], Compile]:
    """Turn two graphs into compiles, so that they are diagnosed as two runs would be.

    Both are made from their keys alone. A run knows more than an entry does, and what only one side
    has would read as a change.
    """
    function = after.function or (before and before.function) or f"graph {short_key(after.key)}"
    if before is None:
        return [], _compile(after, after, function)
    return [_compile(before, after, function)], _compile(after, before, function)


def _compile(graph: KeyedGraph, other: KeyedGraph, function: str) -> Compile:
    inputs, open_sizes = _inputs(graph, other)
    lines = (*map(_normalize_mode_line, graph.lines), *_modes(graph, other))
    comments = [
        f"# File: {line.file}:{line.line} in {line.function}, code: {line.code}\n"
        for line in graphs.lines_only_in(graph, other)
    ]
    return Compile(
        graph.id,
        function=function,
        rank=graph.run[0].rank if graph.run else None,
        phases=_phases(graph),
        inputs=inputs,
        lookups=[Lookup("fx", "miss", graph.key, lines, "full_miss")],
        used_inductor=True,
        guards="\n".join(open_sizes),
        graph="".join(comments) + graph.text,
        versions={"torch": graph.torch} if graph.torch else {},
    )


def _phases(graph: KeyedGraph) -> dict[str, float]:
    if graph.run:
        compiled, lookup = graph.run
        return compiled.phases if lookup.result == "miss" else {}
    return {"inductor": graph.entry.seconds} if graph.entry and graph.entry.seconds else {}


def _inputs(graph: KeyedGraph, other: KeyedGraph) -> tuple[list[Input], list[str]]:
    """Return the inputs, named as either side knows them, and guards for their dynamic sizes."""
    if len(graph.inputs) != len(other.inputs):
        return [], []  # Positions have shifted, so no input can be compared.
    run = graph if graph.named_inputs else other
    inputs, open_sizes = [], []
    for position, (own, others) in enumerate(zip(graph.inputs, other.inputs, strict=True)):
        if run.run and run.named_inputs:
            named = run.named_inputs[position]
            source = names.source_name(named.source, run.run[0])
            own = replace(own, source=source, is_weight=named.is_weight)
        if any(isinstance(size, str) for size in (*own.shape, *others.shape)):
            sizes = ", ".join("None" if isinstance(one, str) else str(one) for one in own.shape)
            open_sizes.append(f"check_tensor({own.source}, Tensor, DispatchKeySet size=[{sizes}]")
            own = replace(own, shape=_concrete_shape(own.shape, others.shape), stride=())
        inputs.append(own)
    return inputs, open_sizes


def _concrete_shape(
    shape: tuple[int | str, ...], other: tuple[int | str, ...]
) -> tuple[int | str, ...]:
    """Replace each dynamic size with the other side's size, which it would accept."""
    if len(shape) != len(other):
        other = shape
    return tuple(
        size if isinstance(size, int) else seen if isinstance(seen, int) and seen > 1 else "dynamic"
        for size, seen in zip(shape, other, strict=True)
    )


def _modes(graph: KeyedGraph, other: KeyedGraph) -> Iterator[str]:
    """Infer grad mode and autocast from the graph, as lines of AOTAutograd's key.

    Where a run's guards show that the effect came about in another way, the mode is left out.
    """
    known = [(one, guards.modes(one.run[0].guards)) for one in (graph, other) if one.run]
    if not any(
        one.kind == "inference" and modes.get("grad_mode") == "True" for one, modes in known
    ):
        tracked = graph.kind != "inference"
        yield f"[{tracked}] grad_enabled: {tracked}"
    cast_by_hand = any(one.half_cast and modes.get("autocast") == "off" for one, modes in known)
    edited = graphs.lines_only_in(graph, other) and graphs.lines_only_in(other, graph)
    same_dtypes = [one.dtype for one in graph.inputs] == [one.dtype for one in other.inputs]
    if same_dtypes and not cast_by_hand and not edited:
        autocast = graph.half_cast or "off"
        yield f"[{autocast}] autocast_state: {autocast}"


def _normalize_mode_line(line: str) -> str:
    """Rewrite a mode's value as guards spell it, to match a diff of two runs."""
    digest, name, text = split_line(line)
    if name == "default_dtype":
        return f"[{digest}] {name}: {text.removeprefix('torch.')}"
    if name == "deterministic_algorithms_settings":
        return f"[{digest}] {name}: {text.lstrip('(').partition(',')[0]}"
    return line


def entry_problems(entries: Iterable[GraphEntry]) -> Iterator[Finding]:
    """Yield findings for entries that are damaged or have lost their built kernels."""
    damaged, lost = [], []
    for entry in entries:
        damaged += [entry] if entry.is_damaged else []
        lost += [entry] if entry.kernels == "lost" else []
    if damaged:
        yield Finding(
            cause=Cause.LOAD_FAILURE,
            subject="damaged entries",
            summary=f"torch cannot load {_counted(damaged)}, and will compile again instead.",
            advice="Copy the folder again, once nothing is writing to it.",
            where=_ids(damaged),
        )
    if lost:
        yield Finding(
            cause=Cause.ABSENT,
            subject="built C++ kernels",
            summary=(
                f"The cache lacks the built kernels of {_counted(lost)}. A lookup will still "
                "hit, and then the C++ compiler will run again."
            ),
            advice=(
                "Copy the whole cache folder (TORCHINDUCTOR_CACHE_DIR), with its .so files, and "
                "not just fxgraph or its saved artifacts."
            ),
            where=_ids(lost),
            evidence={"keys": "\n".join(dict.fromkeys(entry.key for entry in lost[:100]))},
        )


def _counted(entries: list[GraphEntry]) -> str:
    return prose.count(len(entries), "entry", "entries")


def _ids(entries: list[GraphEntry]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(short_key(entry.key) for entry in entries))
