"""Keeping steady what a conversation already has: its tools, its system prompt and its history."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from msgspec.structs import replace as changed

from whymiss.prefix.causes.conversations import (
    SYSTEM_ROLES,
    as_sent,
    key_of,
    system_of,
    system_text,
    turns_of,
)
from whymiss.prefix.causes.diagnosis import Diagnosis
from whymiss.prefix.causes.model import Kind
from whymiss.prefix.fixes import chat_edits
from whymiss.prefix.requests.model import Chat, Log, Message, Request


class _LaterTurn(NamedTuple):
    """A request's chat, and the previous turn's, both as logged and as edited."""

    chat: Chat
    history: int
    fault: Kind | None
    previous: Request
    logged: Chat
    edited: Chat

    @property
    def new_turns(self) -> list[Message]:
        return turns_of(self.chat)[self.history :]

    @property
    def only_adds(self) -> bool:
        sent = turns_of(self.chat)[: self.history]
        return list(map(key_of, sent)) == list(map(key_of, turns_of(self.logged)))


def with_all_tools(diagnosis: Diagnosis) -> Log:
    """The log with every tool that a conversation uses declared from its first turn."""
    log, first = diagnosis.log, diagnosis.conversations.first
    faulty = {first[index] for index, found in diagnosis.breaks.items() if found.kind == Kind.TOOLS}
    tools: defaultdict[int, dict[str, Any]] = defaultdict(dict)
    for index, request in enumerate(log.requests):
        if request.chat and first[index] in faulty:
            tools[first[index]] |= _by_name(request.chat)

    def declared(chat: Chat, every: dict[str, Any]) -> Chat:
        return changed(chat, tools=list((every | _by_name(chat)).values()))

    prompts = (
        declared(request.chat, tools[first[index]])
        if request.chat and first[index] in faulty
        else None
        for index, request in enumerate(log.requests)
    )
    return chat_edits.with_prompts(log, prompts)


def with_one_system_prompt(diagnosis: Diagnosis) -> Log:
    """The log with a swapped system prompt sent as the last words, under the conversation's own."""

    def edit(turn: _LaterTurn) -> Chat:
        is_swapped = turn.fault == Kind.SYSTEM_SWAPPED
        goes_on_swapped = turn.edited is not turn.logged and system_text(turn.chat) == system_text(
            turn.logged
        )
        if not (is_swapped or goes_on_swapped):
            return turn.chat
        turns = [*turns_of(turn.edited), *turn.new_turns] if turn.only_adds else turns_of(turn.chat)
        is_back = system_text(turn.chat) == system_text(turn.edited)
        if (is_swapped or not turn.only_adds) and not is_back:
            turns = chat_edits.with_ending(turns, -1, system_text(turn.chat))
        tools = list((_by_name(turn.edited) | _by_name(turn.chat)).values())
        return changed(turn.chat, messages=[*system_of(turn.edited), *turns], tools=tools or None)

    return _turn_by_turn(diagnosis, edit)


def with_history_as_sent(diagnosis: Diagnosis) -> Log:
    """The log with each past turn as the client first sent it, or as the model wrote it."""

    def edit(turn: _LaterTurn) -> Chat:
        is_due = turn.fault == Kind.REWRITTEN or turn.edited is not turn.logged
        # Turns that were put into the history would be lost.
        if not is_due or turn.history != len(turns_of(turn.logged)):
            return turn.chat
        answer, *rest = turn.new_turns
        reply = turn.previous.reply
        if reply and answer.role == "assistant" and turn.fault == Kind.REWRITTEN:
            # The calls stay as the client has them, since later results refer to their ids.
            answer = changed(answer, parts=reply.parts, extras=reply.extras | answer.extras)
        return changed(
            turn.chat, messages=[*system_of(turn.chat), *turns_of(turn.edited), answer, *rest]
        )

    return _turn_by_turn(diagnosis, edit)


def with_window_in_steps(diagnosis: Diagnosis) -> Log:
    """The log with each window left to grow to twice its length, and only then cut back."""

    def edit(turn: _LaterTurn) -> Chat:
        goes_on = turn.edited is not turn.logged and turn.history <= len(turns_of(turn.logged))
        grown = [*turns_of(turn.edited), *turn.new_turns]
        past = len(turns_of(turn.chat)) - 1
        if (turn.fault != Kind.WINDOW and not goes_on) or len(grown) - 1 >= max(2 * past, past + 3):
            return turn.chat
        return changed(turn.chat, messages=[*system_of(turn.chat), *grown])

    return _turn_by_turn(diagnosis, edit)


def with_later_system_as_user(diagnosis: Diagnosis) -> Log:
    """The log with each later system message left in its place, as the user's."""

    def edit(chat: Chat) -> Chat:
        sent = as_sent(chat)
        turns = [
            changed(one, role="user") if one.role in SYSTEM_ROLES else one for one in turns_of(sent)
        ]
        return changed(sent, messages=[*system_of(sent), *turns])

    chats = (request.chat for request in diagnosis.log.requests)
    return chat_edits.with_prompts(
        diagnosis.log, (edit(chat) if chat and chat.as_sent else None for chat in chats)
    )


def _turn_by_turn(diagnosis: Diagnosis, edit: Callable[[_LaterTurn], Chat]) -> Log:
    """Edit each later turn of every conversation, in order, so that an edit carries forward."""
    requests = diagnosis.log.requests
    chats = [request.chat for request in requests]
    for index, (previous, history) in diagnosis.conversations.links.items():
        chat, logged, edited = chats[index], requests[previous].chat, chats[previous]
        assert chat and logged and edited
        fault = found.kind if (found := diagnosis.breaks.get(index)) else None
        result = edit(_LaterTurn(chat, history, fault, requests[previous], logged, edited))
        chats[index] = chat if result is chat else changed(result, as_sent=None)
    return chat_edits.with_prompts(diagnosis.log, chats)


def _by_name(chat: Chat) -> dict[str, Any]:
    return {tool["function"]["name"]: tool for tool in chat.tools or ()}
