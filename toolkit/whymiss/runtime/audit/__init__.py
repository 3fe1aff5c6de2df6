"""Provide `audit`, which finds settings that a cache key lacks or holds needlessly."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any

from whymiss.errors import WhymissError
from whymiss.keys.audit import AuditAnalysis, Trial
from whymiss.keys.results import Audit
from whymiss.runtime.audit import variants, worker
from whymiss.runtime.workers import pickling
from whymiss.runtime.workers.executors import Job, JobFailure, Runner


def audit(
    build: Callable[[Any], tuple[Callable[..., Any], Any]] | str,
    config: Any,
    vary: Mapping[str, Any] | Iterable[str] | None,
    key: Callable[[Any], object],
    *,
    executor: Executor | None = None,
) -> Audit:
    """Change one setting at a time, and compare what that does to the key and to the graph.

    `build(config)` returns a module or function and a tuple of example arguments, and "tiny"
    builds the built-in model. `config` is a dict or a dataclass. `vary` maps a field or an
    environment variable to another value. Booleans and enums need none, so a list of names will
    do for them, and None takes them all. `key(config)` is your key, or a CompileCache's `key`.

    Graphs are compared with their constants, and the types and shapes of their inputs and outputs.
    Weights and names do not count. A name in capitals that is no field is an environment variable,
    which None unsets. If the model branches on a tensor's contents, a field that left the traced
    path alone is `unknown`.
    """
    # A key made with hash() must mean the same in each worker.
    environment = {"PYTHONHASHSEED": "0"}
    if build == "tiny":
        from whymiss.runtime import tiny

        build, config = tiny.build, tiny.full_config(config)
        # It runs on the CPU, and with no GPU in sight its workers can be forked.
        environment["CUDA_VISIBLE_DEVICES"] = ""
    # A CompileCache is accepted in place of its `key` method.
    key = key if callable(key) else getattr(key, "key", key)
    for name, function in {"build": build, "key": key}.items():
        if not callable(function):
            raise WhymissError(f"{name} must be a function of the config, not {function!r:.80}.")
    planned = variants.plan(config, vary)
    runner = Runner(executor)
    payload = pickling.dump((build, config, key, planned), "build, config or key")
    refs = [worker.VariantRef(index, variant.environment) for index, variant in enumerate(planned)]
    shares = [refs] if runner.is_local else [[ref] for ref in refs]
    jobs = [Job(worker.compare, (payload, share), environment) for share in shares]

    trials = [Trial(variant.name, variant.before, variant.after) for variant in planned]
    for job, event in runner.run(jobs):
        if isinstance(event, JobFailure):
            lost = [
                position
                for position, _ in shares[job]
                if not (trials[position].variant or trials[position].problem)
            ]
            outcomes = [
                worker.TrialOutcome(position, None, None, event.reason) for position in lost
            ]
        else:
            outcomes = [event]
        for position, baseline, variant, problem in outcomes:
            trials[position] = replace(
                trials[position], baseline=baseline, variant=variant, problem=problem
            )
    return Audit(AuditAnalysis(trials))
