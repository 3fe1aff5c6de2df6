"""The trials inside their host: the work as it is, each fix alone, and then fixes together."""

import shutil
import sys
import tempfile
import time
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from whymiss import prose
from whymiss.compiles import fixes
from whymiss.compiles.fixes import CompileFix
from whymiss.compiles.trials.model import AS_IT_IS, FixTrial, Trials
from whymiss.runtime.internals import ambient
from whymiss.runtime.sweep.bench import on_one_thread
from whymiss.runtime.trials.trial import Attempt, TrialRequest, allowance, attempt, prime
from whymiss.runtime.workers.processes import WorkerError, in_child

_MOST_FIXES = 12
_MOST_FOLLOW_UPS = 3
_NO_FIX = CompileFix(AS_IT_IS, ())
_PERFECT = FixTrial("", graphs=1).score
_UNSTEADY = (
    "Run twice as it is, with the same seeds, the work returned different values. So whether a "
    "fix changes them cannot be told."
)


@dataclass(frozen=True)
class SoFar:
    """All that is known so far, sent before each run and at the end."""

    trials: Trials
    activity: str = ""
    waiting: int = 0


def try_fixes(request: TrialRequest) -> Iterator[SoFar]:
    return _Search(request).steps()


class _Search:
    def __init__(self, request: TrialRequest) -> None:
        self._request, self._patience = request, request.patience
        self._trials = Trials()
        self._tried: list[tuple[CompileFix, Attempt]] = []
        self._is_steady: bool | None = None
        # A fork cannot use CUDA once its parent has looked for a device, as compiling does.
        self._forks = sys.platform == "linux" and not torch.cuda.device_count()

    def steps(self) -> Iterator[SoFar]:
        if self._forks:
            yield SoFar(self._trials, "Starting the compiler", 1)
            with on_one_thread():
                prime(self._request)
        began = time.monotonic()
        yield from self._try([_NO_FIX])
        if not self._trials.rows[0].error:
            self._patience = self._patience._replace(seconds=allowance(time.monotonic() - began))
        yield from self._try(self._tried[0][1].leads)
        yield from self._try_together()
        yield from self._follow_up()
        yield SoFar(self._trials)

    def _try_together(self) -> Iterator[SoFar]:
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
        if harmless[1:] and self._best()[1].trial.score > _PERFECT:
            yield from self._try([fixes.together(harmless)])

    def _follow_up(self) -> Iterator[SoFar]:
        """Mending one fault may uncover the next, as in the code after a graph break."""
        for _ in range(_MOST_FOLLOW_UPS):
            best, done = self._best()
            if best is _NO_FIX or done.trial.score <= _PERFECT:
                return
            new = [lead for lead in done.leads if lead not in self._tried[0][1].leads]
            yield from self._try(fixes.together([best, lead]) for lead in new)
            if self._best()[0] is best:
                return

    def _best(self) -> tuple[CompileFix, Attempt]:
        best = self._trials.best
        return next((pair for pair in self._tried if pair[1].trial is best), self._tried[0])

    def _try(self, candidates: Iterable[CompileFix]) -> Iterator[SoFar]:
        fresh = self._untried(candidates)
        for position, fix in enumerate(fresh):
            waiting = len(fresh) - position
            yield SoFar(self._trials, str(fix.name), waiting)
            done = self._attempt(fix)
            if done.trial.agrees is False and not (yield from self._steady(waiting)):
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

    def _steady(self, waiting: int) -> Generator[SoFar, None, bool]:
        """Whether the work agrees with itself. If not, a difference is no fault of a fix."""
        if self._is_steady is None:
            yield SoFar(self._trials, f"{AS_IT_IS}, again", waiting)
            self._is_steady = self._attempt(_NO_FIX).trial.agrees is not False
            if not self._is_steady:
                self._trials.notes.append(_UNSTEADY)
                self._trials.rows[0].agrees = None
        return self._is_steady

    def _attempt(self, fix: CompileFix) -> Attempt:
        wanted = [name for name, _ in fix.settings]
        if absent := [name for name in wanted if name not in ambient.values_of(wanted)]:
            return _failed(fix, f"torch {torch.__version__} has no {prose.listing(absent)}")
        scratch = Path(tempfile.mkdtemp())
        arguments = self._request, fix, scratch, self._forks
        try:
            (done,) = in_child(attempt, *arguments, fork=self._forks, patience=self._patience)
        except WorkerError as error:
            return _failed(fix, str(error))
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return done


def _failed(fix: CompileFix, error: str) -> Attempt:
    return Attempt(FixTrial(str(fix.name), fix.line, error=error))
