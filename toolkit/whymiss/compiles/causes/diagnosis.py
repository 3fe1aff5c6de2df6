"""Charging each compile of a run to its cause, and consequences to what started them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import NamedTuple

from whymiss.changes import Change
from whymiss.compiles import names
from whymiss.compiles.causes import disk_misses, recompiles, settings
from whymiss.compiles.causes.baselines import DiskHistory
from whymiss.compiles.causes.differences import TENSOR_CAUSES
from whymiss.compiles.causes.key_components import Component
from whymiss.compiles.causes.recompiles import Recompile
from whymiss.compiles.model import AHEAD_OF_TIME, Compile, GraphBreak, Trace
from whymiss.findings import Cause

_Identity = tuple[Cause, str]


@dataclass(frozen=True)
class Charge:
    """Time that one compile spent because of one change."""

    change: Change
    compiled: Compile
    seconds: float
    baseline: Compile | None = None
    recompile: Recompile | None = None
    components: Sequence[Component] = ()
    graph_break: GraphBreak | None = None
    is_consequence: bool = False
    """Whether this compile only follows another's, as the code after a graph break does."""

    @property
    def is_change(self) -> bool:
        """Whether something differed from an earlier compile, and this one was made for it."""
        return not self.compiled.limit and bool(self.recompile or self.baseline)


class _Origin(NamedTuple):
    """Why a frame exists: a graph break, and the frame of the whole function that it split."""

    graph_break: GraphBreak
    root_frame: str


class _ProcessHistory:
    """What one process has compiled so far."""

    def __init__(self, known: Counter[_Identity]) -> None:
        self._known = known.copy()
        self.in_memory: dict[str, tuple[Compile, Change | None]] = {}
        self._resume_points: dict[tuple[str, int], _Origin] = {}
        self._split_callees: dict[str, _Origin] = {}
        self._last_root_frame = ""
        self._last_change: Change | None = None

    def without_known(self, charges: Iterable[Charge]) -> list[Charge]:
        """The charges that are new since the earlier run. Each recompile there excuses one here."""
        new = []
        for charge in charges:
            identity = _identity(charge)
            if identity in self._known and charge.recompile:
                self._known[identity] -= 1
            if identity not in self._known or self._known[identity] < 0:
                new.append(charge)
        return new

    def origin(self, compiled: Compile) -> _Origin | None:
        if split := names.resumed(compiled):
            return self._resume_points.get(split)
        return self._split_callees.get(compiled.function)

    def upstream_change(self, compiled: Compile) -> Change | None:
        """For a piece of a split function, what made the piece before it compile just now."""
        origin = self.origin(compiled)
        return self._last_change if origin and origin.root_frame == self._last_root_frame else None

    def remember(self, compiled: Compile, change: Change | None) -> None:
        origin = self.origin(compiled)
        self._last_root_frame = origin.root_frame if origin else compiled.frame
        self._last_change = change
        self.in_memory[compiled.id] = (compiled, change)
        own_name = split[0] if (split := names.resumed(compiled)) else compiled.function
        for found in compiled.breaks:
            origin = _Origin(found, self._last_root_frame)
            self._resume_points |= dict.fromkeys([(own_name, found.line), *found.stack], origin)
            functions = [function for function, _ in found.stack]
            if own_name in functions:
                # Dynamo stops inlining the functions that lead to a break, and compiles each.
                callees = set(functions[functions.index(own_name) :]) - {own_name}
                self._split_callees |= dict.fromkeys(callees, origin)


def within(trace: Trace) -> list[Charge]:
    return list(_charges(trace, earlier_run=[], known=None))


def between(before: Trace, after: Trace) -> list[Charge]:
    """Why `after` missed what `before` had cached, and what trouble is new in it."""
    by_process: defaultdict[object, Counter[_Identity]] = defaultdict(Counter)
    for charge in within(before):
        # A cache that is off explains a slow run, even if it was off before too.
        if charge.change.cause != Cause.UNCACHED:
            by_process[charge.compiled.rank, charge.compiled.process][_identity(charge)] += 1
    known: Counter[_Identity] = reduce(or_, by_process.values(), Counter())
    return list(_charges(after, before.compiles, known))


def _charges(
    trace: Trace, earlier_run: list[Compile], known: Counter[_Identity] | None
) -> Iterator[Charge]:
    """Each compile's charges. `known` counts the earlier run's, and is None if there is none."""
    processes: defaultdict[object, _ProcessHistory] = defaultdict(
        lambda: _ProcessHistory(known or Counter())
    )
    on_disk = DiskHistory(earlier_run, trace.compiles)
    for compiled in sorted(trace.compiles, key=lambda compiled: compiled.start):
        process = processes[compiled.rank, compiled.process]
        charges = process.without_known(_own_charges(compiled, process))
        if not any(charge.recompile for charge in charges):
            candidates = on_disk.candidates(compiled)
            charges += _disk_charges(compiled, candidates, process.origin(compiled), known)
        charges = _with_consequences_merged(charges, process.upstream_change(compiled))
        process.remember(compiled, next((one.change for one in charges if one.is_change), None))
        on_disk.add(compiled)
        yield from charges


def _own_charges(compiled: Compile, process: _ProcessHistory) -> Iterator[Charge]:
    """What a compile's own records settle, with no other run to compare with."""
    function = names.of_whole_function(compiled)
    recompile = (
        recompiles.nearest_recompile(compiled, process.in_memory)
        if compiled.failed_guards
        else None
    )
    if compiled.limit:
        limit = Change(Cause.RECOMPILE_LIMIT, function, after=compiled.limit)
        yield Charge(limit, compiled, compiled.seconds, recompile=recompile)
        return
    if recompile:
        yield Charge(recompile.change, compiled, compiled.seconds, recompile.baseline, recompile)
    if compiled.error and not compiled.abandoned:
        yield Charge(Change(Cause.COMPILE_ERROR, function), compiled, compiled.seconds)
    for found in compiled.breaks:
        # A break costs the piece that follows it, which is charged when that piece compiles.
        yield _break_charge(found, compiled, compiled.seconds if compiled.abandoned else 0)
    if change := settings.uncached(compiled):
        avoidable = compiled.seconds - compiled.phases.get("dynamo", 0)
        if change.aspect == "aot_bypass":
            avoidable = compiled.phases.get("aot_autograd", 0)
        yield Charge(change, compiled, avoidable)


def _disk_charges(
    compiled: Compile,
    candidates: list[Compile],
    origin: _Origin | None,
    known: Counter[_Identity] | None,
) -> list[Charge]:
    if compiled.error or compiled.limit or compiled.id == AHEAD_OF_TIME:
        return []
    missed = disk_misses.missed(compiled)
    if missed and (miss := disk_misses.nearest_miss(compiled, candidates)):
        return [
            Charge(change, compiled, compiled.seconds, miss.baseline, components=miss.components)
            for change in miss.changes
        ]
    if origin:
        piece = _break_charge(origin.graph_break, compiled, compiled.seconds)
        if _identity(piece) not in (known or ()):
            return [replace(piece, is_consequence=True)]
    # Some backends keep nothing on disk. That is no miss in a second run, only a cost in each.
    keeps_nothing = not (compiled.lookups or compiled.used_inductor or compiled.unfinished)
    if missed or (keeps_nothing and compiled.graph and known is None):
        change = Change(Cause.FIRST_COMPILE, names.of_whole_function(compiled))
        return [Charge(change, compiled, compiled.seconds)]
    return []


def _break_charge(found: GraphBreak, compiled: Compile, seconds: float) -> Charge:
    place = names.place(found.file, found.line, found.function)
    change = Change(Cause.GRAPH_BREAK, place, aspect="abandoned" if compiled.abandoned else "")
    return Charge(change, compiled, seconds, graph_break=found)


def _with_consequences_merged(charges: list[Charge], upstream: Change | None) -> list[Charge]:
    """The charges, with a change to a piece's inputs put down to the piece that made them."""
    first = next((charge for charge in charges if charge.is_change), None)
    if first is None or upstream is None:
        return charges
    reshapes = upstream.cause in (*TENSOR_CAUSES, Cause.GLOBAL_STATE, Cause.GRAPH)
    is_handed_on = first.change.subject.startswith(names.RESULT_OF)
    if not (is_handed_on or (reshapes and first.change.cause in TENSOR_CAUSES)):
        return charges
    follower = replace(first, change=upstream, is_consequence=True)
    return [follower, *(charge for charge in charges if not charge.is_change)]


def _identity(charge: Charge) -> _Identity:
    if found := charge.graph_break:  # Its line moves with any edit above it.
        return Cause.GRAPH_BREAK, f"{found.function}: {found.reason}"
    return charge.change.cause, charge.change.subject
