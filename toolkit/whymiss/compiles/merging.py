"""Merge the recordings of a distributed job's ranks into one trace."""

import json
import zlib
from collections.abc import Iterable
from typing import Self

import msgspec
from msgspec.structs import replace

from whymiss import prose
from whymiss.compiles.model import Trace


class RankTrace(msgspec.Struct):
    rank: int
    trace: Trace

    def encoded(self) -> bytes:
        # As in a saved file, json takes the NaN and lone surrogates that msgspec refuses.
        fields = msgspec.to_builtins(self, str_keys=True, enc_hook=repr)
        return zlib.compress(json.dumps(fields).encode())

    @classmethod
    def decoded(cls, data: bytes) -> Self:
        return msgspec.convert(json.loads(zlib.decompress(data)), cls, str_keys=True)


def merged(parts: Iterable[RankTrace], expected: Iterable[int]) -> Trace:
    """Merge the ranks' traces, marking each compile and call. A missing rank is noted as damage."""
    whole, seen = Trace(live=True), set()
    for part in sorted(parts, key=lambda part: part.rank):
        rank, trace = part.rank, part.trace
        seen.add(rank)
        whole.compiles += [replace(compiled, rank=rank) for compiled in trace.compiles]
        whole.calls += [replace(call, rank=rank) for call in trace.calls]
        whole.notes += [f"Rank {rank}: " + note for note in trace.notes]
        whole.damage += [f"Rank {rank}: " + note for note in trace.damage]
        whole.unwatched += [f"Rank {rank}: " + note for note in trace.unwatched]
        whole.cuda_graphs += trace.cuda_graphs
    if missing := sorted(set(expected) - seen):
        ranks = "ranks" if missing[1:] else "rank"
        whole.damage.append(f"No recording came from {ranks} {prose.listing(missing)}.")
    if len(seen) > 1:
        whole.notes.append(f"This joins {len(seen)} ranks, and counts the work of them all.")
    return whole
