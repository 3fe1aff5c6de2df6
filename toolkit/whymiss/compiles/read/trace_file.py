"""Read `TORCH_TRACE` files into the records that a live recording also yields."""

import hashlib
import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import msgspec

from whymiss import files, prose
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.read.assembler import Assembler, is_wanted
from whymiss.errors import DamagedInputWarning, WhymissError

_HEADER = re.compile(rb"[VIWEC]\d{4} [\d:.]+ +(\d+) [^\n\]]*:\d+\] (?=\{)")
_START_OF_HEADER = re.compile(rb"[VIWEC](?:\d{4} |\d{0,4}$)")
_ANY_HEADER = re.compile(r'^.{0,80}[VIWEC]\d{4} [\d:.]+ +\d+ [^\n\]]*:\d+\] \{"\w+": ', re.M)
# The lines of a payload start with a tab, and any other line starts a record.
_RECORD_END = re.compile(rb"\n(?![\t\n])")
_LONGEST_PREFIX = 512
_METADATA = msgspec.json.Decoder(dict[str, object])


def recognises(source: files.Source) -> bool:
    return _ANY_HEADER.search(source.head) is not None


def read(source: files.Source) -> RecordingAnalysis:
    assembler = Assembler()
    _feed(source, assembler)
    return _finished(assembler, source.damage)


def read_run(sources: Iterable[files.Source], notes: Sequence[str] = ()) -> RecordingAnalysis:
    """Read the files of one run, which has one for each process."""
    assembler, damage = Assembler(), []
    for source in sources:
        _feed(source, assembler)
        damage += source.damage
    return _finished(assembler, damage, notes)


def files_in(folder: Path) -> list[Path]:
    """List the traces in a folder or one level down, where launchers often put each rank's."""
    candidates = sorted([*folder.glob("*.log*"), *folder.glob("*/*.log*"), *folder.glob("*.txt")])
    return [path for path in candidates if path.is_file() and _is_a_trace(path)]


def read_folder(folder: Path, notes: list[str]) -> RecordingAnalysis:
    def sources() -> Iterator[files.Source]:
        for path in files_in(folder):
            with files.opened(path, warn=False) as source:
                yield source

    recording = read_run(sources(), notes)
    for note in recording.trace.damage:
        warnings.warn(note, DamagedInputWarning, stacklevel=5)
    return recording


def _finished(
    assembler: Assembler, damage: list[str], notes: Sequence[str] = ()
) -> RecordingAnalysis:
    """Finish the recording, adding the compiles that stop short to `damage`."""
    trace = assembler.finish()
    if not trace.compiles and damage:
        raise WhymissError(f"{damage[0]} No compile in it is whole.")
    damage += trace.damage
    trace.damage, trace.notes = damage, [*notes, *trace.notes]
    return RecordingAnalysis(trace)


def _is_a_trace(path: Path) -> bool:
    try:
        with files.opened(path, warn=False) as source:
            return recognises(source)
    except WhymissError:
        return False  # It is listed among the files that were skipped.


def _feed(source: files.Source, assembler: Assembler) -> None:
    """Give a file's records to the assembler, and note what is wrong with the file."""
    unreadable = altered = first_unreadable = first_altered = 0
    # The name also covers the records from before the process learnt its rank.
    rank = re.search(r"torch_trace_rank_(\d{1,6})[^/]*$", source.name)
    assembler.begin_file(rank=int(rank[1]) if rank else None)
    for line, record, is_last in _records(source):
        parsed = _parse(record)
        # Only the last can have been cut short, so the others that go unread need no check.
        if parsed and not is_last and not parsed.is_wanted:
            continue
        payload, intact = parsed.payload() if parsed else ("", False)
        if is_last and not intact and _START_OF_HEADER.match(record):
            source.note_cut(line(), "this record")
        elif parsed is None or not assembler.add(parsed.metadata, payload, parsed.process):
            unreadable, first_unreadable = unreadable + 1, first_unreadable or line()
        elif not intact:
            altered, first_altered = altered + 1, first_altered or line()
    if unreadable:
        skipped = prose.count(unreadable, "unreadable record")
        source.damage.append(
            f"{source}, line {first_unreadable}: skipped {skipped}, of which this is the first."
        )
    if altered:
        failed = prose.count(altered, "payload")
        source.damage.append(
            f"{source}, line {first_altered}: {failed} failed the checksum, and may be damaged."
        )


def _records(source: files.Source) -> Iterator[tuple[Callable[[], int], bytes, bool]]:
    """Yield each record, with a function for its line number, and whether it is the last.

    Counting every record's lines would take a tenth of the time, and only a fault needs one.
    """
    line, pieces = partial(_line_of, 1, [], 0), list[bytes]()
    for first_line, block in source.blocks(keep_lone_cr=True):  # A payload's pickle may hold one.
        # With the newline before it, a block's first line is judged like any other.
        parts = _RECORD_END.split(b"\n" + block.removesuffix(b"\n"))
        pieces.append(parts[0])
        if sum(map(len, pieces)) > files.MAX_DOCUMENT_BYTES // 4:
            raise WhymissError.at(source, line(), "the record is larger than the limit of 256 MiB.")
        for index in range(1, len(parts)):
            if (record := b"".join(pieces)).strip():
                yield line, record, False
            line, pieces = partial(_line_of, first_line, parts, index), [parts[index]]
    if (record := b"".join(pieces)).strip():
        yield line, record, True


def _line_of(first_line: int, parts: Sequence[bytes], index: int) -> int:
    """Return the line on which a block's part starts. Part 0 continues the block before."""
    return first_line + b"\n".join(parts[:index]).count(b"\n")


class _Parsed(msgspec.Struct, gc=False):
    metadata: dict[str, object]
    process: int
    indented: bytes
    padding: bytes
    """The blanks after its first line. torch writes none, so a terminal or an editor did."""

    @property
    def is_wanted(self) -> bool:
        return is_wanted(self.metadata, self.indented[:_LONGEST_PREFIX].decode("latin-1"))

    def payload(self) -> tuple[str, bool]:
        """Return the text, and whether it matches its checksum."""
        checksum = self.metadata.get("has_payload")
        if checksum is None and not self.indented:
            return "", True
        for indented in self._unpadded():
            payload = indented.rstrip(b"\n").replace(b"\n\t", b"\n")[1:]
            if checksum in (None, hashlib.md5(payload, usedforsecurity=False).hexdigest()):
                return payload.decode(), True
        return payload.decode(), False

    def _unpadded(self) -> Iterator[bytes]:
        """Yield the payload's lines as torch may have written them, the likeliest first."""
        yield self.indented
        lines = self.indented.split(b"\n")
        if self.padding:
            yield b"\n".join(line.removesuffix(self.padding) for line in lines)
        yield b"\n".join(line.rstrip(b" ") for line in lines)


def _parse(record: bytes) -> _Parsed | None:
    first_line, _, indented = record.partition(b"\n")
    if not (header := _HEADER.search(first_line, 0, _LONGEST_PREFIX)):
        return None
    try:
        padding = first_line[len(first_line.rstrip()) :]
        return _Parsed(_decode(first_line[header.end() :]), int(header[1]), indented, padding)
    except (ValueError, RecursionError):
        return None


def _decode(line: bytes) -> dict[str, object]:
    try:
        return _METADATA.decode(line)
    except msgspec.DecodeError:
        return dict(json.loads(line))  # It takes the NaN and Infinity that torch can write.
