"""The messages that vLLM logs while it starts, in the words of every release since 0.6."""

import re
from collections.abc import Iterator

from whymiss import credentials, prose
from whymiss.deployments.startup import settings
from whymiss.deployments.startup.model import ANY_SHAPE, LoggedCompile, ServerStart, kind_of
from whymiss.deployments.startup.records import LogRecord

_SECONDS = r"(?P<seconds>\d{1,9}(?:\.\d{1,20})?)"
_SHAPE = r"(?P<shape>[\w\s(),]{1,50}?)"
_PATH = r"(?P<path>[^\n]{1,1000}?)"
_REST = r"(?=(?P<rest>(?s:.{0,100000})))"
_REASON = r"(?=(?P<rest>(?s:.{0,4000})))"

_COMPILING = {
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
_STAGES = {
    "download": rf"Time spent downloading weights for \S{{1,300}}: {_SECONDS} s",
    "build": rf"Initializing model took {_SECONDS} s",
    "weights": rf"Loading weights took {_SECONDS} s",
    "model": rf"Model loading took [\d.]+\s*Gi?B (?:memory )?and {_SECONDS} s",
    "run": rf"Initial profiling/warmup run took {_SECONDS} s",
    "cuda_graphs": rf"Graph capturing finished in {_SECONDS} sec",
    "engine": rf"init engine \(profile, create kv cache, warmup model\) took {_SECONDS} s",
}
_SIZES = {
    "tokens": r"KV cache size: (?P<size>\d[\d,]{0,20}) tokens",
    "block_size": r"Setting (?:attention|kv cache) block size to (?P<size>\d{1,9})",
    "num_blocks": r"# (?:GPU|cuda) blocks: (?P<size>\d{1,12})",
    "blocks_of_all_engines": r"num_gpu_blocks is: (?P<size>\d{1,12})",
}
_SERVER = {
    "architecture": r"Resolved architecture: (?P<name>\w{1,100})",
    "state": r"mamba page size",
    "batch": r"Chunked prefill is enabled with max_num_batched_tokens=(?P<size>\d{1,9})",
    "concurrency": r"Maximum concurrency for (?P<size>\d[\d,]{0,15}) tokens per request: "
    r"(?P<times>\d{1,9}\.\d{1,9})x",
}
_OTHERS = {
    "banner": r"(?:vLLM API server version|█ version) (?P<version>\d[\w.+]{0,60})",
    "args": rf"(?:non-default args: (?=\{{)|args: (?=Namespace\()){_REST}",
    "config": rf"LLM engine \(v(?P<version>[^)\s]{{1,60}})\) with config: {_REST}",
    "env": rf"Compile env factors \(raw\):{_REST}",
    "hashes": r"cache factors: env=(?P<env>\w+) cfg=(?P<config>\w+) comp=(?P<compiler>\w+) "
    r"code=(?P<code>\w+)",
    "serving": r"Starting vLLM (?:API )?server|Application startup complete",
    "hit_rate": r"Prefix cache hit rate: (?:GPU: )?(?P<percent>\d{1,3}(?:\.\d{1,9})?)%",
}
_PATTERNS = {
    kind: re.compile(pattern.replace(" ", r"\s+"))  # A line may be wrapped at any space.
    for kind, pattern in (_COMPILING | _STAGES | _SIZES | _SERVER | _OTHERS).items()
}
# Every message has one of these. Looking for them first makes a long log quick to read.
_CLUES = (
    *("Dynamo", "Starting", "Time spent", "args:", "blocks", "cache", "compil", "engine"),
    *("factors", "failure", "graph", "reconstructed", "size", "startup", "took", "version"),
    *("architecture", "Chunked", "concurrency"),
)
QUOTES_A_PROMPT = re.compile(r"Received request|Request \S+ (?:details|JSON)|Generated response")

_OPENS_A_START = {"banner", "args", "config"}
TELLS_OF_NO_START = {"hit_rate", *_SERVER}
_OPENS_A_COMPILE = {"begins", "folder", "disabled", "dynamo", "reconstructed"}
_TAG = re.compile(r"\[([a-z]\w*)\] +(?:vLLM's |Compiling model again )?$")
_KNOWN_PART = re.compile(r"backbone|head|draft|encoder|vision")
_FOLDER = re.compile(r"(.*)[/\\]([^/\\]+)[/\\]rank_\d+(?:_\d+)?(?:[/\\]([^/\\\s]+))?")
_RAY_SUMMARY = re.compile(r"\[repeated \d+x across cluster\]")
_MOST_SPANS = 2_000


def found_in(record: LogRecord) -> Iterator[tuple[str, re.Match[str]]]:
    lines = [line for line in record.lines if not QUOTES_A_PROMPT.search(line, 0, 200)]
    # A terminal wraps in the middle of a word.
    for text in dict.fromkeys(["\n".join(lines), "".join(lines)]):
        if any(clue in text for clue in _CLUES):
            is_statistics = len(lines) == 1 and "Avg prompt throughput" in text
            kinds = ["hit_rate"] if is_statistics else _PATTERNS
            found = [(kind, at) for kind in kinds for at in _PATTERNS[kind].finditer(text)]
            yield from sorted(found, key=lambda pair: pair[1].start())
            if found:
                return


class Reader:
    def __init__(self) -> None:
        self.starts: dict[ServerStart, None] = {}
        self.compiles = 0
        self.hit_rate: float | None = None
        self._current: dict[str, ServerStart] = {}
        self._latest: dict[tuple[ServerStart, str], dict[str | None, LoggedCompile]] = {}

    def take(self, record: LogRecord) -> None:
        found = list(found_in(record))
        start = self._current.setdefault(record.container, ServerStart())
        began_again = start.compiles or start.is_serving or "engine" in start.stages
        if began_again and any(kind in _OPENS_A_START for kind, _ in found[:1]):
            start = self._current[record.container] = ServerStart()
        time = self._mark_time(start, record)
        for kind, match in found:
            if kind == "hit_rate":
                self.hit_rate = float(match["percent"]) / 100
                continue
            if kind in _SERVER:
                _describe_server(start, kind, match)
                continue
            if kind != "serving":
                self.starts[start] = None
            self._read(start, record, kind, match)
            if time is not None and not start.is_serving:
                start.ended = max(time, start.ended or time)
                seconds = float(match.groupdict().get("seconds") or 0)
                if seconds and len(start.spans) < _MOST_SPANS:
                    start.spans.append((time - seconds, time))
            start.is_serving |= kind == "serving"

    def _mark_time(self, start: ServerStart, record: LogRecord) -> float | None:
        """Note a record's time. Once vLLM's own clock shows, others are ignored: zones differ."""
        is_another_clock = start.has_own_clock and not record.has_header
        if record.time is None or start.is_serving or is_another_clock:
            return None
        if record.has_header and not start.has_own_clock:
            start.has_own_clock, start.moments, start.spans, start.ended = True, [], [], None
        last_line = record.line + len(record.lines) - 1
        if not start.moments or record.time > start.moments[-1][0]:
            start.moments.append((record.time, record.line, last_line))
        else:
            start.moments[-1] = (*start.moments[-1][:2], last_line)
        return record.time

    def _read(self, start: ServerStart, record: LogRecord, kind: str, match: re.Match[str]) -> None:
        fields = match.groupdict()
        process = f"{record.container}: {record.process}" if record.container else record.process
        if is_a_summary := bool(_RAY_SUMMARY.search(record.lines[0])):
            start.deduplicated.add(kind_of(process))
        if kind in _COMPILING:
            _add_to(self._compile(start, process, record, kind, match), kind, match)
        elif kind in _STAGES:
            spent, seconds = start.stages[kind].get(process, 0), float(fields["seconds"])
            # A draft model loads and warms up after the main one.
            again = kind in ("weights", "run") and "pid=" in process and not is_a_summary
            start.stages[kind][process] = spent + seconds if again else max(spent, seconds)
        elif kind in _SIZES:
            size = int(fields["size"].replace(",", ""))
            start.sizes[kind] = min(size, start.sizes.get(kind, size)) if kind == "tokens" else size
        elif kind == "hashes":
            start.hashes = start.hashes or fields
        elif fields.get("rest") and kind not in start.settings:
            start.settings[kind] = credentials.sealed(settings.parse(fields["rest"]))
        start.version = fields.get("version") or start.version

    def _compile(
        self, start: ServerStart, process: str, record: LogRecord, kind: str, match: re.Match[str]
    ) -> LoggedCompile:
        """The compile that a message belongs to: that of its part, or else the latest."""
        by_part = self._latest.setdefault((start, process), {})
        part, latest = _part(record, kind, match), by_part.get(None)
        unnamed = latest if latest and latest.part is None else None
        current = latest if part is None else unnamed or by_part.get(part)
        if current is None or _is_another_compile(current, kind):
            current = LoggedCompile(process, part, record.line)
            start.compiles.append(current)
            self.compiles += 1
        current.part = current.part or part
        by_part[None] = by_part[current.part] = current
        return current


def _describe_server(start: ServerStart, kind: str, match: re.Match[str]) -> None:
    if kind == "architecture":
        start.architecture = start.architecture or match["name"]  # A draft model's comes later.
    elif kind == "state":
        start.has_state = True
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
    """Whether a message opens a new compile. Releases log an AOT artifact on either side of the
    total."""
    if not current.is_closed:  # Some releases log the total on the first rank only.
        return "aot_hit" in current.said and kind in (*_OPENS_A_COMPILE, "stored", "load_failure")
    if kind in ("aot_hit", "load_failure"):
        return bool(current.said.keys() & {"aot_hit", "saved", "compiled"})
    return kind in _OPENS_A_COMPILE


def _add_to(current: LoggedCompile, kind: str, match: re.Match[str]) -> None:
    fields = match.groupdict()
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
    if path := credentials.sealed(fields.get("path")):
        folder = _FOLDER.match(path)
        root, key = folder.group(1, 2) if folder else ("", path)
        current.keys["folder" if kind == "folder" else "aot"] = key
        current.root = re.split(r"[/\\]torch_(?:compile_cache|aot_compile)", root)[0]
