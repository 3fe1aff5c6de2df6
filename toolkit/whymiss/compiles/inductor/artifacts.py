"""Split the bytes of `torch.compiler.save_cache_artifacts` into their parts, unpickling none."""

import base64
import re
import zlib
from collections.abc import Iterator
from typing import NamedTuple

GRAPH = "inductor"
"""The kind of artifact that holds an entry of the FX graph cache."""

# A checksum, the version, and then the first kind's name, in base64 after its length.
_START = re.compile(r".{1,4}\x00{7}\x01\x00{7}[\x04-\x40][A-Za-z0-9+/]{3,64}={0,2}\x00{6}", re.S)
_CHECKSUM_BYTES = 4
_NUMBER_BYTES = 8


class Artifact(NamedTuple):
    kind: str
    key: str
    content: bytes


def are_artifacts(head: str) -> bool:
    return _START.match(head) is not None


def is_intact(data: bytes) -> bool:
    """Check the checksum. torch loads nothing from bytes that fail it."""
    return zlib.crc32(data[_CHECKSUM_BYTES:]) == int.from_bytes(data[:_CHECKSUM_BYTES])


def artifacts_in(data: bytes) -> Iterator[Artifact]:
    """Yield each artifact, up to the end or the first that is cut short or damaged."""
    position = _CHECKSUM_BYTES + _NUMBER_BYTES

    def take(count: int) -> bytes:
        nonlocal position
        if (position := position + count) > len(data):
            raise ValueError("cut short")
        return data[position - count : position]

    def number() -> int:
        return int.from_bytes(take(_NUMBER_BYTES))

    def text() -> str:
        return base64.b64decode(take(number())).decode()

    try:
        while position < len(data):
            kind = text()
            for _ in range(number()):
                yield Artifact(kind, text(), take(number()))
    except ValueError:
        return
