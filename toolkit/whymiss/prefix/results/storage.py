"""A replay as a saved file holds it. With `Request` and `Setup`: add fields, never rename one."""

import json

import msgspec
import numpy as np
from msgspec import Struct

from whymiss import files, saved
from whymiss.findings import Note
from whymiss.prefix.cache.simulation import Setup, Simulation
from whymiss.prefix.fixes.forecasts import Forecast, Forecasts
from whymiss.prefix.requests.model import ID_BYTES, Chat, Log, Request
from whymiss.prefix.requests.tokenizers import SavedTokenizer, Vocabulary


class StoredReplay(Struct):
    setup: Setup
    requests: list[Request]
    chats: list[str]
    """Each request's chat as JSON text, so that no tool reorders its keys. Empty for none."""
    resets: set[int]
    tokens_per_id: int
    hash_only: bool
    notes: list[Note]
    vocabulary: Vocabulary | None
    """The text of the tokens that occur. A tokenizer or a template would be code to run."""
    forecasts: list[Forecast]
    plan: list[Forecast] = []
    block_size: int | None = None
    is_estimate: bool = False


def stored(simulation: Simulation, forecasts: Forecasts) -> StoredReplay:
    log = simulation.log
    chats = [
        json.dumps(msgspec.to_builtins(request.chat, enc_hook=str)) if request.chat else ""
        for request in log.requests
    ]
    ids = np.unique(np.concatenate([np.unique(request.ids()) for request in log.requests]))
    return StoredReplay(
        simulation.setup,
        [msgspec.structs.replace(request, chat=None, body=None) for request in log.requests],
        chats,
        log.resets,
        log.tokens_per_id,
        log.hash_only,
        log.notes,
        log.tokenizer.vocabulary(ids.tolist()) if log.tokenizer else None,
        forecasts.alone,
        forecasts.stacked,
        log.block_size,
        log.is_estimate,
    )


def restored(data: StoredReplay, source: files.Source) -> Simulation:
    if not data.requests or len(data.chats) != len(data.requests) or data.tokens_per_id < 1:
        raise saved.damaged(source, "its requests are missing")
    for request, chat in zip(data.requests, data.chats, strict=True):
        if not _is_whole(request, data.tokens_per_id):
            raise saved.damaged(source, f"request {request.id} does not match its tokens")
        if chat:
            request.chat = saved.convert(files.parse_json(chat, source), Chat, source)
    log = Log(
        data.requests,
        data.resets,
        tokens_per_id=data.tokens_per_id,
        hash_only=data.hash_only,
        block_size=data.block_size,
        is_estimate=data.is_estimate,
        tokenizer=SavedTokenizer(data.vocabulary) if data.vocabulary else None,
        notes=data.notes,
    )
    return Simulation(log, data.setup)


def _is_whole(request: Request, tokens_per_id: int) -> bool:
    ids, stray_bytes = divmod(len(request.tokens), ID_BYTES)
    length = request.prompt_length + request.output_length
    fits = ids in (length // tokens_per_id, -(-length // tokens_per_id))
    media_fit = all(
        0 <= item.offset < item.offset + item.length <= length for item in request.media
    )
    has_lengths = request.prompt_length > 0 and request.output_length >= 0
    return fits and media_fit and has_lengths and not stray_bytes
