"""Time a start of the work in a new interpreter, which has paid none of torch's one-time costs."""

import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from whymiss.compiles.fixes import CompileFix
from whymiss.compiles.trials.model import StartTrial
from whymiss.errors import WhymissError
from whymiss.runtime import devices
from whymiss.runtime.internals import torch_state
from whymiss.runtime.sweep.timing import LoadMonitor
from whymiss.runtime.trials.ways import Way
from whymiss.runtime.trials.work import TrialRequest, Work, agrees_with_baseline
from whymiss.runtime.workers.processes import Timeouts, WorkerError, run_in_child


def measure(request: TrialRequest, way: Way, fix: CompileFix, timeouts: Timeouts) -> StartTrial:
    """Start the work once with nothing kept and, if the way keeps anything, once more."""
    with tempfile.TemporaryDirectory() as kept:
        first = _start(request, way, fix, Path(kept), timeouts)
        if first.error or not way.keeps_files:
            return replace(first, later_seconds=first.first_seconds)
        later = _start(request, way, fix, Path(kept), timeouts)
    agrees = False if first.agrees is False else later.agrees
    return replace(
        later,
        first_seconds=first.first_seconds,
        later_seconds=later.first_seconds,
        agrees=agrees,
        keeps_files=True,
        busy=first.busy or later.busy,
    )


def _start(
    request: TrialRequest, way: Way, fix: CompileFix, kept: Path, timeouts: Timeouts
) -> StartTrial:
    machine = Path(tempfile.mkdtemp())
    try:
        (done,) = run_in_child(
            _run, request, way, fix, kept, machine, fork=False, timeouts=timeouts
        )
    except (WorkerError, WhymissError) as error:
        return StartTrial(way.name, error=str(error))
    finally:
        shutil.rmtree(machine, ignore_errors=True)
    return done


def _run(
    request: TrialRequest, way: Way, fix: CompileFix, kept: Path, machine: Path
) -> Iterator[StartTrial]:
    os.chdir(request.folder)
    # torch keeps its precompiled header under TMPDIR, which a new machine lacks too.
    os.environ["TMPDIR"] = tempfile.tempdir = str(machine)
    os.environ.update(
        TORCHINDUCTOR_CACHE_DIR=str(machine / "cache"), TRITON_CACHE_DIR=str(machine / "triton")
    )
    multiprocessing.set_start_method(None, force=True)
    torch_state.turn_off_remote_caches()
    began = devices.clock_of_all()
    way.prepare(kept)
    preparing = devices.clock_of_all() - began
    work: Work = request.work.load()
    with work.prepared():
        torch_state.isolate_worker(settings := dict(fix.settings + way.settings))
        load, began = LoadMonitor(), devices.clock_of_all()
        returned = work.run_unrecorded(settings)
        seconds = preparing + devices.clock_of_all() - began
        busy = load.was_busy()
        way.finish(kept)
        agrees = agrees_with_baseline(returned, machine.parent, is_baseline=False)
        yield StartTrial(
            way.name, way.whole_paste, seconds, None, work.time_again(), agrees, busy=busy
        )
