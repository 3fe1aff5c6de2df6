"""A plan in words: what to pad, what else takes graphs, and what the plan cannot promise."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from whymiss import prose, quotes
from whymiss.compiles.padding.demand import DEFAULT_LIMIT, Case, Demand
from whymiss.compiles.padding.plans import PaddingPlan
from whymiss.findings import Cause, Finding, grouped
from whymiss.quotes import say

Padded = Sequence[tuple[Case, dict[int, int], int]]
"""The distinct calls of a plan, as `Planner.padded` gives them."""

_MOST_EDGES_SHOWN = 16


def percent(share: float) -> str:
    return "under 0.1%" if 0 < share < 0.0005 else f"{share:.1%}" if share else "0%"


def headline(demand: Demand, plan: PaddingPlan, is_exact: bool) -> str:
    graphs = prose.count(plan.graphs, "graph")
    if not demand.dimensions:
        return f"No size varies, so there is nothing to pad. These calls take {graphs}."
    steps = [
        say("{} up to {}", "each size" if label == "size" else label, _either(edges))
        for label, edges in zip(demand.labels, plan.edges, strict=True)
    ]
    pad = say("Pad {}. ", quotes.joined("; ", steps))
    if not plan.waste:
        return pad + f"That takes {graphs}, and wastes nothing: every size has its own."
    best = (
        "No other sizes waste less."
        if is_exact
        else "This is the best plan found, not an exact one."
    )
    return pad + (
        f"That takes {graphs} in place of {demand.unpadded_graphs:,}, and {percent(plan.waste)} of "
        f"the work is then padding. {best}"
    )


def over_the_limit(padded: Padded) -> Iterator[Finding]:
    """A finding for each frame that the plan gives more shapes than torch will compile."""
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


def too_few_graphs(demand: Demand, max_graphs: int) -> str:
    reasons = quotes.joined(" ", _multipliers(demand))
    return str(
        f"No padding fits these calls in {prose.count(max_graphs, 'graph')}: with one size for "
        f"each dimension they still take {demand.fewest_graphs:,}. " + reasons + " Raise "
        "max_graphs, or remove what else varies."
    )


def remarks(demand: Demand, plan: PaddingPlan) -> Iterator[str]:
    for leader, *followers in demand.dimensions:
        if followers:
            together = prose.listing(map(demand.label, [leader, *followers]))
            yield say("These move together, so change them together: {}.", together)
    yield from _multipliers(demand)
    if demand.unseen:
        yield say(
            "The shape of {} also changed, and the calls do not show it. The count of graphs "
            "holds only if padding settles that too.",
            prose.listing(map(quotes.expression, demand.unseen)),
        )
    yield from _other_combinations(demand, plan)
    if demand.dimensions:
        yield (
            "The graphs are counted for dynamic=False, and for sizes like these: one above the "
            "largest needs a graph of its own."
        )


def _either(edges: Sequence[int]) -> str:
    if len(edges) > _MOST_EDGES_SHOWN:
        return f"one of {len(edges):,} sizes from {edges[0]} to {edges[-1]}"
    return prose.listing(edges, _MOST_EDGES_SHOWN).replace(" and ", " or ")


def _setting(shapes: int) -> str:
    """torch has a second limit, of 256 by default, which the first cannot pass."""
    also = " and accumulated_recompile_limit" if shapes > 256 else ""
    return f"torch._dynamo.config.recompile_limit{also} to {shapes}"


def _by_frame(padded: Padded) -> list[list[Case]]:
    return list(grouped((case for case, _, _ in padded), lambda case: case.frame).values())


def _multipliers(demand: Demand) -> Iterator[str]:
    """All that takes graphs besides sizes."""
    by_function = grouped(demand.cases, lambda case: case.function)
    if len(by_function) > 1:
        yield f"The graphs are shared among {prose.listing(by_function)}."
    for function, cases in by_function.items():
        if cases[0].pieces > 1:
            yield f"Graph breaks split {function}, so each shape takes {cases[0].pieces:,} graphs."
        if len(cases) > 1:
            yield say(
                "{} is called in {} ways that cannot share a graph. They differ in {}.",
                function,
                f"{len(cases):,}",
                prose.listing(_differences(cases), most=4),
            )


def _differences(cases: list[Case]) -> list[str]:
    """What sets cases apart. Shapes come last, since any few calls differ in those."""
    forms = [{name: len(shape) for name, shape in case.shapes.items()} for case in cases]
    others = [form | case.values | case.state for form, case in zip(forms, cases, strict=True)]
    for described in (others, [case.shapes for case in cases]):
        shared = Counter((name, str(value)) for one in described for name, value in one.items())
        if names := dict.fromkeys(
            name for (name, _), count in shared.items() if count < len(cases)
        ):
            return [*map(quotes.expression, names)]
    return ["which function of that name they call"]


def _other_combinations(demand: Demand, plan: PaddingPlan) -> Iterator[str]:
    """A warning if calls that never occurred could take more graphs, at sizes within the plan."""
    possible = [
        math.prod(len(plan.edges[dimension]) for dimension in case.sizes) for case in demand.cases
    ]
    graphs = sum(count * case.pieces for count, case in zip(possible, demand.cases, strict=True))
    if graphs == plan.graphs:
        return
    by_frame: Counter[tuple[str, int]] = Counter()
    for count, case in zip(possible, demand.cases, strict=True):
        by_frame[case.frame, limit_of(case)] += count
    passed = [limit for (_, limit), count in by_frame.items() if count > limit]
    above = f", which is above the recompile limit of {passed[0]:,}" if passed else ""
    yield (
        f"Only the padded shapes that occurred are counted. Every combination would take "
        f"{graphs:,} graphs{above}."
    )
