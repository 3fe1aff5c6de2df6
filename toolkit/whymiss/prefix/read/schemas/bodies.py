"""Extracts a call's request body from a row: as an API that vLLM serves takes it, or as hashes."""

from typing import Annotated, Any, NamedTuple

import msgspec

from whymiss.errors import WhymissError
from whymiss.prefix.read import values
from whymiss.prefix.read.calls import Api, BlockSize
from whymiss.prefix.read.schemas import message_formats, scan
from whymiss.prefix.read.schemas.scan import FieldRef
from whymiss.prefix.read.values import InternStore, Row, convert, objects, parse_number
from whymiss.prefix.requests.model import MAX_UNSEEN_OUTPUT, pack

_OUTCOMES = ("response", "response_json", "usage", "output_token_ids", "prompt_token_ids")
_TURN_KEYS = {"usage", "usage_metadata", "tokens", "metrics", "model", "timestamp", "ts"}
"""What a conversation may record with each reply, which a translation has to keep."""
_MOST_TOOLS = 512

_MOONCAKE_BLOCK = 512
_BAILIAN_BLOCK = 16
_LAST_ID = (1 << 32) - 1


class FoundBody(NamedTuple):
    """Holds a request body, its API, and whether it is as the client sent it."""

    api: Api
    body: Row
    is_logged: bool = True
    field: str | list[str] = "messages"


class BodyExtractor:
    """Builds the request body around each prompt, translating messages where needed."""

    def __init__(self, store: InternStore) -> None:
        self._store = store
        self._translation = values.once_each(self._translate)
        self._marks = values.once_each(_cache_marks)

    def extract(self, prompt: FieldRef, facts: dict[str, FieldRef], path: str = "") -> FoundBody:
        """Build the body around a prompt. `facts` may hold the tools or the system prompt."""
        name, value, holder = prompt.name, prompt.value, prompt.holder
        if isinstance(extra := holder.get("extra_body"), dict):
            # Client-side logs keep vLLM's own arguments where OpenAI's client takes them.
            holder = holder | extra
        if name == "input" and _is_for_responses(prompt, path):
            items = self._each_kept(value) if isinstance(value, list) else self._store.intern(value)
            return FoundBody("responses", self._rest(holder, "input") | {"input": items})
        is_chat = isinstance(value, list) and bool(objects(value[:1]))
        if name not in ("messages", "conversations") and not is_chat:
            body = self._rest(holder, prompt.key) | {"prompt": self._prompts(value)}
            is_logged = name == "prompt"
            return FoundBody("completions", body, is_logged, name if is_logged else "prompt")
        if not isinstance(value, list | tuple):
            raise WhymissError(f"Expected `array`, got `{type(value).__name__}` - at `{name}`")
        return self._with_messages(prompt, holder, facts, path)

    def cache_marks(self, prompt: FieldRef, found: FoundBody) -> list[Row] | None:
        """Return what a body says of caching, or None if it is a copy that may have lost that."""
        if not (found.is_logged or (prompt.name == "messages" and "system" in prompt.holder)):
            return None
        if not found.is_logged:
            return _cache_marks(prompt.holder)
        marks = _cache_marks({key: one for key, one in found.body.items() if "cache" in key})
        for key in ("system", "tools", "messages", "input"):
            for part in objects(found.body.get(key)):
                marks += self._marks(part)
        return marks

    def _with_messages(
        self, prompt: FieldRef, holder: Row, facts: dict[str, FieldRef], path: str
    ) -> FoundBody:
        body = self._rest(holder, prompt.key) | {"messages": self._each_kept(prompt.value)}
        is_logged = prompt.name == "messages" and not scan.is_traced(prompt)
        if scan.is_traced(prompt):
            body.pop("system", None)  # There it names the provider.
        tools = body.get("tools") or (facts["tools"].value if "tools" in facts else None)
        if declared := [
            one["content"] for one in body["messages"][-_MOST_TOOLS:] if _is_a_tool(one)
        ]:
            # Langfuse puts LangChain's tools after the messages.
            tools, body["messages"] = tools or declared, body["messages"][: -len(declared)]
            is_logged = False
        if tools and not (is_logged and tools is body.get("tools") and isinstance(tools, list)):
            body["tools"] = self._store.intern(message_formats.translate_tools(tools)) or None
        field: str | list[str] = "messages" if scan.is_sent(prompt) else str(prompt.key)
        translations = list(map(self._translation, body["messages"]))
        if translations.count(None) < len(translations):
            at = "conversations[{}].value" if prompt.name == "conversations" else None
            named = [
                (at.format(index) if at else f"{field}[{index}].content", each)
                for index, translation in enumerate(translations)
                for each in ([body["messages"][index]] if translation is None else translation)
            ]
            field, body["messages"] = [at for at, _ in named], [each for _, each in named]
            is_logged = False
        has_one = any(one.get("role") == "system" for one in objects(body["messages"][:1]))
        system = body.get("system") or ("system" in facts and not has_one and facts["system"].value)
        if system and not (is_logged and system is body.get("system")):
            body["system"] = self._store.intern(message_formats.text_in(values.unwrap(system)))
            is_logged = False
        api: Api = "anthropic" if path.endswith("/messages") and is_logged else "chat"
        return FoundBody(api, body, is_logged, field)

    def _rest(self, holder: Row, prompt_key: str) -> Row:
        """Copy a body without its prompt, or what was logged beside it of the response."""
        return {
            key: self._store.intern(value) if isinstance(value, str | list | dict) else value
            for key, value in holder.items()
            if key != prompt_key and key not in _OUTCOMES
        }

    def _each_kept(self, items: Any) -> list[Any]:
        return list(map(self._store.intern, items))

    def _translate(self, message: Any) -> list[Any] | None:
        """Return a message in OpenAI's form, or None if it needs no translating."""
        if message_formats.is_native(message):
            return None
        translation = self._each_kept(message_formats.translate_message(message))
        if translation and (kept := {key: message[key] for key in _TURN_KEYS & message.keys()}):
            translation[0] = translation[0] | kept
        return translation

    def _prompts(self, prompt: Any) -> Any:
        """Return a completion's prompt as text, packed ids, or a list of either."""
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = [
            self._store.intern(each) if isinstance(each, str) else pack(each, "prompt")
            for each in (prompt if several else [prompt])
        ]
        return prompts if several else prompts[0]


def _is_a_tool(message: Any) -> bool:
    content = message.get("content") if isinstance(message, dict) else None
    is_declared = isinstance(content, dict) and not content.keys().isdisjoint(("function", "name"))
    return is_declared and message.keys() == {"role", "content"} and message["role"] == "tool"


def _cache_marks(value: Any) -> list[Row]:
    """Return each mark with the key that it stood under, as `name`."""
    marks = []
    for holder in objects(value if isinstance(value, list) else [value]):
        for key, item in holder.items():
            if item and message_formats.CACHE_MARK.fullmatch(str(key)):
                marks.append((item if isinstance(item, dict) else {"ttl": item}) | {"name": key})
            elif key in ("messages", "system", "content", "function", "toolConfig", "tools"):
                marks += _cache_marks(item)
    return marks


def _is_for_responses(prompt: FieldRef, path: str) -> bool:
    """Tell whether an `input` is the Responses API's, and not a tracer's name for any prompt."""
    holder, value = prompt.holder, prompt.value
    if path.endswith("/responses") or not scan.RESPONSES_KEYS.isdisjoint(holder):
        return True
    if isinstance(value, list) and any(map(message_formats.is_responses_item, value)):
        return True
    is_plain = isinstance(value, str) or all(map(message_formats.is_native, value))
    is_body = scan.is_http(prompt) and "model" in holder and "output" not in holder
    return is_plain and is_body


class _Hashes(msgspec.Struct):
    hash_ids: list[int | str]
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    chat_id: str | int | None = None
    block_size: BlockSize | None = None


class HashTrace:
    """Reads traces with a hash for each block and no text: Mooncake, Bailian, kv-cache-tester."""

    def __init__(self, asked_block_size: int | None) -> None:
        self._asked_block_size = asked_block_size
        self._size: int | None = None
        self._stand_ins: dict[object, int] = {}

    def body_of(self, row: Row, scope: object) -> Row:
        """Pack a row's hashes as ids. Those of different scopes never match."""
        fields = convert({"input_length": row["in"]} | row if "in" in row else row, _Hashes)
        size = self._size or self._block_size_of(fields)
        if not _fits(fields, size):
            raise WhymissError(
                f"has {len(fields.hash_ids)} hash_ids for {fields.input_length} tokens, which does "
                f"not fit blocks of {size}. Give each row a block_size if the trace has another."
            )
        self._size, stand_ins = size, self._stand_ins
        ids = [
            number
            if scope is None and isinstance(number, int) and 0 <= number < 1 << 31
            else stand_ins.setdefault((scope, number), _LAST_ID - len(stand_ins))
            for number in fields.hash_ids
        ]
        lengths = {"input_length": fields.input_length, "output_length": _output_length(row)}
        return {"hash_ids": pack(ids), "block_size": size, **lengths}

    def _block_size_of(self, first: _Hashes) -> int:
        """Return a trace's tokens per hash, inferred from its first row if it does not say."""
        if first.block_size:
            return first.block_size
        usual = _MOONCAKE_BLOCK if first.chat_id is None else _BAILIAN_BLOCK
        candidates = (usual, self._asked_block_size or usual, _BAILIAN_BLOCK)
        return next((size for size in candidates if _fits(first, size)), usual)


def _output_length(row: Row) -> int:
    """Return the tokens of a row's reply. Only a server needs them, so a bad count is 0."""
    count = row.get("output_length", row.get("out"))
    return int(min(max(parse_number(count) or 0, 0), MAX_UNSEEN_OUTPUT))


def _fits(row: _Hashes, size: int) -> bool:
    return len(row.hash_ids) in (row.input_length // size, -(-row.input_length // size))
