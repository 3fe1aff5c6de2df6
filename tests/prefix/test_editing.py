"""An edited log is what its edited bodies would give, and its rows read back as the same log."""

import json
import random

import pytest

import whymiss as wm
from tests.prefix.logs.exports import BLOCKS, EXPORTS, OTHERS, TEMPLATE, read, texts
from tests.prefix.traffic import chat, ids, text
from whymiss.prefix.cache.rules import Rules
from whymiss.prefix.cache.simulation import Setup, Simulation
from whymiss.prefix.fixes.editing import edited, with_chat, with_text
from whymiss.prefix.fixes.fixed_log import log_rows
from whymiss.prefix.requests.model import Chat, Message

IMAGE = {"type": "image_url", "image_url": {"url": "file:///cat.png"}}
STRICT = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}"
    + TEMPLATE
)
REMINDED = chat(None, "a", {"role": "system", "content": "r"}, "b")
OBSERVED = {"choices": [{"text": "!"}], "usage": {"prompt_tokens": 5, "cached_tokens": 2}}


def test_another_chat_or_text_keeps_the_output_and_the_labels():
    labels = {"id": "x", "ts": 3, "cache_salt": "s", "response": OBSERVED}
    log = read([{"request": chat(None, "a"), **labels}, {"prompt": "c", **labels}])
    log.requests = [
        with_chat(log.requests[0], Chat([Message("user", ["bb"], "")]), log),
        with_text(log.requests[1], "bb", log),
    ]
    assert texts(log) == ["<user>bb!", "bb!"]
    for request in log.requests:
        assert (request.start, request.salt, request.body, request.observed) == (3, "s", None, None)


def test_an_image_keeps_the_length_that_the_server_gave_it():
    log = read([{"request": chat("a", [IMAGE]), "response": {"usage": {"prompt_tokens": 99}}}])
    [before], [after] = (
        log.requests,
        edited(log, lambda b: b | {"messages": b["messages"][1:]}).requests,
    )
    assert after.media[0].length == before.media[0].length
    assert after.prompt_length == 99 - len("<system>a")


def test_a_function_gets_a_private_copy_of_the_logged_body():
    body = {"system": "s", "messages": BLOCKS[:3]}
    log = read([{"request": body, "response": OBSERVED}] * 2)
    before, seen = texts(log), []

    def shout(given):
        seen.append(json.dumps(given))
        given["messages"][0]["content"] += "!"

    after = edited(log, shout)
    assert seen == [json.dumps(body)] * 2
    assert texts(after) == [prompt.replace("?", "?!") for prompt in before]
    assert [request.observed for request in edited(log, lambda given: given).requests] == [None] * 2
    assert (texts(log), log.requests[0].observed) == (before, 2)


def test_an_edited_body_is_read_for_the_same_api():
    log = read([{"path": "/v1/messages", "request": REMINDED}], template=STRICT)
    after = edited(log, lambda body: body["messages"][0].update(content="c"))
    assert texts(after) == ["<system>r<user>c<user>b<assistant>"]


def test_sorting_keys_is_an_edit():
    log = read(
        [chat(None, "a", tools=[{"function": {"name": "f", "parameters": {"b": 1, "a": 2}}}])]
    )
    assert (
        '{"a": 2, "b": 1}'
        in texts(edited(log, lambda b: json.loads(json.dumps(b, sort_keys=True))))[0]
    )


def test_a_changed_model_salt_or_adapter_takes_effect():
    def labels(change, second=None):
        rows = [{"model": "a"}, second or {"model": "sql", "lora_name": "sql"}]
        log = edited(read([row | {"prompt": "a"} for row in rows]), change)
        return [(r.base_model, r.adapter and r.adapter.name, r.salt) for r in log.requests]

    assert labels(lambda b: b | {"model": "a", "cache_salt": "s"}) == [(None, None, "s")] * 2
    assert labels(lambda b: b | {"model": "sql"}) == [(None, "sql", None)] * 2
    assert labels(lambda b: b | {"lora_name": "new"}) == [(None, "new", None)] * 2
    assert labels(lambda b: b | {"model": "b"}) == [(None, "b", None)] * 2
    apart = labels(lambda b: b | {"model": b.get("user", "a")}, {"model": "a", "user": "b"})
    assert apart == [("a", None, None), ("b", None, None)]


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda body: body["nothing"], "raised KeyError"),
        (lambda body: "text", "gave a str"),
        (lambda body: {}, "neither messages nor a prompt"),
        (lambda body: {"messages": [{"content": "a"}]}, r"`role` - at `messages\[0\]`"),
        (lambda body: {"prompt_token_ids": [-1]}, "whole numbers"),
    ],
)
def test_a_bad_edit_names_the_request(function, cause):
    with pytest.raises(wm.WhymissError, match=f"request x: .*{cause}"):
        edited(read([chat(None, "a", id="x")]), function)


def random_rows(rng):
    system, tokens = text(rng.randrange(2), 20), ids(rng.randrange(2), 40)
    logged = {"prompt_token_ids": tokens[:30], "choices": [{"text": "t", "token_ids": tokens[30:]}]}
    load = {"lora_name": "sql", "lora_path": "p", "load_inplace": True}
    return rng.choice(
        [
            *EXPORTS.values(),
            *(rows for name, rows in OTHERS.items() if "hashes" not in name),
            [{"op": "reset"}],
            [{"path": "/v1/load_lora_adapter", "body": load}],
            [{"prompt_token_ids": tokens, "mm": [{"identifier": "i", "offset": 3, "length": 9}]}],
            [{"prompt_token_ids": tokens[:20], "output_token_ids": tokens[20:], "lora_int_id": 7}],
            [{"prompt": [system, "b"], "truncate_prompt_tokens": 9, "response": "c"}],
            [{"prompt": system, "echo": True, "logprobs": 1}],
            [{"request": chat(system, "a"), "response": logged}],
            [chat(system, [IMAGE, "a", "b"], reply="c")],
            [chat(system, "a", "b", continue_final_message=True, reasoning_effort="low")],
            [{"path": "/v1/messages", "request": REMINDED | {"system": system}}],
            [{"conversations": [{"from": who, "value": system} for who in ("human", "gpt") * 2]}],
        ]
    )


def random_labels(rng):
    choices = {
        "model": ["a/m-8b", "b/m-70b", "sql"],
        "cache_salt": ["s"],
        "replica": [0, 1],
        "timestamp": range(9),
        "weights_version": ["v1"],
    }
    return {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.3}


def mark(body):
    if "messages" in body:
        body["messages"].append({"role": "user", "content": "more"})
    elif "input" in body:
        body["instructions"] += " Now."
    elif "prompt" in body:
        body["prompt"] = "Now. " + body["prompt"]
    else:
        body["prompt_token_ids"].insert(0, 5)


def facts(log):
    names = ("id", "tokens", "prompt_length", "adapter", "salt", "media", "reads_cache", "session")
    names += ("replica", "base_model", "start", "end", "observed", "weights_version")
    hits = Simulation(log, Setup(Rules(), 4, None)).cached_tokens
    return (
        [[getattr(request, name) for name in names] for request in log.requests],
        log.resets,
        hits,
    )


@pytest.mark.parametrize("seed", range(60))
def test_rows_read_back_as_the_same_log(seed):
    rng = random.Random(seed)
    rows = [row | random_labels(rng) for _ in range(8) for row in random_rows(rng)]
    tokenizer = rng.choice(["bytes", "words", None])
    log = read(rows, tokenizer, STRICT, order=rng.choice(["time", "file"]))
    log = edited(log, mark) if seed % 2 else log
    written = "".join(json.dumps(row) + "\n" for row in log_rows(log))
    assert facts(read(written, tokenizer, STRICT)) == facts(log)


def test_hashes_read_back_and_text_is_written_without_ids():
    log = read(OTHERS["conversation of hashes"] * 2)
    assert facts(read(list(log_rows(log)))) == facts(log)
    assert "token_ids" not in json.dumps(list(log_rows(read(EXPORTS["helicone"]))))
