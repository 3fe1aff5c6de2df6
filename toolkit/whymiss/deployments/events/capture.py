"""Reads and analyses a capture of KV events: one ZeroMQ message a line, its frames in base64."""

import re
import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import msgspec
import pandas as pd

from whymiss import credentials, files, prose, saved
from whymiss.analysis import Analysis, ComparisonAnalysis
from whymiss.deployments.events import wire
from whymiss.deployments.events.pools import (
    CachedBlock,
    ObservedPool,
    PoolId,
    block_findings,
    decode_blocks,
    hashed_differently,
)
from whymiss.deployments.events.stream import Stream
from whymiss.errors import WhymissError
from whymiss.findings import Cause, Finding, Note, damage_notes, ranked
from whymiss.prefix.analysis import answer
from whymiss.prefix.analysis.tree import BlockTreeAnalysis, TreeBlock, from_blocks
from whymiss.prefix.requests import tokenizers

_EVICTED_IN_THE_TREE = 2_000
_COLUMNS = ["hash", "parent", "adapter", "copies", "tokens", "extra_keys"]
_PLACE_COLUMNS = ["topic", "rank", "group", "medium"]


class _Line(msgspec.Struct, kw_only=True):
    topic: bytes = b""
    seq: bytes
    payload: bytes


def recognises(source: files.Source) -> bool:
    """Tell whether a file starts with a KV message's fields, in lines or in an array."""
    has_a_number = re.search(r'[{,]\s*"seq"\s*:\s*"[\w+/\\]{11,22}="', source.head)
    return bool(has_a_number and re.search(r'[{,]\s*"payload"\s*:\s*"', source.head))


def read(source: files.Source) -> "CaptureAnalysis":
    stream, decoder = Stream(), msgspec.json.Decoder(_Line)
    for _, number, text in files.json_items(source):
        try:
            line = decoder.decode(text)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            stream.record_malformed(f"line {number}: it is not a message ({error}).")
            continue
        if line.seq != wire.END_OF_REPLAY:
            stream.take((line.topic, line.seq, line.payload), f"line {number}: ")
    stream.skip_gaps()
    if not stream.applied:
        raise WhymissError(f"{source}, {stream.first_error or 'line 1: there is no KV event.'}")
    return CaptureAnalysis(stream, source.damage)


@dataclass
class _Snapshot:
    """Holds a copy of the pools, so that it can be decoded on demand and outside the lock."""

    changes: int
    pools: Mapping[PoolId, ObservedPool]
    recomputed: Mapping[Cause, int]

    @cached_property
    def every_block(self) -> list[CachedBlock]:
        return decode_blocks(self.pools)

    @cached_property
    def findings(self) -> list[Finding]:
        return ranked(block_findings(self.every_block, self.recomputed))

    @cached_property
    def table(self) -> pd.DataFrame:
        rows = [
            (*block[1:], topic.decode(errors="replace"), rank, group, medium)
            for block in self.every_block
            for (topic, rank), group, medium in [block.place]
            if block.copies
        ]
        table = pd.DataFrame(rows, columns=_COLUMNS + _PLACE_COLUMNS)
        for name in ("adapter", "extra_keys"):  # An adapter may be named by a URL.
            table[name] = pd.Series(
                credentials.each_hidden_with_digest(table[name]), dtype=table[name].dtype
            )
        return table


class CaptureAnalysis(Analysis):
    """Reports the blocks that a server's KV events leave in its cache."""

    kind = "capture"
    noun = "capture of KV events"

    def __init__(self, stream: Stream, damage: Sequence[str] = ()) -> None:
        self._stream = stream
        self._lock = threading.Lock()
        self._damage = list(damage)
        self._latest = _Snapshot(-1, {}, {})

    @property
    def blocks(self) -> pd.DataFrame:
        return self._snapshot().table

    @property
    def messages(self) -> int:
        return self._stream.applied

    @property
    def complete(self) -> bool:
        with self._lock:
            return not (self._damage or self._stream.warnings())

    @property
    def findings(self) -> list[Finding]:
        return self._snapshot().findings

    def unavoidable_causes(self) -> list[str]:
        return answer.unavoidable_causes(helpful=[])

    def notes(self) -> list[Note]:
        with self._lock:
            damage = damage_notes([*self._damage, *self._stream.warnings()])
            return [*damage, *map(Note, self._stream.remarks())]

    def tree(self, *, tokenizer: object = None) -> BlockTreeAnalysis:
        words = None if tokenizer is None else tokenizers.load(tokenizer, None)
        held = self._snapshot().every_block
        sizes = Counter(len(block.tokens) for block in held if block.tokens)
        size = max(sizes, key=lambda size: sizes[size], default=0)
        notes = ["Events do not report hits."]
        return from_blocks(map(_to_tree_block, held), size, words, notes)

    def as_lines(self) -> bytes:
        """Return the messages as a capture's file holds them."""
        return msgspec.json.Encoder().encode_lines(self.to_saved().data)

    def to_saved(self) -> saved.SavedResult:
        with self._lock:
            messages = list(self._stream.kept)
        lines = [
            _Line(topic=topic, seq=seq, payload=wire.mask_credentials(payload))
            for topic, seq, payload in messages
        ]
        return saved.SavedResult(self.kind, lines, holds_prompts=True)

    @classmethod
    def from_saved(cls, data: object, source: files.Source) -> Self:
        stream = Stream()
        for line in saved.convert(data, list[_Line], source):
            stream.take((line.topic, line.seq, line.payload))
        stream.skip_gaps()
        return cls(stream)

    def _snapshot(self) -> _Snapshot:
        with self._lock:
            stream = self._stream
            if self._latest.changes != stream.changes:
                by_id = stream.pools.by_id.items()
                pools = {place: pool.copy(_EVICTED_IN_THE_TREE) for place, pool in by_id}
                self._latest = _Snapshot(stream.changes, pools, stream.pools.recomputed.copy())
            return self._latest

    def headline(self) -> str:
        table = self.blocks
        adapters, places = table["adapter"].nunique(), len(table[_PLACE_COLUMNS].drop_duplicates())
        spare = int(table["copies"].sum()) - len(table)
        details = [
            f" under {prose.count(adapters, 'adapter')}" if adapters else "",
            f" in {places:,} pools" if places > 1 else "",
            f", and {prose.count(spare, 'duplicate copy', 'duplicate copies')}" if spare else "",
        ]
        return (
            f"After {prose.count(self.messages, 'message')}, the cache holds "
            f"{prose.count(len(table), 'block')}{''.join(details)}."
        )

    def tables(self) -> Mapping[str, pd.DataFrame]:
        return {"blocks": self.blocks}

    def diff(self, after: Self) -> ComparisonAnalysis:
        old, new = (side.blocks for side in (self, after))
        in_old, in_new = (
            set(table["hash"].str[-16:]) if len(table) else set() for table in (old, new)
        )
        counts = [len(in_old - in_new), len(in_old & in_new), len(in_new - in_old)]
        table = pd.DataFrame([counts], columns=["only_before", "both", "only_after"])
        held = (side._snapshot().every_block for side in (self, after))
        mismatch = hashed_differently(*held)
        headline = f"Of {prose.count(len(in_new), 'block')}, {counts[1]:,} are in both captures."
        return ComparisonAnalysis((self, after), headline, [mismatch] if mismatch else [], table)


def _to_tree_block(block: CachedBlock) -> TreeBlock:
    (topic, rank), group, medium = block.place
    place = (
        f"rank {rank}, group {group}, {medium or 'GPU'}, topic {topic.decode(errors='replace')!r}"
    )
    facts = {"hash": block.hash, "parent": block.parent or "none", "pool": place}
    facts |= {
        "copies": str(block.copies),
        "extra keys": repr(block.extra_keys) if block.extra_keys else "none",
    }
    return TreeBlock(
        place + block.hash,
        block.parent and place + block.parent,
        block.adapter,
        block.tokens,
        cached=bool(block.copies),
        facts=facts,
    )
