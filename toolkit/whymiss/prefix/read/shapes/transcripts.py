"""Rows that hold a whole conversation, as a request before each turn of the assistant."""

from collections import defaultdict
from collections.abc import Iterator, Sized

import msgspec

from whymiss.errors import WhymissError
from whymiss.prefix.read.exchange import Answer, Exchange, Occurrence
from whymiss.prefix.read.shapes import times, usage
from whymiss.prefix.read.shapes.replies import ResponseReader
from whymiss.prefix.read.values import Remarks, Row, Store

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


class Transcript(Occurrence, gc=False):
    """A row with messages and no response, which may be a whole conversation."""

    whole: Exchange
    is_certain: bool
    """Whether the row's own names say so, as `history` does and `messages` does not."""


def check_length(messages: Sized) -> None:
    if len(messages) > MAX_TURNS:
        raise WhymissError(f"the conversation has more than the limit of {MAX_TURNS:,} turns.")


class Expansion:
    """Decides what a log's rows of bare messages are, by looking at them all.

    A request ends with a question, so rows are conversations only if most end with an answer, and
    not all with the same one, which would be a prefill. Even then each may be one request with its
    reply appended. That shows when their histories are in other rows too.
    """

    def __init__(self, transcripts: list[Transcript], store: Store, remarks: Remarks) -> None:
        self._store = store
        self._remarks = remarks
        rows = [each.whole.body["messages"] for each in transcripts if not each.is_certain]
        answered = [row for row in rows if _answers(row[-2:]) == [1]]
        is_prefill = len(answered) > 1 and len({id(row[-1]) for row in answered}) == 1
        self._are_answered = 2 * len(answered) > len(rows) and not is_prefill
        self._are_single = self._are_answered and _repeat_turns(answered)

    def of(self, transcript: Transcript, number: int) -> Iterator[Exchange]:
        """A row's exchanges. `number` names a conversation that has no name of its own."""
        whole = transcript.whole
        messages = whole.body["messages"]
        turns = _answers(messages)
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

    def _single(self, whole: Exchange) -> Exchange:
        self._remarks.add(
            "In {} the last message is taken for the reply, because other rows repeat its history."
        )
        *asked, said = whole.body["messages"]
        answer = answer_in(said, self._store)
        answer.usage = whole.answer.usage or answer.usage
        return msgspec.structs.replace(whole, body=whole.body | {"messages": asked}, answer=answer)

    def _turns(
        self, whole: Exchange, turns: list[int], number: int, is_sharegpt: bool
    ) -> Iterator[Exchange]:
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
            said = messages[index] if index < len(messages) else {}
            answer = answer_in(said, self._store) if said else Answer()
            if len(turns) == 1:
                answer.usage = whole.answer.usage or answer.usage
            start = _time_of(messages[index - 1]) or _time_of(said)
            self._remarks.add(_EXPANDED if start is not None else _EXPANDED + _IN_TURN)
            yield msgspec.structs.replace(
                whole,
                body=whole.body | {"messages": messages[:index]},
                labels=msgspec.structs.replace(labels, id=f"{name}/{turn}", session_id=session),
                answer=answer,
                start=whole.start if start is None and turn == 1 else start,
                end=None if start is None else _time_of(said),
                is_logged=False,
                time_is_vague=False,
                recorder="",
                cache_marks=None,
            )


def answer_in(message: Row, store: Store) -> Answer:
    """What a turn of the assistant said, and the usage that it may carry."""
    reader = ResponseReader()
    reader.add(message, is_http=False)
    return reader.answer(store)


def has_usage(message: Row) -> bool:
    return any(usage.is_counted(str(key)) and value for key, value in message.items())


def _role(message: object) -> object:
    return message.get("role") if isinstance(message, dict) else None


def _answers(messages: list[Row]) -> list[int]:
    """The index of each turn of the assistant that answers something."""
    return [
        index
        for index in range(1, len(messages))
        if _role(messages[index]) == "assistant" != _role(messages[index - 1])
    ]


def _repeat_turns(rows: list[list[Row]]) -> bool:
    """Whether most rows go on from where another ends, or from the same examples as another."""
    endings = {(id(row[-2]), id(row[-1])) for row in rows}
    histories = [
        (tuple(map(id, row[: turns[-2] + 1])), (id(row[-2]), id(row[-1])))
        for row in rows
        if len(turns := _answers(row)) > 1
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
    return times.moment(message.get("timestamp") or message.get("created_at") or message.get("ts"))
