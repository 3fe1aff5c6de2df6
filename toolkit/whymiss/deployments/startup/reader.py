"""Reads a server's log, assigning each message to its start and its compile."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from whymiss import credentials, files, prose
from whymiss.deployments.startup import messages, serving, settings
from whymiss.deployments.startup.analysis import LogFile, LoggedStarts, StartupLogAnalysis
from whymiss.deployments.startup.messages import LoggedMessage, LogRecord
from whymiss.deployments.startup.model import (
    ANY_SHAPE,
    SHORTEST_GAP,
    LoggedCompile,
    ServerStart,
    process_kind,
)
from whymiss.errors import WhymissError
from whymiss.files import loglines

MAX_COMPILES = 20_000

_FEWEST_KINDS_OF_A_BARE_LOG = 3

_OPENS_A_START = {"banner", "args", "config", "sglang_args"}
_OPENS_A_COMPILE = {"begins", "folder", "disabled", "dynamo", "reconstructed"}
_SHOWS_IT_SERVING = {"serving", "sglang_serving", "prefill", "hit_rate", "statistics"}
# A draft model loads and warms up after the main one, and graphs may be captured twice.
_MAY_REPEAT = {"weights", "run", "cuda_graphs", "encoder_graphs", "kernels", "media"}
_TAG = re.compile(r"\[([a-z]\w*)\] +(?:vLLM's |Compiling model again )?$")
_KNOWN_PART = re.compile(r"backbone|head|draft|encoder|vision")
_FOLDER = re.compile(r"(.*)[/\\]([^/\\]+)[/\\]rank_\d+(?:_\d+)?(?:[/\\]([^/\\\s]+))?")
_RAY_SUMMARY = re.compile(r"\[repeated \d+x across cluster\]")
_EXCEPTION = re.compile(r" ?(?:\[rank\d+\]: )?[\w.]{1,80}(?:Error|Exception): ")
_MOST_SPANS = 2_000


def recognises(source: files.Source) -> bool:
    """Tell whether this is a server's log, other than one with requests and no start."""
    found = list(messages.parse_records(loglines.read_head(source)))
    kinds = (message.kind for record in found for message in messages.find_messages(record))
    if any(kind not in messages.NOT_PROOF_OF_A_START for kind in kinds):
        return True
    return any(record.has_header for record in found) and not messages.QUOTES_A_PROMPT.search(
        source.head
    )


def may_be_prose(source: files.Source) -> bool:
    """Tell whether this could be someone's notes, which only mention what a server prints."""
    found = list(messages.parse_records(loglines.read_head(source)))
    kinds = {message.kind for record in found for message in messages.find_messages(record)}
    has_times = any(record.time is not None for record in found)
    return not has_times and len(kinds) < _FEWEST_KINDS_OF_A_BARE_LOG


def read(source: files.Source) -> StartupLogAnalysis:
    return StartupLogAnalysis(_starts_in(_RotatedLog([source])))


def read_rotated(sources: Iterable[files.Source]) -> StartupLogAnalysis:
    """Read the files of one log, oldest first. A start may continue from one into the next."""
    log = _RotatedLog(sources)
    data = _starts_in(log)
    data.files = log.files
    return StartupLogAnalysis(data)


class _RotatedLog:
    """Yields the lines of several files, numbered as one."""

    def __init__(self, sources: Iterable[files.Source]) -> None:
        self._sources = sources
        self.files: list[LogFile] = []
        self.damage: list[str] = []

    def lines(self) -> Iterator[loglines.LogLine]:
        last = 0
        for source in self._sources:
            self.files.append(LogFile(source.name, offset := last))
            for line in loglines.read(source):
                last = offset + line.number
                yield line._replace(number=last) if offset else line
            self.damage += source.damage

    def error(self, line: int | None, cause: str) -> WhymissError:
        name, offset = self.files[-1]
        return WhymissError.at(name, line and max(line - offset, 1), cause)


def _starts_in(log: _RotatedLog) -> LoggedStarts:
    reader, steps, last_time = _StartAssembler(), Counter[bool](), None
    days = set[str]()
    for record in messages.parse_records(log.lines()):
        days.add(record.day)
        if record.has_header and record.time is not None and record.time != last_time:
            steps[record.time > (last_time or 0)] += 1
            last_time = record.time
        reader.take(record)
        if reader.compiles > MAX_COMPILES or len(reader.starts) > MAX_COMPILES:
            limit = f"passes the limit of {MAX_COMPILES:,} starts or compiles. Split the log."
            raise log.error(record.numbers[0], limit)
    if steps[False] > max(3 * steps[True], 3):
        raise log.error(None, "has its newest lines first. Reverse it, as `tac` does.")
    if not (reader.starts or reader.statistics):
        cause = (
            "has none of the lines that vLLM prints while it starts or serves. Collect the log "
            "from the beginning, with VLLM_LOGGING_LEVEL at INFO or DEBUG."
        )
        raise log.error(None, cause)
    # A log with no year is shown in 2000, unless it lacks that year's 29 February.
    year = reader.year or (2001 if {"02-28", "03-01"} <= days and "02-29" not in days else None)
    return LoggedStarts(
        list(reader.starts), reader.hit_rate, log.damage, [], reader.statistics, year
    )


class _StartAssembler:
    """Builds `ServerStart`s from log records, taken in order."""

    def __init__(self) -> None:
        self.starts: dict[ServerStart, None] = {}
        self.compiles = 0
        self.hit_rate: float | None = None
        self.statistics: list[serving.Statistics] = []
        self.year: int | None = None
        self._restarts = Counter[str]()
        self._current: dict[str, ServerStart] = {}
        self._latest: dict[tuple[ServerStart, str], dict[str | None, LoggedCompile]] = {}
        self._stage_ends: dict[tuple[ServerStart, str, str], float] = {}
        self._last_message: dict[ServerStart, str] = {}

    def take(self, record: LogRecord) -> None:
        found = messages.find_messages(record)
        start = self._current.get(record.container)
        if start is None or (found and _begins_another(start, found[0].kind)):
            start = self._current[record.container] = ServerStart(container=record.container)
            self._restarts[record.container] += 1
        time = self._mark_time(start, record)
        for message in found:
            if message.kind in messages.SERVER:
                _describe_server(start, message.kind, message.match)
            elif message.kind == "hit_rate":
                start.hit_rate = self.hit_rate = float(message.match["percent"]) / 100
            elif message.kind == "statistics":
                self._add_statistics(record, message.match)
            else:
                self._read(start, record, message, time)
            start.is_serving |= message.kind in _SHOWS_IT_SERVING
        if not start.is_serving and start.error is None:
            _note_an_error(start, record, time)

    def _add_statistics(self, record: LogRecord, match: re.Match[str]) -> None:
        if figures := serving.parse_figures(match["figures"]):
            source = self._restarts[record.container], record.container, int(match["engine"] or 0)
            fields = [record.time, *source, *figures, record.process]
            self.statistics.append(serving.Statistics._make(fields))
            self.year = self.year or record.year

    def _mark_time(self, start: ServerStart, record: LogRecord) -> float | None:
        """Note a record's time. Once vLLM's own clock shows, others are ignored: zones differ."""
        start.year = start.year or record.year
        is_another_clock = start.has_own_clock and not record.has_header
        if record.time is None or start.is_serving or is_another_clock:
            return None
        if record.has_header and not start.has_own_clock:
            start.has_own_clock, start.moments, start.spans, start.ended = True, [], [], None
        last_line = record.numbers[record.last_message]
        if start.moments and record.time <= start.moments[-1][0]:
            start.moments[-1] = (*start.moments[-1][:2], last_line)
        else:
            if start.moments and record.time - start.moments[-1][0] >= SHORTEST_GAP:
                self._keep_message_before_gap(start)
            start.moments.append((record.time, record.numbers[0], last_line))
        self._last_message[start] = record.lines[record.last_message]
        return record.time

    def _keep_message_before_gap(self, start: ServerStart) -> None:
        words = self._last_message[start][:2_000]
        if len(start.before_pauses) < _MOST_SPANS and not messages.QUOTES_A_PROMPT.search(words):
            start.before_pauses[start.moments[-1][2]] = credentials.hidden(prose.shorten(words))

    def _read(
        self, start: ServerStart, record: LogRecord, message: LoggedMessage, time: float | None
    ) -> None:
        kind, fields = message.kind.removeprefix("sglang_"), message.match.groupdict()
        process = f"{record.container}: {record.process}" if record.container else record.process
        start.is_sglang |= message.kind in messages.SGLANG
        if message.kind != "serving":
            self.starts[start] = None
            start.lines.setdefault(kind, message.line)
            start.error = None  # The start continued, so that error was not fatal.
        if _RAY_SUMMARY.search(record.lines[0]):
            start.deduplicated.add(process_kind(process))
        if kind in messages.COMPILING:
            _add_to_compile(self._compile(start, process, record, message), message, time)
        elif kind in messages.STAGES:
            self._add_stage(start, process, record, kind, float(fields["seconds"]))
        else:
            _add_fact(start, kind, fields)
        if time is not None and not start.is_serving:
            start.ended = max(time, start.ended or time)
            seconds = float(fields.get("seconds") or 0)
            if seconds and len(start.spans) < _MOST_SPANS:
                spans = start.engine_spans if kind == "engine" else start.spans
                spans.append((time - seconds, time))

    def _add_stage(
        self, start: ServerStart, process: str, record: LogRecord, kind: str, seconds: float
    ) -> None:
        """Add a stage that ran again. Ranks with no prefix share a name, but overlap in time."""
        spent, key = start.stages[kind].get(process, 0), (start, kind, process)
        last_end, end = self._stage_ends.get(key), record.time
        follows = last_end is not None and end is not None and end - max(seconds - 1, 1) >= last_end
        is_one_process = "pid=" in process or start.is_sglang or follows
        again = kind in _MAY_REPEAT and is_one_process and not _RAY_SUMMARY.search(record.lines[0])
        start.stages[kind][process] = spent + seconds if again else max(spent, seconds)
        if end is not None:
            self._stage_ends[key] = end

    def _compile(
        self, start: ServerStart, process: str, record: LogRecord, message: LoggedMessage
    ) -> LoggedCompile:
        """Find or start the compile that a message belongs to: its part's, or the latest."""
        by_part = self._latest.setdefault((start, process), {})
        part, latest = _part(record, message.kind, message.match), by_part.get(None)
        unnamed = latest if latest and latest.part is None else None
        current = latest if part is None else unnamed or by_part.get(part)
        if current is None or _is_another_compile(current, message.kind):
            current = LoggedCompile(process, part, message.line)
            start.compiles.append(current)
            self.compiles += 1
        current.part = current.part or part
        by_part[None] = by_part[current.part] = current
        return current


def _begins_another(start: ServerStart, kind: str) -> bool:
    if kind not in _OPENS_A_START:
        return False
    if start.compiles or start.is_serving or "engine" in start.stages:
        return True
    # It ended early. Each data-parallel engine logs a config, so a second one proves nothing.
    got_under_way = start.error or start.is_sglang or "config" in start.lines
    return bool(got_under_way) and kind != "config" and kind.removeprefix("sglang_") in start.lines


def _note_an_error(start: ServerStart, record: LogRecord, time: float | None) -> None:
    """Keep the first exception since the start's last step. Later ones tend to follow from it."""
    for number, line in zip(record.numbers, record.lines, strict=True):
        if _EXCEPTION.match(line):
            start.error = number, credentials.hidden(prose.shorten(line[:2_000], 160))
            if time is not None and start.ended is not None and "engine" not in start.stages:
                start.ended = max(time, start.ended)
            return


def _add_fact(start: ServerStart, kind: str, fields: dict[str, str]) -> None:
    if kind in messages.SIZES:
        size = int(fields["size"].replace(",", ""))
        start.sizes[kind] = min(size, start.sizes.get(kind, size)) if kind == "tokens" else size
    elif kind == "hashes":
        start.hashes = start.hashes or fields
    elif kind == "prefill":
        start.cached_tokens += int(fields["cached"])
        start.prompt_tokens += int(fields["cached"]) + int(fields["new"])
    elif fields.get("rest") and kind not in start.settings:
        start.settings[kind] = credentials.hidden_with_digest(settings.parse(fields["rest"]))
    start.version = fields.get("version") or start.version


def _describe_server(start: ServerStart, kind: str, match: re.Match[str]) -> None:
    if kind == "architecture":
        start.architecture = start.architecture or match["name"]  # A draft model's comes later.
    elif kind == "state":
        start.has_state = True
    elif kind == "groups":
        start.group_sizes = [int(size) for size in match["sizes"].split(",")]
    elif kind == "memory":
        start.pool_gib = min(float(match["gib"]), start.pool_gib or math.inf)
    elif kind == "synchronous":
        start.is_synchronous = True
    elif kind == "batch":
        start.sizes.setdefault("batched_tokens", int(match["size"]))
    else:
        start.sizes["longest"], times = int(match["size"].replace(",", "")), float(match["times"])
        start.concurrency = min(times, start.concurrency or times)


def _part(record: LogRecord, kind: str, match: re.Match[str]) -> str | None:
    tag = _TAG.search(match.string[max(0, match.start() - 100) : match.start()])
    # Other formatters put other things in brackets.
    if tag and (record.has_header or _KNOWN_PART.search(tag[1])):
        return tag[1]
    folder = _FOLDER.match(match["path"]) if kind == "folder" else None
    return folder[3] if folder else None


def _is_another_compile(current: LoggedCompile, kind: str) -> bool:
    """Tell whether a message opens a new compile.

    Releases differ in whether they log an AOT artifact before or after the total.
    """
    if not current.is_closed:  # Some releases log the total on the first rank only.
        return "aot_hit" in current.said and kind in (*_OPENS_A_COMPILE, "stored", "load_failure")
    if kind in ("aot_hit", "load_failure"):
        return bool(current.said.keys() & {"aot_hit", "saved", "compiled"})
    return kind in _OPENS_A_COMPILE


def _add_to_compile(current: LoggedCompile, message: LoggedMessage, time: float | None) -> None:
    kind, match, line = message
    fields = match.groupdict()
    current.lines.setdefault(kind, line)
    if time is not None:
        current.span = (current.span[0] if current.span else time), time
    seconds = float(fields.get("seconds") or 0)
    rest = credentials.hidden(_RAY_SUMMARY.sub("", fields.get("rest") or "").strip())
    current.said.setdefault(kind, prose.shorten(f"{credentials.hidden(match[0])} {rest}", 300))
    if kind in ("dynamo", "total"):
        current.seconds[kind] = max(seconds, current.seconds.get(kind, 0))
    elif kind in ("compiled", "loaded"):
        by_shape = current.compiled if kind == "compiled" else current.loaded
        shape = "".join(re.findall(r"[\d,]", fields["shape"])) or ANY_SHAPE
        by_shape[shape] = max(seconds, by_shape.get(shape, 0))
    elif kind == "load_failure":
        current.reason = rest
        current.seconds.pop("total", None)  # What follows is the same compile, done again.
    elif kind == "not_saved":
        current.save_error = rest
    current.is_empty |= bool(fields.get("empty"))
    if path := credentials.hidden_with_digest(fields.get("path")):
        folder = _FOLDER.match(path)
        root, key = folder.group(1, 2) if folder else ("", path)
        current.keys["folder" if kind == "folder" else "aot"] = key
        current.root = re.split(r"[/\\]torch_(?:compile_cache|aot_compile)", root)[0]
