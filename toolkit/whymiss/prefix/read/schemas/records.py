"""Reads what one record says about its call, from a scan of it and from the user's `fields=`.

A record is a row of the log, or one step or span inside a row.
"""

import re
import zlib
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

from whymiss import prose
from whymiss.errors import WhymissError, check_choice
from whymiss.prefix.read import values
from whymiss.prefix.read.calls import Answer, Labels, Usage
from whymiss.prefix.read.schemas import message_formats, scan, times, usage
from whymiss.prefix.read.schemas.replies import ResponseReader
from whymiss.prefix.read.schemas.scan import FieldRef, FieldScan
from whymiss.prefix.read.values import InternStore, Remarks, Row, as_text, convert, plain_name

_PROMPTS = ("messages", "prompt", "prompt_token_ids", "hash_ids")
_COUNTS = ("cached_tokens", "prompt_tokens")
_NAMES = {
    **{name: name for name in (*_PROMPTS, *_COUNTS, *Labels.__struct_fields__)},
    **{name: name for name in ("request", "response", "usage", "tools", "system", "status")},
    **{name: name for name in ("path", "duration", "output_token_ids", "input_length")},
    **dict.fromkeys(("timestamp", "time", "start_time", "start"), "start"),
    **dict.fromkeys(("end_time", "end"), "end"),
    **dict.fromkeys(("latency", "duration_s"), "duration"),
    **dict.fromkeys(("session", "conversation", "conversation_id", "thread"), "session_id"),
    **dict.fromkeys(("reply", "output", "completion"), "response"),
    **dict.fromkeys(("input", "text"), "prompt"),
    "duration_ms": "duration",
    "body": "request",
    "lora": "adapter",
    "salt": "cache_salt",
}
_MOST_KEYS_SHOWN = 12

Facts = dict[str, FieldRef]

LABELS = frozenset(Labels.__struct_fields__)
GENERATES = re.compile(
    r"(/(completions|messages|responses|invoke[\w-]*|converse[\w-]*|chat|generate)"
    r"|:\w*(generatecontent|rawpredict))$",
    re.I,
)
_ONLY_READS = re.compile(r"/(embeddings|count_tokens|tokenize|pooling|classify|moderations)$")
_REFUSED = re.compile(r"[45](\d\d|xx)\b")
_FAILED = re.compile(r"^(status_code_)?(error|errored|failure|failed|expired|canceled)$")
_MODEL_IN_PATH = re.compile(r"/(?:models?|deployments)/([^/]+?)(?::[a-z]\w+$|/)")
_NOT_CALLS = {
    *("span", "event", "chain", "tool", "agent", "retriever", "reranker", "guardrail", "parser"),
    *("evaluator", "execute_tool", "invoke_agent", "create_agent", "invoke_workflow", "workflow"),
    *("task", "prompt"),
}
"""The kinds of span that wrap a call to a model or stand beside it, and may repeat its text."""
_INHERITED = ("session_id", "replica", "model", "block_size", "hash_id_scope", "tools")
_LONGEST_SETTING = 60


class NamedFields:
    """Looks up the paths that the user gave in `fields=`."""

    def __init__(self, given: Mapping[str, str] | None) -> None:
        if given is not None and not isinstance(given, Mapping):
            raise WhymissError(
                'must map names to paths, as in {"replica": "upstream.pod"}.', option="fields"
            )
        self._paths: dict[str, tuple[str, str, list[str]]] = {}
        self._met: set[str] = set()
        self._keys = ""
        for name, path in (given or {}).items():
            check_choice("A name in fields", name, sorted(_NAMES))
            if not isinstance(path, str) or not (steps := re.findall(r"[^.\[\]]+", path)):
                raise WhymissError(f"fields[{name!r}] must be a path such as 'a.b[0].c'.")
            if _NAMES[name] in self._paths:
                raise WhymissError(
                    f"has both {self._paths[_NAMES[name]][0]} and {name}.", option="fields"
                )
            self._paths[_NAMES[name]] = name, path, steps

    def __bool__(self) -> bool:
        return bool(self._paths)

    def __contains__(self, fact: str) -> bool:
        return fact in self._paths

    @property
    def names_the_prompt(self) -> bool:
        return any(name in self._paths for name in ("request", *_PROMPTS))

    @property
    def columns(self) -> set[str]:
        """Return the columns of a table that the paths start in."""
        paths = self._paths.values()
        return {plain_name(name) for _, path, steps in paths for name in (path, steps[0])}

    def found_in(self, record: Row) -> dict[str, FieldRef]:
        self._keys = self._keys or _list_keys(record)
        found = {}
        for fact, (name, path, steps) in self._paths.items():
            value = values.value_at(record, steps)
            if (value := record.get(plain_name(path)) if value is None else value) is not None:
                # The unit of a duration is in either name, and is otherwise the second.
                unit = f"{plain_name(steps[-1])}_ms" if name == "duration_ms" else steps[-1]
                found[fact] = FieldRef(value, plain_name(unit), path, record, ())
        self._met.update(found)
        return found

    def missing_prompt(self, record: Row) -> str | None:
        """Say why a record is not a request, if `fields` said where one would be."""
        for fact in (*_PROMPTS, "request"):
            if fact in self._paths:
                name, path, _ = self._paths[fact]
                return f"has no {name} at {path}, as fields says. It has {_list_keys(record)}."
        return None

    def check_all_were_met(self) -> None:
        for fact, (name, path, _) in self._paths.items():
            if fact not in self._met and self._keys:
                raise WhymissError(
                    f"No row has {path}, which fields gives for {name}. The first has {self._keys}."
                )


def explain_refusal(record: Row) -> str:
    """Say why a record is not a request, and what to pass if it is."""
    sized = (leaf for leaf in values.leaves(record, 4) if isinstance(leaf[1], str | list))
    path, value = max(sized, key=lambda leaf: len(str(leaf[1])), default=("PATH", ""))
    is_ids = isinstance(value, list) and all(isinstance(item, int) for item in value)
    name = "prompt" if isinstance(value, str) or is_ids else "messages"
    return (
        f"is not a request: it has {_list_keys(record)}, and none of them looks like messages, a "
        f'prompt or token ids. Say where they are, as in fields={{"{name}": "{path}"}} '
        f"(--field {name}={path})."
    )


def _list_keys(record: Row) -> str:
    paths = (prose.shorten(path, 60) for path, _ in values.leaves(record, 4))
    return prose.listing(paths, _MOST_KEYS_SHOWN) or "no keys"


class Record:
    """Gives the prompt, labels, response and times of one row, step or span."""

    def __init__(self, row: Row, named: NamedFields, inherited: Facts, depth: int) -> None:
        self.row: Row = values.unwrap(row)
        self.depth = depth
        """How many lists of steps it is inside."""
        self.found = FieldScan(self.row)
        self._named = named
        given = named.found_in(self.row) if named else {}
        prompt = _named_prompt(given, self.row) if named.names_the_prompt else self.found.prompt()
        self.facts = self.found.facts(prompt.path if prompt else ("request", "body"))
        if inherited or named:
            own = {fact: ref for fact, ref in self.facts.items() if fact not in named}
            self.facts = inherited | own | given
        self.is_body = bool(prompt and scan.is_http(prompt) and prompt.name in scan.API_PROMPTS)
        """Whether the prompt stands where an API has it, which leaves no doubt what it is."""
        self.is_event = "type" in self.row and _is_event(self.row)
        """Whether it is a line of a transcript, whose other lines it may quote."""
        self.prompt = prompt if prompt and self._was_sent(prompt) else None

    def value(self, fact: str) -> Any:
        return self.facts[fact].value if fact in self.facts else None

    def turn(self) -> Row | None:
        """Return the record's message, if it is a line of a transcript."""
        if self.prompt or self.depth or self._named.names_the_prompt:
            return None
        if self.found.message and not (self.is_event and self.found.message.path):
            message: Row = self.found.message.value
            return message
        # A line of type "system" is an agent's remark to its user.
        is_said = "role" in self.row or not (self.is_event or self.row.get("type") == "system")
        return self.row if is_said and message_formats.is_message(self.row) else None

    def inherited_facts(self, number: int) -> Facts:
        """Return the facts that also hold for its steps. `number` tells it from other records."""
        facts = {fact: self.facts[fact] for fact in _INHERITED if fact in self.facts}
        if "block_size" in facts and "session_id" not in facts:
            # These are the hashes of one conversation.
            facts["session_id"] = FieldRef(self.value("id") or number, "id", "id", self.row, ())
        return facts

    def labels(self) -> Labels:
        labels = convert({n: ref.value for n, ref in self.facts.items() if n in LABELS}, Labels)
        # A logger's thread has a number, and a conversation's has a name.
        if labels.session_id is None and not (thread := as_text(self.value("thread"))).isdigit():
            labels.session_id = thread or None
        if labels.model is None and (named := _MODEL_IN_PATH.search(as_text(self.value("path")))):
            labels.model = unquote(named[1])
        return labels

    def endpoint(self) -> str:
        if "path" not in self.facts:
            return ""
        path = as_text(self.value("path")).partition("?")[0].rstrip("/")
        if "/" not in path:
            return ""  # It names a deployment, or nothing.
        if self.prompt is None or not scan.HTTP_WRAPPERS.isdisjoint(self.prompt.path):
            return path
        # Beside a bare prompt, a path may be where the text came from.
        return path if GENERATES.search(path) or _ONLY_READS.search(path) else ""

    def answer(self, store: InternStore) -> Answer:
        found, prompt = self.found, self.prompt
        if not (found.replies or found.counts or self._named or "status" in self.facts):
            return Answer(model=as_text(self.value("served")) or None)
        reader = ResponseReader(found.counts)
        if "response" in self._named:
            reader.add(self.value("response"), is_http=False)
        else:
            is_http = not self.depth and (prompt is None or scan.is_http(prompt))
            for ref in found.replies:
                reader.add(ref.value, is_http and ref.key in scan.HTTP_REPLIES)
        if "usage" in self._named or any(name in self._named for name in _COUNTS):
            known, reader.counts = reader.counts.usage() or Usage(), usage.Counts()
            given = {name: self.value(name) for name in _COUNTS if name in self.facts}
            earlier = {"prompt_tokens": known.prompt, "cached_tokens": known.cached}
            named = values.unwrap(self.value("usage")) if "usage" in self.facts else earlier
            reader.counts.add("usage", convert(named, Row) | given, is_strict=True)
        answer = reader.answer(store, found.is_traced)
        answer.model = answer.model or as_text(self.value("served")) or None
        if status := str(self.value("status") or reader.status or "").lower():
            # A data set may have such a word for a task that went wrong.
            is_error = _FAILED.search(status) and not reader.has_reply
            answer.failed |= _REFUSED.match(status) is not None
            answer.failed |= bool(is_error and ("kind" in self.facts or found.replies))
        return answer

    def stamps(self, remarks: Remarks) -> times.Timestamps:
        facts = self.facts
        refs = facts.get("start") or facts.get("time"), facts.get("end")
        start, end = (ref and (ref.value, ref.name) for ref in refs)
        is_needed = "duration" in facts and bool(start) != bool(end)
        seconds = self._duration(facts["duration"], remarks) if is_needed else None
        return times.Timestamps(
            start, end, seconds, is_ambiguous=bool(start) and "start" not in facts
        )

    def settings(self) -> dict[str, str]:
        """Return what else the record says of the call, each value as short text."""
        refs = [*self.found.others, *filter(None, [self.facts.get("model")])]
        return {scan.setting_name(ref): _short(ref.value) for ref in refs}

    @property
    def is_a_call(self) -> bool:
        """Tell whether its kind allows it to be a call to a model, and not a tool or a chain."""
        kind = plain_name(as_text(self.value("kind")))
        is_embedding = "embed" in kind or "embed" in as_text(self.value("model"))
        return not (kind in _NOT_CALLS or is_embedding or self.is_event)

    def _duration(self, ref: FieldRef, remarks: Remarks) -> float | None:
        seconds = times.parse_duration(ref.value, ref.name)
        if seconds is None and ("duration" in self._named or ref.name == "api_time"):
            seconds = times.parse_duration(ref.value, "s")
        if seconds is None:
            remarks.add(
                "The duration of {} was not used: it needs a number and a unit. Name it in fields= "
                "as duration, for seconds, or as duration_ms."
            )
        return seconds

    def _was_sent(self, prompt: FieldRef) -> bool:
        """Tell whether a prompt went to a model, rather than to a tool or a chain around it."""
        if self._named.names_the_prompt:
            return True
        kind = as_text(self.value("kind"))
        if self.is_body:
            return "embed" not in kind or "call_type" not in self.row
        if not self.is_a_call:
            return False
        if not isinstance(prompt.value, str):
            return True
        # Beside an instruction, as in Alpaca's rows, an input is only a part of the prompt.
        if "instruction" in prompt.holder:
            return False
        is_traced = bool(self.depth or kind or prompt.path) and prompt.name != "prompt"
        has_call = "model" in self.facts or self.found.counts or "path" in self.facts
        is_body = not scan.RESPONSES_KEYS.isdisjoint(prompt.holder)
        return bool(has_call or is_body or (self.found.replies and not is_traced))


def _short(value: Any) -> str:
    if len(text := str(value)) <= _LONGEST_SETTING:
        return text
    return f"{len(text):,} characters with the checksum {zlib.crc32(ascii(text).encode()):08x}"


def _is_event(row: Row) -> bool:
    kinds = ("event_msg", "turn_context", "compacted", "session_meta")
    return (
        "parentUuid" in row
        or row["type"] in kinds
        or message_formats.is_message(row.get("message"))
    )


def _named_prompt(named: Facts, row: Row) -> FieldRef | None:
    """Find the prompt that `fields` names, and add to `named` the facts in a named request."""
    request = values.unwrap(named["request"].value) if "request" in named else None
    inner = FieldScan(request) if isinstance(request, dict) else None
    prompt = inner.prompt() if inner else None
    if inner:
        named |= inner.facts(prompt.path if prompt else ()) | named
    for name in _PROMPTS:
        if name in named:
            value = named[name].value if name == "prompt" else values.unwrap(named[name].value)
            return FieldRef(value, name, name, inner.record if inner else row, ())
    if inner or request is None:
        return prompt
    return FieldRef(request, "prompt", "prompt", {}, ())
