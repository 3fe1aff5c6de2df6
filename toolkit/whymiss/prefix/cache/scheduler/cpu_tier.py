"""Models vLLM's CPU offloading as a second LRU cache of prompt blocks."""

from collections import OrderedDict
from itertools import filterfalse, repeat, takewhile


class CpuTier:
    """Keeps copies of blocks as they are computed, so it overlaps with the GPU's pool."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self.producers: OrderedDict[int, int] = OrderedDict()
        """By key, the request that computed each block. The least recently used is first."""

    def match(self, keys: list[int]) -> int:
        """Count the blocks that are here, up to the first that is not."""
        return len(list(takewhile(self.producers.__contains__, keys)))

    def store(self, keys: list[int], producer: int) -> None:
        """Add the blocks that are missing, and make all of them the newest."""
        producers = self.producers
        missing = list(filterfalse(producers.__contains__, reversed(keys)))
        producers.update(zip(missing, repeat(producer)))
        # Those that were here come first in a prompt, unless an eviction left a gap.
        found = len(keys) - len(missing)
        self.touch(keys[:found] if missing[::-1] == keys[found:] else keys)
        for _ in range(len(producers) - self._capacity):
            producers.popitem(last=False)

    def touch(self, keys: list[int]) -> None:
        """Make blocks the newest, so that the last of them is evicted before the first."""
        for key in filter(self.producers.__contains__, reversed(keys)):
            self.producers.move_to_end(key)
