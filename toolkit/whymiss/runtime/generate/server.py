"""Serve one request at a time, reusing the real keys and values that the pool has cached."""

from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from whymiss.prefix.analysis.generation import Output
from whymiss.prefix.cache.radix_tree import breadth_first
from whymiss.prefix.cache.simulation import Simulation
from whymiss.prefix.requests.model import Request, pack
from whymiss.runtime import devices, rounding
from whymiss.runtime.generate.engines import Engine, Past

_MOST_TIMINGS = 5
_TIMING_BUDGET = 0.2

_BlockId = tuple[int, int]
"""The request that computed a block, and the block's place in it."""


class _ForwardResult(NamedTuple):
    seconds_to_first_token: float
    first_logits: Tensor
    generated: list[int]
    after_prompt: Past
    after_output: Past


class ModelServer:
    def __init__(self, engine: Engine, simulation: Simulation, device: str, max_tokens: int):
        self._engine = engine
        self._simulation = simulation
        self._device = device
        self._max_tokens = max_tokens
        self._size = simulation.setup.block_size
        self._blocks: dict[_BlockId, Past] = {}
        self.outputs: list[Output | None] = []
        """One for each request in the simulation. None if it did not fit the pool."""

    def serve(self, request: Request) -> None:
        simulation, index = self._simulation, len(self._simulation.outcomes)
        num_blocks = simulation.setup.num_blocks
        if num_blocks and request.prompt_length > (num_blocks - 1) * self._size:
            simulation.append(request)
            self.outputs.append(None)
            return
        self._engine.prepare(request)
        prompt = request.ids(0, request.prompt_length).tolist()
        if index == 0:
            self._engine.extend(prompt, None)  # So that no request pays for torch's own start-up.

        makers = [] if index in simulation.log.resets else simulation.producers(request)
        hits = [(maker, place) for place, maker in enumerate(makers)]
        uncached = self._run(prompt, [])
        cached = self._run(prompt, hits) if hits else uncached
        output = Output(
            cached.generated,
            uncached.generated,
            (cached.first_logits - uncached.first_logits).abs().max().item(),
            _rounding_error(uncached),
            cached.seconds_to_first_token,
            uncached.seconds_to_first_token,
        )
        request, past = self._with_reply(request, cached)
        outcome = simulation.append(request)
        self.outputs.append(output)
        self._store(index, past, range(len(hits), outcome.computed_length // self._size))
        if outcome.evicted_blocks or index in simulation.log.resets:
            self._blocks = {block: self._blocks[block] for block in self._still_cached()}

    def _run(self, prompt: list[int], hits: list[_BlockId]) -> _ForwardResult:
        times: list[float] = []
        # A short time is mostly noise, so it is taken again while that is cheap.
        while not times or (len(times) < _MOST_TIMINGS and sum(times) < _TIMING_BUDGET):
            start = devices.clock(self._device)
            past = _concatenate([self._blocks[hit] for hit in hits]) if hits else None
            first_logits, after_prompt = self._engine.extend(prompt[len(hits) * self._size :], past)
            generated = [self._engine.choose(first_logits)]
            times.append(devices.clock(self._device) - start)
        past = after_prompt
        while len(generated) < self._max_tokens and generated[-1] not in self._engine.stop_ids:
            logits, past = self._engine.extend(generated[-1:], past)
            generated.append(self._engine.choose(logits))
        return _ForwardResult(min(times), first_logits, generated, after_prompt, past)

    def _with_reply(self, request: Request, served: _ForwardResult) -> tuple[Request, Past]:
        """Return the request with its reply, and the keys and values of both."""
        if not request.output_length:
            tokens, length = request.tokens + pack(served.generated), len(served.generated)
            replied = msgspec.structs.replace(request, tokens=tokens, output_length=length)
            return replied, served.after_output
        # Later turns in the log build on the logged reply, so that is the one to cache.
        reply, past = request.ids(request.prompt_length, request.fed_length), served.after_prompt
        return request, self._engine.extend(reply.tolist(), past)[1] if len(reply) else past

    def _store(self, index: int, past: Past, places: range) -> None:
        """Keep what the cached pass computed. After a wrong hit, that is wrong too."""
        for place in places:
            span = slice(place * self._size, (place + 1) * self._size)
            self._blocks[index, place] = [
                (keys[:, :, span].clone(), values[:, :, span].clone()) for keys, values in past
            ]

    def _still_cached(self) -> list[_BlockId]:
        nodes = breadth_first([self._simulation.pools[0].root])
        copies = (copy for node in nodes for copy in node.copies)
        return [(copy.producer, n) for copy in copies for n in range(copy.node.start, copy.end)]


def _concatenate(blocks: list[Past]) -> Past:
    return [
        (torch.cat([keys for keys, _ in layer], 2), torch.cat([values for _, values in layer], 2))
        for layer in zip(*blocks, strict=True)
    ]


def _rounding_error(served: _ForwardResult) -> float:
    """Return how far logits may differ only because sums were done in another order."""
    # Many models return float32 logits, whatever they compute in.
    types = served.first_logits.dtype, served.after_prompt[0][0].dtype
    relative = max(
        rounding.dtype_tolerance(torch.float32), *(8 * torch.finfo(one).eps for one in types)
    )
    return relative * max(1.0, served.first_logits.abs().max().item())
