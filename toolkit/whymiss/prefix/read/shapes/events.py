"""Coding agents' transcripts, which have a line for each message or other event."""

import re
from dataclasses import dataclass

import msgspec

from whymiss.prefix.read.exchange import Answer, Exchange, Labels
from whymiss.prefix.read.shapes import dialects, times, transcripts, usage
from whymiss.prefix.read.shapes.records import SurveyedRow
from whymiss.prefix.read.values import Remarks, Row, Store, word

_PARENT_KEYS = ("parentUuid", "parentId", "parent_id")
_NOT_A_MODEL = "<synthetic>"
"""What Claude Code puts on a message that it wrote itself."""


@dataclass(eq=False)
class _Said:
    """A message, or the lines that one reply was logged in."""

    before: "_Said | None"
    messages: list[Row]
    time: float | None
    exchange: Exchange | None = None


class EventLog:
    """The conversations of one file. A line may name its parent, so they can branch."""

    def __init__(self, store: Store, remarks: Remarks, name: str, replies_seen: set[str]) -> None:
        """`replies_seen` is shared between files, because a resumed session copies its past."""
        self._replies_seen = replies_seen
        self._store = store
        self._remarks = remarks
        self._session = name
        self._latest: dict[object, _Said | None] = {}
        self._by_line: dict[str, _Said | None] = {}
        self._by_reply: dict[str, _Said] = {}
        self._last_call: Exchange | None = None
        self._settings: dict[str, str] = {}

    def note(self, line: SurveyedRow) -> None:
        """Take in a line that has no message."""
        record, labels = line.row, line.labels()
        kind = word(record.get("type"))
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

    def add(self, line: SurveyedRow, message: Row) -> Exchange | None:
        """Take in a message, and return the call that it starts to answer, if it does."""
        record, labels, stamp = line.row, line.labels(), line.stamps(self._remarks).start
        time = times.moment(*stamp) if stamp else None
        thread = self._thread(record, labels)
        messages = [self._store.kept(each) for each in _translated(message)]
        roles = {each["role"] for each in messages}
        # The results of calls that were made together each name their own call as the parent.
        before = self._latest.get(thread) if roles == {"tool"} else self._before(record, thread)
        said, exchange = _Said(before, messages, time), None
        if messages and messages[0]["role"] == "assistant" and message.get("model") != _NOT_A_MODEL:
            reply_id = "" if dialects.is_item(message) else word(message.get("id"))
            begun = self._by_reply.get(reply_id) if reply_id else None
            if not begun and before and before.exchange and not transcripts.has_usage(message):
                begun = before if len(before.messages) == 1 else None
            if begun:
                self._continue(begun, messages, message, time)
                self._by_line[_line_id(record)] = before
                return None
            self._by_reply[reply_id] = said
            if not reply_id or reply_id not in self._replies_seen:
                exchange = said.exchange = self._call(said, message, line, thread)
            self._replies_seen.add(reply_id)
        self._latest[thread] = self._by_line[_line_id(record)] = said
        return exchange

    def _call(self, said: _Said, message: Row, line: SurveyedRow, thread: str) -> Exchange | None:
        history, labels = _history(said.before), line.labels()
        answer = self._answer(said.messages[0], message)
        answer.usage = answer.usage or line.found.counts.usage()
        if not (history or answer.usage):
            return None
        self._remarks.add(
            "The log is a transcript, read as {}: one before each reply. What it leaves out, as a "
            "rule the system prompt and the tools, is missing from the prompts."
        )
        model = word(message.get("model")) or labels.model or self._settings.get("model")
        self._last_call = Exchange(
            "chat" if history else "unlogged",
            {"messages": history},
            msgspec.structs.replace(labels, session_id=thread, model=model),
            answer,
            start=said.before.time if said.before else None,
            end=said.time,
            is_logged=False,
            settings=self._store.kept(self._settings | line.settings() | {"model": model or ""}),
        )
        return self._last_call

    def _continue(self, said: _Said, added: list[Row], logged: Row, time: float | None) -> None:
        """Add a further line to a reply, which no later request holds yet."""
        # A line with a type and no role is the whole reply, written again.
        is_whole = "role" not in logged and not dialects.is_item(logged)
        first, (more, *results) = {} if is_whole else said.messages[0], added
        whole = first | {"role": "assistant"}
        for key in ("content", "tool_calls", "reasoning"):
            if key in more:
                whole[key] = first[key] + more[key] if key in first else more[key]
        said.messages = [self._store.kept(whole), *results]
        if exchange := said.exchange:
            answer = self._answer(said.messages[0], logged)
            answer.usage = answer.usage or exchange.answer.usage
            exchange.answer, exchange.end = answer, time

    def _answer(self, said: Row, logged: Row) -> Answer:
        return transcripts.answer_in(
            said | {k: v for k, v in logged.items() if usage.is_counted(str(k))}, self._store
        )

    def _thread(self, record: Row, labels: Labels) -> str:
        session = self._session if labels.session_id is None else str(labels.session_id)
        is_aside = record.get("isSidechain") is True
        return f"{session}/{word(record.get('agentId')) or 'aside'}" if is_aside else session

    def _before(self, record: Row, thread: str) -> _Said | None:
        for key in _PARENT_KEYS:
            if key in record and record[key] is None:
                return None
            if (parent := word(record.get(key))) and parent in self._by_line:
                return self._by_line[parent]
        return self._latest.get(thread)

    def _compacted(self, record: Row, last: _Said | None) -> _Said:
        """The history after a summary has replaced all of it, or all before some line."""
        first_kept = self._by_line.get(word(record.get("firstKeptEntryId")) or "?")
        kept = _history(last)[len(_history(first_kept.before)) :] if first_kept else []
        summary = [{"role": "user", "content": word(record.get("summary"))}]
        return _Said(None, summary + kept, last.time if last else None)


def _translated(message: Row) -> list[Row]:
    """A message, or an item of the Responses API, in OpenAI's chat form."""
    kind = word(message.get("type"))
    if not dialects.is_item(message) or "role" in message:
        return list(dialects.messages_of(message))
    spelling = "tool_result" if kind.endswith("_output") else "tool_call"
    part = message if kind == "reasoning" else message | {"type": spelling}
    return list(dialects.messages_of({"role": "assistant", "content": [part]}))


def _history(last: _Said | None) -> list[Row]:
    messages: list[Row] = []
    while last:
        # A call that was aborted leaves an empty reply, which is not sent again.
        messages += [each for each in reversed(last.messages) if not _is_empty(each)]
        if last.exchange:
            break
        last = last.before
    earlier: list[Row] = last.exchange.body["messages"] if last and last.exchange else []
    transcripts.check_length(history := earlier + messages[::-1])
    return history


def _is_empty(message: Row) -> bool:
    return message["role"] != "tool" and not (message["content"] or "tool_calls" in message)


def _line_id(record: Row) -> str:
    return word(record.get("uuid")) or word(record.get("id"))
