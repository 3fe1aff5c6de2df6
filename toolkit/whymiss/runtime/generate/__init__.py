"""Provide `generate`, which serves a model from the prefix cache and checks its output."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from whymiss import files, provenance
from whymiss.errors import WhymissError
from whymiss.prefix.analysis.generation import GenerationAnalysis
from whymiss.prefix.cache.rules import RELEASES, Rules, as_rules
from whymiss.prefix.cache.simulation import Setup, Simulation
from whymiss.prefix.options import ReplayOptions
from whymiss.prefix.read.log import read_log
from whymiss.prefix.requests.model import Log
from whymiss.prefix.results import Generation
from whymiss.runtime import devices
from whymiss.runtime.generate import engines
from whymiss.runtime.generate.server import ModelServer


@provenance.tracked
def generate(
    model: Any,
    requests: Any,
    rules: str | Rules = "vllm-0.35",
    *,
    block_size: int | None = None,
    num_blocks: int | None = None,
    max_tokens: int = 8,
    adapters: Mapping[str, files.PathLike] | None = None,
    base_model: str | None = None,
    tokenizer: Any = None,
    chat_template: files.PathLike | None = None,
    device: str = "auto",
) -> Generation:
    """Serve requests with a real model, reusing the KV blocks that the pool says are cached.

    A named model runs eagerly in float32, one request at a time. Where the log holds a reply, that
    is cached in place of the model's, so the hits equal a replay's. `matches` allows 0.01% of the
    largest logit, or more in lower precision. `ttft` is the best of up to five tries.

    Args:
        model: "tiny", a Hugging Face name or folder, or a loaded causal model, with or without
            peft adapters. A loaded model is copied, and so left as it was.
        requests: Whatever `replay` reads, except images and hash-only traces.
        rules: What goes into a block's key. `Rules(adapter="none")` makes hits wrong.
        max_tokens: How many tokens to generate for each request, greedily.
        adapters: peft adapters, from name to folder or Hugging Face name. An adapter that has
            no weights anywhere gets random ones, seeded by its path.

    The other arguments are those of `replay`.
    """
    unused_gpu = devices.unusable_gpu() if device == "auto" else None
    rules, device = as_rules(rules), devices.resolve(device)
    if type(max_tokens) is not int or max_tokens < 1:
        raise WhymissError(f"max_tokens must be a whole number from 1, not {max_tokens!r}.")
    tokenizer = engines.tokenizer_of(model) if tokenizer is None else tokenizer
    options = ReplayOptions(
        rules=rules,
        tokenizer=tokenizer,
        chat_template=chat_template,
        block_size=block_size,
        adapters=adapters,
        base_model=base_model,
    )
    log = read_log(requests, options)
    _check_servable(log)
    if block_size is None:
        block_size = log.block_size or RELEASES[rules.release].block_size
    simulation = Simulation(replace(log, requests=[]), Setup(rules, block_size, num_blocks))

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        engine = engines.engine_for(
            model, device, [str(path) for path in (adapters or {}).values()]
        )
        server = ModelServer(engine, simulation, device, max_tokens)
        stopped = _serve_all(server, log)
    notes = [*engine.notes(), *filter(None, [unused_gpu, stopped])]
    return Generation(GenerationAnalysis(simulation, server.outputs, notes))


def _serve_all(server: ModelServer, log: Log) -> str | None:
    """Serve the requests. Return a note if memory ran out before the last."""
    try:
        for request in log.requests:
            server.serve(request)
    except torch.OutOfMemoryError:
        message = (
            f"The device ran out of memory after {len(server.outputs):,} of "
            f"{len(log.requests):,} requests. Set num_blocks, so that fewer blocks are kept."
        )
        if not server.outputs:
            raise WhymissError(message) from None
        return message
    return None


def _check_servable(log: Log) -> None:
    if log.hash_only:
        raise WhymissError("A hash-only trace has no tokens to give a model. Use replay.")
    if request := next((request for request in log.requests if request.media), None):
        raise WhymissError(f"Request {request.id} has an image, and generate serves text alone.")
