"""Conversations as strips of turns, each turn split into its hit and the causes of its miss."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from whymiss.findings import Cause, Finding, grouped
from whymiss.prefix.analysis import shares
from whymiss.prefix.analysis.shares import HIT, Shares
from whymiss.prefix.causes.diagnosis import Diagnosis
from whymiss.prefix.causes.shortfalls import reported_tokens

_MOST_STRIPS = 4
_FEWEST_STRIPS = 2


class Strip(NamedTuple):
    ids: list[str]
    turns: list[Shares]

    @property
    def broken(self) -> list[int]:
        """The turns that lost tokens to a fault. The first counts only if the second did too."""
        faulty = [at for at, turn in enumerate(self.turns) if shares.faults(turn)]
        return [at for at in faulty if at or 1 in faulty]

    @property
    def losses(self) -> Counter[str]:
        lost = Counter[str]()
        for turn in self.turns[1:]:
            lost.update(shares.faults(turn))
        return lost


class Selection(NamedTuple):
    """The conversations worth a look, out of all that have two turns or more."""

    strips: list[Strip]
    total: int
    broken: int


def select(diagnosis: Diagnosis, shortfalls: Sequence[Finding]) -> Selection:
    """The worst conversation for each cause, then the next worst, or else the longest."""
    requests = diagnosis.log.requests
    fell_short = {name: found.cause for found in shortfalls for name in found.where}

    def conversation(index: int) -> Hashable:
        request = requests[index]
        by_history = request.chat or not request.session
        return diagnosis.conversations.first[index] if by_history else request.session

    strips = [
        Strip(
            [requests[index].id for index in own],
            [_turn(diagnosis, index, fell_short.get(requests[index].id)) for index in own],
        )
        for own in grouped(range(len(requests)), conversation).values()
        if len(own) > 1
    ]
    strips.sort(key=lambda strip: (-strip.losses.total(), -len(strip.turns)))
    by_cause = grouped(
        (strip for strip in strips if strip.losses), lambda strip: strip.losses.most_common(1)[0][0]
    )
    chosen = [worst for worst, *_ in by_cause.values()][:_MOST_STRIPS]
    others = [strip for strip in strips[:_FEWEST_STRIPS] if strip not in chosen]
    chosen += others[: max(_FEWEST_STRIPS - len(chosen), 0)]
    return Selection(chosen, len(strips), sum(map(len, by_cause.values())))


def _turn(diagnosis: Diagnosis, index: int, shortfall: Cause | None) -> Shares:
    """A turn by the replay, but with the server's own hit where that fell short."""
    request = diagnosis.log.requests[index]
    tokens = Counter[str](dict[str, int](diagnosis.tokens_by_cause(index).items()))
    wrong = sum(span.end - span.start for span in diagnosis.wrong_hits.get(index, ()))
    hit = request.prompt_length - tokens.total() - wrong
    if shortfall:
        served = round((request.observed or 0) * request.prompt_length / reported_tokens(request))
        tokens[shortfall] += max(hit - served, 0)
        hit = min(hit, served)
    return shares.ordered({HIT: hit, Cause.WRONG_HIT: wrong, **tokens})
