"""Classifies the fields of a record by name and type, in one pass however deep it is."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from whymiss import credentials, files
from whymiss.prefix.read import values
from whymiss.prefix.read.calls import Labels
from whymiss.prefix.read.schemas import message_formats, times, usage
from whymiss.prefix.read.values import Row, convert, objects, plain_name

Path = tuple[str, ...]

HTTP_WRAPPERS = {"request", "request_json", "request_body", "body", "params"}
HTTP_REPLIES = {"response", "response_json"}
API_PROMPTS = {"prompt_token_ids", "messages", "prompt", "hash_ids", "conversations"}
RESPONSES_KEYS = {"instructions", "previous_response_id", "max_output_tokens"}
# Where several are there, the first of these is the prompt.
_PROMPTS = (
    *("prompt_token_ids", "messages", "input_messages", "prompt", "hash_ids", "conversations"),
    *("contents", "input", "inputs", "query"),
)
_REPLIES = {
    *HTTP_REPLIES,
    *("response_body", "output", "outputs", "output_messages", "output_text", "completion"),
    *("reply", "generated_text", "result", "response_raw", "raw_response", "response_chunks"),
}
_OPAQUE = {"documents", "output_token_ids", "tool_use_result", "cost_details", "cost", "content"}
_WHOLE_SETTINGS = {
    *("chat_template_kwargs", "response_format", "logit_bias", "tool_choice", "thinking"),
    *("structured_outputs", "guided_json"),
}
# These differ from call to call without being a choice, or are no one else's business.
_NO_SETTING = re.compile(r"(^|_)(uu)?ids?$|time|date|_at$|length|cost|spend|^(text|system)$")
_UNIT = times.UNIT_SUFFIX
# These names mean the same anywhere in a record. They are tried with the parent's name in front
# too, so `session.id` is a `session_id`.
_ANYWHERE = {
    "session_id": r"(\w+_)?(session|conversation)_id",
    "thread": r"thread_id",
    "replica": r"replica(_id|_name)?|upstream_(pod|addr|address|host)|served_by|data_parallel_rank",
    "id": r"span_id",
    "model": r"(request|llm|params|parameters|observation|ls)_model(_name)?|model_info_model_id",
    "served": r"response_model",
    "start": rf"(start_time|started_at|request_(created_at|time_?stamp)|arrival_time){_UNIT}",
    "end": rf"(end_time|(ended|finished|completed)_at|response_created_at){_UNIT}",
    "kind": r"span_kind|operation_name|run_type|call_type|observation_type",
    "tools": r"tools|tool_definitions|request_functions",
    "system": r"system_instructions?",
    "hint": r"pod(_name)?|host(_?name)?|worker(_id)?|node|backend|instance|server|api_base",
}
# These are too common to mean anything, except on the way from the record down to the prompt.
_NEARBY = {
    **{name: name for name in Labels.__struct_fields__},
    "session_id": r"session|conversation",
    "model": r"model(_name|_id)?",
    "start": rf"(start|sent_at|received_at){_UNIT}",
    "end": rf"end{_UNIT}",
    "time": rf"(time_?stamp|time|ts|t|created(_at)?|date_?time|started_date_time){_UNIT}",
    "duration": rf"(\w+_)?(duration|latency|elapsed|delay|response_time|api_time){_UNIT}",
    "path": r"path|url|endpoint|request_path|target_url",
    "status": r"status(_code)?|response_status",
    "kind": r"type",
    "parent": r"parent(_span|_observation|_run)?_id",
    "block_size": r"block_size",
    "hash_id_scope": r"hash_id_scope",
}
_LABELS = frozenset(Labels.__struct_fields__)
# A label of the wrong type is an error under these names. Under others, it is about something else.
_STRICT = {"id", "session_id", "model"}
_FITS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(("id", "session_id", "replica"), lambda value: _is_name(value)),
    **dict.fromkeys(("model", "base_model", "served"), lambda value: isinstance(value, str)),
    "mm": lambda value: bool(objects(value)),
}
_OBJECT_FACTS = {"lora_request", "mm", "tools", "system", "start", "end", "time"}


class FieldRef(NamedTuple):
    """Points at a value in a record, with its key and the object that holds it."""

    value: Any
    name: str
    key: str
    holder: Row
    path: Path

    @property
    def dotted(self) -> str:
        return ".".join(map(str, (*self.path, self.key)))


class FieldScan:
    """Sorts a record's fields into prompts, replies, counts and facts. The outer comes first."""

    def __init__(self, record: Row) -> None:
        self.record = record
        self.prompts: list[FieldRef] = []
        self.replies: list[FieldRef] = []
        self.lists: list[FieldRef] = []
        """Lists of objects, which may be steps or spans."""
        self.message: FieldRef | None = None
        self.others: list[FieldRef] = []
        """Values of no known meaning, which may be settings."""
        self.counts = usage.Counts()
        self.is_traced = False
        """Whether the counts are OpenTelemetry's, whose input should include the cached tokens."""
        self._facts: list[tuple[str, bool, FieldRef]] = []
        queue: list[tuple[Row, Path]] = [(record, ())]
        for holder, path in queue:
            self._scan(holder, path, queue)

    def prompt(self) -> FieldRef | None:
        """Return the value that is most likely to be what was sent."""
        if len(self.prompts) > 1:
            return min(self.prompts, key=_rank)
        return self.prompts[0] if self.prompts else None

    def facts(self, prompt_path: Path) -> dict[str, FieldRef]:
        """Return each fact about a prompt that is held at `prompt_path`."""
        found: dict[str, FieldRef] = {}
        for fact, anywhere, ref in self._facts:
            if fact in _LABELS and ref.path[-1:] == ("extra_body",):
                # OpenAI's client sends these as part of the body, over its own.
                if fact not in found or found[fact].path == prompt_path:
                    found[fact] = ref
            elif fact not in found and (anywhere or ref.path == prompt_path[: len(ref.path)]):
                found[fact] = ref
        return found

    def _scan(self, holder: Row, path: Path, queue: list[tuple[Row, Path]]) -> None:
        for key, name, role, anywhere in _classify_keys(tuple(holder), path[-1] if path else ""):
            value = holder[key]
            if value is None or (role in _FITS and name not in _STRICT and not _FITS[role](value)):
                continue
            ref = FieldRef(value, name, key, holder, path)
            if role == "reply":
                self.replies.append(ref)
            elif role == "prompt" and (prompt := _as_prompt(ref)):
                self.prompts.append(prompt)
            elif role == "usage":
                self.counts.add(name, value, is_strict=name == "cached_tokens" and is_http(ref))
                self.is_traced |= "gen_ai" in path
            elif role == "setting":
                self.others.append(ref)
            elif role not in ("", "prompt") and (
                role in _OBJECT_FACTS or not isinstance(value, dict | list)
            ):
                self._facts.append((role, anywhere, ref))
            elif len(path) < values.MAX_DEPTH:
                self._look_inside(ref, queue)

    def _look_inside(self, ref: FieldRef, queue: list[tuple[Row, Path]]) -> None:
        value = ref.value
        is_body = ref.key in HTTP_WRAPPERS and is_http(ref)
        if is_body and isinstance(value, str) and value.lstrip()[:1] == "{":
            value = convert(files.parse_json(value, "request"), Row)
        value = values.unwrap(value)
        if isinstance(value, dict):
            if self.message is None and ref.name in ("message", "payload") and _is_turn(value):
                self.message = ref._replace(value=value)
            else:
                queue.append((value, (*ref.path, ref.key)))
        elif _is_messages(value):
            self.prompts.append(ref._replace(value=value))
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            self.lists.append(ref._replace(value=value))
        elif values.stream_events(value):
            self.replies.append(ref)
        elif _may_be_a_setting(ref.name):
            self.others.append(ref)


def is_http(ref: FieldRef) -> bool:
    """Tell whether a value is where an API's body would have it."""
    return HTTP_WRAPPERS.issuperset(ref.path)


def is_sent(ref: FieldRef) -> bool:
    """Tell whether a value's name says that it was sent, as `history` and `traj` do not."""
    return ref.name in _PROMPTS or bool(ref.path and plain_name(ref.path[-1]) in _PROMPTS)


def is_traced(ref: FieldRef) -> bool:
    """Tell whether messages are a tracer's copy, which lacks such things as `cache_control`."""
    return "gen_ai" in ref.path or "llm" in ref.path


def setting_name(ref: FieldRef) -> str:
    """Name a value by its key, and the key above it unless that only wraps the request."""
    is_wrapped = not ref.path or ref.path[-1] in (*HTTP_WRAPPERS, "payload")
    return str(ref.key) if is_wrapped else f"{ref.path[-1]}.{ref.key}"


@lru_cache(maxsize=4096)
def _may_be_a_setting(name: str) -> bool:
    return not (_NO_SETTING.search(name) or credentials.is_secret(name))


def fact_named(name: str) -> str:
    """Return the fact that a key of this name gives, at the top of a row."""
    return next((role for _, _, role, _ in _classify_keys((name,), "")), "")


@lru_cache(maxsize=1024)
def _classify_keys(keys: tuple[Any, ...], parent: object) -> list[tuple[Any, str, str, bool]]:
    """Return each key with its plain name, its role, and whether it has that role anywhere.

    Rows of one log have the same keys, so the names are matched once.
    """
    layout = [
        (key, name, *_role(name, plain_name(parent)))
        for key in keys
        if (name := plain_name(key)) not in _OPAQUE
    ]
    # A label's own name outranks its synonyms, wherever the row lists it.
    return sorted(layout, key=lambda found: found[1] != found[2])


@lru_cache(maxsize=4096)
def _role(name: str, parent: str) -> tuple[str, bool]:
    if name in _REPLIES or name in _PROMPTS:
        return "reply" if name in _REPLIES else "prompt", True
    if name in _WHOLE_SETTINGS:
        return "setting", True
    if usage.is_counted(name):
        return "usage", True
    for fact, pattern in _ANYWHERE.items():
        if re.fullmatch(pattern, f"{parent}_{name}"[-80:]):
            return fact, True
    for anywhere, patterns in ((True, _ANYWHERE), (False, _NEARBY)):
        for fact, pattern in patterns.items():
            if re.fullmatch(pattern, name[-80:]):
                return fact, anywhere
    return "", False


def _as_prompt(ref: FieldRef) -> FieldRef | None:
    """Return a field as a prompt, if it has a prompt's type or an API would take it for one."""
    value, name = ref.value, ref.name
    if name in ("prompt_token_ids", "hash_ids", "conversations"):
        is_steps = name == "conversations" and isinstance(value, list) and _holds_lists(value)
        return None if is_steps else ref
    if name == "prompt" and is_http(ref) and not isinstance(value, dict):
        return ref
    inner = values.unwrap(value)
    if name == "contents" and (is_http(ref) or "model" in ref.holder) and not _is_messages(inner):
        inner = [inner if message_formats.is_message(inner) else {"parts": inner}]
    if isinstance(inner, list) and len(inner) == 1 and _is_messages(inner[0]):
        inner = inner[0]  # LangChain logs a batch of one.
    if _is_messages(inner) or (name == "messages" and is_http(ref) and inner != {}):
        return ref if inner is value else ref._replace(value=inner)
    if name == "input" and isinstance(inner, list) and "previous_response_id" in ref.holder:
        return ref
    is_wrapper = isinstance(inner, dict) and not inner.keys().isdisjoint(_PROMPTS)
    is_text = isinstance(value, str) and name in ("prompt", "input", "inputs") and not is_wrapper
    return ref if is_text else None


def _is_name(value: Any) -> bool:
    """Tell whether a value can name something. pandas writes 1 as 1.0 in a column with gaps."""
    is_whole = isinstance(value, float) and value.is_integer()
    return is_whole or (isinstance(value, str | int | dict) and not isinstance(value, bool))


def _holds_lists(items: list[Any]) -> bool:
    first = items[0] if items else None
    return isinstance(first, dict) and any(_is_messages(value) for value in first.values())


def _is_turn(value: Any) -> bool:
    return message_formats.is_message(value) or message_formats.is_responses_item(value)


def _is_messages(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and _is_turn(value[0]) and _is_turn(value[-1])


def _rank(ref: FieldRef) -> tuple[object, ...]:
    is_text = isinstance(ref.value, str) and not (ref.name == "prompt" and is_http(ref))
    in_body = bool(ref.path) and is_http(ref)
    # A body that has both messages and their ids is read by its messages, which name fields.
    name = "prompt" if in_body and ref.name == "prompt_token_ids" else ref.name
    order = _PROMPTS.index(name) if name in _PROMPTS else len(_PROMPTS)
    is_ids = ref.name == "prompt_token_ids"
    return is_text, not in_body, bool(ref.path), not is_sent(ref), order, not is_ids
