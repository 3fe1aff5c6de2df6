"""Search for the best fix, inside a subprocess.

It runs the work unchanged, then with each fix alone, then with fixes combined. Then it tries the
ways to a faster start. Each run has a process of its own.

A run has an empty cache folder even if the script names its own, and remote caches are off. It is
stopped once it has been idle for 30 s plus twice the recorded time, or passes `time_limit`.
"""

import multiprocessing
import os
import shutil
import tempfile
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import torch

from whymiss import prose
from whymiss.compiles import counts, fixes
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.fixes import CompileFix
from whymiss.compiles.model import Trace
from whymiss.compiles.trials import candidates
from whymiss.compiles.trials.model import AS_IT_IS, FixTrial, Trials
from whymiss.findings import Cause
from whymiss.runtime import devices
from whymiss.runtime.internals import inductor, torch_state
from whymiss.runtime.trials import starting, ways
from whymiss.runtime.trials.work import TrialRequest, Work, agrees_with_baseline
from whymiss.runtime.workers import forking
from whymiss.runtime.workers.processes import WorkerError, run_in_child

_MOST_FIXES = 12
_MOST_FOLLOW_UPS = 3
_ONE_TIME_SECONDS = 600
_NO_FIX = CompileFix(AS_IT_IS, ())
_BEST_SCORE = FixTrial("", graphs=1).score
_NOT_REPEATABLE = (
    "Run twice as it is, with the same seeds, the work returned different values. So whether a "
    "fix changes them cannot be told."
)


@dataclass(frozen=True)
class TrialResult:
    trial: FixTrial
    suggested_fixes: list[CompileFix] = field(default_factory=list)
    """The fixes that this run suggests."""
    prospects: candidates.Prospects = field(default_factory=candidates.Prospects)


def time_limit(seconds: float) -> float:
    """Return how long a trial may take, given the baseline's time. A fix may compile far more."""
    return 60 + 20 * seconds


def _warm_up(request: TrialRequest, device: str = "cpu") -> None:
    """Pay what the first compile of a process pays, so that no trial's time includes it."""
    backend = "inductor" if request.uses_inductor else "eager"
    # If this fails, the trial will say why.
    with suppress(Exception), forking.warming_up():
        forking.compile_trivial(backend, device)


def run_trial(
    request: TrialRequest, fix: CompileFix, scratch: Path, is_warm: bool
) -> Iterator[TrialResult]:
    """Apply a fix, run the work, and count its graphs and eager calls."""
    if not is_warm:
        _warm_up(request, device := "cuda" if torch.cuda.is_available() else "cpu")
        if request.uses_inductor:
            with suppress(Exception):
                inductor.start_compile_workers(device)
    os.chdir(request.folder)
    os.environ.update(
        TORCHINDUCTOR_CACHE_DIR=str(scratch), TRITON_CACHE_DIR=str(scratch / "triton")
    )
    # Starting as a child process fixed the start method, and the work may set its own.
    multiprocessing.set_start_method(None, force=True)
    work: Work = request.work.load()
    with work.prepared():
        torch_state.isolate_worker(dict(fix.settings))
        began = devices.clock_of_all()
        trace, returned, error = work.run(dict(fix.settings))
        seconds = devices.clock_of_all() - began
    trial = FixTrial(str(fix.name), fix.line, error=error)
    if not error:
        trial.graphs, trial.eager_calls = len(counts.graphs(trace)), len(counts.eager_calls(trace))
        trial.seconds, trial.frames_given_up = seconds, len(counts.frames_given_up(trace))
        trial.bypasses = len(counts.bypasses(trace))
        trial.wrong_hits = sum(
            one.cause == Cause.WRONG_HIT for one in RecordingAnalysis(trace).findings
        )
        trial.agrees = agrees_with_baseline(returned, scratch.parent, is_baseline=not fix.settings)
    yield TrialResult(trial, list(_suggest_fixes(trace)), candidates.prospects(trace))


def _suggest_fixes(trace: Trace) -> Iterator[CompileFix]:
    for found in candidates.for_run(trace):
        in_force = torch_state.current_values(name for name, _ in found.settings)
        if fix := candidates.on_top_of(found, in_force):
            yield fix


@dataclass(frozen=True)
class Progress:
    """Reports the trials so far. One is sent before each run, and one at the end."""

    trials: Trials
    activity: str = ""
    waiting: int = 0


def try_fixes(request: TrialRequest) -> Iterator[Progress]:
    return _FixSearch(request).steps()


class _FixSearch:
    def __init__(self, request: TrialRequest) -> None:
        self._request, self._timeouts = request, request.timeouts
        self._trials = Trials()
        self._tried: list[tuple[CompileFix, TrialResult]] = []
        self._is_repeatable: bool | None = None
        self._forks = forking.can_fork()

    def steps(self) -> Iterator[Progress]:
        if self._forks:
            yield Progress(self._trials, "Starting the compiler", 1)
            with forking.on_one_thread():
                _warm_up(self._request)
        began = time.monotonic()
        yield from self._try([_NO_FIX])
        if not self._trials.rows[0].error:
            self._timeouts = self._timeouts._replace(seconds=time_limit(time.monotonic() - began))
        yield from self._try(self._tried[0][1].suggested_fixes)
        yield from self._try_together()
        yield from self._follow_up()
        yield from self._try_starts()
        yield Progress(self._trials)

    def _try_together(self) -> Iterator[Progress]:
        baseline = self._trials.rows[0]
        alone = [(fix, done.trial) for fix, done in self._tried[1:]]
        helpful = [fix for fix, trial in alone if trial.improves_on(baseline)]
        if helpful[1:]:
            yield from self._try([fixes.together(helpful)])
        # Two causes of one recompile must both go before it does.
        harmless = [
            fix
            for fix, trial in alone
            if trial.score <= baseline.score and trial.agrees is not False
        ]
        if harmless[1:] and self._best()[1].trial.score > _BEST_SCORE:
            yield from self._try([fixes.together(harmless)])

    def _follow_up(self) -> Iterator[Progress]:
        """Add the fixes that the best trial suggests, since one fault may hide another."""
        for _ in range(_MOST_FOLLOW_UPS):
            best, done = self._best()
            if best is _NO_FIX or done.trial.score <= _BEST_SCORE:
                return
            new = [
                fix for fix in done.suggested_fixes if fix not in self._tried[0][1].suggested_fixes
            ]
            yield from self._try(fixes.together([best, fix]) for fix in new)
            if self._best()[0] is best:
                return

    def _try_starts(self) -> Iterator[Progress]:
        """Measure each way to a faster start, on top of the best fix."""
        fix, done = self._best()
        others = list(ways.worth_trying(done.prospects, self._request.has_ranks))
        if done.trial.error or not others:
            return
        # These pay torch's one-time costs, which the run that set the limit did not.
        timeouts = self._timeouts._replace(seconds=self._timeouts.seconds + _ONE_TIME_SECONDS)
        for position, way in enumerate([ways.Way(), *others]):
            yield Progress(self._trials, f"A start: {way.name}", len(others) + 1 - position)
            start = starting.measure(self._request, way, fix, timeouts)
            if done.trial.agrees is not True or (
                start.agrees is False and not (yield from self._check_repeatable(1))
            ):
                start.agrees = None
            self._trials.starts.append(start)
            if start.error and not position:
                return

    def _best(self) -> tuple[CompileFix, TrialResult]:
        best = self._trials.best
        return next((pair for pair in self._tried if pair[1].trial is best), self._tried[0])

    def _try(self, candidates: Iterable[CompileFix]) -> Iterator[Progress]:
        fresh = self._untried(candidates)
        for position, fix in enumerate(fresh):
            waiting = len(fresh) - position
            yield Progress(self._trials, str(fix.name), waiting)
            done = self._run(fix)
            if done.trial.agrees is False and not (yield from self._check_repeatable(waiting)):
                done.trial.agrees = None
            self._tried.append((fix, done))
            self._trials.rows.append(done.trial)

    def _untried(self, candidates: Iterable[CompileFix]) -> list[CompileFix]:
        lines, fresh = {fix.line for fix, _ in self._tried}, []
        for fix in candidates:
            if fix.line not in lines:
                lines.add(fix.line)
                fresh.append(fix)
        if fresh[_MOST_FIXES:]:
            left = prose.count(len(fresh) - _MOST_FIXES, "less likely fix", "less likely fixes")
            self._trials.notes.append(f"{left} went untried.")
        return fresh[:_MOST_FIXES]

    def _check_repeatable(self, waiting: int) -> Generator[Progress, None, bool]:
        """Return whether two baseline runs agree. If not, a fix is not blamed for a change."""
        if self._is_repeatable is None:
            yield Progress(self._trials, f"{AS_IT_IS}, again", waiting)
            self._is_repeatable = self._run(_NO_FIX).trial.agrees is not False
            if not self._is_repeatable:
                self._trials.notes.append(_NOT_REPEATABLE)
                self._trials.rows[0].agrees = None
        return self._is_repeatable

    def _run(self, fix: CompileFix) -> TrialResult:
        wanted = [name for name, _ in fix.settings]
        if absent := [name for name in wanted if name not in torch_state.current_values(wanted)]:
            return _failed(fix, f"torch {torch.__version__} has no {prose.listing(absent)}")
        scratch = Path(tempfile.mkdtemp())
        arguments = self._request, fix, scratch, self._forks
        try:
            (done,) = run_in_child(run_trial, *arguments, fork=self._forks, timeouts=self._timeouts)
        except WorkerError as error:
            return _failed(fix, str(error))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return done


def _failed(fix: CompileFix, error: str) -> TrialResult:
    return TrialResult(FixTrial(str(fix.name), fix.line, error=error))
