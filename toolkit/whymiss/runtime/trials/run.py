"""Start the search for a fix in a subprocess, show its progress, and handle an interrupt."""

from contextlib import closing

from whymiss import prose
from whymiss.compiles import counts
from whymiss.compiles.model import Trace
from whymiss.compiles.trials.model import AS_IT_IS, CANCELLED, FixTrial, Trials
from whymiss.runtime.internals import compiled
from whymiss.runtime.trials import worker
from whymiss.runtime.trials.work import Environment, ScriptWork, TrialRequest, Work
from whymiss.runtime.trials.worker import time_limit
from whymiss.runtime.workers import pickling
from whymiss.runtime.workers.executors import Job, JobFailure, Runner, progress_bar
from whymiss.runtime.workers.processes import Timeouts

_LONGEST_COLD_START = 3600
_IDLE_SECONDS = 30


def try_fixes(work: Work, environment: Environment, seconds: float, trace: Trace) -> Trials:
    """Try fixes on work that took `seconds` to record as `trace`."""
    request = TrialRequest(
        pickling.dump(work, "The work", compiled.reduce),
        environment.folder,
        _uses_inductor(trace),
        _timeouts(seconds, trace),
        isinstance(work, ScriptWork) and work.script.launches_ranks,
    )
    trials = _collect_results(Job(worker.try_fixes, (request,), environment.changes()))
    recorded, cold = len(counts.graphs(trace)), trials.rows[0].graphs if trials.rows else None
    if cold is not None and cold != recorded:
        why = (
            "Some were probably in memory already."
            if cold > recorded
            else "The work may depend on state that it used up, or that a worker lacks."
        )
        built = prose.count(cold, "graph")
        trials.notes.append(f"A cold run built {built}, and the recording {recorded:,}. {why}")
    return trials


def _timeouts(seconds: float, trace: Trace) -> Timeouts:
    first_calls = {call.function: call for call in reversed(trace.calls)}.values()
    was_cold = all(call.served_by == "compile" for call in first_calls)
    # A run that found graphs in memory, or kernels on disk, says little about a cold one's time.
    extra = 0 if was_cold and not _uses_inductor(trace) else _LONGEST_COLD_START
    return Timeouts(time_limit(seconds) + extra, _IDLE_SECONDS + 2 * seconds)


def _uses_inductor(trace: Trace) -> bool:
    if trace.compiles:
        return any(one.used_inductor or one.fx_cache for one in trace.compiles)
    return compiled.any_uses_inductor()


def _collect_results(job: Job) -> Trials:
    trials, activity = Trials(), AS_IT_IS
    try:
        with (
            progress_bar(1, "run") as bar,
            closing(Runner().run([job])) as events,
        ):
            for _, event in events:
                if isinstance(event, JobFailure):
                    trials.rows.append(
                        FixTrial(activity if trials.rows else AS_IT_IS, error=event.reason)
                    )
                    trials.unfinished = "cut short"
                    break
                trials, activity = event.trials, event.activity
                done = len(trials.rows) + len(trials.starts)
                bar.total, bar.n = done + event.waiting, done
                bar.set_description(prose.printable(prose.shorten(activity, 50)))
    except KeyboardInterrupt:
        trials.unfinished = CANCELLED
    return trials
