"""Record one rank into a shared folder. torchrun runs this in place of the user's script."""

import os
import pickle
import signal
import sys
from dataclasses import replace
from pathlib import Path

from whymiss import files
from whymiss.compiles.merging import RankTrace
from whymiss.compiles.model import Trace
from whymiss.errors import WhymissError
from whymiss.results import analysis_of
from whymiss.runtime import termination
from whymiss.runtime.internals import torch_state
from whymiss.runtime.recorder import record
from whymiss.runtime.scripts.script import ExitStatus, Script
from whymiss.runtime.workers.processes import reason

FOLDER_VARIABLE = "WHYMISS_RANKS"
JOB = "job"


def record_rank(script: Script) -> tuple[Trace, ExitStatus]:
    """Run and record a rank's script, keeping the trace even if torchrun terminates it."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # Once the script ends, its trace must be kept.
    with record() as recording, termination.raising(SystemExit(termination.TERMINATED)):
        exit_status = script.run()
    return analysis_of(recording).trace, exit_status


def started_in(folder: Path) -> list[int]:
    return [int(path.stem) for path in folder.glob("*.started")]


def traces_in(folder: Path) -> list[RankTrace]:
    return [RankTrace.decoded(path.read_bytes()) for path in sorted(folder.glob("*.trace"))]


def first_error_in(folder: Path) -> WhymissError | None:
    """Return the error of the first rank to fail. Later failures mostly follow from it."""
    first = min(folder.glob("*.error"), key=lambda path: path.stat().st_mtime, default=None)
    return WhymissError(f"rank {first.stem}: {files.read_text(first)}") if first else None


def _main() -> int:
    folder, rank = Path(os.environ.pop(FOLDER_VARIABLE)), int(os.environ["RANK"])
    (folder / f"{rank}.started").touch()
    script, settings = pickle.loads((folder / JOB).read_bytes())
    if settings is not None:
        torch_state.isolate_worker(settings)
    trace, exit_status = record_rank(replace(script, arguments=tuple(sys.argv[1:])))
    if exit_status.error:
        (folder / f"{rank}.error").write_text(reason(exit_status.error), errors="replace")
    # A rank that torchrun restarts is another process, and keeps a trace of its own.
    path = folder / f"{rank}.{os.getpid()}.trace"
    files.write_atomically(path, RankTrace(rank, trace).encoded())
    return exit_status.status


if __name__ == "__main__":
    sys.exit(_main())
