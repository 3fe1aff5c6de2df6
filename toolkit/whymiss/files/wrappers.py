"""Taking off what log collectors and chat tools put around a text, whatever its format."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import msgspec

from whymiss.files.decoding import MAX_LINE_BYTES

CONTAINER = (
    r"(?:(?!(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\b)(?P<service>[A-Za-z][\w.-]*)\s+\|(?: |$)"
    r"|\[pod/(?P<pod>[^\]]+)\] )"
)
TIMESTAMP = (
    r"\d{4}-[\d-]{5}T[\d:.]+(?:Z|[+-][\d:]+) (?:(?P<stream>std(?:out|err)) (?P<tag>[FP]) ?)?"
)

_DOCKER_SPLITS_AT = 16_000
_LINES_SAMPLED = 50
_COLOUR = rb"(?:\x1b\[[\d;]*m)?"
# From `docker compose logs`, `kubectl logs --prefix --timestamps`, and a node's own files (CRI).
_PREFIX = re.compile(
    rb"((?:%s%s%s)?(?:%s)?)" % (_COLOUR, CONTAINER.encode(), _COLOUR, TIMESTAMP.encode())
)
_COMPOSE_REMARK = re.compile(rb"(?m)^(?:Attaching to |%s[\w.-]+ exited with code \d).*" % _COLOUR)
# A few words may stand around what was pasted. Data would have a quote, a brace or a time.
_PROSE = rb"""(?![^\n]*\d[:.]\d)[^"{`~\n]{0,300}"""
_OPENING_FENCE = re.compile(rb"(?:%s\n){0,6}? {0,3}(`{3,}|~{3,})[\w -]{0,20}\n" % _PROSE)


class _DockerLine(msgspec.Struct):
    log: str
    stream: str = ""
    time: str = ""


Wrapper = Callable[[Iterable[bytes], bool], Iterator[bytes]]
"""Yields the text inside runs of whole lines, with their time and origin if asked to keep those.

It raises EOFError at the end if its own last line was cut short.
"""


def _docker(has_newlines: bool, blocks: Iterable[bytes], keep_prefixes: bool) -> Iterator[bytes]:
    """Unwrap Docker's json-file driver: an object for each line, or each 16 KB of a long one."""
    open_lines = _OpenLines()
    for block in blocks:
        whole = []
        for raw in block.splitlines(keepends=True):
            if line := _docker_line(raw):
                text = line.log.encode()
                goes_on = has_newlines or len(text) >= _DOCKER_SPLITS_AT
                prefix = f"{line.time} ".encode() if keep_prefixes and line.time else b""
                ending = b"" if text.endswith(b"\n") or goes_on else b"\n"
                whole.append(open_lines.add(line.stream, prefix, text + ending))
            elif raw.strip() and not raw.endswith(b"\n"):  # Such a line is a block of its own.
                raise EOFError
            elif raw.strip():
                whole.append(raw)  # The reader will say what is wrong with it.
        yield b"".join(whole)
    yield open_lines.rest()


def _prefixed(blocks: Iterable[bytes], keep_prefixes: bool) -> Iterator[bytes]:
    """Take a container's name or a time off every line. CRI marks a partial line with P."""
    open_lines = _OpenLines()
    for block in blocks:
        whole = []
        for raw in _COMPOSE_REMARK.sub(b"", block).splitlines(keepends=True):
            prefix, stream, tag = _prefix_of(raw)
            text = raw[len(prefix) :].removesuffix(b"\n" if tag == b"P" else b"")
            whole.append(open_lines.add(stream, prefix if keep_prefixes else b"", text))
        yield b"".join(whole)
    yield open_lines.rest()


def _fenced(fence: bytes, blocks: Iterable[bytes], _: bool) -> Iterator[bytes]:
    """Blank the fences of Markdown code blocks, and the prose around them."""
    is_inside = False
    for block in blocks:
        lines = block.split(b"\n")
        for at, line in enumerate(lines):
            is_fence = re.fullmatch(rb" {0,3}%s[\w -]{0,20}" % fence, line) is not None
            is_inside ^= is_fence
            if is_fence or (not is_inside and re.fullmatch(_PROSE, line)):
                lines[at] = b""
        yield b"\n".join(lines)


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


def wrappers_of(start: bytes) -> list[Wrapper]:
    """What a text is wrapped in, outermost first, judged by its start."""
    found: list[Wrapper] = []
    if opening := _OPENING_FENCE.match(start):
        found.append(partial(_fenced, opening[1]))
        start = b"".join(found[0]([start], False))
    sample = start.lstrip(b"\n").split(b"\n", _LINES_SAMPLED)[:_LINES_SAMPLED]
    lines = [line for line in sample if line.strip() and not _COMPOSE_REMARK.match(line)]
    docker = [line for line in map(_docker_line, lines) if line and _is_dockers(line)]
    # `tail -c` may have cut the first line, and the sample may end inside the last.
    if docker and len(docker) >= len(lines) - 2:
        # Some collectors copy the format, and strip the newlines.
        found.append(partial(_docker, rb'\n"' in start))
    elif lines and all(_prefix_of(line + b" ")[0] for line in lines[:-1] or lines):
        found.append(_prefixed)
    return found


def _is_dockers(line: _DockerLine) -> bool:
    """False for a row that merely has a field called `log`."""
    return line.stream in ("stdout", "stderr") or bool(line.time and line.log.endswith("\n"))


def _docker_line(raw: bytes) -> _DockerLine | None:
    try:
        return msgspec.json.decode(raw, type=_DockerLine)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def _prefix_of(line: bytes) -> tuple[bytes, ...]:
    found = _PREFIX.match(line)
    assert found  # Every part of it is optional.
    return found[0], found["stream"], found["tag"]
