"""Seeded request logs for the tests, in text that the built-in "words" tokenizer reads."""

import random

import whymiss as wm

_VOCABULARY = [
    a + b + c for a in "bdfgklmnprstvz" for b in "aeiou" for c in ("ra", "no", "li", "m")
]
EXPECTED_LOSSES = ("new", "block_boundary")


def text(seed, words):
    return " ".join(random.Random(str(seed)).choices(_VOCABULARY, k=words)) + "."


def ids(seed, count):
    return random.Random(str(seed)).choices(range(10, 30_000), k=count)


def chat(system, *turns, reply=None, **body):
    """A request whose turns alternate between user and assistant."""
    messages = [{"role": "system", "content": system}] if system else []
    for index, turn in enumerate(turns):
        role = ("user", "assistant")[index % 2]
        messages.append(turn if isinstance(turn, dict) else {"role": role, "content": turn})
    body = {"messages": messages, **body}
    if reply is None:
        return body
    return {"request": body, "response": {"choices": [{"message": {"content": reply}}]}}


def conversations(count, turns, system, *, history=list, reply=None, **body):
    """Interleaved conversations. `history` turns what was said into what the client sends."""
    said = [[] for _ in range(count)]
    for turn in range(turns):
        for number, past in enumerate(said):
            question = text(("question", number, turn), 25)
            answer = reply(number, turn) if reply else text(("answer", number, turn), 60)
            prompt = system(number, turn) if callable(system) else system
            yield chat(prompt, *history(past), question, reply=answer, **body)
            past += [question, answer]


def replayed(rows, block_size=16, tokenizer="words", **options):
    return wm.replay(list(rows), block_size, tokenizer=tokenizer, **options)


def alarms(replay):
    """The cause and subject of each finding that is more than the cost of doing business."""
    findings = [found for found in replay.findings if found.cause not in EXPECTED_LOSSES]
    return [(found.cause, found.subject) for found in findings]


def prompts(replay):
    return ["".join(replay.explain(name).spans.text) for name in replay.requests.id]
