"""A request on its way through the scheduler."""

from abc import ABC, abstractmethod

import msgspec

from whymiss.prefix.cache.history import NearMiss, Reuse, Status
from whymiss.prefix.cache.timed.ledger import NumberedRun
from whymiss.prefix.requests.model import Request


class BlockTable(ABC):
    """The blocks that one request holds in one group."""

    @abstractmethod
    def prepare(self, computed: int, length: int) -> int:
        """Free what `computed` tokens have left behind. Return the blocks that `length` adds."""

    @abstractmethod
    def fill(self, length: int, full: int) -> None:
        """Grow to `length` blocks, and cache those of the first `full` that are to be kept."""

    @abstractmethod
    def close(self, *, is_finished: bool) -> None:
        """Free all, last to first."""


class ServerJob(msgspec.Struct, eq=False):
    index: int
    request: Request
    arrival: int | None
    """In nanoseconds. None if it waits for the server to be idle."""
    total: int
    """The tokens that the model reads before it ends."""
    known: int
    """The tokens to prefill: its prompt, and after a preemption its output so far."""
    last_run: NumberedRun
    private_keys: range = range(0)
    """For the blocks of an output that the log counts but does not show."""

    keys: list[int] = []
    tables: list[BlockTable] = []
    junction: int = 0
    """The block at which it found a shared prefix that some group could not resume from."""
    computed: int = 0
    quiet_until: int = 0
    """Until this many tokens are computed, a step decodes one and touches no block."""
    furthest: int = 0
    futile_starts: int = 0
    """How often in a row it had the pool to itself, and ran out of it no further on."""

    status: Status = "ok"
    hit: int | None = None
    """In blocks, at its first admission, which is what a server reports."""
    reused: list[Reuse] = []
    near_miss: NearMiss | None = None
    evicted: int = 0
    preemptions: int = 0
    first_token: int | None = None
    """Nanoseconds from its arrival."""
