"""Defines the public results about a vLLM server. Each imports its page when first shown."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from whymiss import files, provenance, saved
from whymiss.errors import check_choice
from whymiss.prefix.results import BlockTree
from whymiss.report import Fold, Sections
from whymiss.results import Comparison, Result, report_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from whymiss.deployments.events.capture import CaptureAnalysis
    from whymiss.deployments.events.listener import ListenerAnalysis
    from whymiss.deployments.metrics import MetricsAnalysis, MetricsChangeAnalysis
    from whymiss.deployments.startup.analysis import StartupLogAnalysis


class StartupLog(Result["StartupLogAnalysis"]):
    """Shows what the compile cache did while a server started, and how the server then served.

    `came_up` describes the last start. Of several, all else but `verdicts` and `findings`
    describes the last to reach torch.compile.
    """

    @property
    def version(self) -> str | None:
        return self._analysis.version

    @property
    def seconds(self) -> float | None:
        return self._analysis.seconds

    @property
    def came_up(self) -> bool | None:
        return self._analysis.came_up

    @property
    def hit_rate(self) -> float | None:
        """The prefix cache's hit rate, as the server last logged it."""
        return self._analysis.hit_rate

    @property
    def verdicts(self) -> "DataFrame":
        """A row for each process and model part."""
        return self._analysis.verdicts

    @property
    def verdict(self) -> str | None:
        """The worst verdict of any process and part. None if nothing was compiled.

        It is "cannot tell" if the log has only lines that a hit and a miss both print, as with vLLM
        0.35's Transformers backend.
        """
        return self._analysis.verdict

    @property
    def phases(self) -> "DataFrame":
        """The seconds of each phase, without overlaps, in the order that a start has them."""
        return self._analysis.phases

    @property
    def silences(self) -> "DataFrame":
        """The pauses between two lines that no line accounts for, longest first."""
        return self._analysis.silences

    @property
    def timeline(self) -> "DataFrame":
        """A row for each line of statistics. With no collector's year, it is 2000 or 2001."""
        return self._analysis.timeline

    @property
    def settings(self) -> dict[str, Any]:
        return self._analysis.settings

    @property
    def block_size(self) -> int | None:
        return self._analysis.block_size

    @property
    def num_blocks(self) -> int | None:
        """None for a hybrid model whose log gives only tokens: its blocks depend on its groups."""
        return self._analysis.num_blocks

    def plot(self, chart: str | None = None) -> "Figure":
        """Chart the start's "phases" or the "timeline". By default the first, if it has a start."""
        from whymiss.deployments.startup import page

        charts = {"phases": page.plot, "timeline": page.plot_serving}
        chart = chart or ("phases" if self._analysis.starts else "timeline")
        check_choice("chart", chart, charts)
        return charts[chart](self._analysis)

    def _sections(self) -> Sections:
        from whymiss.deployments.startup import page

        return page.sections(self._analysis)


class Metrics(Result["MetricsAnalysis"]):
    """Shows the hit rate and the pool that a server reports."""

    @property
    def hit_rate(self) -> float | None:
        """Tokens hit over tokens queried, since the server started."""
        return self._analysis.hit_rate

    @property
    def engines(self) -> "DataFrame":
        return self._analysis.engines

    @property
    def block_size(self) -> int | None:
        return self._analysis.block_size

    @property
    def num_blocks(self) -> int | None:
        """The blocks in one engine's pool. vLLM labels each engine with the sum over all."""
        return self._analysis.num_blocks

    def _sections(self) -> Sections:
        tables = super()._sections()
        return [Fold("Table", tables)] if tables else []


class MetricsChange(Comparison):
    """Shows what a server did between two metrics pages."""

    _analysis: "MetricsChangeAnalysis"

    @property
    def hit_rate(self) -> float | None:
        return self._analysis.hit_rate


class Capture(Result["CaptureAnalysis"]):
    """Shows the blocks that a server's KV events leave in its cache.

    Under `kv_cache_report_mode="full"`, vLLM sends a hit as stored. An event that repeats two or
    more cached blocks from a prompt's start is taken for a hit, until a second removal shows a
    copy.
    """

    @property
    def blocks(self) -> "DataFrame":
        """A row for each cached hash. Ranks, groups and media each have their own."""
        return self._analysis.blocks

    @property
    def messages(self) -> int:
        return self._analysis.messages

    @property
    def complete(self) -> bool:
        """Whether every event since the cache was last empty has been seen."""
        return self._analysis.complete

    @provenance.tracked
    def tree(self, *, tokenizer: object = None) -> BlockTree:
        """Show the blocks as a tree, with their token ids, or their text given a tokenizer."""
        return BlockTree(self._analysis.tree(tokenizer=tokenizer))

    def save(self, path: files.PathLike) -> Path:
        """Write the messages, one on each line. They hold prompts, as token ids."""
        self._check_destination(path)
        written = files.write_atomically(path, self._analysis.as_lines())
        saved.warn_of_prompts(written)
        return written

    def _sections(self) -> Sections:
        from whymiss.prefix.pages import tree

        return [tree.section(self._analysis.tree())]


class Listener(Capture):
    """Shows a capture that is still growing. Every member gives the current state."""

    _analysis: "ListenerAnalysis"

    @property
    def endpoints(self) -> list[str]:
        return self._analysis.endpoints

    @property
    def running(self) -> bool:
        return self._analysis.running

    def stop(self) -> None:
        """Close the sockets. The events received so far are kept."""
        self._analysis.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def _ipython_display_(self) -> None:
        from whymiss.render import live

        live.display_live(self, lambda: report_of(self))
