"""The result of a replay: its tables, findings and fixes, and how it is saved."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import msgspec
import pandas as pd

from whymiss import credentials, files, prose, provenance, saved
from whymiss.errors import WhymissError
from whymiss.findings import Cause, Finding, Note, ranked
from whymiss.prefix.cache.simulation import Simulation
from whymiss.prefix.causes import shortfalls, wording
from whymiss.prefix.causes.diagnosis import Diagnosis
from whymiss.prefix.fixes import editing
from whymiss.prefix.fixes.forecasts import Forecast, Forecasts
from whymiss.prefix.fixes.rows import rows_of
from whymiss.prefix.requests.model import Log
from whymiss.prefix.requests.tokenizers import SavedTokenizer
from whymiss.prefix.results import (
    assumptions,
    headline,
    reported,
    shares,
    storage,
    strips,
    timeline,
    trends,
)
from whymiss.prefix.results.explanation import Explanation
from whymiss.prefix.results.pool_tree import tree_of
from whymiss.prefix.results.tree import BlockTree
from whymiss.results import Comparison, Result

_NOTICEABLE = 0.01
_RANDOM_ROOT = (
    "This server starts its hash chains from random bytes unless PYTHONHASHSEED is set. Hits are "
    "the same, but to see its hashes pass Rules(seed=...)."
)


class Replay(Result):
    """What the cache did with each request. Causes are worked out when they are first asked for."""

    _noun = "replay"

    def __init__(self, simulation: Simulation, stored: storage.StoredReplay | None = None) -> None:
        """`stored` is what a replay was opened from, which holds its measured fixes."""
        self._simulation = simulation
        self._known_forecasts = (stored.forecasts, stored.plan) if stored else ()
        self._asked_tables: dict[str, pd.DataFrame] = {}

    @property
    def hit_rate(self) -> float:
        """Cached prompt tokens over all prompt tokens, for the whole log."""
        return self._simulation.hit_rate

    @property
    def observed_hit_rate(self) -> float | None:
        """The same by the server's own figures, over the requests that have them, or None."""
        return self._observation.hit_rate

    @cached_property
    def requests(self) -> pd.DataFrame:
        """A row a request. `observed_tokens` is there if the server reported any cached tokens.

        With a `Server` it also has `preemptions`, and `first_token_seconds` on the modelled clock.
        """
        simulation = self._simulation
        requests, services = simulation.log.requests, simulation.services
        size = simulation.setup.block_size
        names = [request.adapter and request.adapter.name for request in requests]
        table = pd.DataFrame(
            {
                "id": [request.id for request in requests],
                "adapter": pd.Series(credentials.each_sealed(names), dtype=object),
                "prompt_tokens": [request.prompt_length for request in requests],
                "cached_tokens": [service.hit_blocks * size for service in services],
                "output_tokens": [request.output_length for request in requests],
                "evicted_blocks": [service.evicted_blocks for service in services],
                "status": [service.status for service in services],
                "replica": credentials.each_sealed(
                    map(simulation.replica_name, range(len(requests)))
                ),
            }
        )
        if scheduled := [service.scheduling for service in services if service.scheduling]:
            table["output_tokens"] += [request.unseen_output for request in requests]
            table["preemptions"] = [one.preemptions for one in scheduled]
            waits = [one.first_token_seconds for one in scheduled]
            table["first_token_seconds"] = pd.Series(waits, dtype=float)
        observed = [request.observed for request in requests]
        if any(tokens is not None for tokens in observed):
            table.insert(4, "observed_tokens", pd.array(observed, dtype="Int64"))
        return table

    @cached_property
    def misses(self) -> pd.DataFrame:
        """A row for each request and cause. They sum to the request's missed tokens."""
        return self._diagnosis.table()

    @property
    def disagreements(self) -> pd.DataFrame:
        """The requests for which the server reported other cached tokens than predicted."""
        table = self.requests.reindex(
            columns=["id", "adapter", "prompt_tokens", "cached_tokens", "observed_tokens"]
        )
        table = table[table.observed_tokens.notna()]
        return table[table.observed_tokens != table.cached_tokens]

    @cached_property
    def _findings(self) -> list[Finding]:
        return ranked([*self._shortfalls, *self._predicted])

    @cached_property
    def _predicted(self) -> list[Finding]:
        return wording.findings(self._diagnosis, self._forecasts.sentence)

    @cached_property
    def _shortfalls(self) -> list[Finding]:
        return shortfalls.findings(self._simulation)

    @property
    def _replayed_shares(self) -> shares.Shares:
        return shares.of_replay(self._simulation.prompt_tokens, self._predicted)

    @property
    def _reported_shares(self) -> shares.Shares:
        """Empty if the server reported nothing, or just what the replay gives."""
        observed = self._observation
        agrees = observed.is_exact and not observed.differing
        return {} if agrees else shares.of_server(observed, self._shortfalls)

    @cached_property
    def _conversations(self) -> strips.Selection:
        return strips.select(self._diagnosis, self._shortfalls)

    def _notes(self) -> list[Note]:
        notes = assumptions.notes(self._simulation)
        if not self._simulation.setup.has_known_root:
            notes.append(Note(_RANDOM_ROOT))
        return notes

    def block_hashes(self, id: str | int) -> list[str]:
        """vLLM's hash of each full block of a request's prompt and output, in hex."""
        if self._simulation.log.hash_only:
            raise WhymissError("A hash-only trace has no tokens to make vLLM's hashes from.")
        return self._simulation.block_hashes(self._index_of(id))

    @provenance.tracked
    def explain(self, id: str | int) -> Explanation:
        """One request beside the closest earlier one, with what hit and what was lost."""
        return Explanation(self._diagnosis, self._index_of(id))

    @provenance.tracked
    def tree(self) -> BlockTree:
        """Every block that was stored, as a tree to colour by adapter, cause or reuse."""
        return self._tree

    def what_if(self) -> pd.DataFrame:
        """The log replayed with each suggested fix that saves tokens, best first."""
        return pd.DataFrame(self._forecasts.helpful, columns=Forecast._fields)

    def plan(self) -> pd.DataFrame:
        """The fixes to make, in order, with the hit rate after each.

        The log is diagnosed again after each, so that one fault cannot hide another.
        """
        return pd.DataFrame(self._forecasts.stacked, columns=Forecast._fields)

    @provenance.tracked
    def edited(self, function: Callable[[dict[str, Any]], Any] | str | Iterable[str]) -> "Replay":
        """Another replay, with `function(body) -> body` applied to each request.

        It also takes a fix from `what_if` by its name, or several in order, such as `plan().fix`.
        """
        if isinstance(self._simulation.log.tokenizer, SavedTokenizer):
            raise WhymissError("A saved replay has no tokenizer. Replay the original log instead.")
        if callable(function):
            return Replay(self._simulation.varied(editing.edited(self._simulation.log, function)))
        if not isinstance(function, Iterable):
            raise WhymissError(
                f"edited takes a function or the name of a fix, not {function!r:.60}."
            )
        names = getattr(function, "fix", [function] if isinstance(function, str) else function)
        fixed = self._forecasts.replayed(names)
        return Replay(fixed.varied(_unobserved(fixed.log)))

    def save(self, path: files.PathLike, *, as_log: bool = False) -> Path:
        """Write a file that `load` opens. `as_log` writes just the requests, as JSON Lines."""
        if not as_log:
            return self._save(path)
        self._check_destination(path)
        rows = rows_of(_as_served(self._simulation))
        lines = "".join(f"{json.dumps(row, ensure_ascii=False, default=str)}\n" for row in rows)
        return files.write_atomically(path, lines.encode(errors="replace"))

    def capacity(self, model: Any = None) -> pd.DataFrame:
        """The hit rate at a range of pool sizes. With a model's config, also their size in GiB."""
        return trends.with_memory(self._capacity, self._simulation.setup, model)

    def plot(self, chart: str = "causes", *, model: Any = None) -> Any:
        """A matplotlib figure: "causes" over time, "capacity", or hit rate by "adapters".

        With a server, "timeline" shows pool use, hits and preemptions over modelled time.
        """
        return self._plot(chart, model)

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        return Diagnosis(self._simulation)

    @cached_property
    def _forecasts(self) -> Forecasts:
        return Forecasts(self._diagnosis, *self._known_forecasts)

    @cached_property
    def _tree(self) -> BlockTree:
        return tree_of(self._diagnosis)

    @cached_property
    def _capacity(self) -> pd.DataFrame:
        return trends.by_capacity(self._simulation)

    @cached_property
    def _timeline(self) -> pd.DataFrame:
        return timeline.periods(self._simulation)

    @cached_property
    def _indexes(self) -> dict[str, int]:
        return {request.id: index for index, request in enumerate(self._simulation.log.requests)}

    def _index_of(self, id: str | int) -> int:
        if str(id) not in self._indexes:
            ids = prose.listing(self._indexes, most=5)
            raise WhymissError(f"No request has the id {id!r}. The ids are {ids}.")
        return self._indexes[str(id)]

    @cached_property
    def _observation(self) -> reported.Observation:
        return reported.observation_of(self._simulation)

    @property
    def _exact_disagreements(self) -> pd.DataFrame:
        return self.disagreements if self._observation.is_exact else self.disagreements[:0]

    def _headline(self) -> str:
        return headline.of(self._simulation, self._observation)

    def _diff(self, after: Self) -> Comparison:
        """Compare shares of each log's prompt tokens, because logs seldom have one length."""
        sides = {"share_before": self._shares(), "share_after": after._shares()}
        table = pd.DataFrame(sides).fillna(0)
        table["change"] = table.share_after - table.share_before
        worse = {*table.index[table.change >= _NOTICEABLE], Cause.WRONG_HIT}
        return Comparison(
            (self, after),
            f"The share of prompt tokens that hit the cache went from {self.hit_rate:.1%} to "
            f"{after.hit_rate:.1%}.",
            [finding for finding in after._findings if finding.cause in worse],
            table.sort_values("change", ascending=False).reset_index(names="cause"),
            dict.fromkeys([*self._notes(), *after._notes()]),
        )

    def _shares(self) -> "pd.Series[float]":
        return self.misses.groupby("cause").tokens.sum() / self.requests.prompt_tokens.sum()

    def _include(self, name: str, table: pd.DataFrame) -> None:
        """Add a table to what is printed."""
        self._asked_tables[name] = table

    def _tables(self) -> Mapping[str, pd.DataFrame]:
        tables = {"requests": self.requests, "misses": self.misses} | self._asked_tables
        if "observed_tokens" in self.requests:
            tables["disagreements"] = self.disagreements
        return tables

    def _printed(self) -> str:
        tables = {"disagreements": self._exact_disagreements} | self._asked_tables
        percentages = dict.fromkeys(("hit_rate", "gain"), "{:.1%}".format)
        return "\n\n".join(
            f"{name.replace('_', ' ').capitalize()}:\n"
            + table.to_string(index=False, max_rows=20, formatters=percentages)
            for name, table in tables.items()
            if len(table)
        )

    def _evidence(self) -> saved.Evidence:
        data = storage.stored(self._simulation, self._forecasts)
        return saved.Evidence("replay", data, holds_prompts=not self._simulation.log.hash_only)


def _as_served(simulation: Simulation) -> Log:
    """A replay's log, with the block size and the replicas that it was served with."""
    log = simulation.log
    if simulation.setup.replicas > 1:
        names = map(simulation.replica_name, range(len(log.requests)))
        pairs = zip(log.requests, names, strict=True)
        requests = [msgspec.structs.replace(one, replica=str(name)) for one, name in pairs]
        log = replace(log, requests=requests)
    return log if log.hash_only else replace(log, block_size=simulation.setup.block_size)


def _unobserved(log: Log) -> Log:
    """A log without the server's figures, which describe it as it was before an edit."""
    blank = dict.fromkeys(("observed", "observed_prompt", "observed_written"))
    return replace(log, requests=[msgspec.structs.replace(one, **blank) for one in log.requests])


def reopen(data: object, source: files.Source) -> Replay:
    stored = saved.convert(data, storage.StoredReplay, source)
    return Replay(storage.restored(stored, source), stored)
