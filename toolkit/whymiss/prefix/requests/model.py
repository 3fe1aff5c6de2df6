"""Defines a request log as plain data, whatever format it came in."""

import posixpath
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, cast

import msgspec
import numpy as np
from numpy.typing import NDArray

from whymiss.credentials import Secrets
from whymiss.findings import Note
from whymiss.prefix.requests.packing import ID_BYTES as ID_BYTES
from whymiss.prefix.requests.packing import pack as pack

if TYPE_CHECKING:
    from whymiss.prefix.requests.tokenizers import Tokenizer

MAX_UNSEEN_OUTPUT = 1 << 20
_ID = np.dtype("<u4")


class Adapter(NamedTuple):
    """Identifies a LoRA adapter."""

    name: str
    id: int
    path: str
    reloads: int = 0
    """How often its weights were replaced in place, which no key can see."""


class Media(NamedTuple):
    """Locates an image or other media item among a prompt's tokens."""

    identifier: str
    offset: int
    length: int


class Message(msgspec.Struct):
    """Holds one message of a chat, as the template gets it."""

    role: str
    parts: list[str]
    field: str
    """Where the log holds its content, such as `messages[2].content`."""
    extras: dict[str, Any] = {}
    """What else a template may read: tool calls, reasoning, a name."""


class Chat(msgspec.Struct):
    """Holds all that a chat template is given."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = {}
    """Arguments of the chat template."""
    add_special_tokens: bool = False
    as_sent: list[Message] | None = None
    """The messages before the server merged later system messages into the first, if it did."""


class Request(msgspec.Struct, gc=False):
    """Holds one request's tokens, the rest of its cache key, and what the log says about it."""

    id: str
    tokens: bytes
    """The prompt, then the output. In a large log, it may be a memoryview: see `TokenSharing`."""
    prompt_length: int
    output_length: int = 0
    adapter: Adapter | None = None
    salt: str | None = None
    media: tuple[Media, ...] = ()
    prompt_adapter_id: int | None = None
    weights_version: str | None = None
    reads_cache: bool = True
    observed: int | None = None
    """The cached tokens that the server reported."""
    session: str | None = None
    chat: Chat | None = None
    prompt_field: str = "prompt_token_ids"
    """What the log calls the prompt, when it is not a chat."""
    text: str | None = None
    """The prompt of a completions request, if it was sent as text."""
    reply: Message | None = None
    """What the model answered, if the log has it as text."""
    body: dict[str, Any] | None = None
    """The body as it was logged, if it is an API's. Its parts are shared, so never change it."""
    start: float | None = None
    """When it was sent, in seconds on the log's own clock."""
    end: float | None = None
    replica: str | None = None
    """The server that the log says it went to."""
    base_model: str | None = None
    """Set only in a log of several base models, each of which has its own cache."""
    observed_prompt: int | None = None
    """The prompt's tokens as the server counted them, the cached ones included."""
    observed_written: int | None = None
    """The tokens that a hosted API reported writing to its cache."""
    asks_for_caching: bool | None = None
    """Whether it has `cache_control`. None where the API caches without being asked."""
    cache_seconds: float | None = None
    """The `ttl` that it asked for."""
    last_id: Annotated[int, msgspec.Meta(ge=0, lt=2**32)] | None = None
    """Its last output token, if borrowed `tokens` have another there. `ids` puts it back."""
    unseen_output: Annotated[int, msgspec.Meta(ge=0, le=MAX_UNSEEN_OUTPUT)] = 0
    """The output tokens that a hash-only trace counts, but does not show."""
    settings: dict[str, str] | None = None
    """What it was sent with besides its prompt, such as `tool_choice`, each as short text."""
    cache_marker: str = "cache_control"
    """What its API calls the marker that `asks_for_caching` is about."""
    logged_length: int | None = None
    """How many tokens of the prompt the log shows, if not all. The rest are stand-ins."""
    model: str | None = None
    """The name that it asked for, as the log has it."""

    @property
    def fed_length(self) -> int:
        """Count the tokens that the model reads: all but the last output, which is only sampled."""
        return self.prompt_length + (self.output_length and self.output_length - 1)

    @property
    def weights(self) -> tuple[object, ...]:
        """Return a key that is equal for requests on the same weights, whatever their names."""
        return _weights(self.adapter, self.prompt_adapter_id, self.weights_version)

    def ids(self, start: int = 0, end: int | None = None) -> NDArray[np.uint32]:
        ids = np.frombuffer(self.tokens, _ID)
        if self.last_id is None or (end is not None and end < len(ids)):
            return ids[start:end]
        ids = ids[start:].copy()
        ids[-1:] = self.last_id
        return ids


@lru_cache(maxsize=4096)
def _weights(adapter: Adapter | None, *others: object) -> tuple[object, ...]:
    return adapter and (posixpath.normpath(adapter.path), adapter.reloads), *others


@dataclass
class Log:
    """Holds the requests of a log in the order that they are served."""

    requests: list[Request] = field(default_factory=list)
    resets: set[int] = field(default_factory=set)
    """The cache is cleared before the request with each of these indexes."""
    block_size: int | None = None
    """The file's own, if it has one."""
    release: str | None = None
    """The key in RELEASES that is nearest to the version that a server's own log names."""
    is_estimate: bool = False
    """Whether text was counted with a stand-in, because no tokenizer was given."""
    tokens_per_id: int = 1
    """Above 1 in a hash-only trace, where one id stands for a stretch of tokens."""
    hash_only: bool = False
    tokenizer: "Tokenizer | None" = None
    notes: list[Note] = field(default_factory=list)
    origins: list[tuple[str, int | None]] = field(default_factory=list)
    """The file and line of each request, in a log that has just been read."""

    def text(self, request: Request, start: int, end: int) -> str:
        """Decode some of a request's tokens, or list their ids if nothing can decode them."""
        per_id = self.tokens_per_id
        ids: list[int] = request.ids(start // per_id, -(-end // per_id)).tolist()
        if self.hash_only:
            return " ".join(f"#{number}" for number in dict.fromkeys(ids))
        return self.tokenizer.decode(ids) if self.tokenizer else " ".join(map(str, ids))

    def shown_text(self, request: Request, start: int, end: int) -> str:
        """Decode tokens with credentials hidden, even one that starts or ends outside them."""
        if self.hash_only or self.tokenizer is None:
            return self.text(request, start, end)
        whole = cast("bytes", memoryview(request.tokens).obj)
        return self.tokenizer.masking_decoder.text(request.ids(), start, end, self.secrets, whole)

    @cached_property
    def secrets(self) -> Secrets:
        """Find the credentials in all texts, since a prompt may repeat one without its name."""
        parts: dict[int, Any] = {}  # Turns share their messages.
        for request in self.requests:
            chat = request.chat or Chat([])
            own = [*chat.messages, request.reply, request.text, chat.tools, chat.options]
            parts.update(zip(map(id, own), own, strict=True))
        found = Secrets()
        for part in parts.values():
            found.add([part.parts, part.extras] if isinstance(part, Message) else part)
        return found


def common_length(one: bytes, other: bytes, offset: int = 0) -> int:
    """Count the ids that two packed sequences share, from `offset` bytes into the second."""
    count = min(len(one), len(other) - offset) // ID_BYTES
    if count <= 0:
        return 0
    differs = np.frombuffer(one, _ID, count) != np.frombuffer(other, _ID, count, offset)
    first = int(differs.argmax())
    return first if differs[first] else count
