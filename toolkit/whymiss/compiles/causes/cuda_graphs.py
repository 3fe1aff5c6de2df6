"""Make findings of the CUDA graphs that Inductor skipped or recorded again."""

from collections.abc import Iterator

from whymiss import prose
from whymiss.compiles.model import Trace
from whymiss.findings import Cause, Finding, grouped
from whymiss.sensitive import Sensitive, fill


def findings(trace: Trace) -> Iterator[Finding]:
    for is_again, events in grouped(trace.cuda_graphs, lambda one: one.recorded_again).items():
        reason = Sensitive(prose.shorten(events[0].reason.partition("\n")[0].rstrip(". "), 200))
        reasons = dict.fromkeys(one.reason for one in events)
        did = "recorded a CUDA graph again" if is_again else "skipped CUDA graphs"
        yield Finding(
            cause=Cause.UNCACHED,
            subject="CUDA graphs recorded again" if is_again else "CUDA graphs skipped",
            summary=fill("Inductor {} {}: {}.", did, prose.count(len(events), "time"), reason),
            advice="Keep parameters and static inputs at one address, and change them in place."
            if is_again
            else "Those graphs launch their kernels one by one. Remove what the reason names.",
            where=tuple(dict.fromkeys(one.compile_id for one in events if one.compile_id)),
            evidence={"torch's reasons": "\n".join(list(reasons)[:20])},
        )
