"""What a rule takes (`MissGroup`), what it returns (`Explanation`), and how it is registered."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from whymiss import prose
from whymiss.changes import Aspect, Change
from whymiss.compiles import guards, names
from whymiss.compiles.causes import differences, phrases
from whymiss.compiles.causes.attribution import Attribution
from whymiss.compiles.causes.recompiles import is_part_of
from whymiss.compiles.fixes import CompileFix
from whymiss.compiles.model import Call, Compile, Specialization, Trace
from whymiss.findings import Cause
from whymiss.sensitive import Sensitive, fill


@dataclass(frozen=True)
class MissGroup:
    """Compiles or calls caused by the same kind of change to the same subject.

    The first is used as the example.
    """

    attributions: Sequence[Attribution]
    consequences: Sequence[Attribution]
    """The compiles that only followed from these, as after a graph break."""
    trace: Trace

    @property
    def first(self) -> Attribution:
        return self.attributions[0]

    @property
    def change(self) -> Change:
        return self.first.change

    @property
    def subject(self) -> str:
        return phrases.describe_subject(self.change)

    @property
    def clause(self) -> str:
        return phrases.describe_changes([one.change for one in self.attributions])

    @property
    def function(self) -> str:
        functions = dict.fromkeys(
            names.whole_function_name(one.compiled) for one in self.attributions
        )
        return prose.listing(functions, most=3) or "a function"

    @property
    def times(self) -> int:
        """The number of compiles, on the rank that had most."""
        return max(Counter(one.compiled.rank for one in self.attributions).values())

    @property
    def is_static(self) -> bool:
        """Whether the function compiled again under `dynamic=False`."""
        option = differences.dynamic_option(self.first.compiled)
        return bool(self.first.recompile) and option == "False"

    @property
    def calls(self) -> list[Call]:
        return [call for one in self.attributions for call in one.calls]

    @property
    def compared_compiles(self) -> list[Compile]:
        """The first 20 compiles, each followed by the baseline that it was compared with."""
        both = (side for one in self.attributions[:20] for side in (one.compiled, one.baseline))
        return [side for side in both if side]

    @cached_property
    def failure(self) -> guards.GuardFailure | None:
        """The guard on what changed. torch logs only the first to fail, which may be another."""
        recompile = self.first.recompile
        if recompile and is_part_of(recompile.guard_change, self.change):
            return recompile.failure
        return self._subject_guard if recompile else None

    def describe_other_changes(self, is_unrelated: Callable[[Change], bool]) -> str:
        """Return a sentence on what else changed in an expected compile, or an empty string."""
        recompile = self.first.recompile
        found = recompile.all_changes if recompile else []
        others = [phrases.describe_changes([one]) for one in found if is_unrelated(one)]
        return fill(" In the same compile, {}.", prose.listing(others, most=3)) if others else ""

    @property
    def torch_hint(self) -> str:
        """torch's own hint as a sentence to add to the advice, or an empty string."""
        hint = self.failure.hint if self.failure else ""
        return Sensitive(f" torch suggests: {hint.rstrip('.')}.", "") if hint else ""

    @cached_property
    def source_line(self) -> str:
        """The source line that first used the value, with its file and line number."""
        if self.failure and self.failure.source_line:
            return self.failure.source_line
        return self._subject_guard.source_line if self._subject_guard else ""

    @cached_property
    def _subject_guard(self) -> guards.GuardFailure | None:
        side = self.first.baseline or self.first.compiled
        for source, guard in guards.by_source(side.guards):
            is_plain = "___check_type_id" not in guard.guard or self.change.aspect == Aspect.TYPE
            if is_plain and names.source_name(source, side) == self.change.subject:
                return guard
        return None

    @cached_property
    def specialization(self) -> Specialization | None:
        """Where the code needed the exact value or size of what changed, if it did."""
        for attribution in self.attributions[:20]:
            for side in filter(None, (attribution.compiled, attribution.baseline)):
                for specialization in side.pins:
                    if _is_specialization_of(
                        names.source_name(specialization.source, side), attribution
                    ):
                        return specialization
        return None


@dataclass(frozen=True)
class Explanation:
    """What to tell the user about one `MissGroup`."""

    advice: str
    clause: str = ""
    """What changed, in place of the group's own clause. The summary adds what that led to."""
    summary: str = ""
    """The whole summary, in place of a clause."""
    remark: str = ""
    """A sentence to follow the summary."""
    fixes: tuple[CompileFix, ...] = ()
    """The settings that are worth trying. Only a trial says whether they help."""
    is_expected: bool = False


Rule = Callable[[MissGroup], Explanation | None]


class RuleSet:
    """Rules in the order that they are tried. A rule returns None to pass to the next."""

    def __init__(self) -> None:
        self._rules: list[tuple[Cause, tuple[Aspect, ...], Rule]] = []

    def register(self, cause: Cause, *aspects: Aspect) -> Callable[[Rule], Rule]:
        """Register a rule for a cause. If aspects are given, it applies only to those."""

        def decorator(rule: Rule) -> Rule:
            self._rules.append((cause, aspects, rule))
            return rule

        return decorator

    def matching(self, change: Change, *, by_aspect: bool) -> list[Rule]:
        """List the rules that name a change's aspect, or else those for any aspect of its cause."""
        return [
            rule
            for cause, aspects, rule in self._rules
            if cause == change.cause and (change.aspect in aspects if by_aspect else not aspects)
        ]


def describe_specialization(specialization: Specialization) -> str:
    place = (
        names.place(specialization.file, specialization.line, specialization.function)
        if specialization.file
        else "the traced code"
    )
    return fill(
        "{}{}",
        place,
        Sensitive(f" (`{prose.shorten(specialization.code)}`)", "") if specialization.code else "",
    )


def changed_dims(attribution: Attribution) -> list[int]:
    """List the dimensions in which a shape changed."""
    change = attribution.change
    return list(changed_sizes(change)) if change.dim is None else [change.dim]


def changed_sizes(change: Change) -> dict[int, tuple[str, str]]:
    """Map each dimension in which two whole shapes differ to its sizes before and after."""
    was, now = ((side or "").strip("(,)").split(", ") for side in (change.before, change.after))
    return {dim: (a, b) for dim, (a, b) in enumerate(zip(was, now, strict=False)) if a != b}


def _is_specialization_of(name: str, attribution: Attribution) -> bool:
    change = attribution.change
    if change.cause == Cause.SHAPE:
        return name in (f"{change.subject}.size()[{dim}]" for dim in changed_dims(attribution))
    return name == change.subject
