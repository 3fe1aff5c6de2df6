"""Packs token ids as bytes, and unpacks them."""

import sys
from array import array
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from whymiss.errors import WhymissError

ID_BYTES = 4
"""Token ids are packed as uint32. Bytes are compact, and Python compares and hashes them in C."""


def pack(ids: Sequence[int], name: str = "token ids") -> bytes:
    if not isinstance(ids, str | bytes | dict):
        try:
            return _as_bytes(ids if isinstance(ids, list) else list(ids))
        except (TypeError, OverflowError):  # pandas and spreadsheets write 1.0.
            with suppress(TypeError, ValueError, OverflowError):
                if all(number == int(number) for number in ids):
                    return _as_bytes([int(number) for number in ids])
    raise WhymissError(f"{name} must be a list of whole numbers from 0 to 2**32 - 1.")


def _as_bytes(ids: list[int]) -> bytes:
    packed = array("I")
    packed.fromlist(ids)  # A third faster than struct or numpy, and much of a replay's time.
    if sys.byteorder == "big":
        packed.byteswap()
    return packed.tobytes()


def unpack(tokens: bytes) -> list[int]:
    ids: list[int] = np.frombuffer(tokens, "<u4").tolist()
    return ids
