"""Token ids as bytes, and back."""

import struct
import sys
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from whymiss.errors import WhymissError

ID_BYTES = 4
"""Token ids are packed as uint32. Bytes are compact, and Python compares and hashes them in C."""
_LITTLE_ENDIAN = "@" if sys.byteorder == "little" else "<"  # The native mode is the faster.


def pack(ids: Sequence[int], name: str = "token ids") -> bytes:
    if not isinstance(ids, str | bytes | dict):
        with suppress(struct.error, TypeError):
            return struct.Struct(f"{_LITTLE_ENDIAN}{len(ids)}I").pack(*ids)
        with suppress(struct.error, TypeError, ValueError, OverflowError):
            if all(number == int(number) for number in ids):  # pandas and spreadsheets write 1.0.
                return struct.pack(f"<{len(ids)}I", *map(int, ids))
    raise WhymissError(f"{name} must be a list of whole numbers from 0 to 2**32 - 1.")


def unpack(tokens: bytes) -> list[int]:
    ids: list[int] = np.frombuffer(tokens, "<u4").tolist()
    return ids
