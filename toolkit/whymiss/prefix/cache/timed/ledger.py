"""The tree that numbers a pool's blocks, and into which the pool's history is written."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from typing import cast

from whymiss.prefix.cache.history import RecordedRun
from whymiss.prefix.cache.rules import Keys
from whymiss.prefix.cache.runs import Run, RunTree
from whymiss.prefix.cache.timed.blocks import KeyChange
from whymiss.prefix.requests.sharing import lent


class NumberedRun(RecordedRun):
    __slots__ = ("base", "losses")
    base: int
    """A block's key is this plus its position."""
    losses: list[tuple[int, int, int]]
    """A request, and the start and end of the blocks that it evicted."""

    @property
    def block_keys(self) -> range:
        return range(self.base + self.start, self.base + self.end)

    def evictions(self, block: int) -> list[int]:
        return [evictor for evictor, start, end in self.losses if start <= block < end]


class Ledger(RunTree):
    _new_run = NumberedRun
    root: NumberedRun

    def __init__(self, ids_per_block: int) -> None:
        super().__init__(ids_per_block)
        self.key_count = 0

    def enter(self, index: int, tokens: bytes, keys: Keys, blocks: int) -> NumberedRun:
        """Number a request's blocks, and return the run in which they end."""
        run: Run = self.root
        tokens = lent(tokens)
        while run.end < blocks and (child := self.follow(run, tokens, keys, blocks)):
            run = child
        if run.end < blocks:
            run = new = cast("NumberedRun", self.grow(run, blocks, tokens, keys, index))
            new.base = self.new_keys(new.end - new.start).start - new.start
        return cast("NumberedRun", run)

    def new_keys(self, count: int) -> range:
        self.key_count += count
        return range(self.key_count - count, self.key_count)

    def keys_of(self, last_run: NumberedRun) -> list[int]:
        keys: list[int] = []
        for run in reversed(cast("list[NumberedRun]", list(last_run.lineage()))):
            keys += run.block_keys
        return keys

    def cut(self, last_run: NumberedRun, end: int) -> NumberedRun:
        """The run that ends at block `end` of a path, or the path's last if it is shorter."""
        for run in last_run.lineage():
            if run.start < end:
                return cast("NumberedRun", run if run.end <= end else self.split(run, end))
        return self.root

    def count_hit(self, last_run: NumberedRun, end: int) -> None:
        self.cut(last_run, end).hits_ending += 1

    def split(self, run: Run, at: int) -> NumberedRun:
        head, tail = cast("NumberedRun", super().split(run, at)), cast("NumberedRun", run)
        head.base = tail.base
        return head

    def keep_only(self, last_runs: Iterable[Run]) -> None:
        """Drop the runs that lie on none of these paths."""
        wanted = {run for last_run in last_runs for run in last_run.lineage()}
        for run in (self.root, *wanted):
            run.children = {key: child for key, child in run.children.items() if child in wanted}

    def runs(self) -> list[NumberedRun]:
        """All but the root, parents first."""
        runs = list(self.root.children.values())
        for run in runs:  # Grows as it goes.
            runs += run.children.values()
        return cast("list[NumberedRun]", runs)

    def write_history(self, changes: Iterable[KeyChange]) -> None:
        """Fill in each run's history. Only a drawing needs it, so this waits until one does."""
        runs = sorted(self.runs(), key=lambda run: run.block_keys.start)
        starts = [run.block_keys.start for run in runs]
        for run in runs:
            run.history, run.losses = [], []
        cached = bytearray(self.key_count)
        for step, actor, keys, is_cached in changes:
            for key in keys:
                cached[key] = is_cached
            for run, start, end in _stretches(keys, runs, starts):
                if not is_cached:
                    run.losses.append((actor, start - run.base, end - run.base))
                last = cached.rfind(1, run.base + run.start, run.base + run.end)
                if run.history and run.history[-1][0] == step:
                    run.history.pop()
                run.history.append((step, run.start if last < 0 else last + 1 - run.base))
        for run in runs:
            # A window may pass over a run and keep none of it.
            run.history = run.history or [(run.owner, run.start)]


def _stretches(
    keys: Sequence[int], runs: list[NumberedRun], starts: list[int]
) -> Iterator[tuple[NumberedRun, int, int]]:
    """Keys as ranges, each within a run. Those of an unseen output lie in no run."""
    keys, at = sorted(keys), 0
    while at < len(keys):
        first, number = keys[at], bisect_right(starts, keys[at]) - 1
        stop = runs[number].block_keys.stop if number >= 0 else 0
        end, at = first + 1, at + 1
        while at < len(keys) and keys[at] == end < stop:
            end, at = end + 1, at + 1
        if first < stop:
            yield runs[number], first, end
