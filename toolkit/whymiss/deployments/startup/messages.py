"""Parses log lines into records, and finds in them the messages that a server logs as it starts.

It knows vLLM's messages since 0.6, and a few of SGLang's.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import accumulate
from typing import NamedTuple

from whymiss.files.loglines import LEVEL, Clock, LogLine

MAIN = "main process"

_MAX_PREFIX = 400
_MAX_LINE = 100_000
_MAX_RECORD = 200_000

_CLOCK = r"(\d\d-\d\d[ T]\d\d:\d\d:\d\d)"
_YEAR_2000 = 946_684_800
_HEADER = re.compile(rf"{LEVEL} {_CLOCK}(?:[.,]\d+)? (?:\[?[\w./-]+:\d+\] ?)?")
_OTHER_CLOCK = re.compile(rf"\d{{4}}-{_CLOCK}")
_SGLANG_HEADER = re.compile(r"\[\d{4}-[\d-]{5} [\d:.]{8,15}((?: [A-Z_]{2,8}\d{1,4}){0,6})\] ")

_SECONDS = r"(?P<seconds>\d{1,9}(?:\.\d{1,20})?)"
_SHAPE = r"(?P<shape>[\w\s(),]{1,50}?)"
_PATH = r"(?P<path>[^\n]{1,1000}?)"
_REST = r"(?=(?P<rest>(?s:.{0,100000})))"
_REASON = r"(?=(?P<rest>(?s:.{0,4000})))"

COMPILING = {
    "begins": r"Starting torch\.compile",
    "folder": rf"Using cache directory: {_PATH} for vLLM",
    "disabled": r"torch\.compile cache is disabled",
    "dynamo": rf"Dynamo bytecode transform time: {_SECONDS}",
    "stored": rf"Cache the graph (?:of|for) {_SHAPE} for later use",
    "compiled": rf"Compiling a graph for {_SHAPE} takes {_SECONDS} s",
    "loaded": rf"Directly (?:lookup|load) the (?:compiled )?graph(?:\(s\))? for {_SHAPE} from the "
    rf"cache(?:, took {_SECONDS} s)?",
    "reconstructed": r"reconstructed serializable fn(?:[^=]{0,80}=(?P<empty>0 num_submods=0\b)?)?",
    "aot_hit": rf"Directly load AOT compilation from path {_PATH}(?=\n|$)",
    "saved": rf"(?<!to\s)saved AOT compiled function to {_PATH}(?=\n|$)",
    "not_saved": rf"unable to save AOT compiled function to {_PATH}:(?!\\){_REASON}",
    "load_failure": rf"due to a load failure from {_PATH}, reason:{_REASON}",
    "total": r"(?:torch\.compile|graph compilation)(?: and initial profiling/warmup run together)? "
    rf"(?:takes|took) {_SECONDS} s in total",
}
STAGES = {
    "download": rf"Time spent downloading weights for \S{{1,300}}: {_SECONDS} s",
    "build": rf"Initializing model took {_SECONDS} s",
    "weights": rf"Loading weights took {_SECONDS} s",
    "model": rf"Model loading took [\d.]+\s*Gi?B (?:memory )?and {_SECONDS} s",
    "run": rf"Initial profiling/warmup run took {_SECONDS} s",
    "cuda_graphs": rf"Graph capturing finished in {_SECONDS} sec",
    "encoder_graphs": rf"Encoder graph capturing finished in {_SECONDS} sec",
    "kernels": rf"JIT kernel warmup finished in {_SECONDS}\s?s",
    "engine": rf"init engine \(profile, create kv cache, warmup model\) took {_SECONDS} s",
    "media": rf"(?:Multi|Readonly multi)-modal warmup completed in {_SECONDS}\s?s",
}
SIZES = {
    "tokens": r"KV cache size: (?P<size>\d[\d,]{0,20}) tokens",
    "block_size": r"Setting (?:attention|kv cache) block size to (?P<size>\d{1,9})",
    "num_blocks": r"# (?:GPU|cuda) blocks: (?P<size>\d{1,12})",
    "blocks_of_all_engines": r"num_gpu_blocks is: (?P<size>\d{1,12})",
}
SERVER = {
    "architecture": r"Resolved architecture: (?P<name>\w{1,100})",
    "groups": r"kv cache group sizes \((?P<sizes>[1-9]\d{0,5}(?:, [1-9]\d{0,5}){0,255}),?\)",
    "memory": r"Available KV cache memory: (?P<gib>\d{1,6}(?:\.\d{1,9})?) GiB",
    "synchronous": r"Async(?:hronous)? scheduling (?:will be|is) disabled",
    "state": r"mamba page size",
    "batch": r"Chunked prefill is enabled with max_num_batched_tokens=(?P<size>\d{1,9})",
    "concurrency": r"Maximum concurrency for (?P<size>\d[\d,]{0,15}) tokens per request: "
    r"(?P<times>\d{1,9}\.\d{1,9})x",
}
SGLANG = {
    "sglang_args": rf"server_args=(?=ServerArgs\(){_REST}",
    "sglang_weights": rf"Load weight end\. elapsed={_SECONDS} s",
    "sglang_cuda_graphs": rf"(?:cuda|CUDA) graph end\. (?:elapsed=|Time elapsed: ){_SECONDS} s",
    "sglang_serving": r"The server is fired up and ready to roll",
    "prefill": r"Prefill batch[^#]{0,40}#new-seq: \d{1,9}, #new-token: (?P<new>\d{1,12}), "
    r"#cached-token: (?P<cached>\d{1,12})",
}
_OTHERS = {
    "banner": r"(?:vLLM API server version|█ version) (?P<version>\d[\w.+]{0,60})",
    "args": rf"(?:non-default args: (?=\{{)|args: (?=Namespace\()){_REST}",
    "config": rf"LLM engine \(v(?P<version>[^)\s]{{1,60}})\) with config: {_REST}",
    "env": rf"Compile env factors \(raw\):{_REST}",
    "hashes": r"cache factors: env=(?P<env>\w+) cfg=(?P<config>\w+) comp=(?P<compiler>\w+) "
    r"code=(?P<code>\w+)",
    "serving": r"Starting vLLM (?:API )?server|Application startup complete|Uvicorn running on",
    "statistics": r"(?:Engine (?P<engine>\d{1,6}): )?Avg prompt throughput:"
    r"(?=(?P<figures>(?s:.{0,600})))",
    "hit_rate": r"Prefix cache hit rate: (?:GPU: )?(?P<percent>\d{1,3}(?:\.\d{1,9})?)%",
}
_PATTERNS = {
    kind: re.compile(pattern.replace(" ", r"\s+"))  # A line may be wrapped at any space.
    for kind, pattern in (COMPILING | STAGES | SIZES | SERVER | SGLANG | _OTHERS).items()
}
# Every message has one of these words. Looking for them first makes a long log quick to read.
_KEYWORDS = (
    *("Dynamo", "Starting", "Time spent", "args:", "blocks", "cache", "compil", "engine"),
    *("factors", "failure", "graph", "reconstructed", "size", "startup", "took", "version"),
    *("architecture", "Chunked", "concurrency", "warmup", "server", "elapsed", "Uvicorn"),
    "scheduling",
)
QUOTES_A_PROMPT = re.compile(r"Received request|Request \S+ (?:details|JSON)|Generated response")

NOT_PROOF_OF_A_START = {"hit_rate", "statistics", *SERVER}


@dataclass
class LogRecord:
    """Holds a log message and its continuation lines, with who wrote it and when."""

    container: str
    process: str
    time: float | None
    has_header: bool
    """Whether vLLM's own level and time came before it."""
    year: int | None
    """From a collector's timestamp. vLLM's own has none."""
    lines: list[str]
    numbers: list[int]
    """The line number of each line."""
    day: str
    """As "08-05", from vLLM's own stamp."""
    last_message: int = 0
    """Which line begins its last message. Those of one process and one second share a record."""


def parse_records(lines: Iterable[LogLine]) -> Iterator[LogRecord]:
    splitter, record, last_prefix, size = _Splitter(), None, "", 0
    for line in lines:
        new, prefix = splitter.split(line)
        # vLLM repeats the prefix on each line of a message. A wrapped line has none.
        if record and prefix in ("", last_prefix) and size < _MAX_RECORD:
            size += len(line.text)
            record.last_message = len(record.lines) if prefix else record.last_message
            record.lines += new.lines
            record.numbers += new.numbers
            continue
        if record:
            yield record
        record, last_prefix, size = new, prefix, len(line.text)
    if record:
        yield record


class _Splitter:
    """Separates each line's prefix, which has its process and time, from its text."""

    def __init__(self) -> None:
        self._clocks = {True: Clock(), False: Clock()}
        self._origins: dict[Clock, int] = {}
        self._waiting: list[str] = []

    def split(self, line: LogLine) -> tuple[LogRecord, str]:
        """Return a line as a record, and the prefix that a continuation line would have."""
        text = line.text[:_MAX_LINE]
        header = _HEADER.search(text, 0, _MAX_PREFIX)
        dated = _OTHER_CLOCK.search(text, 0, header.start() if header else _MAX_PREFIX)
        clock = header or dated
        front = header or _SGLANG_HEADER.search(text, 0, _MAX_PREFIX)
        names = [front[1].strip()] if front and not header and front[1] else line.processes
        record = LogRecord(
            line.container,
            self._process(names, bool(header)),
            self._time(line, header) if header or line.stamp else clock and self._time(line, clock),
            bool(header),
            int(dated[0][:4]) if dated else None,
            # People mark lines in bold before they paste them.
            [text[front.end() if front else line.start :].replace("**", "")],
            [line.number],
            header[1][:5] if header else "",
        )
        return record, "".join([line.container, *names, clock[0] if clock else ""])

    def _time(self, line: LogLine, written: re.Match[str] | None) -> float | None:
        """Return whole seconds, counted as if the log began in the year 2000."""
        # With no collector, other loggers' stamps may be in another zone than vLLM's.
        clock = self._clocks[bool(line.stamp or (written and written.re is _HEADER))]
        if (now := clock.advance(line, written[1] if written else "")) is None:
            return None
        if clock not in self._origins:
            in_2000 = datetime.fromtimestamp(int(now), UTC).replace(year=2000).timestamp()
            self._origins[clock] = int(now) - int(in_2000) + _YEAR_2000
        return float(int(now) - self._origins[clock])

    def _process(self, names: list[str], has_header: bool) -> str:
        """Name a line's process. If two ranks' prefixes land on one line, the next has none."""
        if not names:
            return self._waiting.pop(0) if self._waiting and has_header else MAIN
        *outer, name = names
        kind = re.sub(r"\d+", "", name)
        self._waiting = [one for one in outer if one != name and re.sub(r"\d+", "", one) == kind]
        return name


class LoggedMessage(NamedTuple):
    """Holds one recognised message and its line number."""

    kind: str
    match: re.Match[str]
    line: int


def find_messages(record: LogRecord) -> list[LoggedMessage]:
    numbered = zip(record.numbers, record.lines, strict=True)
    lines = [pair for pair in numbered if not QUOTES_A_PROMPT.search(pair[1], 0, 200)]
    # A terminal wraps in the middle of a word.
    for joint in ("\n", "") if len(lines) > 1 else ("",):
        text = joint.join(line for _, line in lines)
        if not any(clue in text for clue in _KEYWORDS):
            continue
        found = [(kind, at) for kind in _kinds_in(text) for at in _PATTERNS[kind].finditer(text)]
        if found:
            ends = list(accumulate(len(line) + len(joint) for _, line in lines))
            found.sort(key=lambda pair: pair[1].start())
            return [
                LoggedMessage(kind, at, lines[bisect_right(ends, at.start())][0])
                for kind, at in found
            ]
    return []


def _kinds_in(text: str) -> Iterable[str]:
    """Choose the patterns worth trying. Most of a long log is lines of statistics."""
    if text.count("Avg prompt throughput") > text.count("\n"):
        return ["statistics", "hit_rate"]
    return ["prefill"] if "\n" not in text and text.startswith("Prefill batch") else _PATTERNS
