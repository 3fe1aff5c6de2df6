"""A replay's first sentence, which leads with the server's own figures if the log has them."""

from collections import Counter

from whymiss import prose
from whymiss.prefix.analysis.reported import Observation
from whymiss.prefix.cache.routing import LOGGED
from whymiss.prefix.cache.rules import describe
from whymiss.prefix.cache.simulation import Simulation


def of(simulation: Simulation, observed: Observation) -> str:
    log, server = simulation.log, _server(simulation)
    count = prose.count(len(log.requests), "request")
    cut = sum(request.logged_length is not None for request in log.requests)
    share = f"{simulation.hit_rate:.1%}"
    share = f"At least {share}" if cut else f"An estimated {share}" if log.is_estimate else share
    if observed.hit_rate is None:
        return (
            f"{share} of prompt tokens hit the cache: {simulation.cached_tokens:,} of "
            f"{simulation.prompt_tokens:,}, over {count} ({server})."
        )
    reusable = f"{share} were reusable ({server})."
    if cut == len(log.requests) and not simulation.cached_tokens:
        reusable = "Without the prompts, what was reusable is unknown."
    if observed.is_exact:
        verdict = f"{observed.differing:,} of them differ" if observed.differing else "all match"
        reusable += f" Compared with the replay request by request, {verdict}."
    if not observed.unreported:
        return (
            f"The server reported {observed.hit_rate:.1%} of prompt tokens as cached: "
            f"{observed.cached:,} of {observed.total:,}, over {count}. {reusable}"
        )
    least, most = observed.bounds
    return (
        f"The server cached between {least:.1%} and {most:.1%} of prompt tokens: it reported no "
        f"count for {len(log.requests) - observed.requests:,} of {count}. {reusable}"
    )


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
