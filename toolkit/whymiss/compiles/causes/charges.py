"""`Charge`: what one compile, or some calls, cost because of one change."""

from collections.abc import Sequence
from dataclasses import dataclass

from whymiss.changes import Change
from whymiss.compiles.causes.key_components import Component
from whymiss.compiles.causes.recompiles.nearest import Recompile
from whymiss.compiles.model import Call, Compile, GraphBreak


@dataclass(frozen=True)
class Charge:
    change: Change
    compiled: Compile
    """For calls that compiled nothing, this has only their function's name."""
    seconds: float
    baseline: Compile | None = None
    recompile: Recompile | None = None
    components: Sequence[Component] = ()
    graph_break: GraphBreak | None = None
    calls: Sequence[Call] = ()
    """The calls that ran eagerly, raised or ran the wrong graph for it."""
    is_consequence: bool = False
    """Whether this compile only follows another's, as the code after a graph break does."""

    @property
    def is_change(self) -> bool:
        """Whether something differed from an earlier compile, and this one was made for it."""
        return not self.compiled.limit and bool(self.recompile or self.baseline)
