"""wm.replay: a request log through vLLM's prefix cache, with a cause for every miss."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from whymiss import files, prose, provenance
from whymiss.errors import WhymissError, check_choice
from whymiss.findings import Note
from whymiss.prefix.cache.routing import LOGGED, ROUTINGS
from whymiss.prefix.cache.rules import RELEASES, Rules, as_rules
from whymiss.prefix.cache.simulation import MAX_REPLICAS, Setup, Simulation
from whymiss.prefix.configured.facts import ServerFacts
from whymiss.prefix.configured.settling import settle
from whymiss.prefix.read.adapters import Adapters
from whymiss.prefix.read.log import read_log
from whymiss.prefix.read.sources import rows
from whymiss.prefix.requests.model import Log
from whymiss.prefix.results import reported
from whymiss.prefix.results.replay import Replay


@provenance.tracked
def replay(
    path_or_rows: Any,
    block_size: int | None = None,
    num_blocks: int | None = None,
    rules: str | Rules | None = None,
    tokenizer: Any = None,
    chat_template: files.PathLike | None = None,
    replicas: int = 1,
    routing: str = "round_robin",
    *,
    adapters: Mapping[str, files.PathLike] | None = None,
    base_model: str | None = None,
    skip_bad_lines: bool | None = None,
    progress: bool = False,
    fields: Mapping[str, str] | None = None,
    order: str = "time",
    server: Any = None,
) -> Replay:
    """Serve a request log from vLLM's prefix cache, and charge each missed token to a cause.

    Args:
        path_or_rows: A file, "-", pasted text, a list of files, a DataFrame or a list of dicts.
        block_size: Tokens in a block. By default the file's own, or else the release's.
        num_blocks: Blocks in each replica's pool, counting vLLM's null block. None is unbounded.
        rules: "vllm-0.35", "vllm-0.20", "vllm-0.11" or a `Rules`. By default the release that
            a server's own log names, or else the latest.
        tokenizer: A Hugging Face name, folder or object, or the built-in "words" or "bytes".
        chat_template: A path or the template's text. By default the tokenizer's.
        replicas: How many servers share the traffic.
        routing: What is dealt to them in turn: "round_robin", "conversation" or "adapter".
        adapters: The LoRA adapters that the server started with, from name to path.
        base_model: The `model` that is not an adapter.
        skip_bad_lines: By default a line that cannot be read is left out, with a warning,
            unless most are such. True always goes on, and False stops at the first.
        progress: Show a bar while a long file is read.
        fields: Where each row holds a thing, as in {"replica": "upstream.pod"}.
        order: "time" serves requests by their times, and "file" as they are listed.
        server: A `Server`, for sliding windows, recurrent state and requests that overlap. Or
            vLLM's start-up log or metrics page, as a path or a result. A list joins several, and
            a `Server` or a dict of its arguments in that list outranks what they say.
    """
    chosen = None if rules is None else as_rules(rules)
    check_choice("routing", routing, ROUTINGS)
    server, release, server_notes, facts = settle(server, block_size, num_blocks)
    rules = chosen or (Rules(release) if release else Rules())
    if server is not None:
        block_size = _agreed("block_size", block_size, server.block_size)
        num_blocks = _agreed("num_blocks", num_blocks, server.num_blocks)
    # Checked now, so that a slip does not cost the time it takes to read the file.
    Setup(rules, 1 if block_size is None else block_size, num_blocks, replicas, routing, server)
    log = read_log(
        path_or_rows,
        chosen or (rules if release else None),
        tokenizer,
        chat_template,
        block_size=block_size,
        adapters=_adapters(adapters, base_model, facts, bool(server or num_blocks)),
        fields=fields,
        order=order,
        skip_bad_lines=skip_bad_lines,
        progress=progress,
    )
    log.notes += server_notes
    if facts and facts.hit_rate is not None:
        reported.check_against(log, facts.hit_rate)
    if log.release and not chosen:
        rules = Rules(log.release)
    size = block_size or log.block_size or RELEASES[rules.release].block_size
    setup = _with_logged_replicas(log, Setup(rules, size, num_blocks, replicas, routing, server))
    return Replay(Simulation(log, setup))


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
        raise WhymissError(f"{name} is {given!r}, but the server's is {servers}. Give only one.")
    return servers if given is None else given


def _with_logged_replicas(log: Log, setup: Setup) -> Setup:
    """The setup with the replicas that the log names, unless the caller gave a number of them."""
    logged = Counter(request.replica for request in log.requests)
    if len(logged.keys() - {None}) < 2:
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


def read(source: files.Source) -> Replay:
    return replay(source)
