"""What padding would cost one function, in the few figures that a piece of advice needs."""

from typing import NamedTuple

from whymiss.compiles.model import Trace
from whymiss.compiles.padding.demand import DEFAULT_LIMIT
from whymiss.compiles.padding.plans import Planner
from whymiss.compiles.padding.recorded import demand_of
from whymiss.errors import WhymissError


class PaddingEstimate(NamedTuple):
    edges: list[tuple[str, tuple[int, ...]]]
    """Each dimension, such as `dim 1 of ids`, with its sizes. The names are Quotes."""
    shapes: int
    """How many distinct calls remain. It is within the recompile limit."""
    waste: float
    """The share of the padded work that is padding."""


def padding_for(trace: Trace, function: str, most_shapes: int = 8) -> PaddingEstimate | None:
    """The best padding for the calls whose `Call.function` is `function`.

    None if no size varies in them, or if no padding gets them within `most_shapes` and the limit.
    """
    try:
        demand = demand_of(trace, function)
    except WhymissError:
        return None
    case = demand.cases[0]
    most_graphs = min(most_shapes, case.limit or DEFAULT_LIMIT) * case.pieces
    if not demand.dimensions or demand.unseen or demand.fewest_graphs > most_graphs:
        return None
    plan = Planner(demand).best(most_graphs)[-1]
    edges = list(zip(demand.labels, plan.edges, strict=True))
    return PaddingEstimate(edges, plan.graphs // case.pieces, plan.waste)
