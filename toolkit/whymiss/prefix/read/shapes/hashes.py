"""Traces that have a hash for each block and no text: Mooncake's, Bailian's, kv-cache-tester's."""

from typing import Annotated

import msgspec

from whymiss.errors import WhymissError
from whymiss.prefix.read.exchange import BlockSize
from whymiss.prefix.read.values import Row, number_in, shaped
from whymiss.prefix.requests.model import MAX_UNSEEN_OUTPUT, pack

_MOONCAKE_BLOCK = 512
_BAILIAN_BLOCK = 16
_LAST_ID = (1 << 32) - 1


class _Hashes(msgspec.Struct):
    hash_ids: list[int | str]
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    chat_id: str | int | None = None
    block_size: BlockSize | None = None


class HashTrace:
    def __init__(self, asked_block_size: int | None) -> None:
        self._asked_block_size = asked_block_size
        self._size: int | None = None
        self._stand_ins: dict[object, int] = {}

    def body_of(self, row: Row, scope: object) -> Row:
        """A row's hashes as packed ids. Those of different scopes never match."""
        fields = shaped({"input_length": row["in"]} | row if "in" in row else row, _Hashes)
        size = self._size or self._block_size_of(fields)
        if not _fits(fields, size):
            raise WhymissError(
                f"has {len(fields.hash_ids)} hash_ids for {fields.input_length} tokens, which does "
                f"not fit blocks of {size}. Give each row a block_size if the trace has another."
            )
        self._size, stand_ins = size, self._stand_ins
        ids = [
            number
            if scope is None and isinstance(number, int) and 0 <= number < 1 << 31
            else stand_ins.setdefault((scope, number), _LAST_ID - len(stand_ins))
            for number in fields.hash_ids
        ]
        lengths = {"input_length": fields.input_length, "output_length": _output_length(row)}
        return {"hash_ids": pack(ids), "block_size": size, **lengths}

    def _block_size_of(self, first: _Hashes) -> int:
        """A trace's tokens per hash, inferred from its first row where it does not say."""
        if first.block_size:
            return first.block_size
        usual = _MOONCAKE_BLOCK if first.chat_id is None else _BAILIAN_BLOCK
        candidates = (usual, self._asked_block_size or usual, _BAILIAN_BLOCK)
        return next((size for size in candidates if _fits(first, size)), usual)


def _output_length(row: Row) -> int:
    """The tokens of a row's reply, or 0. Only a server needs them, so a bad count is no error."""
    count = row.get("output_length", row.get("out"))
    return int(min(max(number_in(count) or 0, 0), MAX_UNSEEN_OUTPUT))


def _fits(row: _Hashes, size: int) -> bool:
    return len(row.hash_ids) in (row.input_length // size, -(-row.input_length // size))
