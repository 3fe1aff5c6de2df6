"""Charging each compile of a run to its cause, and consequences to what started them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import reduce
from itertools import pairwise, starmap, takewhile
from operator import or_
from typing import NamedTuple

from whymiss.changes import Change
from whymiss.compiles import callees, names
from whymiss.compiles.causes import calls, disk_misses, settings
from whymiss.compiles.causes.baselines import DiskHistory
from whymiss.compiles.causes.charges import Charge
from whymiss.compiles.causes.differences import TENSOR_CAUSES
from whymiss.compiles.causes.recompiles import nearest
from whymiss.compiles.causes.recompiles.nearest import Recompile
from whymiss.compiles.causes.recompiles.root_causes import EXPECTED_ASPECTS
from whymiss.compiles.model import AHEAD_OF_TIME, Compile, GraphBreak, Trace
from whymiss.findings import Cause, grouped

_Identity = tuple[Cause, str]
# These explain a slow run, even if they were so in the earlier one too.
_ALWAYS_NEWS = (Cause.UNCACHED, Cause.LOAD_FAILURE, Cause.ABSENT)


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

    def commonest_change(self, frame: str) -> Change | None:
        """What most often made a frame compile again."""
        found = [
            one for compiled, one in self.in_memory.values() if one and compiled.frame == frame
        ]
        alike = grouped(found, lambda one: (one.cause, names.across_layers(one.subject)))
        return max(alike.values(), key=len)[0] if found else None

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
        if charge.change.cause not in _ALWAYS_NEWS:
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
        charges = [_with_calls_past_the_limit(charge, trace) for charge in charges]
        charges = _with_consequences_merged(charges, compiled, process)
        process.remember(compiled, next((one.change for one in charges if one.is_change), None))
        on_disk.add(compiled)
        yield from charges
    yield from (one for one in calls.charges(trace) if _identity(one) not in (known or ()))


def _own_charges(compiled: Compile, process: _ProcessHistory) -> Iterator[Charge]:
    """What a compile's own records settle, with no other run to compare with."""
    function = names.of_whole_function(compiled)
    recompile = (
        nearest.nearest_recompile(compiled, process.in_memory) if compiled.failed_guards else None
    )
    if compiled.limit:
        yield _limit_charge(compiled, recompile, process)
        return
    if recompile:
        for change in recompile.changes:
            yield Charge(change, compiled, compiled.seconds, recompile.baseline, recompile)
    uncached = settings.uncached(compiled)
    if uncached and uncached.cause == Cause.LOAD_FAILURE:
        yield Charge(uncached, compiled, compiled.seconds)
        return
    if compiled.error and not compiled.abandoned:
        yield Charge(Change(Cause.COMPILE_ERROR, function), compiled, compiled.seconds)
    if compiled.rebuilt_kernels:
        key = compiled.lookups[0].key
        kernels = Change(Cause.ABSENT, key, aspect="kernels")
        yield Charge(kernels, compiled, compiled.phases.get("cpp", 0))
    for found in compiled.breaks:
        # A break costs the piece that follows it, which is charged when that piece compiles.
        yield _break_charge(found, compiled, compiled.seconds if compiled.abandoned else 0)
    if uncached:
        avoidable = compiled.seconds - compiled.phases.get("dynamo", 0)
        if uncached.aspect == "aot_bypass":
            avoidable = compiled.phases.get("aot_autograd", 0)
        yield Charge(uncached, compiled, avoidable)


def _limit_charge(
    compiled: Compile, recompile: Recompile | None, process: _ProcessHistory
) -> Charge:
    """This attempt has no guards of its own, so the frame's earlier compiles say more."""
    earlier = [one for one, _ in process.in_memory.values() if one.frame == compiled.frame]
    function = names.of_whole_function(earlier[-1] if earlier else compiled)
    limit = Change(Cause.RECOMPILE_LIMIT, function, after=compiled.limit)
    commonest = process.commonest_change(compiled.frame)
    if recompile and commonest:
        recompile = recompile._replace(changes=[commonest])
    elif len(earlier) > 1 and all(starmap(callees.differ, pairwise(earlier))):
        called = compiled.context.get("called", function)
        limit = replace(limit, subject=called, aspect="shared_frame")
    return Charge(limit, compiled, compiled.seconds, recompile=recompile)


def _with_calls_past_the_limit(charge: Charge, trace: Trace) -> Charge:
    if not charge.compiled.limit:
        return charge
    eager = calls.past_the_limit(charge.compiled, trace)
    return replace(charge, calls=eager, seconds=charge.seconds + sum(one.seconds for one in eager))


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
    aspect = _owner_of(found) or ("abandoned" if compiled.abandoned else "")
    change = Change(Cause.GRAPH_BREAK, place, aspect=aspect)
    return Charge(change, compiled, seconds, graph_break=found)


def _owner_of(found: GraphBreak) -> str:
    """`optimizer` or `ddp`, for the breaks that those make on purpose around the real work."""
    functions = [function for function, _ in found.stack]
    file = found.file.replace("\\", "/")
    if file.endswith("torch/optim/optimizer.py") or "module: torch.optim." in found.message:
        return "optimizer"
    around_the_model = takewhile(lambda name: name != "forward", reversed(functions))
    in_ddp = file.endswith("nn/parallel/distributed.py") or "_run_ddp_forward" in around_the_model
    return "ddp" if in_ddp and names.library_of(file) else ""


def _with_consequences_merged(
    charges: list[Charge], compiled: Compile, process: _ProcessHistory
) -> list[Charge]:
    """The charges, with a change to a piece's inputs put down to what made those inputs."""
    first, origin = next((one for one in charges if one.is_change), None), process.origin(compiled)
    if first is None or origin is None:
        return charges
    change, upstream = first.change, process.upstream_change(compiled)
    others = [charge for charge in charges if not charge.is_change]
    is_handed_on = change.subject.startswith(names.RESULT_OF)
    if upstream:
        reshapes = upstream.cause in (*TENSOR_CAUSES, Cause.GLOBAL_STATE, Cause.GRAPH)
        is_read_out = upstream.cause == Cause.GRAPH_BREAK and change.cause == Cause.VALUE
        is_alike = change.cause in TENSOR_CAUSES and reshapes
        if is_handed_on or is_alike or is_read_out or upstream.aspect in EXPECTED_ASPECTS:
            return [replace(first, change=upstream, is_consequence=True), *others]
    elif is_handed_on and (change.cause == Cause.VALUE or _depends_on_data(origin.graph_break)):
        # Only the break turned it into a Python value, or a size, that a guard could pin.
        split = _break_charge(origin.graph_break, compiled, 0).change
        follower = replace(first, change=split, graph_break=origin.graph_break, is_consequence=True)
        return [follower, *others]
    return charges


def _depends_on_data(found: GraphBreak) -> bool:
    return "dynamic shape" in found.reason.lower()


def _identity(charge: Charge) -> _Identity:
    if found := charge.graph_break:  # Its line moves with any edit above it.
        return Cause.GRAPH_BREAK, f"{found.function}: {found.reason}"
    return charge.change.cause, names.across_layers(charge.change.subject)
