"""Record a script or a torchrun job, and merge the recordings of its ranks.

If whymiss starts torchrun, the ranks write to a shared folder. If torchrun starts whymiss, they
send their recordings to rank 0 through torchrun's store, which reaches every node.
"""

import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Self
from unittest.mock import patch

import torch.distributed

from whymiss.compiles import merging
from whymiss.compiles.merging import RankTrace
from whymiss.compiles.model import Trace
from whymiss.errors import WhymissError
from whymiss.results import analysis_of
from whymiss.runtime import termination
from whymiss.runtime.children import add_children, recording_children
from whymiss.runtime.recorder import record
from whymiss.runtime.scripts import rank
from whymiss.runtime.scripts.script import INTERRUPTED, ExitStatus, Script

_WAIT_SECONDS = 600
# torchrun kills a rank 30 seconds after asking it to end.
_LAST_WAIT_SECONDS = 5
_POLL_SECONDS = 0.1
_CHUNK_BYTES = 4 << 20  # The store refuses a value of 8 MiB.
_GIVEN_UP = b"given up"


class Recorded(NamedTuple):
    trace: Trace
    exit_status: ExitStatus
    first_rank: int = 0
    """Above 0 on the other nodes of a job."""


def record_script(script: Script, settings: Mapping[str, Any] | None = None) -> Recorded:
    """Run and record a script. `settings` are a trial's, passed on to any ranks."""
    if script.launches_ranks:
        return _record_ranks(script, settings)
    with (
        recording_children() as children,
        record() as recording,
        termination.raising(SystemExit(termination.TERMINATED)),
    ):
        exit_status = script.run()
    add_children(trace := analysis_of(recording).trace, children)
    return Recorded(trace, exit_status)


def _record_ranks(launcher: Script, settings: Mapping[str, Any] | None) -> Recorded:
    if not torch.distributed.is_available():
        raise WhymissError("torchrun needs torch.distributed, which this build of torch lacks.")
    options = _options(launcher)
    script = Script.from_command(*(["-m"] if options.module else []), options.training_script)
    options.training_script, options.module, options.run_path = rank.__name__, True, False
    with tempfile.TemporaryDirectory(prefix="whymiss-ranks-") as name:
        folder = Path(name)
        (folder / rank.JOB).write_bytes(pickle.dumps((script, settings)))
        with patch.dict(os.environ, {rank.FOLDER_VARIABLE: name}):
            exit_status = _launch(options)
        started = rank.started_in(folder)
        trace = merging.merged(rank.traces_in(folder), started)
        if exit_status.error and (error := rank.first_error_in(folder)):
            exit_status = exit_status._replace(error=error)
        return Recorded(trace, exit_status, min(started, default=0))


def _options(launcher: Script) -> Any:
    sys.argv[0] = "torchrun"  # It is named so in argparse's messages.
    options = import_module(launcher.target).parse_args(list(launcher.arguments))
    if options.no_python:
        raise WhymissError(
            "With --no-python, torchrun starts no script that whymiss can record. Have that "
            "command call `whymiss run`, or set TORCH_TRACE and open its folder."
        )
    return options


def _launch(options: Any) -> ExitStatus:
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import run

    try:
        run(options)
    except (KeyboardInterrupt, SignalException):
        return ExitStatus(INTERRUPTED)
    except ChildFailedError as error:
        print(error, file=sys.stderr)
        return ExitStatus(1, error)
    except Exception as error:
        traceback.print_exc()
        return ExitStatus(1, error)
    return ExitStatus()


@dataclass(frozen=True)
class Rank:
    """Represents this process as one rank of a job that something else launched."""

    rank: int
    world_size: int

    @classmethod
    def from_environment(cls) -> Self | None:
        number, size = (os.environ.get(name, "") for name in ("RANK", "WORLD_SIZE"))
        if number.isdecimal() and size.isdecimal() and int(size) > 1:
            return cls(int(number), int(size))
        return None

    def store(self) -> Any:
        """Connect to the job's store, or return None if it has none.

        Call before the script runs.
        """
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            return None
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        distributed: Any = torch.distributed  # Some builds lack the stores.
        store = distributed.TCPStore(address, port, timeout=timedelta(seconds=60))
        return distributed.PrefixStore(f"whymiss/{attempt}", store)

    def label_trace(self, trace: Trace) -> Trace:
        return merging.merged([RankTrace(self.rank, trace)], [self.rank])

    def send_to_rank_0(self, store: Any, trace: Trace) -> bool:
        """Store a recording for rank 0. Return False if that has given up or is unreachable."""
        data = RankTrace(self.rank, trace).encoded()
        starts = range(0, len(data), _CHUNK_BYTES)
        try:
            for index, start in enumerate(starts):
                store.set(f"{self.rank}/{index}", data[start : start + _CHUNK_BYTES])
            return bool(store.compare_set(str(self.rank), "", str(len(starts))) != _GIVEN_UP)
        except RuntimeError:
            return False

    def gather(self, store: Any, trace: Trace, failed: bool) -> Trace:
        """Wait for the other ranks and merge their traces.

        The wait is short once any has failed.
        """
        deadline = time.monotonic() + (_LAST_WAIT_SECONDS if failed else _WAIT_SECONDS)

        def hurry(*_: object) -> None:
            nonlocal deadline
            deadline = min(deadline, time.monotonic() + _LAST_WAIT_SECONDS)

        signal.signal(signal.SIGTERM, hurry)
        parts, others = [RankTrace(0, trace)], list(map(str, range(1, self.world_size)))
        try:
            while not store.check(others) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            for other in others:
                # In one step, so that a late rank is either merged here or told to keep its own.
                if (chunks := store.compare_set(other, "", _GIVEN_UP.decode())) != _GIVEN_UP:
                    data = b"".join(store.get(f"{other}/{index}") for index in range(int(chunks)))
                    parts.append(RankTrace.decoded(data))
        except RuntimeError:
            pass  # The store is gone. The merged trace says which ranks are missing.
        return merging.merged(parts, range(self.world_size))
