"""The analysis behind `buckets`: the best sizes to pad to, for each number of graphs."""

import json
import math
import numbers
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from whymiss import credentials, prose
from whymiss.analysis import Analysis, DataAnalysis
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.padding import given, recorded, wording
from whymiss.compiles.padding.demand import Demand, Tie
from whymiss.compiles.padding.plans import PaddingPlan, Planner
from whymiss.errors import WhymissError
from whymiss.findings import Finding, Note, damage_notes

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_GRAPHS = 1024
MAX_STEPS = 2**27
"""The most distinct calls times graphs. The search takes time and memory in proportion."""
_STEPS_FOR_A_WIDER_CHART = 2**20


class _Question(Struct):
    demand: Demand
    max_graphs: int


def plan_buckets(sizes_or_recording: object, max_graphs: int) -> "BucketsAnalysis":
    whole = isinstance(max_graphs, numbers.Integral) and not isinstance(max_graphs, bool)
    if not whole or max_graphs < 1:
        cause = f"must be a whole number of at least 1, not {prose.shorten(repr(max_graphs), 40)}."
        raise WhymissError(cause, option="max_graphs")
    return BucketsAnalysis(_Question(_demand(sizes_or_recording), int(max_graphs)))


class BucketsAnalysis(DataAnalysis[_Question]):
    """The sizes to pad to, and what more or fewer graphs would waste."""

    kind = "buckets"
    noun = "bucket plan"
    data_type = _Question

    def __init__(self, data: _Question) -> None:
        super().__init__(data)
        demand, max_graphs = data.demand, data.max_graphs
        self.demand = demand
        self._planner = Planner(demand)
        self.plans = self._planner.best(_reach(demand, max_graphs))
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

        def at(slot: Any, sizes: dict[int, int]) -> Any:
            return slot.at(sizes[slot.dimension]) if isinstance(slot, Tie) else slot

        rows = []
        for case, sizes, count in self._padded:
            shapes = {name: tuple(at(n, sizes) for n in one) for name, one in case.shapes.items()}
            values = {name: str(at(value, sizes)) for name, value in case.values.items()}
            arguments, state = credentials.hidden(values), credentials.hidden(case.state)
            rows.append((case.function, shapes.get("", shapes), arguments, state, count))
        return pd.DataFrame(rows, columns=["function", "shapes", "arguments", "state", "calls"])

    @cached_property
    def _padded(self) -> wording.Padded:
        return list(self._planner.padded(self._plan))

    @cached_property
    def powers_of_two(self) -> PaddingPlan:
        return self._planner.powers_of_two()

    @cached_property
    def most_within_limit(self) -> int | None:
        """The graphs that the limit allows, if that is one number: each frame has a limit."""
        first = self.demand.cases[0]
        is_one_frame = all(case.frame == first.frame for case in self.demand.cases)
        return wording.limit_of(first) * first.pieces if is_one_frame else None

    def is_within_limit(self, plan: PaddingPlan) -> bool:
        if self.most_within_limit is not None:
            return plan.graphs <= self.most_within_limit
        return not any(wording.over_the_limit(list(self._planner.padded(plan))))

    def _edges_of(self, plan: PaddingPlan) -> list[int] | dict[str, list[int]]:
        if len(plan.edges) < 2:
            return [size for edges in plan.edges for size in edges]
        labels = self.demand.labels
        return {str(name): list(edges) for name, edges in zip(labels, plan.edges, strict=True)}

    @property
    def vllm_flag(self) -> str:
        """vLLM pads to its capture sizes, and refuses a compile size that it would pad."""
        config = dict.fromkeys(["compile_sizes", "cudagraph_capture_sizes"], self.compile_sizes)
        return f"--compilation-config '{json.dumps(config)}'"

    def headline(self) -> str:
        over = " It is above the recompile limit." if self.findings else ""
        return wording.headline(self.demand, self._plan, self.exact) + over

    @property
    def findings(self) -> list[Finding]:
        return list(wording.over_the_limit(self._padded))

    def notes(self) -> list[Note]:
        remarks = [*wording.remarks(self.demand, self._plan), *self.demand.notes]
        return [*damage_notes(self.demand.damage), *map(Note, remarks)]

    def printed(self) -> str:
        if not self.demand.dimensions:
            return ""
        nearest = sorted(self.plans, key=lambda plan: abs(plan.graphs - self.graphs))[:16]
        lines = ["Graphs  Padding"]
        for plan in sorted(nearest):
            marks = ["this plan"] if plan is self._plan else []
            marks += [] if self.is_within_limit(plan) else ["above the recompile limit"]
            row = f"{plan.graphs:6,}  {wording.percent(plan.waste):>7}  {', '.join(marks)}"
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


def _demand(source: Any) -> Demand:
    if isinstance(source, BucketsAnalysis):
        return source.demand
    if isinstance(source, RecordingAnalysis):
        return recorded.demand_of(source.trace)
    if isinstance(source, Analysis):
        raise WhymissError(f"buckets takes sizes or a recording, not a {source.noun}.")
    return given.demand_in(source)


def _reach(demand: Demand, max_graphs: int) -> int:
    """How many graphs to plan for: more than were asked for, if that is cheap, for the chart."""
    if demand.unseen and not demand.dimensions:
        raise WhymissError(
            f"The shape of {prose.listing(demand.unseen)} changed, but a call records only the "
            "tensors that are arguments themselves. Give buckets the sizes instead."
        )
    if demand.fewest_graphs > max_graphs:
        raise WhymissError(wording.too_few_graphs(demand, max_graphs))
    rows = sum(len(case.counts) for case in demand.cases)
    needed = min(max_graphs, demand.unpadded_graphs)
    if needed > (most := min(MAX_GRAPHS, MAX_STEPS // rows)):
        raise WhymissError(
            f"For {rows:,} distinct sizes, buckets plans at most {most:,} graphs. Lower max_graphs."
        )
    wider = max(16, min(2 * needed, needed + 16))
    return max(needed, wider if wider * rows <= _STEPS_FOR_A_WIDER_CHART else 0)
