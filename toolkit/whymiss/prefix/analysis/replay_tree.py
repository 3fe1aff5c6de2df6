"""Converts a replay's pools into a block tree to draw."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

from whymiss import prose
from whymiss.findings import Cause
from whymiss.prefix.analysis import subsets, summary
from whymiss.prefix.analysis.search import RequestSearch
from whymiss.prefix.analysis.summary import ORDINARY
from whymiss.prefix.analysis.tree import BlockTreeAnalysis
from whymiss.prefix.cache.history import RecordedNode
from whymiss.prefix.cache.radix_tree import RadixNode, breadth_first
from whymiss.prefix.cache.simulation import without_garbage_collection
from whymiss.prefix.causes.diagnosis import Diagnosis, Span
from whymiss.render.tree.outline import Branch, Lora, RequestStep, Waste
from whymiss.report import Subset

_OTHER_KEY = (Cause.ADAPTER, Cause.SALT, Cause.MEDIA, Cause.OTHER_REPLICA)
_NOTABLE_FOR_A_CAUSE = 20
_MOST_MARKS = 50
"""The most divergences that are marked on one branch."""

_HITS_FOR_A_MISS = 10
"""Blocks that hit more often than this for each miss are not drawn as missed."""


class _MissedRange(NamedTuple):
    """Counts how often one cause made requests recompute a range of blocks."""

    start: int
    end: int
    cause: Cause
    times: int = 1


class _Loss(NamedTuple):
    """Places one span of a request's missed tokens at the block in which it begins."""

    request: int
    branch: int
    block: int
    tokens: int


def build_tree(diagnosis: Diagnosis, search: RequestSearch) -> BlockTreeAnalysis:
    with without_garbage_collection():
        tree = _TreeBuilder(diagnosis)
        steps = [tree.step(index) for index in range(len(diagnosis.log.requests))]
        causes = subsets.by_cause(diagnosis)
        groups = [*causes, *subsets.by_adapter_and_time(diagnosis)]
    size = diagnosis.simulation.setup.block_size
    notes = list(summary.model_limits(diagnosis.simulation))
    why_empty = _why_empty(diagnosis)
    return BlockTreeAnalysis(
        size,
        tree.branches,
        steps,
        tree.text,
        tree.facts,
        notes,
        _costliest(causes),
        why_empty,
        groups,
        search.anything,
    )


def _why_empty(diagnosis: Diagnosis) -> str:
    if any(outcome.status == "rejected" for outcome in diagnosis.simulation.outcomes):
        return "The pool is too small for the prompts, so there is no tree. Raise num_blocks."
    return "No full block was stored, so there is no tree. Try a smaller block_size."


def _costliest(causes: Sequence[Subset]) -> list[int]:
    """List the requests that lost most to each cause, with the worst of every cause first."""
    worst = (one.requests[:_NOTABLE_FOR_A_CAUSE].tolist() for one in causes)
    return [index for rank in zip_longest(*worst) for index in rank if index is not None]


class _TreeBuilder:
    """Turns each radix node into a branch, and describes its blocks on demand."""

    def __init__(self, diagnosis: Diagnosis) -> None:
        self._diagnosis = diagnosis
        self._simulation = simulation = diagnosis.simulation
        self._requests = simulation.log.requests
        self._size = simulation.setup.block_size
        self._hashes = lru_cache(16)(simulation.block_hashes)

        self._nodes = nodes = breadth_first(simulation.roots)[len(simulation.roots) :]
        self._numbers: dict[RadixNode | None, int] = {
            node: number for number, node in enumerate(nodes)
        }
        self._resumes = simulation.resume_points()
        self.branches = [self._branch(node) for node in self._nodes]
        for branch in reversed(self.branches):
            if branch.parent is not None:
                self.branches[branch.parent].hits += branch.hits
        self._wrong_hits: dict[int, list[tuple[int, int, int]]] = {}
        """By branch, each request that was wrongly served, and with which blocks."""
        for index, spans in diagnosis.wrong_hits.items():
            for node in simulation.outcomes[index].last_node.path_to_root():
                for span in spans:
                    self._mark_wrong(index, node, span.start // self._size, span.end // self._size)
        self._missed: dict[int, list[_MissedRange]] = {}
        self._losses: defaultdict[tuple[Lora | None, Cause], list[_Loss]] = defaultdict(list)
        for index, spans in enumerate(diagnosis.misses):
            if lost := [span for span in spans if span.cause not in ORDINARY]:
                self._mark_losses(index, lost)
                self._place_losses(index, lost)
        for (_, cause), losses in self._losses.items():
            self._mark_waste(cause, losses)
        for number, missed in self._missed.items():
            branch = self.branches[number]
            branch.losses = [
                one[:3] for one in missed if branch.hits <= _HITS_FOR_A_MISS * one.times
            ]
            if not branch.losses:
                branch.breaks = []

    def step(self, index: int) -> RequestStep:
        diagnosis, size = self._diagnosis, self._size
        request, outcomes = self._requests[index], self._simulation.outcomes
        found, shared = diagnosis.divergences.get(index), diagnosis.ablation.shared[index]
        divergence = found.at if found else shared.tokens
        twins = [span for span in diagnosis.misses[index] if span.cause in _OTHER_KEY]
        causes = diagnosis.tokens_by_cause(index)
        return RequestStep(
            id=request.id,
            branch=self._numbers.get(outcomes[index].last_node),
            hit=outcomes[index].hit_blocks,
            prompt=round(request.prompt_length / size, 2),
            divergence=round(divergence / size, 2)
            if 0 < divergence < request.prompt_length
            else None,
            twin=self._numbers.get(outcomes[twins[-1].earlier].last_node) if twins else None,
            twin_blocks=twins[-1].end // size if twins else 0,
            caption=f"hit {outcomes[index].hit_blocks * size:,} of {request.prompt_length:,} tokens"
            + (", wrongly" if index in diagnosis.wrong_hits else "")
            + f"; missed {', '.join(f'{tokens:,} {cause}' for cause, tokens in causes.items())}",
        )

    def text(self, branch: int, block: int) -> str:
        owner = self._requests[self._nodes[branch].owner]
        return self._simulation.log.shown_text(owner, block * self._size, (block + 1) * self._size)

    def facts(self, branch: int, block: int, step: int | None = None) -> dict[str, str]:
        node, requests = self._nodes[branch], self._requests
        last = len(requests) - 1 if step is None else step
        owner = requests[node.owner]
        facts = {"as of": "the end of the log" if step is None else f"request {requests[step].id}"}
        if not self._simulation.log.hash_only:
            hashes = self._hashes(node.owner)
            facts |= {"hash": hashes[block], "parent": hashes[block - 1] if block else "none"}
        hits = self.branches[branch].hits if step is None else self._hits_until(branch, step)
        evictors = [requests[index].id for index in node.evictions(block) if index <= last]
        facts |= {
            "adapter": owner.adapter.name if owner.adapter else "none",
            "extra keys": ", ".join(map(repr, node.keys.at(block))) or "none",
            "tokens": f"{block * self._size:,} to {(block + 1) * self._size - 1:,}",
            "stored by": owner.id + (", which comes later" if node.owner > last else ""),
            "hits": f"{hits:,}",
            "evictions": f"{len(evictors):,}, by {prose.listing(evictors)}" if evictors else "0",
        }
        missed = self._missed.get(branch, ())
        causes = dict.fromkeys(one.cause for one in missed if one.start <= block < one.end)
        if causes and step is None:
            facts["missed for"] = prose.listing(causes)
        if wronged := list(self._wrongly_served(branch, block, last)):
            facts["wrongly served to"] = prose.listing(wronged)
        return facts | {"text": self.text(branch, block)}

    def _hits_until(self, branch: int, step: int) -> int:
        below = {self._nodes[branch]}
        for node in self._nodes[branch:]:
            if node.parent in below:
                below.add(node)
        outcomes, start = self._simulation.outcomes[: step + 1], self.branches[branch].start
        return sum(one.hit_blocks > start and one.last_node in below for one in outcomes)

    def _wrongly_served(self, branch: int, block: int, last: int) -> Iterator[str]:
        for index, start, end in self._wrong_hits.get(branch, ()):
            if index <= last and start <= block < end:
                request = self._requests[index]
                yield f"{request.id} ({request.adapter.name if request.adapter else 'base model'})"

    def _branch(self, node: RecordedNode) -> Branch:
        owner = self._requests[node.owner]
        remarks = ["salted"] if owner.salt else []
        if owner.base_model:
            remarks.append(owner.base_model)
        if self._simulation.setup.replicas > 1:
            remarks.append(f"replica {self._simulation.replica_name(node.owner)}")
        return Branch(
            parent=self._numbers.get(node.parent),
            start=node.start,
            end=node.end,
            lora=owner.adapter and Lora(owner.adapter.name, owner.adapter.path),
            hits=node.hits_ending,
            history=node.history,
            remark=", ".join(remarks),
            resumes=self._resumes.get(node),
        )

    def _mark_wrong(self, index: int, node: RadixNode, start: int, end: int) -> None:
        if start < node.end and node.start < end:
            branch = self.branches[self._numbers[node]]
            first = index if branch.wrong_from is None else branch.wrong_since
            branch.wrong_since = min(first, index)
            so_far = node.end if branch.wrong_from is None else branch.wrong_from
            branch.wrong_from = min(so_far, max(start, node.start))
            self._wrong_hits.setdefault(self._numbers[node], []).append((index, start, end))

    def _mark_losses(self, index: int, spans: list[Span]) -> None:
        """Mark a request's missed blocks, each with the cause that covers its middle."""
        size, found = self._size, self._diagnosis.divergences.get(index)
        is_blamed = found and any(span.cause == found.cause for span in spans)
        point = found.at / size if found and is_blamed else None
        earliest = spans[0].start / size if point is None else min(spans[0].start / size, point)
        for node in self._simulation.outcomes[index].last_node.path_to_root():
            if node.end <= earliest:
                break
            branch = self.branches[number := self._numbers[node]]
            if point is not None and node.start <= point < node.end and point not in branch.breaks:
                branch.breaks = [*branch.breaks[-_MOST_MARKS:], point]
            for span in spans:
                start = max((span.start + size // 2) // size, node.start)
                end = min((span.end + size // 2) // size, node.end)
                if start < end:
                    missed_range = _MissedRange(start, end, span.cause)
                    self._missed[number] = _merge_range(self._missed.get(number, ()), missed_range)

    def _place_losses(self, index: int, spans: list[Span]) -> None:
        node: RadixNode | None = self._simulation.outcomes[index].last_node
        for span in reversed(spans):
            while node and node.start * self._size > span.start:
                node = node.parent
            if (number := self._numbers.get(node)) is not None:
                branch = self.branches[number]
                block = min(span.start // self._size, branch.end - 1)
                loss = _Loss(index, number, block, span.end - span.start)
                self._losses[branch.lora, span.cause].append(loss)

    def _mark_waste(self, cause: Cause, losses: list[_Loss]) -> None:
        """Put a whole loss on its worst place. A clock spreads one over many light branches."""
        places = Counter[tuple[int, int]]()
        for loss in losses:
            places[loss.branch, loss.block] += loss.tokens
        (((number, block), _),) = places.most_common(1)
        waste = Waste(cause, places.total(), len({loss.request for loss in losses}), block)
        self.branches[number].wastes = [*self.branches[number].wastes, waste]


def _merge_range(missed: Sequence[_MissedRange], new: _MissedRange) -> list[_MissedRange]:
    """Add a range, merging it with those of the same cause that it touches."""
    apart = []
    for old in missed:
        if old.cause == new.cause and old.start <= new.end and new.start <= old.end:
            start, end = min(old.start, new.start), max(old.end, new.end)
            new = _MissedRange(start, end, new.cause, old.times + new.times)
        else:
            apart.append(old)
    return [*apart, new]
