"""Findings about entries themselves: those that are damaged, and those that lost their kernels."""

from collections.abc import Iterable, Iterator

from whymiss import prose
from whymiss.compiles.inductor.contents import GraphEntry
from whymiss.compiles.inductor.keyed import short
from whymiss.findings import Cause, Finding


def of_entries(entries: Iterable[GraphEntry]) -> Iterator[Finding]:
    damaged, lost = [], []
    for entry in entries:
        damaged += [entry] if entry.is_damaged else []
        lost += [entry] if entry.kernels == "lost" else []
    if damaged:
        yield Finding(
            cause=Cause.LOAD_FAILURE,
            subject="damaged entries",
            summary=f"torch cannot load {_counted(damaged)}, and will compile again instead.",
            advice="Copy the folder again, once nothing is writing to it.",
            where=_ids(damaged),
        )
    if lost:
        yield Finding(
            cause=Cause.ABSENT,
            subject="built C++ kernels",
            summary=(
                f"The folder lacks the built kernels of {_counted(lost)}. A lookup will still "
                "hit, and then the C++ compiler will run again."
            ),
            advice=(
                "Copy the whole cache folder (TORCHINDUCTOR_CACHE_DIR), with its .so files, and "
                "not just fxgraph."
            ),
            where=_ids(lost),
            evidence={"keys": "\n".join(dict.fromkeys(entry.key for entry in lost[:100]))},
        )


def _counted(entries: list[GraphEntry]) -> str:
    return prose.count(len(entries), "entry", "entries")


def _ids(entries: list[GraphEntry]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(short(entry.key) for entry in entries))
