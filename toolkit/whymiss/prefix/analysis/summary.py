"""Summarises a replay: the server's own totals, the headline, the notes and the token shares."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import median
from typing import NamedTuple

from whymiss import prose
from whymiss.findings import Cause, Finding, Note, NoteKind
from whymiss.prefix.cache.model_config import RECURRENT
from whymiss.prefix.cache.routing import LOGGED
from whymiss.prefix.cache.rules import RELEASES, describe_rules
from whymiss.prefix.cache.server import MAX_NUM_BLOCKS, is_hybrid
from whymiss.prefix.cache.simulation import Simulation
from whymiss.prefix.causes.observed_misses import reported_tokens
from whymiss.prefix.requests.model import Log

_DISAGREEMENT = 0.2
"""A server's own rate covers other requests too, so a smaller gap means nothing."""

_LONG_WAIT_SECONDS = 30
_SMALL_FOR_STATE = 128
_FULL_ONLY = (
    "The replay models full attention only. Sliding-window and hybrid models follow other rules: "
    "for those, give the server's groups or its model."
)
_OVERLAP = (
    "The replay serves one request at a time, and the pool filled. Overlapping requests hit 5 to "
    "10% fewer tokens in a trial. With server= and a time for each request, they overlap here too."
)
_CPU_TIER = "A load from the CPU tier takes one step, and a hit there counts as any other."
_DRAFTS = "Every draft is taken as rejected, so replies take longer here than on the server."

HIT = "hit"
OFFLOADED = "hit in CPU memory"
OTHER_MISSES = "other misses"
UNREPORTED = "unreported"
NO_CAUSE = (HIT, OFFLOADED, OTHER_MISSES, UNREPORTED)
ORDINARY = (Cause.BLOCK_BOUNDARY, Cause.NEW)
"""The causes that a healthy cache has too."""

Shares = dict[str, int]
"""Tokens by outcome, in the order to draw them: hits, faults by their cost, ordinary misses."""


class ReportedTotals(NamedTuple):
    """Totals the usage of the requests for which the server reported cached tokens."""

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


def reported_totals(simulation: Simulation) -> ReportedTotals:
    log, size = simulation.log, simulation.setup.block_size
    served = zip(log.requests, simulation.outcomes, strict=True)
    pairs = [
        (one, outcome.hit_blocks * size) for one, outcome in served if one.observed is not None
    ]
    are_ours = all(
        one.observed_prompt in (None, one.prompt_length) and one.logged_length is None
        for one, _ in pairs
    )
    return ReportedTotals(
        requests=len(pairs),
        cached=sum(one.observed or 0 for one, _ in pairs),
        total=sum(reported_tokens(one) for one, _ in pairs),
        unreported=sum(reported_tokens(one) for one in log.requests if one.observed is None),
        differing=sum(one.observed != hit for one, hit in pairs),
        is_exact=are_ours and not log.is_estimate,
    )


def check_reported_rate(log: Log, own_rate: float) -> None:
    """Warn if the requests' usage contradicts the rate that the server itself logged.

    If the server hits but every request reports zero, the zeros are dropped as unreported.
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


def headline(simulation: Simulation, observed: ReportedTotals) -> str:
    """Write a replay's first sentence, leading with the server's own figures if there are any."""
    log, server = simulation.log, _describe_setup(simulation)
    count = prose.count(len(log.requests), "request")
    cut = sum(request.logged_length is not None for request in log.requests)
    share = f"{simulation.hit_rate:.1%}"
    share = f"At least {share}" if cut else f"An estimated {share}" if log.is_estimate else share
    offloaded = simulation.offloaded_tokens
    from_cpu = f" In the replay, {offloaded:,} came from CPU memory." * bool(offloaded)
    if observed.hit_rate is None:
        return (
            f"{share} of prompt tokens hit the cache: {simulation.cached_tokens:,} of "
            f"{simulation.prompt_tokens:,}, over {count} ({server}).{from_cpu}"
        )
    reusable = f"{share} were reusable ({server}).{from_cpu}"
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


def _describe_setup(simulation: Simulation) -> str:
    setup = simulation.setup
    pool = f"a pool of {setup.num_blocks:,}" if setup.num_blocks else "an unbounded pool"
    if setup.server and (blocks := setup.server.offload_blocks):
        is_bounded = blocks < MAX_NUM_BLOCKS
        pool += f" and a CPU tier of {blocks:,}" if is_bounded else " and an unbounded CPU tier"
    if setup.replicas > 1:
        logged = "logged " if setup.routing == LOGGED else ""
        pool += f" on each of {setup.replicas} {logged}replicas"
    if (models := simulation.pool_count // setup.replicas) > 1:
        pool += f" for each of {models} base models"
    if setup.server:
        counts = Counter(setup.server.groups).items()
        groups = " + ".join(f"{count} {kind}" if count > 1 else kind for kind, count in counts)
        pool += f", {groups} layers, " + ("one at a time" if simulation.is_serial else "timed")
    return f"{describe_rules(setup.rules)}, {setup.block_size}-token blocks, {pool}"


def replay_notes(simulation: Simulation) -> list[Note]:
    """List the log's own notes, then what the replay assumed."""
    found = simulation.log.notes
    if simulation.setup.server:
        unseen = Note(
            "The trace has hashes and no text. A reply takes the time and the blocks of its "
            "output_length, but no request can hit it, and whatever follows a divergence is new."
        )
        found = [unseen if note.kind == NoteKind.PROMPTS_ALONE else note for note in found]
    return [*found, *map(Note, model_limits(simulation))]


def model_limits(simulation: Simulation) -> Iterator[str]:
    server = simulation.setup.server
    if server is None:
        yield _FULL_ONLY
    else:
        serial = " The log has no times, so requests ran one at a time." * simulation.is_serial
        yield (
            f"Times are modelled, not measured: a step takes {server.step_seconds * 1e3:g} ms, and "
            f"{server.token_seconds * 1e3:g} ms more for each token in it. Scheduling is "
            f"{'async' if server.async_scheduling else 'synchronous'}.{serial}"
        )
        yield from [_CPU_TIER] * bool(server.offload_blocks) + [_DRAFTS] * bool(
            server.speculative_tokens
        )
        yield from _overload(simulation)
    if server and RECURRENT in server.groups and simulation.setup.block_size < _SMALL_FOR_STATE:
        yield (
            f"Blocks hold {simulation.setup.block_size} tokens here. With recurrent state vLLM "
            "usually makes them several hundred, which hits less. Give the server's own "
            "block_size, or model=."
        )
    if is_hybrid(server) and not RELEASES[simulation.setup.rules.release].has_retention_interval:
        yield "The rules for windows and recurrent state are vLLM 0.35's, whatever the release."
    if simulation.is_serial and any(outcome.evicted_blocks for outcome in simulation.outcomes):
        yield _OVERLAP


def _overload(simulation: Simulation) -> Iterator[str]:
    scheduled = (outcome.scheduling for outcome in simulation.outcomes)
    waits = [one.first_token_seconds for one in scheduled if one and one.first_token_seconds]
    if not simulation.is_serial and waits and median(waits) > _LONG_WAIT_SECONDS:
        yield (
            f"The modelled server falls behind: the median request waits {median(waits):,.0f} s "
            "for its first token. If the real one kept up, give it more replicas or a faster clock."
        )


def replayed_shares(simulation: Simulation, findings: Sequence[Finding]) -> Shares:
    """Split the prompt tokens into correct hits and each cause, as the replay predicts."""
    lost = _by_cause(findings)
    hit = simulation.prompt_tokens - lost.total()
    offloaded = min(simulation.offloaded_tokens, hit)  # Some may be wrong hits.
    return in_drawing_order({HIT: hit - offloaded, OFFLOADED: offloaded, **lost})


def reported_shares(observed: ReportedTotals, observed_misses: Sequence[Finding]) -> Shares:
    """Split the prompt tokens into hits and each cause, by the server's own counts."""
    lost = _by_cause(observed_misses)
    rest = observed.total - observed.cached - lost.total()
    unreported = observed.unreported if observed.requests else 0
    return in_drawing_order(
        {HIT: observed.cached, **lost, OTHER_MISSES: rest, UNREPORTED: unreported}
    )


def in_drawing_order(shares: Shares) -> Shares:
    places = {Cause.WRONG_HIT: -1, Cause.BLOCK_BOUNDARY: 1, Cause.NEW: 2, OTHER_MISSES: 3}
    places |= {HIT: -3, OFFLOADED: -2, UNREPORTED: 4}
    names = sorted(shares, key=lambda name: (places.get(name, 0), -shares[name]))
    return {name: shares[name] for name in names if shares[name] > 0}


def faults(shares: Shares) -> Shares:
    return {name: tokens for name, tokens in shares.items() if name not in (*NO_CAUSE, *ORDINARY)}


def _by_cause(findings: Iterable[Finding]) -> Counter[str]:
    tokens = Counter[str]()
    for found in findings:
        tokens[found.cause] += round(found.cost)
    return tokens
