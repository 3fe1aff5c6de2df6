"""One trial, in a process of its own: apply a fix, do the work, and count."""

import multiprocessing
import os
import pickle
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from whymiss.compiles import counts
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.fixes import CompileFix
from whymiss.compiles.model import Trace
from whymiss.compiles.trials import candidates
from whymiss.compiles.trials.model import FixTrial
from whymiss.findings import Cause
from whymiss.runtime.internals import ambient, inductor
from whymiss.runtime.recorder import record
from whymiss.runtime.trials import outputs
from whymiss.runtime.trials.work import Work
from whymiss.runtime.workers import conditions
from whymiss.runtime.workers.patience import Patience
from whymiss.runtime.workers.shipping import Parcel


@dataclass(frozen=True)
class TrialRequest:
    work: Parcel
    folder: Path
    """The working directory."""
    uses_inductor: bool
    patience: Patience
    """For the work as it is. A fix's trial is timed against that run."""


@dataclass(frozen=True)
class Attempt:
    trial: FixTrial
    leads: list[CompileFix] = field(default_factory=list)
    """The fixes that this run suggests."""


def allowance(seconds: float) -> float:
    """How long a trial may take, when a like run took this long. A fix may compile far more."""
    return 60 + 20 * seconds


def prime(request: TrialRequest, device: str = "cpu") -> None:
    """Pay what the first compile of a process pays, so that no trial's time includes it."""
    backend = "inductor" if request.uses_inductor else "eager"
    folder = Path(tempfile.gettempdir(), "primer")
    # If this fails, the trial will say why.
    with suppress(Exception), inductor.cache_folder(folder), inductor.without_threads(), record():
        torch.compile(_trivial, backend=backend)(torch.ones(32, device=device))
    inductor.forget_compiles()


def attempt(
    request: TrialRequest, fix: CompileFix, scratch: Path, is_primed: bool
) -> Iterator[Attempt]:
    if not is_primed:
        prime(request, "cuda" if torch.cuda.is_available() else "cpu")
    os.chdir(request.folder)
    os.environ.update(
        TORCHINDUCTOR_CACHE_DIR=str(scratch), TRITON_CACHE_DIR=str(scratch / "triton")
    )
    # Being a child fixed this, and the work may want to choose.
    multiprocessing.set_start_method(None, force=True)
    work: Work = request.work.open()
    with work.prepared():
        conditions.impose(dict(fix.settings))
        began = time.perf_counter()
        trace, returned, error = work.do(dict(fix.settings))
        seconds = time.perf_counter() - began
    trial = FixTrial(str(fix.name), fix.line, error=error)
    if not error:
        trial.graphs, trial.eager_calls = len(counts.graphs(trace)), len(counts.eager_calls(trace))
        trial.seconds, trial.frames_given_up = seconds, len(counts.frames_given_up(trace))
        trial.wrong_hits = sum(
            one.cause == Cause.WRONG_HIT for one in RecordingAnalysis(trace).findings
        )
        trial.agrees = _agrees(returned, scratch.parent / "returned", is_baseline=not fix.settings)
    yield Attempt(trial, list(_leads(trace)))


def _agrees(returned: object, kept: Path, is_baseline: bool) -> bool | None:
    """Compare with what the first run of the work as it is left in `kept`, or leave it there."""
    try:
        actual = outputs.leaves(returned)
        if kept.exists():
            return outputs.agree(pickle.loads(kept.read_bytes()), actual)
        if actual and is_baseline:
            kept.write_bytes(pickle.dumps(actual))
            return True
    except Exception:  # Values of any kind may come back, and the counts hold without them.
        pass
    return None


def _leads(trace: Trace) -> Iterator[CompileFix]:
    for found in candidates.for_run(trace):
        in_force = ambient.values_of(name for name, _ in found.settings)
        if fix := candidates.on_top_of(found, in_force):
            yield fix


def _trivial(x: torch.Tensor) -> torch.Tensor:
    return x.sin() + 1
