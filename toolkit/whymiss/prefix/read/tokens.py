"""Rows that are already numbers: token ids, or the block hashes of Mooncake and Bailian traces."""

from typing import Annotated, Any, Literal

import msgspec

from whymiss.errors import WhymissError, check_choice
from whymiss.prefix.cache.simulation import MAX_BLOCK_SIZE
from whymiss.prefix.read.reading import Labels, Reading, Row, shaped
from whymiss.prefix.requests.model import ID_BYTES, Media, Request, pack
from whymiss.prefix.requests.tokenizers import BUILT_IN

_BlockSize = Annotated[int, msgspec.Meta(ge=1, le=MAX_BLOCK_SIZE)]
_MOONCAKE_BLOCK = 512
_BAILIAN_BLOCK = 16
_LAST_ID = (1 << 32) - 1


class _Item(msgspec.Struct):
    identifier: str
    offset: Annotated[int, msgspec.Meta(ge=0)]
    length: Annotated[int, msgspec.Meta(ge=1)]


class _Tokens(Labels):
    prompt_token_ids: Any
    output_token_ids: Any = None
    mm: list[_Item] | None = None


class _Hashes(Labels):
    hash_ids: list[int | str]
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    chat_id: str | int | None = None
    block_size: _BlockSize | None = None


class _Operation(msgspec.Struct):
    op: Literal["reset", "settings"]
    tokenizer: str | None = None
    block_size: _BlockSize | None = None


def read_tokens(row: Row, reading: Reading) -> None:
    fields = shaped(row, _Tokens)
    prompt = pack(fields.prompt_token_ids, "prompt_token_ids")
    request = Request("", prompt, len(prompt) // ID_BYTES)
    if fields.output_token_ids is not None:
        output = pack(fields.output_token_ids, "output_token_ids")
        request.tokens += output
        request.output_length = len(output) // ID_BYTES
    if fields.mm:
        if any(item.offset + item.length > request.prompt_length for item in fields.mm):
            raise WhymissError("an item of mm reaches past the end of the prompt.")
        items = sorted(fields.mm, key=lambda item: item.offset)
        request.media = tuple(Media(item.identifier, item.offset, item.length) for item in items)
    reading.add(request, fields)


def read_hashes(row: Row, reading: Reading) -> None:
    fields, log = shaped(row, _Hashes), reading.log
    size = log.tokens_per_id if log.hash_only else _block_size_of(fields, reading)
    if not _fits(fields, size):
        raise WhymissError(
            f"has {len(fields.hash_ids)} hash_ids for {fields.input_length} tokens, which does not "
            f"fit blocks of {size}. Give each row a block_size if the trace has another."
        )
    stand_ins = reading.stand_in_ids
    ids = [
        number
        if isinstance(number, int) and 0 <= number < 1 << 31
        else stand_ins.setdefault(number, _LAST_ID - len(stand_ins))
        for number in fields.hash_ids
    ]
    if fields.id is None:
        fields.id = fields.chat_id
    reading.add(Request("", pack(ids), fields.input_length), fields, hash_only=True)
    log.tokens_per_id = log.block_size = size
    reading.remark(
        f"The trace has one hash per {size} tokens and no text, so its {{}} are replayed as "
        "prompts alone, and whatever follows a divergence counts as new."
    )


def read_operation(row: Row, reading: Reading) -> None:
    fields, log = shaped(row, _Operation), reading.log
    if fields.op == "reset":
        log.resets.add(len(log.requests))
        return
    log.block_size = fields.block_size
    if fields.tokenizer is not None and log.tokenizer is None:
        # A file may not name any other, or opening it would start a download.
        check_choice("tokenizer", fields.tokenizer, BUILT_IN)
        reading.use_tokenizer(fields.tokenizer)


def _block_size_of(first: _Hashes, reading: Reading) -> int:
    """A trace's tokens per hash, inferred from its first row where it does not say."""
    if first.block_size:
        return first.block_size
    usual = _MOONCAKE_BLOCK if first.chat_id is None else _BAILIAN_BLOCK
    candidates = (usual, reading.asked_block_size or usual, _BAILIAN_BLOCK)
    return next((size for size in candidates if _fits(first, size)), usual)


def _fits(row: _Hashes, size: int) -> bool:
    return len(row.hash_ids) in (row.input_length // size, -(-row.input_length // size))
