"""Turns conversations into API calls, one before each turn of the assistant.

A conversation may fill one row, or have a line for each message as coding agents write it.

Time grows with the square of the turns if there are media, or if the template numbers or counts its
messages, since each turn must then be rendered in full.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sized
from dataclasses import dataclass

import msgspec

from whymiss.errors import WhymissError
from whymiss.prefix.read.calls import Answer, ApiCall, Labels, LogEntry
from whymiss.prefix.read.schemas import message_formats, times, usage
from whymiss.prefix.read.schemas.records import Record
from whymiss.prefix.read.schemas.replies import ResponseReader
from whymiss.prefix.read.values import InternStore, Remarks, Row, as_text

MAX_TURNS = 2_000
"""Each request repeats all turns before it, so the work grows with the square of this."""

SETTINGS = {
    *("max_tokens", "max_completion_tokens", "stream", "continue_final_message"),
    *("add_generation_prompt", "prompt_logprobs", "echo", "temperature", "top_p", "stop"),
}
"""Only the body of one call has any of these."""

_NO_QUESTION = ("assistant", "system", "developer")
_EXPANDED = "The log holds whole conversations, read as {}: one before each turn of the assistant."
_IN_TURN = (
    " Turns have no times, so conversations are served one after another. In a small pool, "
    "interleaved traffic hits less."
)

_PARENT_KEYS = ("parentUuid", "parentId", "parent_id")
_NOT_A_MODEL = "<synthetic>"
"""What Claude Code puts on a message that it wrote itself."""


class Transcript(LogEntry, gc=False):
    """Holds a row with messages and no response, which may be a whole conversation."""

    whole: ApiCall
    is_certain: bool
    """Whether the row's own names say so, as `history` does and `messages` does not."""


def check_length(messages: Sized) -> None:
    if len(messages) > MAX_TURNS:
        raise WhymissError(f"the conversation has more than the limit of {MAX_TURNS:,} turns.")


class TranscriptExpander:
    """Decides what a log's rows of bare messages are, by looking at them all.

    A request ends with a question, so rows are conversations only if most end with an answer, and
    not all with the same one, which would be a prefill. Even then each may be one request with its
    reply appended. That shows when their histories are in other rows too.
    """

    def __init__(self, transcripts: list[Transcript], store: InternStore, remarks: Remarks) -> None:
        self._store = store
        self._remarks = remarks
        rows = [each.whole.body["messages"] for each in transcripts if not each.is_certain]
        answered = [row for row in rows if _answer_indexes(row[-2:]) == [1]]
        is_prefill = len(answered) > 1 and len({id(row[-1]) for row in answered}) == 1
        self._are_answered = 2 * len(answered) > len(rows) and not is_prefill
        self._are_single = self._are_answered and _repeat_turns(answered)

    def expand(self, transcript: Transcript, number: int) -> Iterator[ApiCall]:
        """Yield a row's calls. `number` names a conversation that has no name of its own."""
        whole = transcript.whole
        messages = whole.body["messages"]
        turns = _answer_indexes(messages)
        is_sharegpt = "".join(whole.field[-1:]).startswith("conversations[")
        if not transcript.is_certain and not (self._are_answered and turns):
            yield whole
        elif not transcript.is_certain and self._are_single:
            yield self._single(whole) if turns[-1] == len(messages) - 1 else whole
        else:
            check_length(messages)
            if (is_sharegpt or not turns) and messages and _role(messages[-1]) not in _NO_QUESTION:
                turns.append(len(messages))
            yield from self._turns(whole, turns, number, is_sharegpt)

    def _single(self, whole: ApiCall) -> ApiCall:
        self._remarks.add(
            "In {} the last message is taken for the reply, because other rows repeat its history."
        )
        *asked, reply = whole.body["messages"]
        answer = answer_in(reply, self._store)
        answer.usage = whole.answer.usage or answer.usage
        return msgspec.structs.replace(whole, body=whole.body | {"messages": asked}, answer=answer)

    def _turns(
        self, whole: ApiCall, turns: list[int], number: int, is_sharegpt: bool
    ) -> Iterator[ApiCall]:
        messages, labels = whole.body["messages"], whole.labels
        is_unnamed = labels.session_id is None or is_sharegpt
        name = labels.name or str(number if is_unnamed else labels.session_id)
        session = name if is_unnamed else labels.session_id
        if whole.answer.usage and len(turns) > 1:
            self._remarks.add(
                "The usage of {} was not used, because it is not given turn by turn.",
                noun="conversation",
            )
        for turn, index in enumerate(turns, 1):
            reply = messages[index] if index < len(messages) else {}
            answer = answer_in(reply, self._store) if reply else Answer()
            if len(turns) == 1:
                answer.usage = whole.answer.usage or answer.usage
            start = _time_of(messages[index - 1]) or _time_of(reply)
            self._remarks.add(_EXPANDED if start is not None else _EXPANDED + _IN_TURN)
            yield msgspec.structs.replace(
                whole,
                body=whole.body | {"messages": messages[:index]},
                labels=msgspec.structs.replace(labels, id=f"{name}/{turn}", session_id=session),
                answer=answer,
                start=whole.start if start is None and turn == 1 else start,
                end=None if start is None else _time_of(reply),
                is_logged=False,
                time_is_ambiguous=False,
                recorder="",
                cache_marks=None,
            )


def answer_in(message: Row, store: InternStore) -> Answer:
    """Read what a turn of the assistant said, and the usage that it may carry."""
    reader = ResponseReader()
    reader.add(message, is_http=False)
    return reader.answer(store)


def has_usage(message: Row) -> bool:
    return any(usage.is_counted(str(key)) and value for key, value in message.items())


def _role(message: object) -> object:
    return message.get("role") if isinstance(message, dict) else None


def _answer_indexes(messages: list[Row]) -> list[int]:
    """Return the index of each turn of the assistant that answers something."""
    return [
        index
        for index in range(1, len(messages))
        if _role(messages[index]) == "assistant" != _role(messages[index - 1])
    ]


def _repeat_turns(rows: list[list[Row]]) -> bool:
    """Tell whether most rows continue another row, or share another's examples."""
    endings = {(id(row[-2]), id(row[-1])) for row in rows}
    histories = [
        (tuple(map(id, row[: turns[-2] + 1])), (id(row[-2]), id(row[-1])))
        for row in rows
        if len(turns := _answer_indexes(row)) > 1
    ]
    sequels = defaultdict(set)
    for history, ending in histories:
        sequels[history].add(ending)
    repeats = sum(
        (history[-2:] in endings and history[-2:] != ending) or len(sequels[history]) > 1
        for history, ending in histories
    )
    return 2 * repeats > len(histories)


def _time_of(message: object) -> float | None:
    if not isinstance(message, dict):
        return None
    return times.parse_time(
        message.get("timestamp") or message.get("created_at") or message.get("ts")
    )


@dataclass(eq=False)
class _TranscriptMessage:
    """Holds a message of a transcript, or the lines that one reply was logged in."""

    before: "_TranscriptMessage | None"
    messages: list[Row]
    time: float | None
    api_call: ApiCall | None = None


class TranscriptReader:
    """Rebuilds the conversations of one file. A line may name its parent, so they can branch."""

    def __init__(
        self, store: InternStore, remarks: Remarks, name: str, replies_seen: set[str]
    ) -> None:
        """Start on a file. All share `replies_seen`, as a resumed session copies its past."""
        self._replies_seen = replies_seen
        self._store = store
        self._remarks = remarks
        self._session = name
        self._latest: dict[object, _TranscriptMessage | None] = {}
        self._by_line: dict[str, _TranscriptMessage | None] = {}
        self._by_reply: dict[str, _TranscriptMessage] = {}
        self._last_call: ApiCall | None = None
        self._settings: dict[str, str] = {}

    def add_event(self, line: Record) -> None:
        """Take in a line that has no message."""
        record, labels = line.row, line.labels()
        kind = as_text(record.get("type"))
        if kind in ("session", "session_meta"):
            self._session = labels.name or f"{self._session}+"
        if re.search("context$|_change$", kind):  # It holds for the calls that follow.
            self._settings |= line.settings()
        thread = self._thread(record, labels)
        before = self._before(record, thread)
        if "compact" in kind:
            before = self._latest[thread] = self._compacted(record, before)
        self._by_line[_line_id(record)] = before
        if self._last_call and self._last_call.answer.usage is None:
            self._last_call.answer.usage = line.found.counts.usage()

    def add(self, line: Record, message: Row) -> ApiCall | None:
        """Take in a message, and return the call that it starts to answer, if it does."""
        record, labels, stamp = line.row, line.labels(), line.stamps(self._remarks).start
        time = times.parse_time(*stamp) if stamp else None
        thread = self._thread(record, labels)
        messages = list(map(self._store.intern, message_formats.translate_message(message)))
        roles = {each["role"] for each in messages}
        # The results of calls that were made together each name their own call as the parent.
        before = self._latest.get(thread) if roles == {"tool"} else self._before(record, thread)
        turn, api_call = _TranscriptMessage(before, messages, time), None
        if messages and messages[0]["role"] == "assistant" and message.get("model") != _NOT_A_MODEL:
            reply_id = (
                "" if message_formats.is_responses_item(message) else as_text(message.get("id"))
            )
            begun = self._by_reply.get(reply_id) if reply_id else None
            if not begun and before and before.api_call and not has_usage(message):
                begun = before if len(before.messages) == 1 else None
            if begun:
                self._continue(begun, messages, message, time)
                self._by_line[_line_id(record)] = before
                return None
            self._by_reply[reply_id] = turn
            if not reply_id or reply_id not in self._replies_seen:
                api_call = turn.api_call = self._call(turn, message, line, thread)
            self._replies_seen.add(reply_id)
        self._latest[thread] = self._by_line[_line_id(record)] = turn
        return api_call

    def _call(
        self, turn: _TranscriptMessage, message: Row, line: Record, thread: str
    ) -> ApiCall | None:
        history, labels = _history(turn.before), line.labels()
        answer = self._answer(turn.messages[0], message)
        answer.usage = answer.usage or line.found.counts.usage()
        if not (history or answer.usage):
            return None
        self._remarks.add(
            "The log is a transcript, read as {}: one before each reply. What it leaves out, as a "
            "rule the system prompt and the tools, is missing from the prompts."
        )
        model = as_text(message.get("model")) or labels.model or self._settings.get("model")
        self._last_call = ApiCall(
            "chat" if history else "unlogged",
            {"messages": history},
            msgspec.structs.replace(labels, session_id=thread, model=model),
            answer,
            start=turn.before.time if turn.before else None,
            end=turn.time,
            is_logged=False,
            settings=self._store.intern(self._settings | line.settings() | {"model": model or ""}),
        )
        return self._last_call

    def _continue(
        self, turn: _TranscriptMessage, added: list[Row], logged: Row, time: float | None
    ) -> None:
        """Add a further line to a reply, which no later request holds yet."""
        # A line with a type and no role is the whole reply, written again.
        is_whole = "role" not in logged and not message_formats.is_responses_item(logged)
        first, (more, *results) = {} if is_whole else turn.messages[0], added
        whole = first | {"role": "assistant"}
        for key in ("content", "tool_calls", "reasoning"):
            if key in more:
                whole[key] = first[key] + more[key] if key in first else more[key]
        turn.messages = [self._store.intern(whole), *results]
        if api_call := turn.api_call:
            answer = self._answer(turn.messages[0], logged)
            answer.usage = answer.usage or api_call.answer.usage
            api_call.answer, api_call.end = answer, time

    def _answer(self, turn: Row, logged: Row) -> Answer:
        return answer_in(
            turn | {k: v for k, v in logged.items() if usage.is_counted(str(k))}, self._store
        )

    def _thread(self, record: Row, labels: Labels) -> str:
        session = self._session if labels.session_id is None else str(labels.session_id)
        is_aside = record.get("isSidechain") is True
        return f"{session}/{as_text(record.get('agentId')) or 'aside'}" if is_aside else session

    def _before(self, record: Row, thread: str) -> _TranscriptMessage | None:
        for key in _PARENT_KEYS:
            if key in record and record[key] is None:
                return None
            if (parent := as_text(record.get(key))) and parent in self._by_line:
                return self._by_line[parent]
        return self._latest.get(thread)

    def _compacted(self, record: Row, last: _TranscriptMessage | None) -> _TranscriptMessage:
        """Return the history after a summary has replaced all of it, or all before some line."""
        first_kept = self._by_line.get(as_text(record.get("firstKeptEntryId")) or "?")
        kept = _history(last)[len(_history(first_kept.before)) :] if first_kept else []
        summary = [{"role": "user", "content": as_text(record.get("summary"))}]
        return _TranscriptMessage(None, summary + kept, last.time if last else None)


def _history(last: _TranscriptMessage | None) -> list[Row]:
    messages: list[Row] = []
    while last:
        # A call that was aborted leaves an empty reply, which is not sent again.
        messages += [each for each in reversed(last.messages) if not _is_empty(each)]
        if last.api_call:
            break
        last = last.before
    earlier: list[Row] = last.api_call.body["messages"] if last and last.api_call else []
    check_length(history := earlier + messages[::-1])
    return history


def _is_empty(message: Row) -> bool:
    return message["role"] != "tool" and not (message["content"] or "tool_calls" in message)


def _line_id(record: Row) -> str:
    return as_text(record.get("uuid")) or as_text(record.get("id"))
