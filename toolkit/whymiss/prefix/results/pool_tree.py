"""A replay's pools as a tree to draw."""

import heapq
from collections import defaultdict
from functools import lru_cache
from itertools import zip_longest
from typing import cast

from whymiss import prose
from whymiss.findings import Cause
from whymiss.prefix.cache.history import RecordedRun
from whymiss.prefix.cache.runs import Run
from whymiss.prefix.cache.simulation import without_garbage_collection
from whymiss.prefix.causes.diagnosis import Diagnosis
from whymiss.prefix.results import assumptions
from whymiss.prefix.results.tree import BlockTree, Branch, Lora, RequestStep

_OTHER_KEY = (Cause.ADAPTER, Cause.SALT, Cause.MEDIA, Cause.OTHER_REPLICA)
_NOTABLE_FOR_A_CAUSE = 20


def tree_of(diagnosis: Diagnosis) -> BlockTree:
    with without_garbage_collection():
        tree = _PoolTree(diagnosis)
        steps = [tree.step(index) for index in range(len(diagnosis.log.requests))]
        notable = _costliest(diagnosis)
    size = diagnosis.simulation.setup.block_size
    notes = list(assumptions.limits(diagnosis.simulation))
    return BlockTree(size, tree.branches, steps, tree.text, tree.facts, notes, notable)


def _costliest(diagnosis: Diagnosis) -> list[int]:
    """The requests that lost most to each cause, with the worst of every cause first."""
    losses: defaultdict[Cause, dict[int, int]] = defaultdict(dict)
    for index, misses in enumerate(diagnosis.misses):
        for span in (*misses, *diagnosis.wrong_hits.get(index, ())):
            lost = losses[span.cause]
            lost[index] = lost.get(index, 0) + span.end - span.start
    worst = [
        heapq.nlargest(_NOTABLE_FOR_A_CAUSE, lost, key=lost.__getitem__) for lost in losses.values()
    ]
    return [index for rank in zip_longest(*worst) for index in rank if index is not None]


class _PoolTree:
    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis = diagnosis
        self._simulation = simulation = diagnosis.simulation
        self._requests = simulation.log.requests
        self._size = simulation.setup.block_size
        self._hashes = lru_cache(16)(simulation.block_hashes)

        runs = [run for root in simulation.roots for run in root.children.values()]
        for run in runs:  # Grows as it goes, so that parents come first.
            runs += run.children.values()
        self._runs = cast("list[RecordedRun]", runs)
        self._numbers: dict[Run | None, int] = {run: number for number, run in enumerate(runs)}
        self._resumes = simulation.resume_points()
        self.branches = [self._branch(run) for run in self._runs]
        for index, spans in diagnosis.wrong_hits.items():
            for run in simulation.services[index].last_run.lineage():
                for span in spans:
                    self._mark_wrong(run, span.start // self._size, span.end // self._size)

    def step(self, index: int) -> RequestStep:
        diagnosis, size = self._diagnosis, self._size
        request, services = self._requests[index], self._simulation.services
        found, shared = diagnosis.breaks.get(index), diagnosis.ladder.shared[index]
        divergence = found.at if found else shared.tokens
        twins = [span for span in diagnosis.misses[index] if span.cause in _OTHER_KEY]
        causes = diagnosis.tokens_by_cause(index)
        return RequestStep(
            id=request.id,
            branch=self._numbers.get(services[index].last_run),
            hit=services[index].hit_blocks,
            prompt=round(request.prompt_length / size, 2),
            divergence=round(divergence / size, 2)
            if 0 < divergence < request.prompt_length
            else None,
            twin=self._numbers.get(services[twins[-1].earlier].last_run) if twins else None,
            twin_blocks=twins[-1].end // size if twins else 0,
            caption=f"hit {services[index].hit_blocks * size:,} of {request.prompt_length:,} tokens"
            + (", wrongly" if index in diagnosis.wrong_hits else "")
            + f"; missed {', '.join(f'{tokens:,} {cause}' for cause, tokens in causes.items())}",
        )

    def text(self, branch: int, block: int) -> str:
        owner = self._requests[self._runs[branch].owner]
        return self._simulation.log.text(owner, block * self._size, (block + 1) * self._size)

    def facts(self, branch: int, block: int) -> dict[str, str]:
        run = self._runs[branch]
        facts = {}
        if not self._simulation.log.hash_only:
            hashes = self._hashes(run.owner)
            facts = {"hash": hashes[block], "parent": hashes[block - 1] if block else "none"}
        evictors = [self._requests[step].id for step in run.evictions(block)]
        return facts | {
            "extra keys": ", ".join(map(repr, run.keys.at(block))) or "none",
            "tokens": f"{block * self._size:,} to {(block + 1) * self._size - 1:,}",
            "stored by": self._requests[run.owner].id,
            "hits": f"{run.hits:,}",
            "evictions": f"{len(evictors):,}, by {prose.listing(evictors)}" if evictors else "0",
            "text": self.text(branch, block),
        }

    def _branch(self, run: RecordedRun) -> Branch:
        owner = self._requests[run.owner]
        remarks = ["salted"] if owner.salt else []
        if owner.base_model:
            remarks.append(owner.base_model)
        if self._simulation.setup.replicas > 1:
            remarks.append(f"replica {self._simulation.replica_name(run.owner)}")
        return Branch(
            parent=self._numbers.get(run.parent),
            start=run.start,
            end=run.end,
            lora=owner.adapter and Lora(owner.adapter.name, owner.adapter.path),
            hits=run.hits,
            history=run.history,
            remark=", ".join(remarks),
            resumes=self._resumes.get(run),
        )

    def _mark_wrong(self, run: Run, start: int, end: int) -> None:
        if start < run.end and run.start < end:
            branch = self.branches[self._numbers[run]]
            so_far = run.end if branch.wrong_from is None else branch.wrong_from
            branch.wrong_from = min(so_far, max(start, run.start))
