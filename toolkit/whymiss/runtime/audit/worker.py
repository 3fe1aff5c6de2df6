"""Run an audit inside its subprocess, with a new worker for each variant.

Nothing here imports torch until the environment variables have been tried, because a module may
read one as it is imported.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from whymiss import prose
from whymiss.errors import WhymissError
from whymiss.keys.audit import Traced
from whymiss.runtime.workers.pickling import Payload
from whymiss.runtime.workers.processes import PLATFORM_CAN_FORK, WorkerError, reason, run_in_child


class VariantRef(NamedTuple):
    """Holds a variant's position in the payload, and the variables to set before loading it."""

    position: int
    environment: Mapping[str, str | None]


class TrialOutcome(NamedTuple):
    position: int
    baseline: Traced | None
    variant: Traced | None
    problem: str = ""


_UNCHANGED = VariantRef(-1, {})


def compare(payload: Payload, refs: Sequence[VariantRef]) -> Iterator[TrialOutcome]:
    fork = PLATFORM_CAN_FORK
    early = {ref.position: _trace_in_child(payload, ref, fork) for ref in refs if ref.environment}
    fork = fork and _preload(payload)
    baseline = _baseline(payload, fork)
    for ref in refs:
        traced = early[ref.position] if ref.environment else _trace_in_child(payload, ref, fork)
        if isinstance(traced, Traced):
            yield TrialOutcome(ref.position, baseline, traced)
        else:
            yield TrialOutcome(ref.position, baseline, None, traced)


def _preload(payload: Payload) -> bool:
    """Import once what every worker needs. Return whether workers can still be forked."""
    import torch

    from whymiss.runtime.audit import graphs
    from whymiss.runtime.workers import forking

    torch.set_num_threads(1)  # A process that has started OpenMP's threads cannot be forked.
    graphs.describe(lambda x: x + 1, (torch.ones(1),))
    torch.compiler.reset()
    payload.load()
    return forking.can_fork()


def _baseline(payload: Payload, fork: bool) -> Traced:
    """Trace the unchanged config twice, and check that its key and graph repeat."""
    first = _trace_in_child(payload, _UNCHANGED, fork)
    second = _trace_in_child(payload, _UNCHANGED, fork) if isinstance(first, Traced) else first
    if not (isinstance(first, Traced) and isinstance(second, Traced)):
        raise WhymissError(f"The config as given could not be built and traced: {second}.")
    if first.key != second.key:
        raise WhymissError(
            f"key gave {first.key:.80} and then {second.key:.80} for the same config, so it can "
            "never hit. Does it hold a time, a process id or something random?"
        )
    if first.structure != second.structure:
        raise WhymissError(
            "The same config gave two graphs, so no key can be right:\n"
            + prose.unified_diff(first.graph, second.graph)[:2000]
        )
    return first


def _trace_in_child(payload: Payload, ref: VariantRef, fork: bool) -> Traced | str:
    try:
        (traced,) = run_in_child(_trace, payload, ref, fork=fork)
    except (WorkerError, WhymissError) as error:
        return reason(error)
    return traced


def _trace(payload: Payload, ref: VariantRef) -> Iterator[Traced]:
    for name, value in ref.environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

    from whymiss.runtime.audit import graphs

    build, config, key, variants = payload.load()
    config = config if ref == _UNCHANGED else variants[ref.position].applied_to(config)
    # The key comes first, because build may change the config.
    yield Traced(graphs.key_text(key(config)), *graphs.trace_build(build, config))
