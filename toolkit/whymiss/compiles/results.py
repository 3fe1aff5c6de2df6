"""The public results about torch.compile. Each imports its page when it is first shown."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from whymiss import provenance
from whymiss.report import Sections
from whymiss.results import Result, readable

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from whymiss.compiles.analysis import RecordingAnalysis
    from whymiss.compiles.buckets.analysis import BucketsAnalysis
    from whymiss.compiles.bytecode.analysis import BytecodeAnalysis
    from whymiss.compiles.explorer.analysis import ExplorerAnalysis
    from whymiss.compiles.inductor.analysis import InductorCacheAnalysis
    from whymiss.compiles.sweeps.analysis import SweepAnalysis


class Recording(Result["RecordingAnalysis"]):
    """What torch.compile did: each compile, each call, and why the caches missed."""

    @property
    def compiles(self) -> "DataFrame":
        """A row for each compile."""
        return self._analysis.compiles

    @property
    def calls(self) -> "DataFrame":
        """A row for each call of a compiled function. A trace file has none."""
        return readable(self._analysis.calls)

    def what_if(self) -> "DataFrame":
        """Run the work again with each fix that needs no edit, and give a row for each run.

        The first row is the work as it is. Each run starts cold, in a private process, so the
        work's side effects repeat. An interrupt keeps the rows that are finished. The recording's
        reports show the table from then on.

        A trial takes the recording's folder, environment, compiler settings, stance, grad mode,
        autocast, default dtype and device, and thread count. Its objects are copied as they are
        now. It lacks anything that a notebook registered with torch, such as a custom operator, and
        a script gets no standard input. Under torchrun, the counts are the worst rank's, and the
        only faster start that is tried is keeping the cache folder.
        """
        return self._analysis.what_if()

    @provenance.tracked
    def bytecode(self, id: str) -> "Bytecode":
        """Show the bytecode of a compile such as "0/1": of the last, if a reset reused the id."""
        return Bytecode(self._analysis.bytecode(id))

    @provenance.tracked
    def explore(self, id: str | None = None) -> "Explorer":
        """Show your source beside its bytecode, guards, graphs, kernels and time.

        It opens at a compile such as "0/1", or by default at that of the first finding.
        """
        return Explorer(self._analysis.explore(id))

    def lines(self, id: str) -> "DataFrame":
        """Give a row for each line of a compile's source, with its guards, nodes and kernels.

        `seconds` is the line's own: its measured `tracing_seconds`, and an estimate of its share of
        the backend's time. `total_seconds` adds the functions that it calls.
        """
        return self._analysis.lines(id)

    @property
    def modules(self) -> "DataFrame":
        """A row for each class of module, with its copies, and its own nodes and seconds."""
        return self._analysis.browser.modules()

    def _picture(self) -> Sections:
        from whymiss.compiles import page

        return page.explorer(self._analysis.explore())

    def _sections(self) -> Sections:
        from whymiss.compiles import page

        return page.sections(self._analysis)


class Explorer(Result["ExplorerAnalysis"]):
    """Your source beside each thing that torch.compile made of it."""

    def _sections(self) -> Sections:
        from whymiss.compiles import page

        return page.explorer(self._analysis)


class Bytecode(Result["BytecodeAnalysis"]):
    """One frame as Python compiled it and as Dynamo rewrote it."""

    @property
    def original(self) -> str:
        return self._analysis.original

    @property
    def transformed(self) -> str:
        return self._analysis.transformed

    @property
    def source(self) -> str | None:
        """The transformed code as Python, tidied for reading. None if it cannot be decompiled.

        `__const_3` is a constant with no literal, which a comment names. `local_len` is a local
        that would hide a builtin, and `(lambda: y).__closure__[0]` is the cell that holds `y`.
        """
        return self._analysis.source

    @property
    def raw_source(self) -> str | None:
        """The transformed code as Python, with profiler calls, temporaries and dead statements."""
        return self._analysis.raw_source

    @property
    def failure(self) -> str | None:
        """Why there is no source."""
        return self._analysis.failure

    def _sections(self) -> Sections:
        from whymiss.compiles.bytecode import page

        return page.sections(self._analysis)


class InductorCache(Result["InductorCacheAnalysis"]):
    """The graphs that a torch.compile cache folder holds."""

    @property
    def entries(self) -> "DataFrame":
        """A row for each entry, oldest first.

        `kind` is "inference", "forward" or "backward". `kernels` is "built", "none" if none are
        needed, "lost" if a hit would still run the C++ compiler, or "unknown", as for Triton.
        """
        return self._analysis.entries

    def _sections(self) -> Sections:
        from whymiss.compiles.inductor import page

        return page.sections(self._analysis)


class Buckets(Result["BucketsAnalysis"]):
    """The sizes to pad to, and what more or fewer graphs would waste."""

    @property
    def edges(self) -> list[int] | dict[str, list[int]]:
        """The sizes to pad to, ascending. If several dimensions vary, a list for each by name."""
        return self._analysis.edges

    @property
    def graphs(self) -> int:
        """The most graphs that these calls take once they are padded."""
        return self._analysis.graphs

    @property
    def waste(self) -> float:
        """The share of the padded work that is padding, from 0 to 1."""
        return self._analysis.waste

    @property
    def exact(self) -> bool:
        """Whether no other edges waste less. With several dimensions, that is not known."""
        return self._analysis.exact

    @property
    def compile_sizes(self) -> list[int]:
        """The list for vLLM, which counts a step's tokens: several dimensions are multiplied."""
        return self._analysis.compile_sizes

    @property
    def table(self) -> "DataFrame":
        """A row for each number of graphs that wastes less than any smaller number."""
        return self._analysis.table

    @property
    def warmup(self) -> "DataFrame":
        """A row for each call to make at start-up, with how many of the calls it stands for."""
        return self._analysis.warmup

    def plot(self) -> "Figure":
        """Chart waste against graphs."""
        from whymiss.compiles.buckets import page

        return page.plot(self._analysis)

    def _sections(self) -> Sections:
        from whymiss.compiles.buckets import page

        return page.sections(self._analysis)


class Sweep(Result["SweepAnalysis"]):
    """How long a call takes at each shape, for each way of compiling and state of the caches."""

    @property
    def table(self) -> "DataFrame":
        """A row for each shape, variant and state. A gap has no seconds, and its note says why."""
        return self._analysis.table

    @property
    def one_time(self) -> dict[str, float]:
        """Seconds that a process or a machine pays once. No row of the table includes them."""
        return self._analysis.one_time

    def plot(self) -> "Figure":
        """Chart the times as bars stacked by phase or, for many shapes, against size."""
        from whymiss.compiles.sweeps import plots

        return plots.plot(self._analysis)

    @provenance.tracked
    def recording(
        self, shape: Sequence[int], state: str = "cold", variant: str | None = None
    ) -> Recording:
        """Show what torch.compile did in one bar: its guards, graph, code and bytecode.

        Without a `variant`, it is the first one's.
        """
        return Recording(self._analysis.recording(shape, state, variant))

    def _picture(self) -> Sections:
        from whymiss.compiles.sweeps import page

        return page.overview(self._analysis)

    def _sections(self) -> Sections:
        from whymiss.compiles.sweeps import page

        return [page.compiles(self._analysis)]
