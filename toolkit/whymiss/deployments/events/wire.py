"""Decodes vLLM's KV events: msgpack maps in recent releases, and arrays in older ones."""

from typing import Any, NamedTuple

import msgspec

from whymiss import credentials
from whymiss.credentials import may_hold_secret
from whymiss.errors import WhymissError

Hash = int | bytes

SEQUENCE_BYTES = 8
END_OF_REPLAY = b"\xff" * SEQUENCE_BYTES


class Frames(NamedTuple):
    """Holds the three frames of a ZeroMQ message."""

    topic: bytes
    seq: bytes
    payload: bytes


class Stored(msgspec.Struct, tag="BlockStored", gc=False):
    """Reports blocks that were stored. For speed, tokens and keys are decoded only on demand."""

    block_hashes: list[Hash]
    parent_block_hash: Hash | None = None
    token_ids: msgspec.Raw = msgspec.Raw()
    block_size: int | None = None
    lora_id: int | None = None
    medium: str | None = None
    lora_name: Any = None
    """SGLang has other metadata in this position."""
    extra_keys: msgspec.Raw = msgspec.Raw()
    group_idx: int | None = None

    @property
    def adapter(self) -> str | None:
        if isinstance(self.lora_name, str):
            return self.lora_name
        return None if self.lora_id is None else str(self.lora_id)


class Removed(msgspec.Struct, tag="BlockRemoved", gc=False):
    block_hashes: list[Hash]
    medium: str | None = None
    group_idx: int | None = None


class Cleared(msgspec.Struct, tag="AllBlocksCleared", gc=False):
    pass


class _StoredArray(Stored, tag="BlockStored", array_like=True):
    pass


class _RemovedArray(Removed, tag="BlockRemoved", array_like=True):
    pass


class _ClearedArray(Cleared, tag="AllBlocksCleared", array_like=True):
    pass


Event = Stored | Removed | Cleared


class Batch(msgspec.Struct, array_like=True):
    time: float
    events: list[Event]
    rank: int | None = None


class _ArrayBatch(Batch, array_like=True):
    events: list[_StoredArray | _RemovedArray | _ClearedArray]  # type: ignore[assignment]


class _AnyBatch(msgspec.Struct, array_like=True):
    time: float
    events: list[Any]
    rank: int | None = None


_KNOWN = {kind.__struct_config__.tag for kind in (Stored, Removed, Cleared)}
_UNREADABLE = (
    msgspec.DecodeError,
    RecursionError,
    UnicodeError,
    TypeError,
    ValueError,
    OverflowError,
)


class Decoder:
    """Decodes batches in either encoding, skipping events of unknown kinds."""

    def __init__(self) -> None:
        self.unknown_events = 0
        self._decoders = [msgspec.msgpack.Decoder(kind) for kind in (Batch, _ArrayBatch)]

    def batch(self, payload: bytes) -> Batch:
        batch = self._decoded(payload) or self._decoded(self._known_events_of(payload))
        if batch is None:
            raise WhymissError("the payload is not a batch of KV events.")
        return batch

    def _decoded(self, payload: bytes) -> Batch | None:
        for _ in self._decoders:
            try:
                return self._decoders[0].decode(payload)
            except _UNREADABLE:
                self._decoders.reverse()  # A server keeps to one encoding.
        return None

    def _known_events_of(self, payload: bytes) -> bytes:
        """Re-encode a batch without the kinds of event that later releases have added."""
        try:
            batch = msgspec.msgpack.decode(payload, type=_AnyBatch)
            kinds = [one["type"] if isinstance(one, dict) else one[0] for one in batch.events]
            if not all(isinstance(kind, str) for kind in kinds):
                return b""
            batch.events = [
                one for one, kind in zip(batch.events, kinds, strict=True) if kind in _KNOWN
            ]
            self.unknown_events += len(kinds) - len(batch.events)
            return msgspec.msgpack.encode(batch)
        except (*_UNREADABLE, LookupError):
            return b""


def decode_field(raw: msgspec.Raw, shape: Any) -> Any:
    """Decode a field that was left raw, or return None if it is absent or of another type."""
    try:
        return msgspec.msgpack.decode(raw, type=shape)
    except _UNREADABLE:
        return None


def mask_credentials(payload: bytes) -> bytes:
    """Mask the credentials in a message's texts, such as an adapter that is named by a URL."""
    if not may_hold_secret(payload):  # Most are ids and hashes alone.
        return payload
    batch = decode_field(msgspec.Raw(payload), Any)
    masked = credentials.hidden_with_digest(batch)
    return payload if masked == batch else msgspec.msgpack.encode(masked)


def as_hex(block_hash: Hash) -> str:
    """Format a hash in hex. An integer is the digest's last eight bytes, which SGLang signs."""
    return block_hash.hex() if isinstance(block_hash, bytes) else f"{block_hash % (1 << 64):016x}"
