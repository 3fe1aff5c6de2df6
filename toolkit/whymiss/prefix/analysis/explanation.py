"""Compares one request with the closest earlier one."""

from collections.abc import Iterator, Mapping
from functools import cached_property

import pandas as pd

from whymiss import prose
from whymiss.analysis import Analysis
from whymiss.prefix.causes.diagnosis import Diagnosis
from whymiss.prefix.causes.fields import quoted_path
from whymiss.prefix.requests.model import Request, common_length
from whymiss.sensitive import fill

HIT, SAME, DIFFERS, REPEATED, REST = "hit", "same", "differs", "repeated", "rest"

_MOST_PRINTED = 30
_EDGE = 26

_Part = tuple[int, int, str]


class ExplanationAnalysis(Analysis):
    """Shows which spans of one request hit, and why the others missed."""

    kind = "explanation"
    noun = "request"

    def __init__(self, diagnosis: Diagnosis, index: int) -> None:
        self._diagnosis = diagnosis
        self._index = index
        self._log = diagnosis.log
        self.request = self._log.requests[index]
        closest = diagnosis.closest(index)
        self._earlier = None if closest is None else self._log.requests[closest]

    @property
    def closest(self) -> str | None:
        return self._earlier.id if self._earlier else None

    @property
    def other_key(self) -> str:
        """What the closest request's key has that this one's does not, in words."""
        current, prior = self.request, self._earlier
        if prior and prior.adapter != current.adapter:
            return f"on {prior.adapter.name if prior.adapter else 'the base model'}"
        return "under another salt" if prior and prior.salt != current.salt else ""

    @cached_property
    def first_difference(self) -> int | None:
        if self._earlier is None:
            return None
        at = common_length(self.request.tokens, self._earlier.tokens) * self._log.tokens_per_id
        return at if at < min(self.request.prompt_length, self._earlier.fed_length) else None

    @cached_property
    def spans(self) -> pd.DataFrame:
        diagnosis, index = self._diagnosis, self._index
        misses = diagnosis.misses[index]
        spans = [*diagnosis.wrong_hits.get(index, ()), *misses]
        parts = [(span.start, span.end, span.cause.value) for span in spans]
        return self._table(self.request, _filled(parts, self.request.prompt_length, HIT))

    @cached_property
    def closest_spans(self) -> pd.DataFrame:
        if self._earlier is None:
            return self._table(self.request, iter(()))
        length, at = self._earlier.fed_length, self.first_difference
        parts = [(0, min(length, self.request.prompt_length) if at is None else at, SAME)]
        found = self._diagnosis.divergences.get(self._index)
        if found and self._log.requests[found.earlier] is self._earlier:
            parts.append((found.at, found.resync.prior_start, DIFFERS))
            parts += sorted((start, end, REPEATED) for _, _, start, end in found.repeats)
        return self._table(self._earlier, _filled(parts, length, REST))

    def _table(self, request: Request, parts: Iterator[_Part]) -> pd.DataFrame:
        cut = _cut(parts, self.first_difference)
        rows = [
            (start, end, outcome, self._log.shown_text(request, start, end))
            for start, end, outcome in cut
        ]
        return pd.DataFrame(rows, columns=["start", "end", "outcome", "text"])

    def headline(self) -> str:
        request, diagnosis = self.request, self._diagnosis
        causes = diagnosis.tokens_by_cause(self._index)
        hit = request.prompt_length - sum(causes.values())
        missed = prose.listing(f"{tokens:,} {cause}" for cause, tokens in causes.items())
        sentence = f"Request {request.id} hit {hit:,} of {request.prompt_length:,} tokens"
        if request.observed is not None:
            sentence += f" (the server reported {request.observed:,})"
        sentence += f". The others, by cause: {missed}."
        if found := diagnosis.divergences.get(self._index):
            earlier = self._log.requests[found.earlier].id
            place = quoted_path(found.field.name)
            sentence += fill(
                " It parts from request {} at token {:,}, in {}.", earlier, found.at, place
            )
        return sentence

    def printed(self) -> str:
        sides = {
            f"Request {self.request.id}": self.spans,
            f"Request {self.closest}": self.closest_spans,
        }
        lines = []
        for title, spans in sides.items() if self.closest else list(sides.items())[:1]:
            lines.append(f"{title}:")
            for start, end, outcome, text in spans.head(_MOST_PRINTED).itertuples(index=False):
                lines.append(f"{start:>8,} to {end:<8,} {outcome:<18} {_both_ends(text)!r}")
        return "\n".join(lines)

    def tables(self) -> Mapping[str, pd.DataFrame]:
        return {"spans": self.spans, "closest_spans": self.closest_spans}


def _both_ends(text: str) -> str:
    return text if len(text) <= 2 * _EDGE else f"{text[:_EDGE]}…{text[-_EDGE:]}"


def _filled(parts: list[_Part], length: int, filler: str) -> Iterator[_Part]:
    """Make parts cover 0 to `length` exactly. Gaps get `filler`, and overlaps go to the first."""
    done = 0
    for start, end, outcome in [*parts, (length, length, filler)]:
        if start > done:
            yield done, start, filler
        if end > max(start, done):
            yield max(start, done), end, outcome
        done = max(done, start, end)


def _cut(parts: Iterator[_Part], at: int | None) -> Iterator[_Part]:
    """Split the parts at the first difference, so that it can be marked."""
    for start, end, outcome in parts:
        if at is not None and start < at < end:
            yield start, at, outcome
            start = at
        yield start, end, outcome
