"""Reading `TORCH_TRACE` files into the records that a live recording also yields."""

import hashlib
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from whymiss import files, prose
from whymiss.compiles.assembly import Assembler, is_wanted
from whymiss.compiles.recording import Recording
from whymiss.errors import DamagedInputWarning, WhymissError

_HEADER = re.compile(rb"[VIWEC]\d{4} [\d:.]+ +(\d+) [^\n\]]*:\d+\] (?=\{)")
_START_OF_HEADER = re.compile(rb"[VIWEC](?:\d{4} |\d{0,4}$)")
_ANY_HEADER = re.compile(r'^.{0,80}[VIWEC]\d{4} [\d:.]+ +\d+ [^\n\]]*:\d+\] \{"\w+": ', re.M)
# The lines of a payload start with a tab, and any other line starts a record.
_RECORD_END = re.compile(rb"\n(?![\t\n])")
_LONGEST_PREFIX = 512
_METADATA = msgspec.json.Decoder(dict[str, object])


def recognises(head: str) -> bool:
    return _ANY_HEADER.search(head) is not None


def recognises_folder(folder: Path) -> bool:
    return bool(_traces_in(folder))


def read(path: Path) -> Recording:
    assembler = Assembler()
    paths = _traces_in(path) if path.is_dir() else [path]
    damage = [note for file in paths for note in _feed(file, assembler)]
    trace = assembler.finish()
    if not trace.compiles and damage:
        raise WhymissError(f"{damage[0]} No compile in it is whole.")
    trace.damage[:0] = damage
    for note in trace.damage:
        warnings.warn(note, DamagedInputWarning, stacklevel=3)
    return Recording(trace)


def _traces_in(folder: Path) -> Sequence[Path]:
    # One level down too: launchers often give each rank a folder.
    candidates = sorted([*folder.glob("*.log*"), *folder.glob("*/*.log*"), *folder.glob("*.txt")])
    return [file for file in candidates if file.is_file() and recognises(files.head(file))]


def _feed(path: Path, assembler: Assembler) -> Iterator[str]:
    """Give a file's records to the assembler, and yield what is wrong with the file."""
    unreadable: list[int] = []
    altered: list[int] = []
    cut = None
    # The name also covers the records from before the process learnt its rank.
    rank = re.search(r"torch_trace_rank_(\d{1,6})", path.name)
    assembler.begin_file(rank=int(rank[1]) if rank else None)
    try:
        for line, record, is_last in _records(path):
            parsed = _parse(record)
            # Only the last can have been cut short, so the others that go unread need no check.
            if parsed and not is_last and not parsed.is_wanted:
                continue
            payload, intact = parsed.payload() if parsed else ("", False)
            if is_last and not intact and _START_OF_HEADER.match(record):
                cut = f"{path}, line {line}: the file is truncated inside this record."
            elif parsed is None or not assembler.add(parsed.metadata, payload, parsed.process):
                unreadable.append(line)
            elif not intact:
                altered.append(line)
    except files.TruncatedError:
        cut = f"{path}: the file is truncated inside its gzip data."
    if cut:
        yield f"{cut} What comes before is shown."
    if unreadable:
        skipped = prose.count(len(unreadable), "unreadable record")
        yield f"{path}, line {unreadable[0]}: skipped {skipped}, of which this is the first."
    if altered:
        failed = prose.count(len(altered), "payload")
        yield f"{path}, line {altered[0]}: {failed} failed the checksum, and may be damaged."


def _records(path: Path) -> Iterator[tuple[int, bytes, bool]]:
    """Each record with its line number, and whether it is the last."""
    line, unfinished = 1, bytearray()
    for _, block in files.line_blocks(path, lone_cr=b"\r"):
        # With the newline before it, a block's first line is judged like any other.
        continuation, *records = _RECORD_END.split(b"\n" + block.removesuffix(b"\n"))
        unfinished += continuation
        if len(unfinished) > files.MAX_DOCUMENT_BYTES // 4:
            raise WhymissError.at(path, line, "the record is larger than the limit of 256 MiB.")
        if records:
            records, unfinished = [bytes(unfinished), *records[:-1]], bytearray(records[-1])
        for record in records:
            if record.strip():
                yield line - 1, record, False
            line += record.count(b"\n") + 1
    if unfinished.strip():
        yield line - 1, bytes(unfinished), True


class _Parsed(msgspec.Struct, gc=False):
    metadata: dict[str, object]
    process: int
    indented: bytes

    @property
    def is_wanted(self) -> bool:
        return is_wanted(self.metadata, self.indented[:_LONGEST_PREFIX].decode("latin-1"))

    def payload(self) -> tuple[str, bool]:
        """The text, and whether it matches its checksum."""
        checksum = self.metadata.get("has_payload")
        if checksum is None and not self.indented:
            return "", True
        payload = self.indented.rstrip(b"\n").replace(b"\n\t", b"\n")[1:]
        intact = checksum in (None, hashlib.md5(payload, usedforsecurity=False).hexdigest())
        return files.decode(payload), intact


def _parse(record: bytes) -> _Parsed | None:
    first_line, _, indented = record.partition(b"\n")
    if not (header := _HEADER.search(first_line, 0, _LONGEST_PREFIX)):
        return None
    try:
        return _Parsed(_decode(first_line[header.end() :]), int(header[1]), indented)
    except (ValueError, RecursionError):
        return None


def _decode(line: bytes) -> dict[str, object]:
    try:
        return _METADATA.decode(line)
    except msgspec.DecodeError:
        return dict(json.loads(line))  # It takes the NaN and Infinity that torch can write.
