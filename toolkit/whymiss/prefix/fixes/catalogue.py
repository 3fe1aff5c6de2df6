"""The fixes that a diagnosis suggests: edits to the requests, and changes to the server."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from statistics import mode
from typing import NamedTuple

from msgspec.structs import replace as changed

from whymiss.findings import Cause, grouped
from whymiss.prefix.cache.server import RECURRENT, Server, window_of
from whymiss.prefix.cache.simulation import Setup, Simulation
from whymiss.prefix.causes.diagnosis import Diagnosis
from whymiss.prefix.causes.divergence import SERVER_SETTINGS, Kind
from whymiss.prefix.fixes import chat_edits, moving, sorting, steadying, token_edits
from whymiss.prefix.requests.model import Log

_SMALLEST_BLOCK = 16
_SPARSE_TOKENS = 512

_Edit = Callable[[Diagnosis], Log]


class Fix(NamedTuple):
    name: str
    cause: Cause
    replay: Callable[[], Simulation]
    drops_text: bool = False
    """Whether it leaves requests as token ids, which no later fix of their text can reach."""


class _Remedy(NamedTuple):
    name: str
    of_text: _Edit | None
    of_ids: _Edit | None = None
    """For a log whose text cannot be edited, and for what no change to the text would mend."""


def _moved(kind: Kind) -> _Edit:
    return partial(moving.with_varying_text_last, faults={kind})


def _as_before(kind: Kind) -> _Edit:
    return partial(token_edits.with_earlier_version, kinds={kind})


_REMEDIES = {
    Kind.VOLATILE: _Remedy(
        "move the volatile text to the end",
        _moved(Kind.VOLATILE),
        token_edits.with_volatile_text_last,
    ),
    Kind.SHUFFLED: _Remedy(
        "sort keys and tools", sorting.with_sorted_json, _as_before(Kind.SHUFFLED)
    ),
    Kind.PASSAGES: _Remedy("sort the passages", sorting.with_sorted_passages),
    Kind.WINDOW: _Remedy("drop old turns many at once", steadying.with_window_in_steps),
    Kind.REWRITTEN: _Remedy("keep history as it was sent", steadying.with_history_as_sent),
    Kind.RENDERED: _Remedy("keep history as its token ids", None, _as_before(Kind.RENDERED)),
    Kind.RETOKENIZED: _Remedy("send generated ids back", None, _as_before(Kind.RETOKENIZED)),
    Kind.TOOLS: _Remedy("declare every tool from the start", steadying.with_all_tools),
    Kind.QUESTION_FIRST: _Remedy(
        "put the question after the document", _moved(Kind.QUESTION_FIRST)
    ),
    Kind.SYSTEM_BLOCK: _Remedy(
        "move the changing block out of the system prompt", _moved(Kind.SYSTEM_BLOCK)
    ),
    Kind.SYSTEM_SWAPPED: _Remedy(
        "keep the system prompt and tools", steadying.with_one_system_prompt
    ),
    Kind.SYSTEM_MERGED: _Remedy(
        "send later system messages as the user's", steadying.with_later_system_as_user
    ),
}


def name_of_remedy(kind: Kind) -> str | None:
    return _REMEDIES[kind].name if kind in _REMEDIES else None


def suggested(diagnosis: Diagnosis) -> Iterator[Fix]:
    yield from _edits(diagnosis)
    causes = {span.cause for spans in diagnosis.misses for span in spans}
    if diagnosis.may_be_hosted:
        causes -= SERVER_SETTINGS
    yield from (fix for fix in _server_changes(diagnosis, causes) if fix.cause in causes)


def _edits(diagnosis: Diagnosis) -> Iterator[Fix]:
    def replayed(edit: _Edit) -> Simulation:
        return diagnosis.simulation.rerun(edit(diagnosis))

    breaks = grouped(diagnosis.divergences.values(), lambda found: found.fix_kind)
    has_text = bool(breaks) and chat_edits.is_editable(diagnosis.log)
    for kind, remedy in _REMEDIES.items():
        # A hosted API takes no token ids, and no server takes a stand-in tokenizer's.
        of_ids = None if diagnosis.may_be_hosted or diagnosis.log.is_estimate else remedy.of_ids
        edit = remedy.of_text if has_text and remedy.of_text else of_ids
        if edit and kind in breaks:
            cause = mode(found.cause for found in breaks[kind])
            yield Fix(remedy.name, cause, partial(replayed, edit), has_text and edit is of_ids)


def _server_changes(diagnosis: Diagnosis, causes: set[Cause]) -> Iterator[Fix]:
    now, setup = diagnosis.simulation, diagnosis.simulation.setup
    yield Fix("share one salt", Cause.SALT, lambda: now.rerun(_unsalted(now.log)))
    if _can_have_small_blocks(setup) and not now.log.hash_only:
        same_memory = setup.num_blocks and setup.num_blocks * setup.block_size // _SMALLEST_BLOCK
        smaller = partial(now.rerun, block_size=_SMALLEST_BLOCK, num_blocks=same_memory)
        yield Fix(f"use {_SMALLEST_BLOCK}-token blocks", Cause.BLOCK_BOUNDARY, smaller)
    if setup.server and Cause.NO_CHECKPOINT in causes:
        for name, server in _with_more_checkpoints(setup.server, setup.block_size):
            yield Fix(name, Cause.NO_CHECKPOINT, partial(now.rerun, server=server))
    if causes & {Cause.EVICTED, Cause.REJECTED}:
        longest = max(request.fed_length for request in now.log.requests)
        enough = max(now.blocks_to_run(longest), diagnosis.ablation.enough_blocks)
        cause = Cause.EVICTED if Cause.EVICTED in causes else Cause.REJECTED
        for blocks in {enough, min(enough, 2 * (setup.num_blocks or enough))}:
            grown = partial(now.rerun, num_blocks=blocks)
            yield Fix(f"grow the pool to {blocks:,} blocks", cause, grown)
    has_adapters = any(request.adapter for request in now.log.requests)
    for routing in ["conversation", "adapter"] if has_adapters else ["conversation"]:
        if routing != setup.routing:
            yield Fix(
                f"route by {routing}", Cause.OTHER_REPLICA, partial(now.rerun, routing=routing)
            )


def _can_have_small_blocks(setup: Setup) -> bool:
    """A block must be large enough to hold a recurrent state, and must divide the interval."""
    server = setup.server or Server()
    divides = (server.prefix_cache_retention_interval or 0) % _SMALLEST_BLOCK == 0
    return setup.block_size > _SMALLEST_BLOCK and divides and RECURRENT not in server.groups


def _with_more_checkpoints(server: Server, size: int) -> Iterator[tuple[str, Server]]:
    """A checkpoint at every block, and at an interval that leaves more of the pool free."""
    own = server.prefix_cache_retention_interval
    own = size if own is None else own
    widest = max(window_of(group) or size for group in server.groups)
    sparse = -(-max(2 * widest, _SPARSE_TOKENS) // size) * size
    # A state exists only where a step ends, and vLLM wants a token a step for each request.
    shortest_step = -(-server.max_num_seqs // size) * size if RECURRENT in server.groups else size
    for interval in dict.fromkeys([sparse, shortest_step, size]):
        name = f"set prefix_cache_retention_interval to {interval}"
        denser = replace(server, prefix_cache_retention_interval=interval)
        if not own or interval < own:
            yield name, denser
        is_shorter = shortest_step <= interval < server.max_num_batched_tokens
        if RECURRENT in server.groups and is_shorter:
            both = f"set prefix_cache_retention_interval and max_num_batched_tokens to {interval}"
            yield both, replace(denser, max_num_batched_tokens=interval)


def _unsalted(log: Log) -> Log:
    return replace(log, requests=[changed(request, salt=None) for request in log.requests])
