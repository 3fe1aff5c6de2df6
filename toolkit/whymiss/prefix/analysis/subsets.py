"""Groups a replay's requests in the ways that its tree can be narrowed down."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from whymiss import prose
from whymiss.findings import Cause, grouped
from whymiss.prefix.causes.diagnosis import Diagnosis
from whymiss.render.tree.labels import label_adapters
from whymiss.render.tree.outline import Lora
from whymiss.report import Subset

_SPANS = 40


def by_cause(diagnosis: Diagnosis) -> list[Subset]:
    """List the requests that lost tokens to each cause, with those that lost most first."""
    losses: defaultdict[Cause, dict[int, int]] = defaultdict(dict)
    for index, misses in enumerate(diagnosis.misses):
        for span in (*misses, *diagnosis.wrong_hits.get(index, ())):
            lost = losses[span.cause]
            lost[index] = lost.get(index, 0) + span.end - span.start
    return [
        Subset("cause", cause, np.array(sorted(lost, key=lost.__getitem__, reverse=True)))
        for cause, lost in losses.items()
    ]


def by_adapter_and_time(diagnosis: Diagnosis) -> Iterator[Subset]:
    """Yield each adapter's requests, lowest hit rate first, and then equal spans of the log."""
    requests, simulation = diagnosis.log.requests, diagnosis.simulation
    prompts = np.array([one.prompt_length for one in requests])
    hits = np.array([one.hit_blocks for one in simulation.outcomes]) * simulation.setup.block_size

    def subset(kind: str, label: str, indexes: Sequence[int], lora: Lora | None = None) -> Subset:
        own = np.array(indexes, int)
        tokens = int(prompts[own].sum())
        return Subset(kind, label, own, tokens, int(hits[own].sum()) / max(tokens, 1), lora)

    loras = [one.adapter and Lora(one.adapter.name, one.adapter.path) for one in requests]
    if any(loras):
        names, users = label_adapters(loras), grouped(range(len(loras)), loras.__getitem__)
        adapters = (subset("adapter", names[lora], own, lora) for lora, own in users.items())
        yield from sorted(adapters, key=lambda one: (one.hit_rate, -one.prompt_tokens))
    edges = np.linspace(0, len(requests), min(_SPANS, len(requests)) + 1).astype(int).tolist()
    began = min((one.start for one in requests if one.start is not None), default=0)
    for start, end in pairwise(edges):
        label = f"requests {start + 1:,} to {end:,}"
        if end - start == 1:
            label = f"request {prose.shorten(requests[start].id, 40)}"
        if (sent := requests[start].start) is not None and sent > began:
            label += f", from {prose.seconds(sent - began)}"
        yield subset("span", label, range(start, end))
