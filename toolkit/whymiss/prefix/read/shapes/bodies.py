"""The body that a prompt was sent in, in the form of an API that vLLM serves."""

from typing import Any, NamedTuple

from whymiss.errors import WhymissError
from whymiss.prefix.read.exchange import Api
from whymiss.prefix.read.shapes import dialects, survey, wrapping
from whymiss.prefix.read.shapes.survey import Spot
from whymiss.prefix.read.values import Row, Store, objects
from whymiss.prefix.requests.model import pack

_OUTCOMES = ("response", "response_json", "usage", "output_token_ids", "prompt_token_ids")
_OF_A_TURN = {"usage", "usage_metadata", "tokens", "metrics", "model", "timestamp", "ts"}
"""What a conversation may record with each reply, which a translation has to keep."""
_MOST_TOOLS = 512


class FoundBody(NamedTuple):
    api: Api
    body: Row
    is_logged: bool = True
    field: str | list[str] = "messages"


class Bodies:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._translations: dict[int, tuple[Any, list[Any] | None]] = {}
        self._marks: dict[int, list[Row]] = {}

    def of(self, prompt: Spot, facts: dict[str, Spot], path: str = "") -> FoundBody:
        """The body around a prompt. `facts` may hold the tools or the system prompt."""
        name, value, holder = prompt.name, prompt.value, prompt.holder
        if isinstance(extra := holder.get("extra_body"), dict):
            # Client-side logs keep vLLM's own arguments where OpenAI's client takes them.
            holder = holder | extra
        if name == "input" and _is_for_responses(prompt, path):
            items = self._each_kept(value) if isinstance(value, list) else self._store.kept(value)
            return FoundBody("responses", self._rest(holder, "input") | {"input": items})
        is_chat = isinstance(value, list) and bool(objects(value[:1]))
        if name not in ("messages", "conversations") and not is_chat:
            body = self._rest(holder, prompt.key) | {"prompt": self._prompts(value)}
            is_logged = name == "prompt"
            return FoundBody("completions", body, is_logged, name if is_logged else "prompt")
        if not isinstance(value, list | tuple):
            raise WhymissError(f"Expected `array`, got `{type(value).__name__}` - at `{name}`")
        return self._with_messages(prompt, holder, facts, path)

    def cache_marks(self, prompt: Spot, found: FoundBody) -> list[Row] | None:
        """Return what a body says of caching, or None if it is a copy that may have lost that."""
        if not (found.is_logged or (prompt.name == "messages" and "system" in prompt.holder)):
            return None
        if not found.is_logged:
            return _cache_marks(prompt.holder)
        marks = _cache_marks({key: one for key, one in found.body.items() if "cache" in key})
        for key in ("system", "tools", "messages", "input"):
            for part in objects(found.body.get(key)):  # The store keeps each, and so its `id`.
                if id(part) not in self._marks:
                    self._marks[id(part)] = _cache_marks(part)
                marks += self._marks[id(part)]
        return marks

    def _with_messages(
        self, prompt: Spot, holder: Row, facts: dict[str, Spot], path: str
    ) -> FoundBody:
        body = self._rest(holder, prompt.key) | {"messages": self._each_kept(prompt.value)}
        is_logged = prompt.name == "messages" and not survey.is_traced(prompt)
        if survey.is_traced(prompt):
            body.pop("system", None)  # There it names the provider.
        tools = body.get("tools") or (facts["tools"].value if "tools" in facts else None)
        if declared := [
            one["content"] for one in body["messages"][-_MOST_TOOLS:] if _is_a_tool(one)
        ]:
            # Langfuse puts LangChain's tools after the messages.
            tools, body["messages"] = tools or declared, body["messages"][: -len(declared)]
            is_logged = False
        if tools and not (is_logged and tools is body.get("tools") and isinstance(tools, list)):
            body["tools"] = self._store.kept(dialects.tools_of(tools)) or None
        field: str | list[str] = "messages" if survey.is_sent(prompt) else str(prompt.key)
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
            body["system"] = self._store.kept(dialects.text_in(wrapping.opened(system)))
            is_logged = False
        api: Api = "anthropic" if path.endswith("/messages") and is_logged else "chat"
        return FoundBody(api, body, is_logged, field)

    def _rest(self, holder: Row, prompt_key: str) -> Row:
        """A body without its prompt, and without what was logged beside it of the response."""
        return {
            key: self._store.kept(value) if isinstance(value, str | list | dict) else value
            for key, value in holder.items()
            if key != prompt_key and key not in _OUTCOMES
        }

    def _each_kept(self, items: Any) -> list[Any]:
        return list(map(self._store.kept, items))

    def _translation(self, message: Any) -> list[Any] | None:
        """A message in OpenAI's form, or None if it needs no translating."""
        if (known := self._translations.get(id(message))) is None:
            is_native = dialects.is_native(message)
            translation = None if is_native else self._each_kept(dialects.messages_of(message))
            if translation and not _OF_A_TURN.isdisjoint(message):
                kept = {key: message[key] for key in _OF_A_TURN & message.keys()}
                translation[0] = translation[0] | kept
            # The message is held, so that its `id` is not given to another object.
            known = self._translations[id(message)] = message, translation
        return known[1]

    def _prompts(self, prompt: Any) -> Any:
        """Text, packed ids, or a list of either."""
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        prompts = [
            self._store.kept(each) if isinstance(each, str) else pack(each, "prompt")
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
            if item and dialects.CACHE_MARK.fullmatch(str(key)):
                marks.append((item if isinstance(item, dict) else {"ttl": item}) | {"name": key})
            elif key in ("messages", "system", "content", "function", "toolConfig", "tools"):
                marks += _cache_marks(item)
    return marks


def _is_for_responses(prompt: Spot, path: str) -> bool:
    """Whether an `input` is the Responses API's, rather than a tracer's name for any prompt."""
    holder, value = prompt.holder, prompt.value
    if path.endswith("/responses") or not survey.RESPONSES_KEYS.isdisjoint(holder):
        return True
    if isinstance(value, list) and any(map(dialects.is_item, value)):
        return True
    is_plain = isinstance(value, str) or all(map(dialects.is_native, value))
    is_body = survey.is_http(prompt) and "model" in holder and "output" not in holder
    return is_plain and is_body
