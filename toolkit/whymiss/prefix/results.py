"""Defines the public results about the prefix cache. Each imports its page when first shown."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from whymiss import files, provenance
from whymiss.report import Report, Sections
from whymiss.results import Result, readable

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

    from whymiss.prefix.analysis.explanation import ExplanationAnalysis
    from whymiss.prefix.analysis.generation import GenerationAnalysis
    from whymiss.prefix.analysis.replay import ReplayAnalysis
    from whymiss.prefix.analysis.tree import BlockTreeAnalysis


class Replay(Result["ReplayAnalysis"]):
    """Shows what the cache did with each request. Causes are worked out on first use."""

    @property
    def hit_rate(self) -> float:
        """Cached prompt tokens over all prompt tokens, for the whole log."""
        return self._analysis.hit_rate

    @property
    def observed_hit_rate(self) -> float | None:
        """The hit rate by the server's own figures, over the requests that have them, or None.

        If a model's requests have counts only on hits, the rest count as zero. If every count is
        zero but the server's log or metrics show hits, the report takes usage as not reported.
        """
        return self._analysis.observed_hit_rate

    @property
    def requests(self) -> "DataFrame":
        """A row for each request. It has `observed_tokens` if the server reported cached tokens.

        With a `Server` it also has `preemptions`, and `first_token_seconds` on the modelled clock.
        With a CPU tier, `offloaded_tokens` is the part of `cached_tokens` that came from there.
        """
        return self._analysis.requests

    @property
    def misses(self) -> "DataFrame":
        """A row for each request and cause. They sum to the request's missed tokens."""
        return self._analysis.misses

    @property
    def adapters(self) -> "DataFrame":
        """A row for each adapter, and for "base model", with its requests and its hit rate.

        `cost_to_others` is how many more tokens the others hit in a replay without it. In a large
        log it is measured for the adapters that evicted the most, and is missing for the rest.
        """
        return self._analysis.adapters

    @property
    def disagreements(self) -> "DataFrame":
        """The requests for which the server reported other cached tokens than predicted."""
        return self._analysis.disagreements

    def block_hashes(self, id: str | int) -> list[str]:
        """Return vLLM's hash of each full block of a request's prompt and output, in hex."""
        return self._analysis.block_hashes(id)

    @provenance.tracked
    def explain(self, id: str | int) -> "Explanation":
        """Show one request beside the closest earlier one, with what hit and what was lost."""
        return Explanation(self._analysis.explain(id))

    @provenance.tracked
    def tree(self) -> "BlockTree":
        """Show every block that was stored, as a tree to colour by adapter, cause or reuse."""
        return BlockTree(self._analysis.tree)

    def find(self, text: str) -> "DataFrame":
        """List the requests whose prompt or reply holds a phrase, and the token where it starts.

        Case is ignored, and a space matches a newline.
        In a log with no text, give ids, as in "15 16".
        """
        return self._analysis.find(text)

    def what_if(self) -> "DataFrame":
        """Replay the log with each suggested fix, and list those that save tokens, best first."""
        return readable(self._analysis.what_if())

    def plan(self) -> "DataFrame":
        """List the fixes to make, in order, with the hit rate after each.

        The log is diagnosed again after each, so that one fault cannot hide another.

        Two fixes that help only together are one step. A fix that turns chats into token ids comes
        last, since no fix of their text could follow it.
        """
        return readable(self._analysis.plan())

    @provenance.tracked
    def edited(self, function: Callable[[dict[str, Any]], Any] | str | Iterable[str]) -> "Replay":
        """Replay the log again, with `function(body) -> body` applied to each request.

        It also takes a fix from `what_if` by its name, or several in order, such as `plan().fix`.
        """
        return Replay(self._analysis.edited(function))

    def save(self, path: files.PathLike, *, as_log: bool = False) -> Path:
        """Write a file that `load` opens. `as_log` writes just the requests, as JSON Lines."""
        if not as_log:
            return self._save(path)
        self._check_destination(path)
        return files.write_atomically(path, self._analysis.as_log())

    def capacity(self, model: Any = None) -> "DataFrame":
        """Give the hit rate at a range of pool sizes. With a model's config, also their GiB."""
        return readable(self._analysis.capacity(model))

    def sizing(self, model: Any = None) -> "DataFrame":
        """Replay the log with other pools, CPU tiers, replicas and routings, a row for each.

        `recommended` marks the least memory that gives 95% of the gain to be had. With a model's
        name, folder or config, `gpu_gib` and `cpu_gib` give the memory of each replica. A cell
        shows the table with its chart and sliders.

        The rows form three curves. GPU memory runs from the least pool that fits every request to
        one that never evicts. CPU memory starts at twice the pool, and is left out for a hybrid
        model. Replicas are 1, 2, 4 and 8, or half to four times the replay's own, with each
        routing. An unbounded pool is replaced by a quarter of the recommended one. The
        recommendation is found by bisection: to about 2% in a small log, and more roughly in a
        large one.
        """
        from whymiss.render.tables import IllustratedFrame

        def report() -> Report:
            from whymiss.prefix.pages import sizing

            return sizing.report(measured)

        measured = self._analysis.sizing(model)
        return IllustratedFrame.of(measured.table(), report)

    def plot(self, chart: str = "causes", *, model: Any = None) -> "Figure":
        """Chart "causes" over time, "capacity", "sizing", or hit rate by "adapters".

        With a server, "timeline" shows pool use, hits and preemptions over modelled time.
        """
        from whymiss.prefix.pages import charts

        return charts.plot(self._analysis, chart, model)

    def _lead(self) -> Sections:
        from whymiss.prefix.pages import replay

        return replay.lead(self._analysis)

    def _picture(self) -> Sections:
        from whymiss.prefix.pages import replay

        return replay.picture(self._analysis)

    def _sections(self) -> Sections:
        from whymiss.prefix.pages import replay

        return replay.sections(self._analysis)


class Generation(Replay):
    """Shows a replay that a real model served. `requests` also has the model's outputs."""

    _analysis: "GenerationAnalysis"

    def _picture(self) -> Sections:
        from whymiss.prefix.pages import replay

        return replay.generation_picture(self._analysis)


class Explanation(Result["ExplanationAnalysis"]):
    """Shows which spans of one request hit, and why the others missed."""

    @property
    def closest(self) -> str | None:
        """The id of the earlier request that shares the most with this one."""
        return self._analysis.closest

    @property
    def first_difference(self) -> int | None:
        """The first token that differs from the closest request's, if any does."""
        return self._analysis.first_difference

    @property
    def spans(self) -> "DataFrame":
        """The prompt in order: start, end, outcome ("hit" or a cause) and text."""
        return self._analysis.spans

    @property
    def closest_spans(self) -> "DataFrame":
        """The closest request with its reply: what is the same, differs, or is repeated later."""
        return self._analysis.closest_spans

    def _sections(self) -> Sections:
        from whymiss.prefix.pages import replay

        return replay.explanation_sections(self._analysis)


class BlockTree(Result["BlockTreeAnalysis"]):
    """Shows the blocks that a cache has stored, with a branch wherever two prompts diverge."""

    @property
    def table(self) -> "DataFrame":
        """A row for each run of blocks. `parent` is another row, and `start` is in blocks."""
        return self._analysis.table

    def _sections(self) -> Sections:
        from whymiss.prefix.pages import tree

        return [tree.section(self._analysis)]
