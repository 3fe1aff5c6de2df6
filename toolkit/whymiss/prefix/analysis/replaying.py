"""Runs a replay: resolves the server from the options, reads the log and simulates it."""

import gc
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from whymiss import files, prose
from whymiss.errors import WhymissError, check_choice
from whymiss.findings import Note
from whymiss.prefix.analysis import summary
from whymiss.prefix.analysis.replay import ReplayAnalysis
from whymiss.prefix.cache.routing import LOGGED
from whymiss.prefix.cache.rules import RELEASES, Rules, as_rules
from whymiss.prefix.cache.simulation import (
    MAX_REPLICAS,
    Setup,
    Simulation,
    without_garbage_collection,
)
from whymiss.prefix.options import ROUTINGS, ReplayOptions
from whymiss.prefix.read import rows
from whymiss.prefix.read.adapters import Adapters
from whymiss.prefix.read.log import read_log
from whymiss.prefix.requests.model import Log
from whymiss.prefix.server_config import ResolvedServer, ServerFacts, resolve_server


def replay(requests: object, options: ReplayOptions) -> ReplayAnalysis:
    """Read a request log and serve it. Any files in `options.server` have been read."""
    chosen = None if options.rules is None else as_rules(options.rules)
    if options.routing != LOGGED:
        check_choice("routing", options.routing, ROUTINGS)
    block_size, num_blocks = options.block_size, options.num_blocks
    resolved = resolve_server(options.server, block_size, num_blocks)
    server, release, server_notes, facts, _ = resolved
    rules = chosen or (Rules(release) if release else Rules())
    if server is not None:
        block_size = _agreed("block_size", block_size, server.block_size)
        num_blocks = _agreed("num_blocks", num_blocks, server.num_blocks)
    # Checked now, so that a slip does not cost the time it takes to read the file.
    size = 1 if block_size is None else block_size
    dtype = (facts and facts.kv_cache_dtype) or "auto"
    setup = Setup(rules, size, num_blocks, options.replicas, options.routing, server, dtype)
    adapters = _adapters(options.adapters, options.base_model, facts, bool(server or num_blocks))
    known_rules = chosen or (rules if release else None)
    log = read_log(requests, replace(options, rules=known_rules, block_size=block_size), adapters)
    log.notes += server_notes
    if facts and facts.hit_rate is not None:
        summary.check_reported_rate(log, facts.hit_rate)
    if log.release and not chosen:
        rules = Rules(log.release)
    size = block_size or log.block_size or RELEASES[rules.release].block_size
    setup = _with_logged_replicas(log, replace(setup, rules=rules, block_size=size))
    setup = _with_memory(setup, resolved)
    with without_garbage_collection():
        simulation = Simulation(log, setup)
        gc.collect(1)  # It is kept, so one pass ages it in place of one for each generation.
    return ReplayAnalysis(simulation)


def _adapters(
    paths: Mapping[str, object] | None,
    base_model: str | None,
    facts: ServerFacts | None,
    has_one_pool: bool,
) -> Adapters:
    """Tell adapters from base models by what the caller says, and then by the server's own log."""
    adapters = Adapters(paths or (facts and facts.adapters) or paths, base_model)
    adapters.aliases = (facts and facts.model_names) or ()
    adapters.share_a_pool = (
        "max_loras" in facts.arguments if facts and adapters.aliases else has_one_pool
    )
    return adapters


def _agreed(name: str, given: int | None, servers: int | None) -> int | None:
    if None not in (given, servers) and given != servers:
        raise WhymissError(
            f"is {given!r}, but the server's is {servers}. Give only one.", option=name
        )
    return servers if given is None else given


def _with_memory(setup: Setup, resolved: ResolvedServer) -> Setup:
    """Add a block's memory, from the server's model, and the CPU tier's, from its log."""
    facts, each = resolved.facts or ServerFacts(), None
    with suppress(WhymissError):  # A config may give the groups and not their size.
        each = resolved.config and setup.block_gib(resolved.config)
    return replace(
        setup, token_gib=each / setup.block_size if each else None, offload_gib=facts.offload_gib
    )


def _with_logged_replicas(log: Log, setup: Setup) -> Setup:
    """Use the replicas that the log names, unless the caller gave a number of them."""
    logged = Counter(request.replica for request in log.requests)
    if setup.routing == LOGGED and not 1 < len(logged) <= MAX_REPLICAS:
        raise WhymissError(f"{LOGGED!r} needs a log that names its replicas.", option="routing")
    if setup.routing == LOGGED:
        setup = replace(setup, replicas=1)
    if len(logged.keys() - {None}) < 2 and setup.routing != LOGGED:
        return setup
    if setup.replicas > 1 or len(logged) > MAX_REPLICAS:
        why = "replicas= was given" if setup.replicas > 1 else f"it has over {MAX_REPLICAS:,}"
        log.notes.append(Note(f"The replicas that the log names were not used, because {why}."))
        return setup
    if unnamed := logged[None]:
        requests = prose.count(unnamed, "request")
        log.notes.append(Note(f"The log names no replica for {requests}, served here by one more."))
    routing = LOGGED if setup.routing == "round_robin" else setup.routing
    return replace(setup, replicas=len(logged), routing=routing)


def recognises(source: files.Source) -> bool:
    return rows.recognises(source)


def read(source: files.Source) -> ReplayAnalysis:
    return replay(source, ReplayOptions())
