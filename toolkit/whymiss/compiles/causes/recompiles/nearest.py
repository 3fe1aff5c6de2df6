"""Why a frame compiled again: which earlier compile to compare with, and what changed since."""

from collections.abc import Mapping
from typing import NamedTuple

from whymiss.changes import Change
from whymiss.compiles import callees, graphs, guards
from whymiss.compiles.causes import differences
from whymiss.compiles.causes.recompiles import failed_guards, root_causes
from whymiss.compiles.causes.recompiles.root_causes import EXPECTED_ASPECTS, is_part_of
from whymiss.compiles.guards import GuardFailure
from whymiss.compiles.model import Compile
from whymiss.findings import Cause

# Past torch's default limit, comparing every pair of compiles would take quadratic time.
_LATEST, _EARLIEST = 12, 4


class Recompile(NamedTuple):
    changes: list[Change]
    """The root causes, any one of which would have forced it."""
    failure: GuardFailure
    baseline: Compile | None
    guarded: Change
    """What the failed guard shows."""
    besides: list[Change]
    """What else differs from the baseline. Its guards stopped at the first."""


def nearest_recompile(
    compiled: Compile, earlier: Mapping[str, tuple[Compile, Change | None]]
) -> Recompile | None:
    """The changes from the nearest compile whose guards failed.

    `earlier` has, by id, each compile in memory and the change that caused it. The result is None
    if they are all of other models or functions, which only share a wrapper's frame.
    """
    reasons = compiled.failed_guards  # From the most recently used.
    if len(reasons) > _LATEST + _EARLIEST:
        reasons = reasons[:_LATEST] + reasons[-_EARLIEST:]
    candidates = [
        (reason, baseline, its_cause)
        for reason in reasons
        for baseline, its_cause in [earlier.get(guards.compile_named(reason), (None, None))]
        if not (baseline and _is_of_another_callee(baseline, compiled))
    ]
    candidates.sort(key=lambda each: -each[1].start if each[1] else 0)  # The latest wins a tie.
    readings: dict[tuple[bool, int, bool, int], Recompile] = {}
    for reason, baseline, its_cause in candidates:
        reading = _compare(guards.failure(reason), baseline, compiled)
        first = reading.changes[0]
        # Failing on the very thing that set a compile apart only says that we went back.
        undoes_it = its_cause is not None and is_part_of(its_cause, first)
        # A switch is expected once. After that, there is a nearer compile on this side of it.
        is_switch = first.aspect in EXPECTED_ASPECTS
        nearness = is_switch, len(reading.changes), undoes_it, len(reading.besides)
        readings.setdefault(nearness, reading)
        if nearness == (False, 1, False, 0):
            break
    return readings[min(readings)] if readings else None


def _is_of_another_callee(before: Compile, after: Compile) -> bool:
    # A function that is made anew for each call is the same one, and its recompiles are a fault.
    is_remade = before.inputs == after.inputs and not graphs.differ(before, after)
    return callees.differ(before, after) and not (is_remade and after.graph)


def _compare(failure: GuardFailure, baseline: Compile | None, after: Compile) -> Recompile:
    before = baseline or Compile("")
    found = _differences(before, after)
    guarded = failed_guards.read(failure, before, after, found)
    besides = [one for one in found if not _is_shown_by(one, guarded)]
    changes = root_causes.among([guarded, *besides], before, after)
    return Recompile(changes, failure, baseline, guarded, besides)


def _differences(before: Compile, after: Compile) -> list[Change]:
    pinned = differences.pinned_values(before)
    opened = differences.of_open_values(before, after)
    return [
        *differences.of_modes(before, after),
        *differences.of_inputs(before, after, in_memory=True),
        *differences.of_values(before, after),
        *(change for change in opened if (change.subject, "value") in pinned),
    ]


def _is_shown_by(other: Change, guarded: Change) -> bool:
    """Whether a difference only repeats what the failed guard shows, as a new type's dtype does."""
    is_retyped = guarded.aspect == "type" and other.subject == guarded.subject
    is_view = guarded.aspect == "overlap" and other.cause == Cause.STRIDE
    return is_part_of(other, guarded) or is_retyped or is_view
