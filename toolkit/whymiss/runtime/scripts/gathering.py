"""Ranks that each run `whymiss run` hand their recordings to rank 0.

They go through the store that torchrun keeps for the job, which outlives every rank and reaches
every node, so no folder need be shared.
"""

import os
import signal
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

import torch.distributed

from whymiss.compiles import merging
from whymiss.compiles.merging import RankTrace
from whymiss.compiles.model import Trace

_WAIT_SECONDS = 600
# torchrun kills a rank 30 seconds after asking it to end.
_LAST_WAIT_SECONDS = 5
_POLL_SECONDS = 0.1
_CHUNK_BYTES = 4 << 20  # The store refuses a value of 8 MiB.
_GIVEN_UP = b"given up"


@dataclass(frozen=True)
class Member:
    """This process, as one rank of several."""

    rank: int
    world_size: int

    @classmethod
    def here(cls) -> Self | None:
        rank, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
        if rank.isdecimal() and size.isdecimal() and int(size) > 1:
            return cls(int(rank), int(size))
        return None

    def store(self) -> Any:
        """The job's store, or None under a launcher that keeps none. Ask before the script runs."""
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return None
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        distributed: Any = torch.distributed  # Some builds lack the stores.
        store = distributed.TCPStore(address, port, timeout=timedelta(seconds=60))
        return distributed.PrefixStore(f"whymiss/{attempt}", store)

    def alone(self, trace: Trace) -> Trace:
        return merging.merged([RankTrace(self.rank, trace)], [self.rank])

    def hand_over(self, store: Any, trace: Trace) -> bool:
        """Leave a recording for rank 0. False if that has stopped waiting, or is out of reach."""
        data = RankTrace(self.rank, trace).encoded()
        starts = range(0, len(data), _CHUNK_BYTES)
        try:
            for index, start in enumerate(starts):
                store.set(f"{self.rank}/{index}", data[start : start + _CHUNK_BYTES])
            return bool(store.compare_set(str(self.rank), "", str(len(starts))) != _GIVEN_UP)
        except RuntimeError:
            return False

    def gather(self, store: Any, trace: Trace, failed: bool) -> Trace:
        """As rank 0, wait for the others and merge. The wait is short once any rank has failed."""
        deadline = time.monotonic() + (_LAST_WAIT_SECONDS if failed else _WAIT_SECONDS)

        def hurry(*_: object) -> None:
            nonlocal deadline
            deadline = min(deadline, time.monotonic() + _LAST_WAIT_SECONDS)

        signal.signal(signal.SIGTERM, hurry)
        parts, others = [RankTrace(0, trace)], list(map(str, range(1, self.world_size)))
        try:
            while not store.check(others) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            for rank in others:
                # In one step, so that a late rank is either merged here or told to keep its own.
                if (chunks := store.compare_set(rank, "", _GIVEN_UP.decode())) != _GIVEN_UP:
                    data = b"".join(store.get(f"{rank}/{index}") for index in range(int(chunks)))
                    parts.append(RankTrace.decoded(data))
        except RuntimeError:
            pass  # The store is gone. The merged trace says which ranks are missing.
        return merging.merged(parts, range(self.world_size))
