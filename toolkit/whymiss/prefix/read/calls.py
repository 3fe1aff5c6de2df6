"""Defines API calls as they were made and answered, before any server's rules are applied."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from whymiss.prefix.cache.server import MAX_BLOCK_SIZE
from whymiss.prefix.read.values import Count, Row

BlockSize = Annotated[int, msgspec.Meta(ge=1, le=MAX_BLOCK_SIZE)]
Api = Literal["tokens", "hashes", "unlogged", "completions", "chat", "anthropic", "responses"]
"""The form of a body. A "chat" is OpenAI's or Anthropic's, whichever its content shows."""


class LoraLabels(msgspec.Struct, kw_only=True, gc=False):
    """Names the LoRA adapter of a request."""

    lora_name: str | None = None
    lora_int_id: int | None = None
    lora_path: str | None = None


class MediaItem(msgspec.Struct):
    """Locates a media item in a row of token ids."""

    identifier: str
    offset: Annotated[int, msgspec.Meta(ge=0)]
    length: Annotated[int, msgspec.Meta(ge=1)]


class Labels(LoraLabels, kw_only=True, gc=False):
    """Holds what any row may say about its request, besides the prompt."""

    id: str | int | None = None
    custom_id: str | int | None = None
    request_id: str | int | None = None
    label: Any = None
    session_id: str | int | None = None
    replica: str | int | float | None = None
    model: str | None = None
    base_model: str | None = None
    lora_request: LoraLabels | None = None
    lora_reloads: Count | None = None
    adapter: Any = None
    prompt_adapter_id: int | None = None
    weights_version: str | int | None = None
    cache_salt: str | None = None
    mm: list[MediaItem] | None = None
    prompt_is_cut: bool | None = None

    @property
    def name(self) -> str | None:
        for label in (self.id, self.custom_id, self.request_id, self.label):
            if label is not None and isinstance(label, str | int):
                return str(label)
        return None


class Usage(msgspec.Struct, frozen=True, gc=False):
    """Holds the server's own count of a prompt's tokens, and the log's names for each."""

    prompt: int | None = None
    """All of them, the cached ones included."""
    cached: int | None = None
    written: int | None = None
    prompt_name: str = ""
    cached_name: str = ""
    written_name: str = ""
    is_sum: bool = False
    """Whether the cached and written tokens were added to the log's count, as its names suggest."""


class Reply(msgspec.Struct, gc=False):
    """Holds one choice of a response, as text, tool calls or token ids."""

    prompt_ids: bytes = b""
    output_ids: bytes = b""
    text: str = ""
    reasoning: str = ""
    calls: dict[int, Row] | None = None
    cut_short: bool = False
    """Otherwise the model also sampled a stop token, which the text does not show."""

    @property
    def has_words(self) -> bool:
        return bool(self.text or self.reasoning or self.calls)

    def message(self) -> Row:
        """Write the reply as a client would send it back."""
        calls = list(self.calls.values()) if self.calls else None
        extras = {"reasoning": self.reasoning, "tool_calls": calls}
        given = {key: value for key, value in extras.items() if value}
        return {"role": "assistant", "content": self.text, **given}


class Answer(msgspec.Struct, gc=False):
    """Holds what a response tells about its request."""

    replies: dict[int, Reply] = {}
    """By the index of the choice."""
    usage: Usage | None = None
    id: str | None = None
    model: str | None = None
    failed: bool = False

    def reply(self, index: int = 0) -> Reply:
        return self.replies.get(index) or Reply()


class LogEntry(msgspec.Struct, kw_only=True, gc=False):
    """Records something that happened at the server, and where the log says so."""

    start: float | None = None
    place: object = None
    line: int | None = None


class ApiCall(LogEntry, gc=False):
    """Records one call to a model: its request body and its response."""

    api: Api
    body: Row
    """Token ids in it are packed, and its messages, tools and texts belong to a `Store`."""
    labels: Labels
    answer: Answer
    end: float | None = None
    is_logged: bool = True
    """Whether the body is as the client sent it, rather than put together from a record of it."""
    field: str | Sequence[str] = "messages"
    """What the log calls the list of messages, or where it holds each one."""
    time_is_ambiguous: bool = False
    """Whether the row has a duration, and does not say if its time is the start or the end."""
    recorder: str = ""
    """What wrote the record, as far as a span's name and shape tell."""
    settings: dict[str, str] | None = None
    cache_marks: list[Row] | None = None
    """What the body says of caching, such as each `cache_control`. None if the log drops that."""


class Reset(LogEntry, gc=False):
    """Records that the prefix cache was cleared."""


class AdapterLoad(LogEntry, gc=False):
    """Records that a LoRA adapter was loaded."""

    lora_name: str
    lora_path: str
    load_inplace: bool = False


class FileSettings(msgspec.Struct):
    """Holds the settings that a log file states for itself."""

    tokenizer: str | None = None
    block_size: BlockSize | None = None
    release: str | None = None
    order: Literal["time", "file"] | None = None
