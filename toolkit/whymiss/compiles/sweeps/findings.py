"""Derive findings from a sweep's measurements, and from the differences between two sweeps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from whymiss import sensitive
from whymiss.changes import differing
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.model import Trace
from whymiss.compiles.sweeps.bars import Bar, name_of
from whymiss.compiles.sweeps.measurements import Gap, Measurement, Measurements
from whymiss.findings import Cause, Finding, grouped, merged
from whymiss.sensitive import Sensitive, fill

_GAPS = {
    "bad input": (Cause.UNKNOWN, "The model does not run on these inputs, even uncompiled", ""),
    "compile failed": (Cause.COMPILE_ERROR, "torch.compile failed", ""),
    "unsupported": (
        Cause.UNCACHED,
        "torch cannot save this model in that form",
        "An AOT artifact needs one graph with no breaks, and any saved form needs caching on.",
    ),
    "load failed": (Cause.LOAD_FAILURE, "What was saved could not be loaded", ""),
    "crashed": (Cause.UNKNOWN, "There is no measurement", ""),
}
# A cold start always has these, since the sweep empties the cache.
_EXPECTED = (Cause.FIRST_COMPILE, Cause.ABSENT)
_SIZE_ONE = (
    "{} had size 1 in a dimension that was marked dynamic. A dynamic graph covers sizes from 2, so "
    "size 1 got a graph of its own, and the next size another."
)
_SIZE_ONE_ADVICE = "Expect two graphs, or pad a size of 1 to 2."
_SETTINGS = ("dynamic", "backward")
_MACHINE_CAUSES = {"device": Cause.DEVICE, "threads": Cause.GLOBAL_STATE}


def findings_for(bars: Sequence[Bar], later: Sequence[Bar], dynamic: bool) -> list[Finding]:
    """Explain the bars. `later` are the memory bars, whose traces show any further compiles."""
    recompiled = [bar for bar in later if bar.measured and _compiled(bar.measured)]
    cold = [bar for bar in bars if bar.state == "cold" and bar.seconds is not None]
    places = {bar.shape: place for place, bar in enumerate(bars)}
    in_turn = sorted([*cold, *recompiled], key=lambda bar: places[bar.shape])
    processes = grouped(in_turn, lambda bar: (bar.variant, None if dynamic else bar.shape))
    found = [one for own in processes.values() for one in _process_findings(own)]
    found += [
        replace(one, where=(_place(bar),))
        for bar in bars
        if bar.measured
        for one in _measurement_findings(bar.measured)
    ]
    return merged(found)


def _compiled(item: Measurement) -> bool:
    return bool(item.trace and item.trace.compiles)


def setup_differences(before: Measurements, after: Measurements) -> list[Finding]:
    """Explain why two sweeps could not share a cache, by set-up or else by compiles."""
    old, new = (
        {name: str(getattr(data, name)) for name in _SETTINGS} | data.machine
        for data in (before, after)
    )
    found = [
        Finding(
            cause=Cause.SETTING if name in _SETTINGS else _MACHINE_CAUSES.get(name, Cause.VERSION),
            subject=name,
            summary=fill("{} changed from {} to {}.", name, *map(_setting, (was, now))),
            before=was,
            after=now,
        )
        for name, was, now in differing(old, new, in_both=True)
    ]
    if found:
        return found
    earlier = {item.cell: item.trace for item in before.items if item.observed == "cold"}
    for item in after.items:
        if item.observed == "cold" and item.trace and (trace := earlier.get(item.cell)):
            compared = RecordingAnalysis(trace).diff(RecordingAnalysis(item.trace))
            return [found for found in compared.findings if found.cause not in _EXPECTED]
    return []


def _setting(value: str) -> str:
    return sensitive.value(value, numbers_are_public=True)


def _measurement_findings(item: Measurement) -> Iterator[Finding]:
    if item.gap:
        yield from _gap_findings(item.gap, name_of(item.cell))
    if item.observed == "portable" and item.built_kernels:
        yield Finding(
            cause=Cause.ABSENT,
            subject="built C++ kernels",
            summary="The portable artifacts hit, but hold only the kernels' source, so the "
            "C++ compiler ran again.",
            advice="On the CPU, copy the whole cache folder (TORCHINDUCTOR_CACHE_DIR) instead.",
            cost=item.phases.get("cpp", 0),
        )
    if item.trace is None or item.state == "aot":
        return
    if item.state == "cold":
        yield from _unexpected(item.trace) if item.gap else ()
    elif item.observed in ("cold", "partial"):
        yield from _unexpected_miss_findings(item, RecordingAnalysis(item.trace))


def _gap_findings(gap: Gap, state: str) -> Iterator[Finding]:
    """Explain a gap. One with no reason follows from another or from Cancel, so is skipped."""
    if gap.reason and gap.kind in _GAPS:
        cause, summary, advice = _GAPS[gap.kind]
        yield Finding(
            cause=cause,
            subject=f"{state}: {gap.kind}" if cause != Cause.UNKNOWN else gap.kind,
            summary=summary + Sensitive(f": {gap.reason}.", "."),
            advice="SIGKILL usually means too little memory."
            if "SIGKILL" in gap.reason
            else advice,
        )


def _unexpected_miss_findings(item: Measurement, recording: RecordingAnalysis) -> list[Finding]:
    """Explain why a state that should have been warm compiled again."""
    if not any(one.used_inductor or one.lookups for one in recording.trace.compiles):
        return [
            Finding(
                cause=Cause.UNCACHED,
                subject="backend",
                summary="This backend keeps nothing on disk, so every process compiles again.",
                advice="Only Inductor's results outlive a process.",
                cost=item.seconds or 0,
            )
        ]
    named = [found for found in recording.findings if found.cause != Cause.FIRST_COMPILE]
    return [found for found in named if found.cause != Cause.GRAPH_BREAK] or [
        Finding(
            cause=Cause.UNKNOWN,
            subject=item.state,
            summary=f"The {item.state} state compiled again, so the key differs between processes.",
            advice="To see how, diff the sweep's two recordings: this state's, and the cold one.",
            cost=item.seconds or 0,
        )
    ]


def _process_findings(bars: Sequence[Bar]) -> Iterator[Finding]:
    """Diagnose one process's calls together, as a recompile's cause is in an earlier one."""
    traces = [(bar, bar.measured.trace) for bar in bars if bar.measured and bar.measured.trace]
    places = {one.id: _place(bar) for bar, trace in traces for one in trace.compiles}
    whole = Trace(
        [compiled for _, trace in traces for compiled in trace.compiles],
        [call for _, trace in traces for call in trace.calls],
        live=True,
        cuda_graphs=[event for _, trace in traces for event in trace.cuda_graphs],
    )
    # No record shows that the dimension was marked, since Dynamo ignores a mark on a size of 1.
    left_size_one = {
        one.id
        for bar, trace in traces
        for one in trace.compiles
        if bar.state == "cold"
        and bar is not bars[0]
        and "expected 1, actual" in "".join(one.failed_guards)
    }
    for found in _unexpected(whole):
        where = [places[place] for place in found.where if place in places]
        if found.cause == Cause.SHAPE and not left_size_one.isdisjoint(found.where):
            found = replace(found, summary=fill(_SIZE_ONE, found.subject), advice=_SIZE_ONE_ADVICE)
        yield replace(found, where=tuple(dict.fromkeys(where or map(_place, bars))))


def _unexpected(trace: Trace) -> list[Finding]:
    return [found for found in RecordingAnalysis(trace).findings if found.cause not in _EXPECTED]


def _place(bar: Bar) -> str:
    return f"{bar.shape} {bar.name}"
