"""Builds a replay's tables, findings and fixes from its simulation."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import msgspec
import pandas as pd

from whymiss import credentials, files, prose, saved
from whymiss.analysis import Analysis, ComparisonAnalysis
from whymiss.errors import WhymissError
from whymiss.findings import Cause, Finding, Note, ranked
from whymiss.prefix.analysis import answer, chart_data, storage, summary
from whymiss.prefix.analysis.explanation import ExplanationAnalysis
from whymiss.prefix.analysis.replay_tree import build_tree
from whymiss.prefix.analysis.search import RequestSearch
from whymiss.prefix.analysis.sizing import Sizing
from whymiss.prefix.analysis.tree import BlockTreeAnalysis
from whymiss.prefix.cache.simulation import Simulation, without_garbage_collection
from whymiss.prefix.cache.sizing import affordable_replays
from whymiss.prefix.causes import observed_misses, wording
from whymiss.prefix.causes.diagnosis import Diagnosis
from whymiss.prefix.fixes import editing
from whymiss.prefix.fixes.fixed_log import log_rows
from whymiss.prefix.fixes.planner import FixPlanner, FixResult
from whymiss.prefix.requests.model import Log
from whymiss.prefix.requests.tokenizers import SavedTokenizer

_NOTICEABLE = 0.01
_FEWEST_COSTS = 8
_RANDOM_ROOT = (
    "This server starts its hash chains from random bytes unless PYTHONHASHSEED is set. Hits are "
    "the same, but to see its hashes pass Rules(seed=...)."
)


class ReplayAnalysis(Analysis):
    """Reports what the cache did with each request. Causes are worked out on first use."""

    kind = noun = "replay"

    def __init__(self, simulation: Simulation, stored: storage.StoredReplay | None = None) -> None:
        """Wrap a simulation. A reopened replay passes `stored`, which has its measured fixes."""
        self.simulation = simulation
        self._known_forecasts = (stored.forecasts, stored.plan) if stored else ()
        self._asked_tables: dict[str, pd.DataFrame] = {}
        self.asked_sizing: Sizing | None = None
        """The sizing to print, and to put in a saved report however long it takes."""

    @property
    def hit_rate(self) -> float:
        return self.simulation.hit_rate

    @property
    def observed_hit_rate(self) -> float | None:
        return self.observation.hit_rate

    @cached_property
    def requests(self) -> pd.DataFrame:
        simulation = self.simulation
        requests, outcomes = simulation.log.requests, simulation.outcomes
        size = simulation.setup.block_size
        names = [request.adapter and request.adapter.name for request in requests]
        table = pd.DataFrame(
            {
                "id": [request.id for request in requests],
                "adapter": pd.Series(_shown(names), dtype=object),
                "prompt_tokens": [request.prompt_length for request in requests],
                "cached_tokens": [outcome.hit_blocks * size for outcome in outcomes],
                "output_tokens": [request.output_length for request in requests],
                "evicted_blocks": [outcome.evicted_blocks for outcome in outcomes],
                "status": [outcome.status for outcome in outcomes],
                "replica": _shown(list(map(simulation.replica_name, range(len(requests))))),
            }
        )
        if scheduled := [outcome.scheduling for outcome in outcomes if outcome.scheduling]:
            table["output_tokens"] += [request.unseen_output for request in requests]
            table["preemptions"] = [one.preemptions for one in scheduled]
            waits = [one.first_token_seconds for one in scheduled]
            table["first_token_seconds"] = pd.Series(waits, dtype=float)
            if (server := simulation.setup.server) and server.offload_blocks:
                table["offloaded_tokens"] = [one.offloaded_blocks * size for one in scheduled]
        observed = [request.observed for request in requests]
        if any(tokens is not None for tokens in observed):
            table.insert(4, "observed_tokens", pd.array(observed, dtype="Int64"))
        return table

    @cached_property
    def misses(self) -> pd.DataFrame:
        return self._diagnosis.table()

    @cached_property
    def adapters(self) -> pd.DataFrame:
        return self.adapters_with_costs(max(affordable_replays(self.simulation), _FEWEST_COSTS))

    def adapters_with_costs(self, most: int) -> pd.DataFrame:
        totals = chart_data.by_adapter(self.requests)
        return chart_data.with_costs(totals, self._diagnosis.adapter_costs, most)

    @property
    def disagreements(self) -> pd.DataFrame:
        table = self.requests.reindex(
            columns=["id", "adapter", "prompt_tokens", "cached_tokens", "observed_tokens"]
        )
        table = table[table.observed_tokens.notna()]
        return table[table.observed_tokens != table.cached_tokens]

    @cached_property
    def findings(self) -> list[Finding]:
        return ranked([*self._observed_misses, *self._predicted])

    @cached_property
    def _predicted(self) -> list[Finding]:
        with without_garbage_collection():
            return wording.findings(self._diagnosis, self.forecasts.sentence)

    @cached_property
    def _observed_misses(self) -> list[Finding]:
        return observed_misses.findings(self.simulation)

    @property
    def replayed_shares(self) -> summary.Shares:
        return summary.replayed_shares(self.simulation, self._predicted)

    @property
    def reported_shares(self) -> summary.Shares:
        """Empty if the server reported nothing, or just what the replay gives."""
        observed = self.observation
        agrees = observed.is_exact and not observed.differing
        return {} if agrees else summary.reported_shares(observed, self._observed_misses)

    @cached_property
    def conversations(self) -> chart_data.ConversationSample:
        return chart_data.select_conversations(self._diagnosis, self._observed_misses)

    def notes(self) -> list[Note]:
        notes = summary.replay_notes(self.simulation)
        if not self.simulation.setup.has_known_root:
            notes.append(Note(_RANDOM_ROOT))
        return notes

    def block_hashes(self, id: str | int) -> list[str]:
        if self.simulation.log.hash_only:
            raise WhymissError("A hash-only trace has no tokens to make vLLM's hashes from.")
        return self.simulation.block_hashes(self.index_of(id))

    def explain(self, id: str | int) -> ExplanationAnalysis:
        return ExplanationAnalysis(self._diagnosis, self.index_of(id))

    def find(self, text: str) -> pd.DataFrame:
        if not isinstance(text, str) or not text:
            raise WhymissError(f"find takes some text to look for, not {text!r:.60}.")
        found = self._search.phrase(text)
        rows = self.requests.iloc[list(found)].reset_index(drop=True)
        tokens = pd.Series(list(found.values()), dtype=int)
        return pd.DataFrame({"request": rows.id, "token": tokens, "adapter": rows.adapter})

    def what_if(self) -> pd.DataFrame:
        return pd.DataFrame(self.forecasts.helpful, columns=FixResult._fields)

    def plan(self) -> pd.DataFrame:
        return pd.DataFrame(self.forecasts.stacked, columns=FixResult._fields)

    def edited(
        self, function: Callable[[dict[str, Any]], Any] | str | Iterable[str]
    ) -> "ReplayAnalysis":
        if isinstance(self.simulation.log.tokenizer, SavedTokenizer):
            raise WhymissError("A saved replay has no tokenizer. Replay the original log instead.")
        if callable(function):
            return ReplayAnalysis(
                self.simulation.rerun(editing.edited(self.simulation.log, function))
            )
        if not isinstance(function, Iterable):
            raise WhymissError(
                f"edited takes a function or the name of a fix, not {function!r:.60}."
            )
        names = getattr(function, "fix", [function] if isinstance(function, str) else function)
        fixed = self.forecasts.replayed(names)
        return ReplayAnalysis(fixed.rerun(_unobserved(fixed.log)))

    def as_log(self) -> bytes:
        """Write the requests as JSON Lines, which can be sent again."""
        rows = log_rows(_as_served(self.simulation))
        lines = "".join(f"{json.dumps(row, ensure_ascii=False, default=str)}\n" for row in rows)
        return lines.encode(errors="replace")

    def capacity(self, model: Any = None) -> pd.DataFrame:
        return chart_data.with_memory(self._capacity, self.simulation.setup, model)

    def sizing(self, model: Any = None) -> Sizing:
        return Sizing(self._diagnosis.sizer, model)

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self.simulation)

    @cached_property
    def forecasts(self) -> FixPlanner:
        return FixPlanner(self._diagnosis, *self._known_forecasts)

    @cached_property
    def tree(self) -> BlockTreeAnalysis:
        return build_tree(self._diagnosis, self._search)

    @cached_property
    def _search(self) -> RequestSearch:
        return RequestSearch(self._diagnosis)

    @cached_property
    def _capacity(self) -> pd.DataFrame:
        return chart_data.by_capacity(self._diagnosis.sizer)

    @cached_property
    def timeline(self) -> pd.DataFrame:
        return chart_data.pool_timeline(self.simulation)

    @cached_property
    def _indexes(self) -> dict[str, int]:
        return {request.id: index for index, request in enumerate(self.simulation.log.requests)}

    def index_of(self, id: str | int) -> int:
        if str(id) not in self._indexes:
            ids = prose.listing(self._indexes, most=5)
            raise WhymissError(f"No request has the id {id!r}. The ids are {ids}.")
        return self._indexes[str(id)]

    @cached_property
    def observation(self) -> summary.ReportedTotals:
        return summary.reported_totals(self.simulation)

    @property
    def exact_disagreements(self) -> pd.DataFrame:
        return self.disagreements if self.observation.is_exact else self.disagreements[:0]

    def headline(self) -> str:
        return summary.headline(self.simulation, self.observation)

    def answer(self) -> str:
        is_predicted = bool(self.reported_shares)
        return answer.of_replay(self.replayed_shares, self._fixes_at_hand, is_predicted)

    def unavoidable_causes(self) -> list[str]:
        return answer.unavoidable_causes(self._fixes_at_hand)

    def answered_causes(self) -> list[str]:
        return [best.cause] if (best := answer.best_fix(self._fixes_at_hand)) else []

    @property
    def _fixes_at_hand(self) -> list[FixResult]:
        """The fixes that help, unless the log is too large to measure them unasked."""
        return self.forecasts.helpful if self.forecasts.is_plan_at_hand else []

    def diff(self, after: Self) -> ComparisonAnalysis:
        """Compare shares of each log's prompt tokens, because logs seldom have one length."""
        sides = {"share_before": self._shares(), "share_after": after._shares()}
        table = pd.DataFrame(sides).fillna(0)
        table["change"] = table.share_after - table.share_before
        worse = {*table.index[table.change >= _NOTICEABLE], Cause.WRONG_HIT}
        return ComparisonAnalysis(
            (self, after),
            f"The share of prompt tokens that hit the cache went from {self.hit_rate:.1%} to "
            f"{after.hit_rate:.1%}.",
            [finding for finding in after.findings if finding.cause in worse],
            table.sort_values("change", ascending=False).reset_index(names="cause"),
            answer.notes_by_side(self.notes(), after.notes()),
            answer=answer.of_comparison(table.reset_index(names="cause"), _NOTICEABLE),
            shares={"Before": self.replayed_shares, "After": after.replayed_shares},
        )

    def _shares(self) -> "pd.Series[float]":
        tokens = self.misses.groupby("cause").tokens.sum()
        if wrong := self.replayed_shares.get(Cause.WRONG_HIT):
            tokens[Cause.WRONG_HIT.value] = wrong
        return tokens / self.requests.prompt_tokens.sum()

    def include(self, name: str, table: pd.DataFrame) -> None:
        """Add a table to what is printed."""
        self._asked_tables[name] = table

    def tables(self) -> Mapping[str, pd.DataFrame]:
        tables = {"requests": self.requests, "misses": self.misses} | self._asked_tables
        if self.asked_sizing:
            tables["sizing"] = self.asked_sizing.table()
        if "observed_tokens" in self.requests:
            tables["disagreements"] = self.disagreements
        return tables

    def printed(self) -> str:
        tables = {"disagreements": self.exact_disagreements} | self._asked_tables
        percentages = dict.fromkeys(("hit_rate", "gain"), "{:.1%}".format)
        parts = [
            f"{name.replace('_', ' ').capitalize()}:\n"
            + table.to_string(index=False, max_rows=20, formatters=percentages)
            for name, table in tables.items()
            if len(table)
        ]
        return "\n\n".join(parts + ([self.asked_sizing.printed()] if self.asked_sizing else []))

    @classmethod
    def from_saved(cls, data: object, source: files.Source) -> Self:
        match data:
            case {"setup": {"server": dict(server)}}:
                server.setdefault("async_scheduling", False)  # It was saved before there was any.
        stored = saved.convert(data, storage.StoredReplay, source)
        return cls(storage.restore_simulation(stored, source), stored)

    def to_saved(self) -> saved.SavedResult:
        data = storage.pack_replay(self.simulation, self.forecasts)
        return saved.SavedResult(self.kind, data, holds_prompts=not self.simulation.log.hash_only)


def _shown(names: list[Any]) -> list[Any]:
    """Hide any credential in a column of names, of which few differ."""
    distinct = dict.fromkeys(names)
    shown = dict(zip(distinct, credentials.each_hidden_with_digest(distinct), strict=True))
    return list(map(shown.__getitem__, names))


def _as_served(simulation: Simulation) -> Log:
    """Return a replay's log with the block size and the replicas that it was served with."""
    log = simulation.log
    if simulation.setup.replicas > 1:
        names = map(simulation.replica_name, range(len(log.requests)))
        pairs = zip(log.requests, names, strict=True)
        requests = [msgspec.structs.replace(one, replica=str(name)) for one, name in pairs]
        log = replace(log, requests=requests)
    return log if log.hash_only else replace(log, block_size=simulation.setup.block_size)


def _unobserved(log: Log) -> Log:
    """Drop the server's reported usage from a log, since it predates an edit."""
    requests = [msgspec.structs.replace(one, **editing.UNOBSERVED) for one in log.requests]
    return replace(log, requests=requests)
