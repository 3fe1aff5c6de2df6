"""Taking off what log collectors and chat tools put around a text, whatever its format."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator

import msgspec

from whymiss.files.decoding import MAX_LINE_BYTES

_DOCKER_SPLITS_AT = 16_000
_LINES_SAMPLED = 50
_CONTAINER = rb"(?:[A-Za-z][\w.-]*\s+\| |\[pod/[^\]]+\] )"
_TIME = rb"\d{4}-[\d-]{5}T[\d:.]+(?:Z|[+-][\d:]+) "
# From `docker compose logs`, `kubectl logs --prefix --timestamps`, and a node's own files (CRI).
_PREFIX = re.compile(rb"(%s?(?:%s(?:(std(?:out|err)) ([FP]) ?)?)?)" % (_CONTAINER, _TIME))
# A few words may introduce what was pasted. Data would have a digit, a quote or a brace.
_OPENING_FENCE = re.compile(rb"""[^\d"{`~]{0,400}?^ {0,3}(`{3,}|~{3,})[\w -]{0,20}\n""", re.M)


class _DockerLine(msgspec.Struct):
    log: str
    stream: str = ""
    time: str = ""


_DOCKER = msgspec.json.Decoder(_DockerLine)


class Wrapper(ABC):
    was_cut = False
    """Whether the wrapper's own last line was cut short."""

    @abstractmethod
    def unwrap(self, blocks: Iterable[bytes], keep_prefixes: bool) -> Iterator[bytes]:
        """The text inside runs of whole lines. `keep_prefixes` leaves their time and origin."""


class _Docker(Wrapper):
    """Docker's json-file driver: an object for each line, or for each 16 KB of a long one."""

    def __init__(self, start: bytes) -> None:
        # Some collectors copy the format, and strip the newlines.
        self._has_newlines = rb'\n"' in start

    def unwrap(self, blocks: Iterable[bytes], keep_prefixes: bool) -> Iterator[bytes]:
        open_lines = _OpenLines()
        for block in blocks:
            whole = []
            for raw in block.splitlines(keepends=True):
                if line := _docker_line(raw):
                    text = line.log.encode()
                    goes_on = self._has_newlines or len(text) >= _DOCKER_SPLITS_AT
                    prefix = f"{line.time} ".encode() if keep_prefixes and line.time else b""
                    ending = b"" if text.endswith(b"\n") or goes_on else b"\n"
                    whole.append(open_lines.add(line.stream, prefix, text + ending))
                elif not raw.endswith(b"\n"):
                    self.was_cut = self.was_cut or bool(raw.strip())
                elif raw.strip():
                    whole.append(raw)  # The reader will say what is wrong with it.
            yield b"".join(whole)
        yield b"" if self.was_cut else open_lines.rest()


class _Prefixed(Wrapper):
    """A container's name or a time before every line. CRI marks a partial line with P."""

    def unwrap(self, blocks: Iterable[bytes], keep_prefixes: bool) -> Iterator[bytes]:
        open_lines = _OpenLines()
        for block in blocks:
            whole = []
            for raw in block.splitlines(keepends=True):
                prefix, stream, tag = _prefix_of(raw)
                text = raw[len(prefix) :].removesuffix(b"\n" if tag == b"P" else b"")
                whole.append(open_lines.add(stream, prefix if keep_prefixes else b"", text))
            yield b"".join(whole)
        yield open_lines.rest()


class _Fenced(Wrapper):
    """A Markdown code block. Its fences and introduction become blank lines."""

    def __init__(self, opening: re.Match[bytes]) -> None:
        self._opening = opening[0]
        self._fence = re.compile(rb"^ {0,3}%s[\w -]{0,20}$" % opening[1], re.M)

    def unwrap(self, blocks: Iterable[bytes], keep_prefixes: bool) -> Iterator[bytes]:
        for number, block in enumerate(blocks):
            if number == 0 and block.startswith(self._opening):
                block = b"\n" * self._opening.count(b"\n") + block.removeprefix(self._opening)
            yield self._fence.sub(b"", block)


class _OpenLines:
    """The pieces of each stream's current line. The other stream may come between them."""

    def __init__(self) -> None:
        self._pieces: defaultdict[object, list[bytes]] = defaultdict(list)

    def add(self, stream: object, prefix: bytes, text: bytes) -> bytes:
        """The whole line if `text` ends it, and otherwise nothing."""
        pieces = self._pieces[stream]
        pieces.append(text if pieces else prefix + text)
        if text.endswith(b"\n") or len(pieces) * _DOCKER_SPLITS_AT > 2 * MAX_LINE_BYTES:
            return b"".join(self._pieces.pop(stream))
        return b""

    def rest(self) -> bytes:
        return b"\n".join(map(b"".join, self._pieces.values()))


def wrapper_of(start: bytes) -> Wrapper | None:
    """What a text is wrapped in, judged by its start."""
    if opening := _OPENING_FENCE.match(start):
        return _Fenced(opening)
    lines = [line for line in start.split(b"\n", _LINES_SAMPLED)[:_LINES_SAMPLED] if line.strip()]
    # `tail -c` may have cut the first line, and the sample may end inside the last.
    inner = lines[1:-1] or lines[:1]
    docker = [line for line in map(_docker_line, lines) if line and (line.stream or line.time)]
    if docker and len(docker) >= len(inner):
        return _Docker(start)
    if inner and all(_prefix_of(line + b" ")[0] for line in inner):
        return _Prefixed()
    return None


def _docker_line(raw: bytes) -> _DockerLine | None:
    try:
        return _DOCKER.decode(raw)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def _prefix_of(line: bytes) -> tuple[bytes, ...]:
    found = _PREFIX.match(line)
    assert found  # Every part of it is optional.
    return found.groups(b"")
