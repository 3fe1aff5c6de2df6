"""Lesson 7's traffic: five customers of a bookshop take turns, four times each."""

import json
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

Message = dict[str, Any]
Client = Callable[[list[Message], str, str], dict[str, Any]]
"""Makes a request's body from the past turns, the new question and the time."""

# The shop's instructions and tools come from a sample log.
_SAMPLE = Path(__file__).parents[2] / "data" / "support-desk.jsonl"
_SHOP, _STOCK = (
    json.loads(line)["request"]
    for line in _SAMPLE.read_text("utf-8").splitlines()[1:3]
)
POLICY = _SHOP["messages"][0]["content"].partition(". ")[2]
TOOLS = _STOCK["tools"]


class Turn(NamedTuple):
    id: str
    clock: str
    said: list[str]
    """The conversation so far, ending with the new question."""
    body: dict[str, Any]
    reply: Message


def traffic(client: Client) -> list[dict[str, Any]]:
    """The request log that a client leaves."""
    return as_log(list(turns(client)))


def as_log(taken: list[Turn]) -> list[dict[str, Any]]:
    return [
        {"id": id, "request": body, "response": {"choices": [{"message": reply}]}}
        for id, _, _, body, reply in taken
    ]


def turns(client: Client) -> Iterator[Turn]:
    histories: list[list[Message]] = [[] for _ in range(5)]
    said: list[list[str]] = [[] for _ in histories]
    for turn in range(4):
        for customer, history in enumerate(histories):
            question = _words((customer, turn), 15)
            answer = f"<think>{_words((turn, 'why', customer), 20)}</think>"
            answer += _words((turn, "what", customer), 90)
            clock = f"10:{(turn * len(histories) + customer) * 3:02}"
            body = _copy(client(_copy(history), question, clock))
            reply = {"role": "assistant", "content": answer}
            name = f"c{customer}-t{turn}"
            yield Turn(name, clock, [*said[customer], question], body, reply)
            history += [*_newest(body["messages"]), reply]
            said[customer] += [question, answer]


def _newest(messages: list[Message]) -> list[Message]:
    """All that follows the last reply, or else the instructions."""
    replies = [at for at, each in enumerate(messages) if each["role"] == "assistant"]
    return messages[max(replies, default=0) + 1 :]


def _copy(value: Any) -> Any:
    """A value as it is now, since a client may change its lists later."""
    return json.loads(json.dumps(value))


def _words(seed: object, count: int) -> str:
    return " ".join(random.Random(str(seed)).choices(POLICY.split(), k=count))
