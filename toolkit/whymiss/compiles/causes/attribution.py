"""The unit of a diagnosis: one change, with the compile or the calls that it cost."""

from collections.abc import Sequence
from dataclasses import dataclass

from whymiss.changes import Change
from whymiss.compiles.causes.cache_keys import KeyComponent
from whymiss.compiles.causes.recompiles import Recompile
from whymiss.compiles.model import Call, Compile, GraphBreak


@dataclass(frozen=True)
class Attribution:
    """The time that one compile, or some calls, cost because of one change."""

    change: Change
    compiled: Compile
    """For calls that compiled nothing, a placeholder with only their function's name."""
    seconds: float
    baseline: Compile | None = None
    recompile: Recompile | None = None
    components: Sequence[KeyComponent] = ()
    graph_break: GraphBreak | None = None
    calls: Sequence[Call] = ()
    """The calls that ran eagerly, raised or ran the wrong graph because of the change."""
    is_consequence: bool = False
    """Whether this compile only follows from another, as a resume function's does."""
    is_in_baseline: bool = False
    """Whether the run that this one is compared with had the same fault."""

    @property
    def is_change(self) -> bool:
        """Whether this compile happened because something differed from an earlier one."""
        return not self.compiled.limit and bool(self.recompile or self.baseline)
