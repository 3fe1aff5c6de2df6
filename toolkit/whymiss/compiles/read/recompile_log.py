"""Read the text that `TORCH_LOGS=recompiles` prints, however it was pasted."""

import re
from dataclasses import dataclass, field

from whymiss import files, prose
from whymiss.compiles.analysis import RecordingAnalysis
from whymiss.compiles.model import Compile, Trace
from whymiss.errors import WhymissError
from whymiss.files import loglines

_PREFIX = re.compile(
    r"(?:.*?[VIWE]\d{4} [\d:.]+ +(?P<process>\d{1,18}) \S+:\d+\] ?|.*?\[\d{4}-[\d\-:, ]+\] )?"
    r"(?:\[(?P<id>!?[\d/]+)(?:_\d+)?\] ?)?"
    r"(?:\[__recompiles\w*\] ?|torch\._dynamo\S*: \[[A-Z]+\] ?)?"
)
RECOMPILING = re.compile(r"Recompiling function (\S+) in (.+):(\d{1,9})")
_LIMIT = re.compile(r"torch\._dynamo hit config\.(\w+ \(\d+\))")
_LIMITED_FUNCTION = re.compile(r"function: '(.+)' \((.+):(\d{1,9})\)")
_FAILURE = re.compile(r"(?:- |last reason: )(?! |User stack trace)(.+)")
_OF_COMPILE = re.compile(r"((!?[\d/]+)/(\d{1,9})): (.*)")
_LONGEST_LINE = 4000
# Chat tools and word processors restyle what is pasted into them.
_PLAIN = str.maketrans("\xa0\u2018\u2019\u201c\u201d\u2013\u2022", " ''\"\"--")

_NOTE = "This log has only the failed guards. For times, graphs and disk caches, use `whymiss run`."


@dataclass
class _LoggedProcess:
    current: Compile | None = None
    by_id: dict[str, Compile] = field(default_factory=dict)
    frames: dict[tuple[str, str, int], int] = field(default_factory=dict)


def recognises(source: files.Source) -> bool:
    head = source.head.translate(_PLAIN)
    return bool(RECOMPILING.search(head) or _LIMIT.search(head))


def read(source: files.Source) -> RecordingAnalysis:
    compiles: list[Compile] = []
    processes: dict[object, _LoggedProcess] = {}
    for line in loglines.read(source):
        text = line.message[:_LONGEST_LINE].lstrip(": ").translate(_PLAIN)
        prefix = _PREFIX.match(text)
        assert prefix  # Every part of it is optional.
        writer = (line.container, *line.processes, prefix["process"])
        process = processes.setdefault(writer, _LoggedProcess())
        message = text[prefix.end() :].strip()
        recompiling, limit = RECOMPILING.search(message), _LIMIT.search(message)
        if recompiling or (limit and not _is_current(process, prefix["id"])):
            process.current = Compile(prefix["id"] or "", int(prefix["process"] or 0), _rank(line))
            process.current.start = len(compiles)  # Only the order is known.
            compiles.append(process.current)
        if process.current:
            _take(message, process.current)
    told = [compiled for compiled in compiles if compiled.failed_guards or compiled.limit]
    if not told:
        raise WhymissError.at(source, None, "names a recompile, but no guard that failed.")
    trace = Trace(compiles=_with_earlier_compiles(told), notes=[_NOTE], damage=source.damage)
    if untold := len(compiles) - len(told):
        trace.damage.append(f"Left out {prose.count(untold, 'recompile')} with no failed guard.")
    return RecordingAnalysis(trace)


def _rank(line: loglines.LogLine) -> int | None:
    ranks = (re.fullmatch(r"rank(\d{1,6})", name) for name in line.processes)
    return next((int(rank[1]) for rank in ranks if rank), None)


def _is_current(process: _LoggedProcess, compile_id: str | None) -> bool:
    """Tell whether a limit warning is about the recompile that was just announced."""
    current = process.current
    return current is not None and not current.limit and compile_id in (None, current.id)


def _take(message: str, compiled: Compile) -> None:
    if found := RECOMPILING.search(message) or _LIMITED_FUNCTION.match(message):
        compiled.function, compiled.file, compiled.line = found[1], found[2], int(found[3])
    elif found := _LIMIT.search(message):
        compiled.limit = found[1]
    elif (found := _FAILURE.match(message)) and found[1] not in compiled.failed_guards:
        compiled.failed_guards.append(found[1])


def _with_earlier_compiles(recompiles: list[Compile]) -> list[Compile]:
    """Number the recompiles, and add the first compiles that their failed guards imply."""
    compiles: list[Compile] = []
    processes: dict[object, _LoggedProcess] = {}
    for compiled in recompiles:
        process = processes.setdefault((compiled.rank, compiled.process), _LoggedProcess())
        place = (compiled.function, compiled.file, compiled.line)
        frame = compiled.frame or process.frames.setdefault(place, len(process.frames))
        named = _first_failures(compiled.failed_guards, str(frame))
        compiled.failed_guards = [found[0] for found in named]
        if not compiled.id:
            number = max((int(found[3]) + 1 for found in named), default=0)
            compiled.id = f"{named[0][2] if named else frame}/{number}"
        for found in reversed(named):
            if found[1] not in process.by_id:
                earlier = Compile(found[1], compiled.process, compiled.rank, compiled.function)
                earlier.start = compiled.start - 0.5
                process.by_id[earlier.id] = earlier
                compiles.append(earlier)
            if found[4] not in process.by_id[found[1]].broken_guards:
                process.by_id[found[1]].broken_guards += (found[4],)
        process.by_id[compiled.id] = compiled
        compiles.append(compiled)
    return compiles


def _first_failures(lines: list[str], frame: str) -> list[re.Match[str]]:
    """Keep one failure for each earlier compile. Other lines with a dash are stack frames."""
    if not any(map(_OF_COMPILE.match, lines)):
        # Early releases give no ids, and list the compiles from the most recently used.
        lines = [f"{frame}/{len(lines) - n}: {line}" for n, line in enumerate(lines, 1)]
    first: dict[str, re.Match[str]] = {}
    for found in filter(None, map(_OF_COMPILE.match, lines)):
        first.setdefault(found[1], found)
    return list(first.values())
