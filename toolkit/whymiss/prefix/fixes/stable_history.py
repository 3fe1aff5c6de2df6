"""Edits later turns to keep the tools, system prompt and history of earlier ones."""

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
from whymiss.prefix.causes.divergence import Kind
from whymiss.prefix.fixes import chat_edits
from whymiss.prefix.requests.model import Chat, Log, Message, Request


class _LaterTurn(NamedTuple):
    """Holds a request's chat, and the previous turn's both as logged and as edited."""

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
    """Declare every tool from the first turn.

    Conversations that start with the same tools get the same list, so that they still share it.
    """
    log, first = diagnosis.log, diagnosis.conversations.first

    def group_of(index: int) -> object:
        chat = log.requests[first[index]].chat
        return chat and (frozenset(_by_name(chat)) or system_text(chat))

    groups = list(map(group_of, range(len(log.requests))))
    faulty = {groups[at] for at, found in diagnosis.divergences.items() if found.kind == Kind.TOOLS}
    tools: defaultdict[object, dict[str, Any]] = defaultdict(dict)
    for request, group in zip(log.requests, groups, strict=True):
        if request.chat and group in faulty:
            tools[group] |= _by_name(request.chat)
    prompts = (
        changed(request.chat, tools=list((tools[group] | _by_name(request.chat)).values()))
        if request.chat and group in faulty
        else None
        for request, group in zip(log.requests, groups, strict=True)
    )
    return chat_edits.with_prompts(log, prompts)


def with_one_system_prompt(diagnosis: Diagnosis) -> Log:
    """Keep each conversation's first system prompt, and send a later one as its last words."""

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
    """Restore each past turn as the client first sent it, or as the model wrote it."""

    def edit(turn: _LaterTurn) -> Chat:
        is_due = turn.fault == Kind.REWRITTEN or turn.edited is not turn.logged
        # Turns that were put into the history would be lost.
        if not is_due or turn.history != len(turns_of(turn.logged)):
            return turn.chat
        answer, *rest = turn.new_turns
        reply = turn.previous.reply
        if reply and answer.role == "assistant":
            answer = _as_generated(answer, reply)
        return changed(
            turn.chat, messages=[*system_of(turn.chat), *turns_of(turn.edited), answer, *rest]
        )

    return _turn_by_turn(diagnosis, edit)


def _as_generated(answer: Message, reply: Message) -> Message:
    """Restore a reply. Its calls keep the client's ids, since later results refer to those."""
    extras = answer.extras | {k: v for k, v in reply.extras.items() if k not in answer.extras}
    sent, written = extras.get("tool_calls", ()), reply.extras.get("tool_calls", ())
    if sent and len(sent) == len(written):
        calls = zip(sent, written, strict=True)
        extras["tool_calls"] = [call | {"function": own["function"]} for call, own in calls]
    return changed(answer, parts=reply.parts, extras=extras)


def with_window_in_steps(diagnosis: Diagnosis) -> Log:
    """Let each sliding window grow to twice its length, and only then cut it back."""

    def edit(turn: _LaterTurn) -> Chat:
        goes_on = turn.edited is not turn.logged and turn.history <= len(turns_of(turn.logged))
        grown = [*turns_of(turn.edited), *turn.new_turns]
        past = len(turns_of(turn.chat)) - 1
        if (turn.fault != Kind.WINDOW and not goes_on) or len(grown) - 1 >= max(2 * past, past + 3):
            return turn.chat
        return changed(turn.chat, messages=[*system_of(turn.chat), *grown])

    return _turn_by_turn(diagnosis, edit)


def with_later_system_as_user(diagnosis: Diagnosis) -> Log:
    """Send each later system message in its place, as the user's."""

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
        fault = found.fix_kind if (found := diagnosis.divergences.get(index)) else None
        result = edit(_LaterTurn(chat, history, fault, requests[previous], logged, edited))
        chats[index] = chat if result is chat else _unmerged(result, chat)
    return chat_edits.with_prompts(diagnosis.log, chats)


def _unmerged(edited: Chat, chat: Chat) -> Chat:
    """Put each later system message back into what was sent, as far from the end as it stood."""
    if not chat.as_sent or system_of(edited) != system_of(chat):
        return changed(edited, as_sent=None)
    turns, sent = turns_of(edited), turns_of(as_sent(chat))
    for at, message in enumerate(reversed(sent)):
        if message.role == "system":
            turns.insert(max(len(turns) - at, 0), message)
    return changed(edited, as_sent=[*system_of(as_sent(chat)), *turns])


def _by_name(chat: Chat) -> dict[str, Any]:
    return {tool["function"]["name"]: tool for tool in chat.tools or ()}
