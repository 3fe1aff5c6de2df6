"""Provides the steps that all edits to chats and text prompts share."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby, pairwise, starmap, takewhile

from msgspec.structs import replace as changed

from whymiss.prefix.causes.conversations import SYSTEM_ROLES, as_sent
from whymiss.prefix.causes.passages import BORDER, joined, runs_of
from whymiss.prefix.fixes import editing
from whymiss.prefix.read.preprocess.anthropic import with_one_system_message
from whymiss.prefix.requests import chat as chats
from whymiss.prefix.requests.model import Chat, Log, Message, Request
from whymiss.prefix.requests.sharing import with_shared_tokens
from whymiss.prefix.requests.tokenizers import SavedTokenizer

Prompt = Chat | str | None
"""A request's chat or its text. None stands for a request that stays as it is."""

_SAMPLE = 5
_ANCHOR_LENGTH = 60
"""The characters by which the start or the end of a piece of text is found again."""


def is_editable(log: Log) -> bool:
    """Tell whether the log's text gives its tokens, which a server with another template breaks."""
    if log.tokenizer is None or isinstance(log.tokenizer, SavedTokenizer):
        return False
    sample = [request for request in log.requests if request.chat or request.text][:_SAMPLE]
    for request in sample:
        again = _with_prompt(log, request, request.chat or request.text)
        if again.prompt_length != request.prompt_length:
            return False
    return bool(sample)


def with_prompts(log: Log, prompts: Iterable[Prompt]) -> Log:
    """Replace each request's prompt. Only those that differ are tokenized again."""
    requests = with_shared_tokens(
        request if _is_unchanged(request, prompt) else _with_prompt(log, request, prompt)
        for request, prompt in zip(log.requests, prompts, strict=True)
    )
    return replace(log, requests=requests)


def as_edited(chat: Chat) -> Chat:
    """Return a chat as the client has it, with each run of messages as one."""
    sent = as_sent(chat)
    return changed(sent, messages=list(map(joined, runs_of(sent.messages))))


def with_each(
    log: Log, edit_chat: Callable[[int, Chat], Chat], edit_text: Callable[[str], str]
) -> Log:
    """Edit each prompt as the client has it. `edit_chat` also gets the request's index."""

    def edited(index: int, request: Request) -> Prompt:
        if request.chat is None:
            return request.text and edit_text(request.text)
        chat = edit_chat(index, as_edited(request.chat))
        if runs := [run for run in runs_of(as_sent(request.chat).messages) if run[1:]]:
            chat = changed(chat, messages=_unjoined(chat.messages, runs))
        if request.chat.as_sent is None:
            return chat
        return changed(chat, messages=with_one_system_message(chat.messages), as_sent=chat.messages)

    return with_prompts(log, starmap(edited, enumerate(log.requests)))


def can_rewrite(message: Message) -> bool:
    """Tell whether a message's text is all in one place, rather than spread between images."""
    is_text = [not chats.is_media(part) for part in message.parts]
    return sum(is_run for is_run, _ in groupby(is_text)) < 2


def with_text(message: Message, text: str) -> Message:
    """Replace a message's text, if it can be rewritten."""
    if text == chats.text_of(message) or not can_rewrite(message):
        return message
    before = list(takewhile(chats.is_media, message.parts))
    after = list(filter(chats.is_media, message.parts[len(before) :]))
    own = message.parts[len(before) : len(message.parts) - len(after)]
    return changed(message, parts=[*before, *filter(None, split_like(text, own, "\n")), *after])


def split_like(text: str, pieces: list[str], joiner: str) -> list[str]:
    """Cut an edited text where its pieces met, as far as that still shows. Some may be empty."""
    cut = []
    for piece, following in pairwise(pieces):
        opening, ending = (
            joiner + following[:_ANCHOR_LENGTH],
            piece.strip()[-_ANCHOR_LENGTH:] + joiner,
        )
        if text.startswith(piece + joiner):
            end = len(piece)
        elif (end := text.find(opening)) < 0 and ending in text + joiner:
            end = (text + joiner).find(ending) + len(ending) - len(joiner)
        cut.append(text[: max(end, 0)])
        text = text[end + len(joiner) :] if end > 0 else text
    return [*cut, text]


def with_ending(messages: list[Message], at: int, ending: str) -> list[Message]:
    """Add text to the end of one message. A reply is left as the model wrote it."""
    if not ending:
        return messages
    if not messages or messages[at].role in ("assistant", *SYSTEM_ROLES):
        at = at + 1 if at >= 0 else len(messages)
        added = Message("user", [ending], f"messages[{len(messages)}].content")
        return [*messages[:at], added, *messages[at:]]
    parts = messages[at].parts
    if parts and not chats.is_media(parts[-1]):
        parts, ending = parts[:-1], f"{parts[-1]}\n\n{ending}"
    return [*messages[:at], changed(messages[at], parts=[*parts, ending]), *messages[at:][1:]]


def _unjoined(messages: list[Message], runs: list[list[Message]]) -> list[Message]:
    """Split joined messages into several again. A run that was not edited is as it was."""
    originals, parted = {chats.text_of(joined(run)): run for run in runs}, []
    for message in messages:
        text = chats.text_of(message)
        if BORDER not in text:
            parted.append(message)
            continue
        pieces = filter(None, map(str.strip, text.split(BORDER)))
        parted += originals.get(text) or [changed(message, parts=[piece]) for piece in pieces]
    return parted


def _is_unchanged(request: Request, prompt: Prompt) -> bool:
    if not (isinstance(prompt, Chat) and request.chat) or prompt is request.chat:
        return prompt in (None, request.text) or prompt is request.chat
    if prompt != request.chat:
        return False
    # Equal dicts may differ in the order of their keys, which a template shows.
    old, new = (
        repr([chat.tools, chat.options, [message.extras for message in chat.messages]])
        for chat in (request.chat, prompt)
    )
    return old == new


def _with_prompt(log: Log, request: Request, prompt: Prompt) -> Request:
    if isinstance(prompt, Chat):
        return editing.with_chat(request, prompt, log)
    return editing.with_text(request, prompt or "", log)
