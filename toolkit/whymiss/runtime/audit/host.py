"""An audit inside its host: a worker for each variant, so that none leaves a mark on the next.

Nothing here imports torch until the environment variables have been tried, because a module may
read one as it is imported.
"""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from whymiss import prose
from whymiss.errors import WhymissError
from whymiss.keys.audit import Traced
from whymiss.runtime.workers.processes import WorkerError, in_child, reason
from whymiss.runtime.workers.shipping import Parcel


class VariantPlace(NamedTuple):
    """A variant's place in the parcel, and what must be set before that is opened."""

    at: int
    environment: Mapping[str, str | None]


class TrialOutcome(NamedTuple):
    at: int
    baseline: Traced | None
    variant: Traced | None
    problem: str = ""


_UNCHANGED = VariantPlace(-1, {})


def compare(parcel: Parcel, places: Sequence[VariantPlace]) -> Iterator[TrialOutcome]:
    fork = sys.platform == "linux"
    early = {place.at: _traced(parcel, place, fork) for place in places if place.environment}
    fork = fork and _preload(parcel)
    baseline = _baseline(parcel, fork)
    for place in places:
        traced = early[place.at] if place.environment else _traced(parcel, place, fork)
        if isinstance(traced, Traced):
            yield TrialOutcome(place.at, baseline, traced)
        else:
            yield TrialOutcome(place.at, baseline, None, traced)


def _preload(parcel: Parcel) -> bool:
    """Import once what each worker would. False if workers cannot be forked after that."""
    import torch

    from whymiss.runtime.audit import graphs

    torch.set_num_threads(1)  # A process that has started OpenMP's threads cannot be forked.
    graphs.describe(lambda x: x + 1, (torch.ones(1),))
    torch.compiler.reset()
    parcel.open()
    return not torch.cuda.is_available()


def _baseline(parcel: Parcel, fork: bool) -> Traced:
    """The unchanged config's key and graph. It is traced twice, to check that they repeat."""
    first = _traced(parcel, _UNCHANGED, fork)
    second = _traced(parcel, _UNCHANGED, fork) if isinstance(first, Traced) else first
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


def _traced(parcel: Parcel, place: VariantPlace, fork: bool) -> Traced | str:
    try:
        (traced,) = in_child(_trace, parcel, place, fork=fork)
    except (WorkerError, WhymissError) as error:
        return reason(error)
    return traced


def _trace(parcel: Parcel, place: VariantPlace) -> Iterator[Traced]:
    for name, value in place.environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

    from whymiss.runtime.audit import graphs

    build, config, key, variants = parcel.open()
    config = config if place == _UNCHANGED else variants[place.at].applied_to(config)
    # The key comes first, because build may change the config.
    yield Traced(graphs.key_text(key(config)), *graphs.of_build(build, config))
