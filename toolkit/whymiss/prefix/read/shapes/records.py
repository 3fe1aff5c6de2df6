"""A record, which is a row or one step or span of it, and what it says about its call."""

import re
import zlib
from typing import Any
from urllib.parse import unquote

from whymiss.prefix.read.exchange import Answer, Labels, Usage
from whymiss.prefix.read.shapes import dialects, fields, survey, times, usage, wrapping
from whymiss.prefix.read.shapes.replies import ResponseReader
from whymiss.prefix.read.shapes.survey import Spot, Survey
from whymiss.prefix.read.values import Remarks, Row, Store, plain_name, shaped, word

Facts = dict[str, Spot]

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


class SurveyedRow:
    def __init__(self, row: Row, named: fields.NamedFields, inherited: Facts, depth: int) -> None:
        self.row: Row = wrapping.opened(row)
        self.depth = depth
        """How many lists of steps it is inside."""
        self.found = Survey(self.row)
        self._named = named
        given = named.found_in(self.row) if named else {}
        prompt = _named_prompt(given, self.row) if named.names_the_prompt else self.found.prompt()
        self.facts = self.found.facts(prompt.path if prompt else ("request", "body"))
        if inherited or named:
            own = {fact: spot for fact, spot in self.facts.items() if fact not in named}
            self.facts = inherited | own | given
        self.is_body = bool(prompt and survey.is_http(prompt) and prompt.name in survey.API_PROMPTS)
        """Whether the prompt stands where an API has it, which leaves no doubt what it is."""
        self.is_event = "type" in self.row and _is_event(self.row)
        """Whether it is a line of a transcript, whose other lines it may quote."""
        self.prompt = prompt if prompt and self._was_sent(prompt) else None

    def value(self, fact: str) -> Any:
        return self.facts[fact].value if fact in self.facts else None

    def turn(self) -> Row | None:
        """The message, if this is a line of a transcript."""
        if self.prompt or self.depth or self._named.names_the_prompt:
            return None
        if self.found.message and not (self.is_event and self.found.message.path):
            message: Row = self.found.message.value
            return message
        # A line of type "system" is an agent's remark to its user.
        is_said = "role" in self.row or not (self.is_event or self.row.get("type") == "system")
        return self.row if is_said and dialects.is_message(self.row) else None

    def inheritance(self, number: int) -> Facts:
        """What is also true of the steps that it lists. `number` tells it from other records."""
        facts = {fact: self.facts[fact] for fact in _INHERITED if fact in self.facts}
        if "block_size" in facts and "session_id" not in facts:
            # These are the hashes of one conversation.
            facts["session_id"] = Spot(self.value("id") or number, "id", "id", self.row, ())
        return facts

    def labels(self) -> Labels:
        labels = shaped({n: spot.value for n, spot in self.facts.items() if n in LABELS}, Labels)
        # A logger's thread has a number, and a conversation's has a name.
        if labels.session_id is None and not (thread := word(self.value("thread"))).isdigit():
            labels.session_id = thread or None
        if labels.model is None and (named := _MODEL_IN_PATH.search(word(self.value("path")))):
            labels.model = unquote(named[1])
        return labels

    def endpoint(self) -> str:
        if "path" not in self.facts:
            return ""
        path = word(self.value("path")).partition("?")[0].rstrip("/")
        if "/" not in path:
            return ""  # It names a deployment, or nothing.
        if self.prompt is None or not survey.HTTP_WRAPPERS.isdisjoint(self.prompt.path):
            return path
        # Beside a bare prompt, a path may be where the text came from.
        return path if GENERATES.search(path) or _ONLY_READS.search(path) else ""

    def answer(self, store: Store) -> Answer:
        found, prompt = self.found, self.prompt
        if not (found.replies or found.counts or self._named or "status" in self.facts):
            return Answer(model=word(self.value("served")) or None)
        reader = ResponseReader(found.counts)
        if "response" in self._named:
            reader.add(self.value("response"), is_http=False)
        else:
            is_http = not self.depth and (prompt is None or survey.is_http(prompt))
            for spot in found.replies:
                reader.add(spot.value, is_http and spot.key in survey.HTTP_REPLIES)
        if "usage" in self._named or any(name in self._named for name in fields.COUNTS):
            known, reader.counts = reader.counts.usage() or Usage(), usage.Counts()
            given = {name: self.value(name) for name in fields.COUNTS if name in self.facts}
            earlier = {"prompt_tokens": known.prompt, "cached_tokens": known.cached}
            named = wrapping.opened(self.value("usage")) if "usage" in self.facts else earlier
            reader.counts.add("usage", shaped(named, Row) | given, is_strict=True)
        answer = reader.answer(store, found.is_traced)
        answer.model = answer.model or word(self.value("served")) or None
        if status := str(self.value("status") or reader.status or "").lower():
            # A data set may have such a word for a task that went wrong.
            is_error = _FAILED.search(status) and not reader.has_reply
            answer.failed |= _REFUSED.match(status) is not None
            answer.failed |= bool(is_error and ("kind" in self.facts or found.replies))
        return answer

    def stamps(self, remarks: Remarks) -> times.Stamps:
        facts = self.facts
        spots = facts.get("start") or facts.get("time"), facts.get("end")
        start, end = (spot and (spot.value, spot.name) for spot in spots)
        is_needed = "duration" in facts and bool(start) != bool(end)
        seconds = self._duration(facts["duration"], remarks) if is_needed else None
        return times.Stamps(start, end, seconds, is_vague=bool(start) and "start" not in facts)

    def settings(self) -> dict[str, str]:
        """Return what else the record says of the call, each value as short text."""
        spots = [*self.found.others, *filter(None, [self.facts.get("model")])]
        return {survey.setting_name(spot): _short(spot.value) for spot in spots}

    @property
    def is_a_call(self) -> bool:
        """Whether its kind allows it to be a call to a model, rather than a tool or a chain."""
        kind = plain_name(word(self.value("kind")))
        is_embedding = "embed" in kind or "embed" in word(self.value("model"))
        return not (kind in _NOT_CALLS or is_embedding or self.is_event)

    def _duration(self, spot: Spot, remarks: Remarks) -> float | None:
        seconds = times.duration(spot.value, spot.name)
        if seconds is None and ("duration" in self._named or spot.name == "api_time"):
            seconds = times.duration(spot.value, "s")
        if seconds is None:
            remarks.add(
                "The duration of {} was not used: it needs a number and a unit. Name it in fields= "
                "as duration, for seconds, or as duration_ms."
            )
        return seconds

    def _was_sent(self, prompt: Spot) -> bool:
        """Whether a model was given this, rather than a tool or a chain around the model."""
        if self._named.names_the_prompt:
            return True
        kind = word(self.value("kind"))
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
        is_body = not survey.RESPONSES_KEYS.isdisjoint(prompt.holder)
        return bool(has_call or is_body or (self.found.replies and not is_traced))


def _short(value: Any) -> str:
    if len(text := str(value)) <= _LONGEST_SETTING:
        return text
    return f"{len(text):,} characters with the checksum {zlib.crc32(ascii(text).encode()):08x}"


def _is_event(row: Row) -> bool:
    kinds = ("event_msg", "turn_context", "compacted", "session_meta")
    return "parentUuid" in row or row["type"] in kinds or dialects.is_message(row.get("message"))


def _named_prompt(named: Facts, row: Row) -> Spot | None:
    """The prompt that `fields` names. The facts in a request that it names are added to `named`."""
    request = wrapping.opened(named["request"].value) if "request" in named else None
    inner = Survey(request) if isinstance(request, dict) else None
    prompt = inner.prompt() if inner else None
    if inner:
        named |= inner.facts(prompt.path if prompt else ()) | named
    for name in fields.PROMPTS:
        if name in named:
            value = named[name].value if name == "prompt" else wrapping.opened(named[name].value)
            return Spot(value, name, name, inner.record if inner else row, ())
    if inner or request is None:
        return prompt
    return Spot(request, "prompt", "prompt", {}, ())
