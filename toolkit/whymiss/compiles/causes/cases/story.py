"""What a case is given, what it returns, and how it is listed."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from whymiss import prose
from whymiss.changes import Change
from whymiss.compiles import guards, names
from whymiss.compiles.causes import clauses
from whymiss.compiles.causes.charges import Charge
from whymiss.compiles.causes.recompiles.root_causes import is_part_of
from whymiss.compiles.fixes import CompileFix
from whymiss.compiles.model import Call, Compile, Pin, Trace
from whymiss.findings import Cause
from whymiss.quotes import Quote, say


@dataclass(frozen=True)
class Story:
    """The charges for one kind of change in one name. The first stands for them all."""

    charges: Sequence[Charge]
    followers: Sequence[Charge]
    """The compiles that only followed from them."""
    trace: Trace

    @property
    def first(self) -> Charge:
        return self.charges[0]

    @property
    def change(self) -> Change:
        return self.first.change

    @property
    def subject(self) -> str:
        return clauses.subject(self.change)

    @property
    def clause(self) -> str:
        return clauses.what_changed([charge.change for charge in self.charges])

    @property
    def function(self) -> str:
        functions = dict.fromkeys(names.of_whole_function(one.compiled) for one in self.charges)
        return prose.listing(functions, most=3) or "a function"

    @property
    def times(self) -> int:
        """How many compiles there were, on the rank that had most."""
        return max(Counter(charge.compiled.rank for charge in self.charges).values())

    @property
    def calls(self) -> list[Call]:
        return [call for charge in self.charges for call in charge.calls]

    @property
    def sides(self) -> list[Compile]:
        """The compiles, and those that they were compared with."""
        both = (side for one in self.charges[:20] for side in (one.compiled, one.baseline))
        return [side for side in both if side]

    @cached_property
    def failure(self) -> guards.GuardFailure | None:
        """The guard on what changed. torch logs only the first to fail, which may be another."""
        recompile = self.first.recompile
        if recompile and is_part_of(recompile.guarded, self.change):
            return recompile.failure
        return self._own_guard if recompile else None

    def also_changed(self, is_unrelated: Callable[[Change], bool]) -> str:
        """A sentence on what else changed in an expected compile, or nothing."""
        recompile = self.first.recompile
        found = (recompile.guarded, *recompile.besides) if recompile else ()
        others = [clauses.what_changed([one]) for one in found if is_unrelated(one)]
        return say(" In the same compile, {}.", prose.listing(others, most=3)) if others else ""

    @property
    def torch_hint(self) -> str:
        """A sentence to add to the advice, or nothing."""
        hint = self.failure.hint if self.failure else ""
        return Quote(f" torch suggests: {hint.rstrip('.')}.", "") if hint else ""

    @cached_property
    def source_line(self) -> str:
        """The line that first used the value, with its place."""
        if self.failure and self.failure.source_line:
            return self.failure.source_line
        return self._own_guard.source_line if self._own_guard else ""

    @cached_property
    def _own_guard(self) -> guards.GuardFailure | None:
        side = self.first.baseline or self.first.compiled
        for source, guard in guards.by_source(side.guards):
            is_plain = "___check_type_id" not in guard.guard or self.change.aspect == "type"
            if is_plain and names.of_source(source, side) == self.change.subject:
                return guard
        return None

    @cached_property
    def pin(self) -> Pin | None:
        """The line that needed the exact value, or size, of what changed."""
        for charge in self.charges[:20]:
            for side in filter(None, (charge.compiled, charge.baseline)):
                for pin in side.pins:
                    if _pins(names.of_source(pin.source, side), charge):
                        return pin
        return None


@dataclass(frozen=True)
class Account:
    """What to tell the user about one story."""

    advice: str
    clause: str = ""
    """What changed, if the story's own clause will not do. What came of it is added."""
    summary: str = ""
    """The whole summary, in place of a clause."""
    remark: str = ""
    """A sentence to follow the summary."""
    fixes: tuple[CompileFix, ...] = ()
    """What is worth trying. Only a trial says whether it helps."""
    is_expected: bool = False


Case = Callable[[Story], Account | None]


class Cases:
    """Cases in the order that they are tried. One returns None if it does not fit after all."""

    def __init__(self) -> None:
        self._listed: list[tuple[Cause, tuple[str, ...], Case]] = []

    def of(self, cause: Cause, *aspects: str) -> Callable[[Case], Case]:
        """List a case for a cause, and only for these aspects of it if any are given."""

        def listed(case: Case) -> Case:
            self._listed.append((cause, aspects, case))
            return case

        return listed

    def fitting(self, change: Change, *, by_aspect: bool) -> list[Case]:
        """The cases that name a change's aspect, or else those for any aspect of its cause."""
        return [
            case
            for cause, aspects, case in self._listed
            if cause == change.cause and (change.aspect in aspects if by_aspect else not aspects)
        ]


def describe_pin(pin: Pin) -> str:
    place = names.place(pin.file, pin.line, pin.function) if pin.file else "the traced code"
    return say("{}{}", place, Quote(f" (`{prose.shorten(pin.code)}`)", "") if pin.code else "")


def changed_dims(charge: Charge) -> list[int]:
    """The dimensions in which a shape changed."""
    change = charge.change
    if change.aspect.startswith("dim "):
        return [int(change.aspect.removeprefix("dim ")[:3])]
    was, now = ((side or "").strip("(,)").split(", ") for side in (change.before, change.after))
    return [dim for dim, (a, b) in enumerate(zip(was, now, strict=False)) if a != b]


def _pins(pinned: str, charge: Charge) -> bool:
    change = charge.change
    if change.cause == Cause.SHAPE:
        return pinned in (f"{change.subject}.size()[{dim}]" for dim in changed_dims(charge))
    return pinned == change.subject
