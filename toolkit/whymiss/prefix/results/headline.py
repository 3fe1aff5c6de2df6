"""A replay's first sentence, which leads with the server's own figures if the log has them."""

from collections import Counter
from typing import NamedTuple

from whymiss import prose
from whymiss.prefix.cache.routing import LOGGED
from whymiss.prefix.cache.rules import describe
from whymiss.prefix.cache.simulation import Simulation
from whymiss.prefix.causes.shortfalls import reported_tokens


class Observation(NamedTuple):
    """Totals over the requests for which the server gave cached tokens."""

    requests: int
    cached: int
    total: int
    reusable_share: float
    differing: int
    is_exact: bool
    """Whether the server's prompts are ours to the token, so that exact counts compare."""

    @property
    def hit_rate(self) -> float | None:
        return self.cached / self.total if self.total else None


def observation_of(simulation: Simulation) -> Observation:
    log, size = simulation.log, simulation.setup.block_size
    served = zip(log.requests, simulation.services, strict=True)
    pairs = [
        (one, service.hit_blocks * size) for one, service in served if one.observed is not None
    ]
    same_lengths = all(one.observed_prompt in (None, one.prompt_length) for one, _ in pairs)
    return Observation(
        requests=len(pairs),
        cached=sum(one.observed or 0 for one, _ in pairs),
        total=sum(reported_tokens(one) for one, _ in pairs),
        reusable_share=sum(hit for _, hit in pairs)
        / max(sum(one.prompt_length for one, _ in pairs), 1),
        differing=sum(one.observed != hit for one, hit in pairs),
        is_exact=same_lengths and not log.is_estimate,
    )


def of(simulation: Simulation, observed: Observation) -> str:
    log, server = simulation.log, _server(simulation)
    count = prose.count(len(log.requests), "request")
    estimated = "An estimated " if log.is_estimate else ""
    if observed.hit_rate is None:
        return (
            f"{estimated}{simulation.hit_rate:.1%} of prompt tokens hit the cache: "
            f"{simulation.cached_tokens:,} of {simulation.prompt_tokens:,}, over {count} "
            f"({server})."
        )
    if observed.requests < len(log.requests):
        count = f"the {observed.requests:,} of {count} that have its figures"
    verdict = f"{observed.differing:,} of them differ" if observed.differing else "all match"
    return (
        f"The server reported {observed.hit_rate:.1%} of prompt tokens as cached: "
        f"{observed.cached:,} of {observed.total:,}, over {count}. "
        f"{estimated}{observed.reusable_share:.1%} were reusable ({server})."
    ) + (f" Compared with the replay request by request, {verdict}." if observed.is_exact else "")


def _server(simulation: Simulation) -> str:
    setup = simulation.setup
    pool = f"a pool of {setup.num_blocks:,}" if setup.num_blocks else "an unbounded pool"
    if setup.replicas > 1:
        logged = "logged " if setup.routing == LOGGED else ""
        pool += f" on each of {setup.replicas} {logged}replicas"
    if (models := simulation.pool_count // setup.replicas) > 1:
        pool += f" for each of {models} base models"
    if setup.server:
        counts = Counter(setup.server.groups).items()
        groups = " + ".join(f"{count} {kind}" if count > 1 else kind for kind, count in counts)
        pool += f", {groups} layers, " + ("one at a time" if simulation.is_serial else "timed")
    return f"{describe(setup.rules)}, {setup.block_size}-token blocks, {pool}"
