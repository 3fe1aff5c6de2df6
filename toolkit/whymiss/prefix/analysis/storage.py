"""Packs a replay for saving, and restores it.

The structs here, `Request` and `Setup` are the saved format: add fields, but never rename one.
"""

import json
import lzma
from collections.abc import Iterable, Sequence
from itertools import chain, repeat
from typing import Any, TypeVar, cast

import msgspec
import numpy as np
import pandas as pd
import psutil
from msgspec import Struct

from whymiss import files, saved
from whymiss.findings import Note
from whymiss.prefix.cache.simulation import Setup, Simulation
from whymiss.prefix.fixes.planner import FixPlanner, FixResult
from whymiss.prefix.requests import sharing
from whymiss.prefix.requests.masking import Masker
from whymiss.prefix.requests.model import ID_BYTES, Chat, Log, Message, Request
from whymiss.prefix.requests.packing import pack, unpack
from whymiss.prefix.requests.tokenizers import STOP_ID, SavedTokenizer, Vocabulary, Words
from whymiss.sensitive import OMITTED, Sensitive

Row = TypeVar("Row", Request, Chat)
Columns = dict[str, tuple[list[Any], list[int]]]
"""For each field, its distinct values, and each row's index among them."""

_MOST_DICTIONARY_BYTES = 16 * files.MIB


class StoredReplay(Struct, kw_only=True, omit_defaults=True):
    """Holds a replay as it is saved."""

    setup: Setup
    resets: set[int]
    tokens_per_id: int
    hash_only: bool
    notes: list[Note]
    forecasts: list[FixResult]
    plan: list[FixResult] = []
    redacted_notes: list[str] = []
    """What a redacted report shows for each note. Format 1 has none."""
    block_size: int | None = None
    is_estimate: bool = False
    tables: bytes = b""
    """`_Tables` as JSON, compressed."""
    tokens: bytes = b""
    """The ids that each path adds, as indexes into `_Tables.ids`, compressed."""
    # Format 1 has these in place of the two above.
    requests: list[Request] = []
    chats: list[str] = []
    vocabulary: Vocabulary | None = None


class _Tables(Struct):
    """Holds the requests, storing once whatever several of them share."""

    messages: list[Message]
    pieces: list[str]
    """The text of each of `ids`. Saving the tokenizer instead would mean running its code."""
    vocabulary: Vocabulary | None
    """Without its pieces."""
    ids: list[int]
    """Each that occurs, XOR its piece's checksum: zero for a word, and so small to store."""
    requests: Columns
    chats: Columns
    token_paths: list[tuple[int, int, int]]
    message_paths: list[tuple[int, int, int]]
    message_numbers: list[int]
    tokens: list[tuple[int, int]]
    """For each request, a path and a length."""
    lists: list[tuple[int, int] | None]
    """Likewise for each request's messages, messages as sent, and reply."""


class _Distinct:
    """Numbers values in order of appearance. Equal ones get one number."""

    def __init__(self) -> None:
        self.values: list[Any] = []
        self._by_identity: dict[int, int] = {}
        self._by_text: dict[str, int] = {}

    def numbers(self, values: Sequence[Any]) -> list[int]:
        """Return each value's number. The caller keeps the values alive."""
        numbers = list(map(self._by_identity.get, map(id, values), [-1] * len(values)))
        for at in range(numbers.index(-1), len(values)) if -1 in numbers else ():
            value = values[at]
            if id(value) not in self._by_identity:
                # Unlike equality, repr tells the order of keys, which a template shows.
                number = self._by_text.setdefault(repr(value), len(self.values))
                self._by_identity[id(value)] = number
                if number == len(self.values):
                    self.values.append(value)
            numbers[at] = self._by_identity[id(value)]
        return numbers


def pack_replay(
    simulation: Simulation, forecasts: FixPlanner, outputs: Sequence[list[int]] = ()
) -> StoredReplay:
    """Pack a replay. `outputs` are further ids to be saved, which are masked in place."""
    log = simulation.log
    tables, tokens = _tables_of(log, outputs)
    text = json.dumps(_plain(tables), separators=(",", ":"), ensure_ascii=False)
    return StoredReplay(
        setup=simulation.setup,
        resets=log.resets,
        tokens_per_id=log.tokens_per_id,
        hash_only=log.hash_only,
        notes=log.notes,
        redacted_notes=[getattr(note.text, "redacted", note.text) for note in log.notes],
        forecasts=forecasts.alone,
        plan=forecasts.stacked,
        block_size=log.block_size,
        is_estimate=log.is_estimate,
        tables=_compressed(text.encode(errors="surrogatepass")),
        tokens=_compressed(tokens),
    )


def restore_simulation(data: StoredReplay, source: files.Source) -> Simulation:
    requests, vocabulary = (_from_format_2 if data.tables else _from_format_1)(data, source)
    if not requests or data.tokens_per_id < 1:
        raise saved.damaged(source, "its requests are missing")
    for request in requests:
        if not _is_whole(request, data.tokens_per_id):
            raise saved.damaged(source, f"request {request.id} does not match its tokens")
    log = Log(
        requests,
        data.resets,
        tokens_per_id=data.tokens_per_id,
        hash_only=data.hash_only,
        block_size=data.block_size,
        is_estimate=data.is_estimate,
        tokenizer=SavedTokenizer(vocabulary) if vocabulary else None,
        notes=_notes_of(data),
    )
    return Simulation(log, data.setup)


def _notes_of(data: StoredReplay) -> list[Note]:
    """Give each note its redacted form again. Without one, all of it may be private."""
    stand_ins = chain(data.redacted_notes, repeat(OMITTED))
    return [note._replace(text=Sensitive(note.text, next(stand_ins))) for note in data.notes]


def _tables_of(log: Log, outputs: Sequence[list[int]]) -> tuple[_Tables, bytes]:
    requests, messages = log.requests, _Distinct()
    lists = [each for request in requests for each in _message_lists(request)]
    numbered = [pack(messages.numbers(each or ())) for each in lists]
    lengths = [len(each or ()) for each in lists]
    message_paths, list_holders = sharing.build_paths(numbered, lengths)

    # The next turn seldom repeats the last token of a reply, which `last_id` then holds.
    needed = [len(one.tokens) // ID_BYTES - bool(one.output_length) for one in requests]
    paths, holders = sharing.build_paths([one.tokens for one in requests], needed)
    last_ids = [_last_id(one, paths[at].ids) for one, at in zip(requests, holders, strict=True)]
    columns = _columns(requests, "tokens", "chat", "reply", "body", "last_id")
    chats = _columns([one.chat for one in requests if one.chat], "messages", "as_sent")
    fields = [values for values, _ in (*columns.values(), *chats.values())]

    every_path = [*paths, *(sharing.RadixPath(0, 0, pack(output)) for output in outputs)]
    own: list[Any] = list(sharing.own_ids(every_path))
    masker = Masker(log, every_path, chain.from_iterable(fields))
    if masker.found_any:
        own = list(map(masker.own_ids, every_path))
        last_ids = [None if number is None else STOP_ID for number in last_ids]
        for values in (messages.values, *fields):
            values[:] = map(masker.masked, _plain(values))
        for output, masked in zip(outputs, own[len(paths) :], strict=True):
            output[:] = unpack(masked)
    columns["last_id"] = _column(last_ids)
    own.append(pack([number for number in last_ids if number is not None]))

    indexes, distinct = pd.factorize(np.frombuffer(b"".join(own), "<u4"))
    ids: list[int] = distinct.tolist()
    vocabulary = log.tokenizer.vocabulary(ids) if log.tokenizer else None
    known = vocabulary.pieces | masker.pieces if vocabulary else {}
    pieces = [known.get(number, b"") for number in ids]
    tables = _Tables(
        messages.values,
        [piece.decode(errors="surrogateescape") for piece in pieces],
        vocabulary and msgspec.structs.replace(vocabulary, pieces={}),
        [number ^ Words.id_of(piece) for number, piece in zip(ids, pieces, strict=True)],
        columns,
        chats,
        _shapes(paths),
        _shapes(message_paths),
        unpack(b"".join(sharing.own_ids(message_paths))),
        [(at, len(one.tokens) // ID_BYTES) for one, at in zip(requests, holders, strict=True)],
        [
            None if each is None else (at, len(each))
            for each, at in zip(lists, list_holders, strict=True)
        ],
    )
    return tables, indexes.astype(_index_type(len(ids))).tobytes()


def _from_format_2(
    data: StoredReplay, source: files.Source
) -> tuple[list[Request], Vocabulary | None]:
    text = _decompressed(data.tables).decode(errors="surrogatepass")
    tables = saved.convert(json.loads(text), _Tables, source)
    pieces = [piece.encode(errors="surrogateescape") for piece in tables.pieces]
    ids = [number ^ Words.id_of(piece) for number, piece in zip(tables.ids, pieces, strict=True)]
    if tables.vocabulary:
        tables.vocabulary.pieces = dict(zip(ids, pieces, strict=True))
    _check_room(ID_BYTES * sum(path[2] for path in tables.token_paths + tables.message_paths))
    indexes = np.frombuffer(_decompressed(data.tokens), _index_type(len(ids)))
    paths = sharing.rebuild_paths(tables.token_paths, np.array(ids, "<u4")[indexes].tobytes())
    histories = [
        list(map(tables.messages.__getitem__, unpack(path)))
        for path in sharing.rebuild_paths(tables.message_paths, pack(tables.message_numbers))
    ]
    lists = (place and histories[place[0]][: place[1]] for place in tables.lists)
    chats = iter(_rows(tables.chats, Chat, source, messages=[]))
    requests = _rows(tables.requests, Request, source, tokens=b"")
    for request, (at, length), messages, as_sent, reply in zip(
        requests, tables.tokens, lists, lists, lists, strict=True
    ):
        view = memoryview(paths[at])[: length * ID_BYTES]
        request.tokens = paths[at] if len(view) == len(paths[at]) else cast("bytes", view)
        request.reply = reply[0] if reply else None
        if messages is not None:
            request.chat = msgspec.structs.replace(next(chats), messages=messages, as_sent=as_sent)
    return requests, tables.vocabulary


def _from_format_1(
    data: StoredReplay, source: files.Source
) -> tuple[list[Request], Vocabulary | None]:
    """Read requests that each hold all their tokens, and their chat as JSON text."""
    for request, chat in zip(data.requests, data.chats, strict=True):
        if chat:
            request.chat = saved.convert(files.parse_json(chat, source), Chat, source)
    return data.requests, data.vocabulary


def _plain(value: object) -> Any:
    return msgspec.to_builtins(value, str_keys=True, enc_hook=str)


def _message_lists(request: Request) -> Iterable[Sequence[Message] | None]:
    chat, reply = request.chat, [request.reply] if request.reply else None
    return (chat.messages, chat.as_sent, reply) if chat else (None, None, reply)


def _last_id(request: Request, path: bytes) -> int | None:
    """Return a request's last token, if the path that holds the rest has another there."""
    last = request.ids(-1).tobytes() if request.output_length else b""
    end = len(request.tokens)
    return unpack(last)[0] if path[end - len(last) : end] != last else None


def _shapes(paths: list[sharing.RadixPath]) -> list[tuple[int, int, int]]:
    return [(path.parent, path.shared, len(path.ids) // ID_BYTES) for path in paths]


def _columns(rows: Sequence[Row], *apart_from: str) -> Columns:
    names = rows[0].__struct_fields__ if rows else ()
    return {
        name: _column([getattr(row, name) for row in rows])
        for name in names
        if name not in apart_from
    }


def _column(values: list[Any]) -> tuple[list[Any], list[int]]:
    distinct = _Distinct()
    return distinct.values, distinct.numbers(values)


def _rows(columns: Columns, kind: type[Row], source: files.Source, **rest: Any) -> list[Row]:
    """Make rows that share their values. A field that the file lacks keeps its default."""
    cells: dict[str, Iterable[Any]] = {}
    for field in msgspec.structs.fields(kind):
        if field.name in columns:
            values, numbers = columns[field.name]
            values = saved.convert(values, list[field.type], source)  # type: ignore[name-defined]
            cells[field.name] = map(values.__getitem__, numbers)
    return [
        kind(**dict(chain(zip(cells, row, strict=True), rest.items())))
        for row in zip(*cells.values(), strict=True)
    ]


def _index_type(count: int) -> np.dtype[Any]:
    return np.min_scalar_type(count).newbyteorder("<")


def _compressed(data: bytes) -> bytes:
    # Repeats lie far apart, beyond the 32 KiB that gzip looks back.
    size = min(max(len(data), 4096), _MOST_DICTIONARY_BYTES)
    return lzma.compress(data, filters=[{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": size}])


def _decompressed(data: bytes) -> bytes:
    unpacker, pieces = lzma.LZMADecompressor(), [b""]
    try:
        while not unpacker.eof:
            pieces.append(unpacker.decompress(data, 64 * files.MIB))
            if unpacker.needs_input and not unpacker.eof:
                raise ValueError("its data is cut short")
            data = b""
            _check_room(2 * sum(map(len, pieces)))
    except lzma.LZMAError as error:
        raise ValueError(error) from None
    return b"".join(pieces)


def _check_room(size: int) -> None:
    """Refuse what would not fit in memory. A small file can describe any amount of repeats."""
    if size > psutil.virtual_memory().available:
        raise MemoryError


def _is_whole(request: Request, tokens_per_id: int) -> bool:
    ids, stray_bytes = divmod(len(request.tokens), ID_BYTES)
    length = request.prompt_length + request.output_length
    fits = ids in (length // tokens_per_id, -(-length // tokens_per_id))
    media_fit = all(
        0 <= item.offset < item.offset + item.length <= length for item in request.media
    )
    has_lengths = request.prompt_length > 0 and request.output_length >= 0
    return fits and media_fit and has_lengths and not stray_bytes
