"""Analyses a replay that a real model served, checking each output against an uncached pass."""

from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

import pandas as pd
from msgspec import Struct

from whymiss import credentials, files, prose, saved
from whymiss.findings import Cause, Finding, Note, NoteKind
from whymiss.prefix.analysis import storage
from whymiss.prefix.analysis.replay import ReplayAnalysis
from whymiss.prefix.cache.simulation import Simulation


class Output(NamedTuple):
    """Records what the model generated for one request, with and without the cache."""

    ids: list[int]
    uncached_ids: list[int]
    logit_error: float
    """The largest difference between the two passes, in the logits of the first token."""
    tolerance: float
    ttft: float
    uncached_ttft: float


class _StoredGeneration(Struct):
    replay: storage.StoredReplay
    outputs: list[Output | None]
    notes: list[str]


class GenerationAnalysis(ReplayAnalysis):
    """Extends a replay with the model's output for each request."""

    kind = noun = "generation"

    def __init__(
        self,
        simulation: Simulation,
        outputs: list[Output | None],
        notes: list[str],
        stored: storage.StoredReplay | None = None,
    ) -> None:
        super().__init__(simulation, stored)
        self._outputs = outputs
        self._model_notes = notes

    @cached_property
    def requests(self) -> pd.DataFrame:
        """A replay's columns, and the model's. A rejected request has none of the latter."""
        rows = [self._row(output) if output else {} for output in self._outputs]
        columns = "ttft uncached_ttft logit_error matches text uncached_text output_token_ids"
        measured = pd.DataFrame(rows, columns=columns.split()).astype({"matches": "boolean"})
        return super().requests.join(measured)

    @cached_property
    def findings(self) -> list[Finding]:
        return [
            self._measured(found) if found.cause == Cause.WRONG_HIT else found
            for found in super().findings
        ]

    def notes(self) -> list[Note]:
        # Here the model gives the replies that the log lacks.
        kept = [note for note in super().notes() if note.kind != NoteKind.NO_REPLIES]
        return [*map(Note, self._model_notes), *kept]

    def to_saved(self) -> saved.SavedResult:
        outputs = deepcopy(self._outputs)
        replies = [ids for output in outputs if output for ids in (output.ids, output.uncached_ids)]
        replay = storage.pack_replay(self.simulation, self.forecasts, replies)
        data = _StoredGeneration(replay, outputs, self._model_notes)
        return saved.SavedResult(self.kind, data, holds_prompts=True)

    @classmethod
    def from_saved(cls, data: object, source: files.Source) -> Self:
        stored = saved.convert(data, _StoredGeneration, source)
        simulation = storage.restore_simulation(stored.replay, source)
        if len(stored.outputs) != len(simulation.outcomes):
            raise saved.damaged(source, "its outputs do not match its requests")
        return cls(simulation, stored.outputs, stored.notes, stored.replay)

    def _row(self, output: Output) -> dict[str, object]:
        return {
            "ttft": output.ttft,
            "uncached_ttft": output.uncached_ttft,
            "logit_error": output.logit_error,
            "matches": output.logit_error <= output.tolerance,
            "text": self._text(output.ids),
            "uncached_text": self._text(output.uncached_ids),
            "output_token_ids": output.ids,
        }

    def _text(self, ids: list[int]) -> str:
        log = self.simulation.log
        text = log.tokenizer.decode(ids) if log.tokenizer else " ".join(map(str, ids))
        return str(log.secrets.masked(text, credentials.hide))

    def _measured(self, found: Finding) -> Finding:
        rows = self.requests[self.requests.id.isin(found.where)]
        worst = rows.loc[rows.logit_error.idxmax()]
        return replace(
            found,
            summary=found.summary + f" Measured: logits are off by up to {worst.logit_error:.2g}.",
            evidence={
                **found.evidence,
                f"reply to {worst.id}": repr(worst.text),
                "its reply with no cache": repr(worst.uncached_text),
            },
        )

    def headline(self) -> str:
        served, wrong = self.requests.matches.count(), int((~self.requests.matches).sum())
        verdict = "Every output matches"
        if wrong:
            verdict = f"{wrong:,} of {prose.count(served, 'output')} did not match"
        return f"{verdict} an uncached pass. {super().headline()}"
