"""Choose the plan that `buckets` returns, and describe it in tables and words."""

import json
import math
import numbers
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from whymiss import credentials, prose, sensitive
from whymiss.analysis import Analysis, DataAnalysis
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.buckets import recorded
from whymiss.compiles.buckets.histogram import (
    DEFAULT_LIMIT,
    Case,
    LinkedDim,
    SizeHistogram,
    from_sizes,
)
from whymiss.compiles.buckets.planner import PaddingPlan, Planner
from whymiss.errors import WhymissError
from whymiss.findings import Cause, Finding, Note, damage_notes, grouped
from whymiss.sensitive import fill

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_GRAPHS = 1024
MAX_STEPS = 2**27
"""The most distinct calls times graphs. The search takes time and memory in proportion."""
_STEPS_FOR_A_WIDER_CHART = 2**20
Padded = Sequence[tuple[Case, dict[int, int], int]]
"""The distinct calls of a plan, as `Planner.padded` gives them."""

_MOST_EDGES_SHOWN = 16


class _BucketRequest(Struct):
    demand: SizeHistogram
    max_graphs: int


def plan_buckets(sizes_or_recording: object, max_graphs: int) -> "BucketsAnalysis":
    whole = isinstance(max_graphs, numbers.Integral) and not isinstance(max_graphs, bool)
    if not whole or max_graphs < 1:
        cause = f"must be a whole number of at least 1, not {prose.shorten(repr(max_graphs), 40)}."
        raise WhymissError(cause, option="max_graphs")
    return BucketsAnalysis(_BucketRequest(_histogram(sizes_or_recording), int(max_graphs)))


class BucketsAnalysis(DataAnalysis[_BucketRequest]):
    """Reports the sizes to pad to, and what more or fewer graphs would waste."""

    kind = "buckets"
    noun = "bucket plan"
    data_type = _BucketRequest

    def __init__(self, data: _BucketRequest) -> None:
        super().__init__(data)
        histogram, max_graphs = data.demand, data.max_graphs
        self.histogram = histogram
        self._planner = Planner(histogram)
        self.plans = self._planner.best(_graphs_to_plan(histogram, max_graphs))
        self._plan = [plan for plan in self.plans if plan.graphs <= max_graphs][-1]

    @property
    def edges(self) -> list[int] | dict[str, list[int]]:
        return self._edges_of(self._plan)

    @property
    def graphs(self) -> int:
        return self._plan.graphs

    @property
    def waste(self) -> float:
        return self._plan.waste

    @cached_property
    def exact(self) -> bool:
        return self._planner.is_exact or not self.waste

    @property
    def compile_sizes(self) -> list[int]:
        tokens = {math.prod(sizes.values()) for _, sizes, _ in self._padded if sizes}
        return sorted(tokens - {0})

    @property
    def table(self) -> "DataFrame":
        import pandas as pd

        rows = [
            (plan.graphs, plan.waste, self._edges_of(plan), self.is_within_limit(plan))
            for plan in self.plans
        ]
        return pd.DataFrame(rows, columns=["graphs", "waste", "edges", "within_limit"])

    @property
    def warmup(self) -> "DataFrame":
        import pandas as pd

        def at(ref: Any, sizes: dict[int, int]) -> Any:
            return ref.at(sizes[ref.dimension]) if isinstance(ref, LinkedDim) else ref

        rows = []
        for case, sizes, count in self._padded:
            shapes = {name: tuple(at(n, sizes) for n in one) for name, one in case.shapes.items()}
            values = {name: str(at(value, sizes)) for name, value in case.values.items()}
            arguments, state = credentials.hidden(values), credentials.hidden(case.state)
            rows.append((case.function, shapes.get("", shapes), arguments, state, count))
        return pd.DataFrame(rows, columns=["function", "shapes", "arguments", "state", "calls"])

    @cached_property
    def _padded(self) -> Padded:
        return list(self._planner.padded(self._plan))

    @cached_property
    def powers_of_two(self) -> PaddingPlan:
        return self._planner.powers_of_two()

    @cached_property
    def most_within_limit(self) -> int | None:
        """The graphs that the limit allows, if that is one number: each frame has a limit."""
        first = self.histogram.cases[0]
        is_one_frame = all(case.frame == first.frame for case in self.histogram.cases)
        return limit_of(first) * first.pieces if is_one_frame else None

    def is_within_limit(self, plan: PaddingPlan) -> bool:
        if self.most_within_limit is not None:
            return plan.graphs <= self.most_within_limit
        return not any(over_the_limit(list(self._planner.padded(plan))))

    def _edges_of(self, plan: PaddingPlan) -> list[int] | dict[str, list[int]]:
        if len(plan.edges) < 2:
            return [size for edges in plan.edges for size in edges]
        labels = self.histogram.labels
        return {str(name): list(edges) for name, edges in zip(labels, plan.edges, strict=True)}

    @property
    def vllm_flag(self) -> str:
        """The flag that sets both lists, since vLLM refuses a compile size that it would pad."""
        config = dict.fromkeys(["compile_sizes", "cudagraph_capture_sizes"], self.compile_sizes)
        return f"--compilation-config '{json.dumps(config)}'"

    def headline(self) -> str:
        over = " It is above the recompile limit." if self.findings else ""
        return _headline(self.histogram, self._plan, self.exact) + over

    @property
    def findings(self) -> list[Finding]:
        return list(over_the_limit(self._padded))

    def notes(self) -> list[Note]:
        remarks = [*_remarks(self.histogram, self._plan), *self.histogram.notes]
        return [*damage_notes(self.histogram.damage), *map(Note, remarks)]

    def printed(self) -> str:
        if not self.histogram.dimensions:
            return ""
        nearest = sorted(self.plans, key=lambda plan: abs(plan.graphs - self.graphs))[:16]
        lines = ["Graphs  Padding"]
        for plan in sorted(nearest):
            marks = ["this plan"] if plan is self._plan else []
            marks += [] if self.is_within_limit(plan) else ["above the recompile limit"]
            row = f"{plan.graphs:6,}  {prose.percent(plan.waste):>7}  {', '.join(marks)}"
            lines.append(row.rstrip())
        lines += ["", "Warm up with:"]
        for call in self.warmup.itertuples():
            named = call.shapes if isinstance(call.shapes, dict) else {}
            arguments = ", ".join(f"{name}={one}" for name, one in (named | call.arguments).items())
            state = "".join(f", {name} {value}" for name, value in call.state.items())
            lines.append(
                f"  {call.function}({arguments}){state}" if call.function else f"  {call.shapes}"
            )
        return "\n".join(
            [*lines, "", "For vLLM, if these sizes count tokens:", f"  {self.vllm_flag}"]
        )

    def tables(self) -> Mapping[str, "DataFrame"]:
        import pandas as pd

        names = ["edges", "graphs", "waste", "exact", "compile_sizes"]
        plan = pd.DataFrame([{name: getattr(self, name) for name in names}])
        return {"plan": plan, "table": self.table, "warmup": self.warmup}


def _histogram(source: Any) -> SizeHistogram:
    if isinstance(source, BucketsAnalysis):
        return source.histogram
    if isinstance(source, RecordingAnalysis):
        return recorded.from_trace(source.trace)
    if isinstance(source, Analysis):
        raise WhymissError(f"buckets takes sizes or a recording, not a {source.noun}.")
    return from_sizes(source)


def _graphs_to_plan(histogram: SizeHistogram, max_graphs: int) -> int:
    """Return how many graphs to plan for. The chart gets a few extra, if that is cheap."""
    if histogram.unseen and not histogram.dimensions:
        raise WhymissError(
            f"The shape of {prose.listing(histogram.unseen)} changed, but a call records only the "
            "tensors that are arguments themselves. Give buckets the sizes instead."
        )
    if histogram.fewest_graphs > max_graphs:
        raise WhymissError(too_few_graphs(histogram, max_graphs))
    rows = sum(len(case.counts) for case in histogram.cases)
    needed = min(max_graphs, histogram.unpadded_graphs)
    if needed > (most := min(MAX_GRAPHS, MAX_STEPS // rows)):
        raise WhymissError(
            f"For {rows:,} distinct sizes, buckets plans at most {most:,} graphs. Lower max_graphs."
        )
    wider = max(16, min(2 * needed, needed + 16))
    return max(needed, wider if wider * rows <= _STEPS_FOR_A_WIDER_CHART else 0)


def _headline(histogram: SizeHistogram, plan: PaddingPlan, is_exact: bool) -> str:
    graphs = prose.count(plan.graphs, "graph")
    if not histogram.dimensions:
        return f"No size varies, so there is nothing to pad. These calls take {graphs}."
    steps = [
        fill("{} up to {}", "each size" if label == "size" else label, _either(edges))
        for label, edges in zip(histogram.labels, plan.edges, strict=True)
    ]
    pad = fill("Pad {}. ", sensitive.joined("; ", steps))
    if not plan.waste:
        return pad + f"That takes {graphs}, and wastes nothing: every size has its own."
    best = (
        "No other sizes waste less."
        if is_exact
        else "This is the best plan found, not an exact one."
    )
    return pad + (
        f"That takes {graphs} in place of {histogram.unpadded_graphs:,}, and "
        f"{prose.percent(plan.waste)} of "
        f"the work is then padding. {best}"
    )


def over_the_limit(padded: Padded) -> Iterator[Finding]:
    """Yield a finding for each frame that would get more shapes than torch will compile."""
    for cases in _by_frame(padded):
        case, limit = cases[0], limit_of(cases[0])
        if len(cases) <= limit:
            continue
        functions = prose.listing(dict.fromkeys(one.function for one in cases))
        whose = "torch's default" if case.limit is None else "the recorded"
        yield Finding(
            cause=Cause.RECOMPILE_LIMIT,
            subject=functions or "max_graphs",
            summary=(
                f"This plan compiles {functions or 'one function'} {len(cases):,} times, which is "
                f"above {whose} recompile limit of {limit:,}. Calls past it would run eagerly."
            ),
            advice=(f"Lower max_graphs, or set {_setting(len(cases))} before the first call."),
            before=limit,
            after=len(cases),
        )


def limit_of(case: Case) -> int:
    return DEFAULT_LIMIT if case.limit is None else case.limit


def too_few_graphs(histogram: SizeHistogram, max_graphs: int) -> str:
    reasons = sensitive.joined(" ", _multipliers(histogram))
    return str(
        f"No padding fits these calls in {prose.count(max_graphs, 'graph')}: with one size for "
        f"each dimension they still take {histogram.fewest_graphs:,}. " + reasons + " Raise "
        "max_graphs, or remove what else varies."
    )


def _remarks(histogram: SizeHistogram, plan: PaddingPlan) -> Iterator[str]:
    for leader, *followers in histogram.dimensions:
        if followers:
            together = prose.listing(map(histogram.label, [leader, *followers]))
            yield fill("These move together, so change them together: {}.", together)
    yield from _multipliers(histogram)
    if histogram.unseen:
        yield fill(
            "The shape of {} also changed, and the calls do not show it. The count of graphs "
            "holds only if padding settles that too.",
            prose.listing(map(sensitive.expression, histogram.unseen)),
        )
    yield from _other_combinations(histogram, plan)
    if histogram.dimensions:
        yield (
            "The graphs are counted for dynamic=False, and for sizes like these: one above the "
            "largest needs a graph of its own."
        )


def _either(edges: Sequence[int]) -> str:
    if len(edges) > _MOST_EDGES_SHOWN:
        return f"one of {len(edges):,} sizes from {edges[0]} to {edges[-1]}"
    *others, last = map(str, edges)
    return f"{', '.join(others)} or {last}" if others else last


def _setting(shapes: int) -> str:
    """Name the limits to raise. torch has a second one, 256 by default, that caps the first."""
    also = " and accumulated_recompile_limit" if shapes > 256 else ""
    return f"torch._dynamo.config.recompile_limit{also} to {shapes}"


def _by_frame(padded: Padded) -> list[list[Case]]:
    return list(grouped((case for case, _, _ in padded), lambda case: case.frame).values())


def _multipliers(histogram: SizeHistogram) -> Iterator[str]:
    """Describe everything besides sizes that adds graphs."""
    by_function = grouped(histogram.cases, lambda case: case.function)
    if len(by_function) > 1:
        yield f"The graphs are shared among {prose.listing(by_function)}."
    for function, cases in by_function.items():
        if cases[0].pieces > 1:
            yield f"Graph breaks split {function}, so each shape takes {cases[0].pieces:,} graphs."
        if len(cases) > 1:
            yield fill(
                "{} is called in {} ways that cannot share a graph. They differ in {}.",
                function,
                f"{len(cases):,}",
                prose.listing(_differences(cases), most=4),
            )


def _differences(cases: list[Case]) -> list[str]:
    """Name what distinguishes the cases. Shapes are a last resort, as they always differ."""
    forms = [{name: len(shape) for name, shape in case.shapes.items()} for case in cases]
    others = [form | case.values | case.state for form, case in zip(forms, cases, strict=True)]
    for described in (others, [case.shapes for case in cases]):
        shared = Counter((name, str(value)) for one in described for name, value in one.items())
        if names := dict.fromkeys(
            name for (name, _), count in shared.items() if count < len(cases)
        ):
            return [*map(sensitive.expression, names)]
    return ["which function of that name they call"]


def _other_combinations(histogram: SizeHistogram, plan: PaddingPlan) -> Iterator[str]:
    """Warn if unseen combinations of the planned sizes could take more graphs."""
    possible = [
        math.prod(len(plan.edges[dimension]) for dimension in case.sizes)
        for case in histogram.cases
    ]
    graphs = sum(count * case.pieces for count, case in zip(possible, histogram.cases, strict=True))
    if graphs == plan.graphs:
        return
    by_frame: Counter[tuple[str, int]] = Counter()
    for count, case in zip(possible, histogram.cases, strict=True):
        by_frame[case.frame, limit_of(case)] += count
    passed = [limit for (_, limit), count in by_frame.items() if count > limit]
    above = f", which is above the recompile limit of {passed[0]:,}" if passed else ""
    yield (
        f"Only the padded shapes that occurred are counted. Every combination would take "
        f"{graphs:,} graphs{above}."
    )
