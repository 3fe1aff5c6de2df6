"""Reads what vLLM prints under --enable-log-requests into rows, one for each request."""

import ast
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from whymiss import files
from whymiss.errors import WhymissError
from whymiss.files import loglines
from whymiss.prefix.cache.rules import nearest_release, parse_release
from whymiss.prefix.read.values import PlacedRow, Row

PROMPT_LINE = re.compile(
    r"Re(?:(?:ceived request \S+|quest \S+ details): prompt|quest \S+ JSON body): "
)

_STRING = r"""(?:'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+")"""
_MESSAGE = re.compile(
    r"(?:Received request (?P<received>\S+):|Request (?P<details>\S+) details:"
    r"|Request (?P<body>\S+) JSON body:"
    r"|Generated response (?P<output>\S+?)(?P<stream> \(streaming \w+\))?(?: details)?:) "
)
_TEXT = re.compile(rf"(?:prompt|output): ({_STRING}|None)")
_IDS = re.compile(r"(?:prompt|output)_token_ids: [\[(]([^\])]*)([\])])?")
_LORA = re.compile(
    rf"LoRARequest\(lora_name=({_STRING}), lora_int_id=(\d{{1,18}}), lora_path=({_STRING})"
)
_LONGEST_PREFIX = 1000
_LONGEST_SETTINGS = 10_000
_VERSION = re.compile(r"(?:vLLM API server version |█ version |LLM engine \(v)(\d{1,3}\.\d{1,3})")
_BLOCK_SIZE = re.compile(
    r"(?:Setting (?:attention|kv cache) block size to "
    r"|args: .*?\bblock_size(?:=|': ))([1-9]\d{0,4})\b"
)
_STAMP = re.compile(rf"{loglines.LEVEL} (\d\d-\d\d \d\d:\d\d:\d\d)")
_CUT = "It may have been cut by --max-log-len."


@dataclass
class _LoggedRequest:
    line: int
    time: float | None
    body: Row | None = None
    text: str | None = None
    ids: list[int] | None = None
    labels: Row = field(default_factory=dict)
    choice: Row = field(default_factory=dict)


def is_server_log(source: files.Source) -> bool:
    return any(_MESSAGE.search(line) for line in _text_lines(source))


def has_prompts(source: files.Source) -> bool:
    return any(PROMPT_LINE.search(line) for line in _text_lines(source))


def _text_lines(source: files.Source) -> list[str]:
    """Return the first lines of a log, without what JSON rows and CSV cells only quote."""
    if not _MESSAGE.search(source.head):
        return []
    starts = (line.text[:_LONGEST_PREFIX] for line in loglines.read_head(source))
    return [start.partition('"')[0] for start in starts]


def read_rows(source: files.Source) -> Iterator[PlacedRow]:
    entries: dict[str, _LoggedRequest] = {}
    unmatched: dict[str, _LoggedRequest] = {}
    finished: list[tuple[str, _LoggedRequest]] = []
    settings: Row = {}
    clock, has_requests = loglines.Clock(), False
    for logged in loglines.read(source):
        number, line = logged.number, logged.text
        if not (match := _MESSAGE.search(line)):
            settings |= _settings_in(line)
            continue
        stamp = _STAMP.search(line, 0, match.start())
        time = clock.advance(logged, stamp[1] if stamp else "")
        rest, has_requests = line[match.end() :], True
        try:
            if match["body"]:
                unmatched[match["body"]] = _LoggedRequest(number, time, _body(rest))
            elif match["output"]:
                _read_output(match, rest, entries)
            else:
                name = match["received"] or match["details"]
                # A client may send one id again. The line of details comes first, if at all.
                if name not in entries or "id" in entries[name].labels:
                    entries[name] = _LoggedRequest(number, time, _take_body(name, unmatched))
                    finished.append((name, entries[name]))
                _read_input(rest, entries[name])
                if match["received"]:
                    entries[name].labels["id"] = name
        except WhymissError as error:
            if number == source.open_line:
                source.note_cut(number, "this line")
            else:
                yield source, number, error
    if not has_requests:
        raise WhymissError.at(
            source,
            None,
            "is not a request log: it is neither JSON, nor a CSV with a request, prompt or "
            "messages column, nor vLLM's log of requests. If a column holds the prompt, pass "
            'fields={"prompt": "COLUMN"} (--field prompt=COLUMN).',
            "fields",
        )
    if settings:
        yield source, None, {"op": "settings", **settings}
    yield from _rows(finished or list(unmatched.items()), source)


def _rows(entries: list[tuple[str, _LoggedRequest]], source: files.Source) -> Iterator[PlacedRow]:
    seen: Counter[str] = Counter()
    for name, entry in entries:
        seen[name] += 1  # The server logs each call once, so a repeat must not pass for a copy.
        entry.labels["id"] = name if seen[name] == 1 else f"{name}#{seen[name]}"
        if not (source.is_cut and entry.line == source.open_line):
            yield source, entry.line, _as_row(name, entry)


def _settings_in(line: str) -> Row:
    """Return the release or the block size that a line of the server's start gives."""
    if "block" in line and (size := _BLOCK_SIZE.search(line[:_LONGEST_SETTINGS])):
        return {"block_size": int(size[1])}
    version = _VERSION.search(line[:_LONGEST_PREFIX])
    release = parse_release(version[1]) if version else None
    return {"release": nearest_release(release)} if release else {}


def _body(text: str) -> Row:
    try:
        body = files.parse_json(text, "body")
    except WhymissError:
        body = None
    if not isinstance(body, dict):
        raise WhymissError(f"the body is not valid JSON. {_CUT}")
    return body


def _take_body(name: str, unmatched: dict[str, _LoggedRequest]) -> Row | None:
    """Take the body that was logged before a request: by its bare id, or else the latest."""
    bare = re.sub(r"^chatcmpl-|^cmpl-(.*)-\d+$", r"\1", name)
    entry = unmatched.pop(bare, None) or (unmatched.popitem()[1] if unmatched else None)
    return entry.body if entry else None


def _read_input(rest: str, entry: _LoggedRequest) -> None:
    text, ids, rest = _text_and_ids(rest)
    if text and ids and len(text) == len(ids) and len(text) > len(set(text)) + 8:
        raise WhymissError(f"the prompt has as many characters as tokens. {_CUT}")
    entry.text, entry.ids = text or entry.text, ids or entry.ids
    if lora := _LORA.search(rest):
        name, number, path = _string(lora[1]), int(lora[2]), _string(lora[3])
        entry.labels |= {"lora_name": name, "lora_int_id": number, "lora_path": path}


def _read_output(match: re.Match[str], rest: str, entries: dict[str, _LoggedRequest]) -> None:
    entry = entries.get(match["output"]) or entries.get(f"{match['output']}-0")
    if entry is None or match["stream"] == " (streaming delta)":
        return
    text, ids, rest = _text_and_ids(rest)
    if text is not None:
        entry.choice |= {"text": text, "finish_reason": "length" if "length" in rest else "stop"}
    if ids:
        entry.choice["token_ids"] = ids


def _text_and_ids(rest: str) -> tuple[str | None, list[int] | None, str]:
    """Split a line into its text, its ids, and the rest, which alone may hold other fields."""
    text = None
    if quoted := _TEXT.match(rest):
        text, rest = None if quoted[1] == "None" else _string(quoted[1]), rest[quoted.end() :]
    elif rest.startswith(("prompt: ", "output: ")):
        raise WhymissError("the line ends in the middle of its text.")
    if not (listed := _IDS.search(rest)):
        return text, None, rest
    if not listed[2] or not re.fullmatch(r"(?:\d{1,10}+,? ?)*+", listed[1]):
        raise WhymissError("the token ids are damaged or cut short.")
    return text, [int(number) for number in re.findall(r"\d{1,10}", listed[1])], rest


def _string(literal: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):
            return str(ast.literal_eval(literal))
    except (SyntaxError, ValueError):
        raise WhymissError("the text is not a valid Python string.") from None


def _as_row(name: str, entry: _LoggedRequest) -> Row | WhymissError:
    body = entry.body or {}
    if "messages" not in body and (entry.ids or entry.text):
        # The logged text has been through the chat template, which writes the special tokens.
        prompt = entry.ids or entry.text
        body = {"add_special_tokens": name.startswith("cmpl")} | body | {"prompt": prompt}
    if not body:
        return WhymissError(
            "the request was logged without its prompt. Start vLLM with --enable-log-requests and "
            "VLLM_LOGGING_LEVEL=DEBUG, or in 0.35 VLLM_REQUEST_BODY_LOG_LEVEL=INFO."
        )
    response = {"prompt_token_ids": entry.ids, "choices": [entry.choice]}
    return {"start_time": entry.time, **entry.labels, "request": body, "response": response}
