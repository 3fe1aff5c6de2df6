"""The fixes that are worth trying on a run."""

from whymiss.compiles.causes import diagnosis, wording
from whymiss.compiles.fixes import Fix
from whymiss.compiles.model import Trace


def fixes_for(trace: Trace) -> list[Fix]:
    return wording.fixes(diagnosis.within(trace), trace)
