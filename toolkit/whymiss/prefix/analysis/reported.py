"""The server's own count of cached tokens, added up over a log."""

from typing import NamedTuple

from whymiss.findings import Note, NoteKind
from whymiss.prefix.cache.simulation import Simulation
from whymiss.prefix.causes.shortfalls import reported_tokens
from whymiss.prefix.requests.model import Log

_DISAGREEMENT = 0.2
"""A server's own rate covers other requests too, so a smaller gap means nothing."""


class Observation(NamedTuple):
    """Totals over the requests for which the server gave cached tokens."""

    requests: int
    cached: int
    total: int
    unreported: int
    """The prompt tokens of all other requests."""
    differing: int
    is_exact: bool
    """Whether the server's prompts are ours to the token, so that exact counts compare."""

    @property
    def hit_rate(self) -> float | None:
        return self.cached / self.total if self.total else None

    @property
    def bounds(self) -> tuple[float, float]:
        """The rate over the whole log if every unreported token missed, and if every one hit."""
        whole = self.total + self.unreported
        return self.cached / whole, (self.cached + self.unreported) / whole


def observation_of(simulation: Simulation) -> Observation:
    log, size = simulation.log, simulation.setup.block_size
    served = zip(log.requests, simulation.services, strict=True)
    pairs = [
        (one, service.hit_blocks * size) for one, service in served if one.observed is not None
    ]
    are_ours = all(
        one.observed_prompt in (None, one.prompt_length) and one.logged_length is None
        for one, _ in pairs
    )
    return Observation(
        requests=len(pairs),
        cached=sum(one.observed or 0 for one, _ in pairs),
        total=sum(reported_tokens(one) for one, _ in pairs),
        unreported=sum(reported_tokens(one) for one in log.requests if one.observed is None),
        differing=sum(one.observed != hit for one, hit in pairs),
        is_exact=are_ours and not log.is_estimate,
    )


def check_against(log: Log, own_rate: float) -> None:
    """Warn if the requests' usage contradicts the rate that the server itself logged.

    Zeros from a server that hits are no counts, and are dropped.
    """
    counted = [request for request in log.requests if request.observed is not None]
    if not counted:
        return
    cached = sum(request.observed or 0 for request in counted)
    rate = cached / sum(map(reported_tokens, counted))
    both = f"The sources disagree: the server's own hit rate is {own_rate:.1%}, and the usage in "
    if own_rate and not cached:
        for request in counted:
            request.observed = request.observed_written = None
        warning = (
            "its replies is all zeros. So that usage is not reported, and was not used. vLLM "
            "reports it under --enable-prompt-tokens-details, and a gateway may drop it."
        )
    elif abs(rate - own_rate) > _DISAGREEMENT:
        warning = f"its replies gives {rate:.1%}. They may cover other requests or another time."
    else:
        return
    log.notes.insert(0, Note(both + warning, NoteKind.DAMAGE))
