"""Each format, read into the prompt that vLLM would have served."""

import json

import pandas as pd
import pytest

import whymiss as wm
from tests.paths import FIXTURES
from tests.prefix.traffic import alarms, chat, ids, prompts, replayed, text

DUMP = "{{ messages | tojson }}"
LOOPING = (
    "{% for m in messages %}{% for part in m['content'] %}[{{ part.text }}]{% endfor %}{% endfor %}"
)
IMAGE = {"type": "image_url", "image_url": {"url": "file:///cat.png"}}


def rendered(body, template=DUMP, **options):
    [prompt] = prompts(replayed([body], chat_template=template, **options))
    return prompt


def user(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


def test_text_parts_are_joined_unless_the_template_loops_over_them():
    body = user({"type": "text", "text": "one"}, "two", {"type": "input_text", "text": "three"})
    assert rendered(body, "{{ messages[0].content }}") == "one\ntwo\nthree"
    assert rendered(body, LOOPING) == "[one][two][three]"


@pytest.mark.parametrize(
    ("arguments", "parsed"),
    [('{"b": 1, "a": 2}', {"b": 1, "a": 2}), ("{broken", {}), ("[1]", {}), (None, {})],
)
def test_tool_calls_reach_the_template_as_objects(arguments, parsed):
    call = {"function": {"name": "f", "arguments": arguments}}
    body = {"messages": [{"role": "assistant", "content": None, "tool_calls": [call]}]}
    call = {"function": {"arguments": parsed, "name": "f"}}
    assert rendered(body) == json.dumps(
        [{"role": "assistant", "content": "", "tool_calls": [call]}]
    )


def test_only_the_parameters_of_a_tool_keep_their_order():
    function = {"parameters": {"z": 1, "a": 2}, "extra": 1, "name": "f"}
    body = chat(None, "hi", tools=[{"function": function, "type": "function"}])
    assert rendered(body, "{{ tools | tojson }}") == (
        '[{"type": "function", "function": {"name": "f", "description": null, '
        '"parameters": {"z": 1, "a": 2}}}]'
    )


def test_a_bodys_options_reach_the_template():
    template = "{{ enable_thinking }} {{ add_generation_prompt }} {{ style }} {{ documents }}"
    extra = {"chat_template_kwargs": {"style": "terse"}, "add_generation_prompt": False}
    body = chat(None, "hi", reasoning_effort="none", documents=["d"], extra_body=extra)
    assert rendered(body, template) == "False False terse ['d']"


def test_a_template_in_the_log_is_never_run():
    body = chat(
        None, "hi", chat_template="{{ 6 * 7 }}", chat_template_kwargs={"chat_template": "x"}
    )
    replay = replayed([body])
    assert prompts(replay) == ["user: hi\nassistant: "]
    assert "Ignored the chat_template" in " ".join(replay.notes)


def test_developer_messages_become_one_system_message():
    body = chat("rules", "hi", {"role": "developer", "content": "more"})
    assert rendered(body, None) == "system: rules\n\nmore\nuser: hi\nassistant: "


@pytest.mark.parametrize(
    ("rules", "found"), [("vllm-0.35", []), ("vllm-0.20", [("volatile_text", "system")])]
)
def test_only_newer_servers_drop_the_billing_header(rules, found):
    def body(nonce):
        lines = [f"x-anthropic-billing-header: cch={nonce};", text(0, 99)]
        return chat(None, nonce) | {"system": [{"type": "text", "text": line} for line in lines]}

    assert alarms(replayed(map(body, ["a1f03", "7be22", "c9d41"]), rules=rules)) == found


def test_an_anthropic_body_reads_as_its_openai_twin():
    schema = {"b": 1, "type": "object", "a": 2}
    use = {"type": "tool_use", "id": "c1", "name": "f", "input": {"x": 1}}
    result = {
        "type": "tool_result",
        "tool_use_id": "c1",
        "content": [{"type": "text", "text": "7"}],
    }
    anthropic = chat(None, "hi", [{"type": "thinking", "thinking": "hm"}, use], [result]) | {
        "system": [{"type": "text", "text": "Be "}, {"type": "text", "text": "brief."}],
        "tools": [{"name": "f", "description": "d", "input_schema": schema}],
    }
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    openai = chat(
        "Be brief.",
        "hi",
        {"role": "assistant", "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": "7"},
        tools=[{"function": {"name": "f", "description": "d", "parameters": schema}}],
    )
    template = DUMP + "{{ tools | tojson }}"
    assert rendered(anthropic, template) == rendered(openai, template)


def test_images_come_first_and_key_the_blocks_that_they_cover():
    other = IMAGE | {"image_url": {"url": "file:///dog.png"}}
    replay = replayed(user(text(0, 40), image) for image in (IMAGE, other, IMAGE))
    assert prompts(replay)[0].startswith("user: ▒▒▒")
    assert replay.requests.cached_tokens.tolist() == [0, 0, 288]
    assert alarms(replay) == [("media", "messages")]


def test_an_images_length_comes_from_the_servers_count():
    counted = {"request": user("hi", IMAGE), "response": {"usage": {"prompt_tokens": 99}}}
    assert replayed([counted]).requests.prompt_tokens[0] == 99
    response = {"prompt_token_ids": ids(0, 20) + [7] * 30 + ids(1, 9)}
    other = IMAGE | {"uuid": "another"}
    rows = [{"request": user(image), "response": response} for image in (IMAGE, other)]
    assert wm.replay(rows, 16).requests.cached_tokens.tolist() == [0, 16]


def test_completions_take_text_ids_or_several_of_either():
    given = ["a b", ["c", "d e f"], [1, 2], [[3], [4, 5, 6, 7]]]
    replay = replayed({"id": "x", "prompt": prompt} for prompt in given)
    assert replay.requests.prompt_tokens.tolist() == [2, 1, 3, 2, 1, 4]
    assert replay.requests.id.tolist() == ["x", "x#2", "x#3", "x#4", "x#5", "x#6"]


@pytest.mark.parametrize(("side", "kept"), [(None, "c d"), ("right", "a b ")])
def test_truncate_prompt_tokens_cuts_the_prompt(side, kept):
    body = {"prompt": "a b c d", "truncate_prompt_tokens": 2, "truncation_side": side}
    assert prompts(replayed([body])) == [kept]


def stream(*chunks):
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"


@pytest.mark.parametrize(
    "response",
    [
        {
            "choices": [{"message": {"content": "one two three"}}],
            "usage": {"prompt_tokens_details": {"cached_tokens": 0}},
        },
        stream(
            *({"choices": [{"delta": {"content": piece}}]} for piece in ("one tw", "o three")),
            {"choices": [], "usage": {"prompt_tokens_details": {"cached_tokens": 0}}},
        ),
        {
            "content": [{"type": "text", "text": "one two three"}],
            "usage": {"cache_read_input_tokens": 0},
        },
        stream(
            {"type": "message_start", "message": {"usage": {"cache_read_input_tokens": 0}}},
            {"type": "content_block_delta", "delta": {"text": "one two three"}},
        ),
    ],
    ids=["openai", "openai stream", "anthropic", "anthropic stream"],
)
def test_a_reply_is_cached_for_the_next_turn(response):
    rows = [{"request": chat(None, "hi"), "response": response}]
    table = replayed([*rows, chat(None, "hi", "one two three", "and?")], block_size=1).requests
    assert table.cached_tokens[1] == table.prompt_tokens[0] + 3
    assert table.observed_tokens.tolist() == [0, pd.NA]


def test_a_reply_that_calls_a_tool_is_cached_as_the_template_writes_it():
    function = {"name": "f", "arguments": json.dumps({"query": text(0, 40)})}
    call = {"id": "c1", "type": "function", "function": function}
    said = {"role": "assistant", "content": None, "tool_calls": [call]}
    first = {"request": chat(None, "hi"), "response": {"choices": [{"message": said}]}}
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ m.tool_calls }}\n{% endfor %}"
    template += "{% if add_generation_prompt %}assistant:{% endif %}"
    replay = replayed([first, chat(None, "hi", said, "ok")], chat_template=template)
    assert replay.requests.cached_tokens[1] >= 64


def test_a_null_cached_count_is_not_read_as_zero():
    row = {
        "request": {"prompt": ids(0, 40)},
        "response": {"usage": {"prompt_tokens_details": None}},
    }
    replay = wm.replay([row, row], 16)
    assert "observed_tokens" not in replay.requests
    assert replay.disagreements.empty


def test_a_batch_is_joined_with_its_output(tmp_path):
    def line(name, url):
        return {"custom_id": name, "method": "POST", "url": url, "body": {"prompt": ids(0, 40)}}

    inputs = [
        line("a", "/v1/completions"),
        line("e", "/v1/embeddings"),
        line("b", "/v1/completions"),
    ]
    usage = {"usage": {"prompt_tokens_details": {"cached_tokens": 16}}}
    outputs = [
        {"id": "batch-1", "custom_id": name, "response": {"status_code": 200, "body": usage}}
        for name in "be"
    ]
    for name, rows in {"in": inputs, "out": outputs}.items():
        (tmp_path / name).write_text("\n".join(map(json.dumps, rows)))
    replay = wm.replay([tmp_path / "in", tmp_path / "out"], 16)
    assert replay.requests.id.tolist() == ["a", "b"]
    assert replay.disagreements[["id", "cached_tokens", "observed_tokens"]].to_numpy().tolist() == [
        ["b", 32, 16]
    ]
    with pytest.raises(wm.WhymissError, match="Pass both files"):
        wm.replay(tmp_path / "out")


def test_requests_that_the_server_refused_leave_no_blocks():
    body = {"prompt": ids(0, 40)}
    replay = wm.replay([{"request": body, "status": 400}, {"request": body, "status": 200}], 16)
    assert replay.requests.cached_tokens.tolist() == [0]
    assert "Left out 1 request that the server refused." in replay.notes


@pytest.mark.parametrize(
    ("options", "adapters"),
    [
        ({}, ["sql", None, "chat"]),
        ({"base_model": "sql"}, [None, "org/model", "chat"]),
        ({"adapters": {"chat": "c"}}, [None, None, "chat"]),
    ],
)
def test_which_models_are_adapters(options, adapters):
    rows = [{"model": model, "prompt": [1]} for model in ("sql", "org/model", "chat")]
    assert wm.replay(rows, **options).requests.adapter.tolist() == adapters


def test_sharegpt_gives_a_request_for_each_turn():
    said = [("gpt", "Hello"), ("human", "a"), ("gpt", "b"), ("human", "c"), ("gpt", "d")]
    row = {"id": "k", "system": "s", "conversations": [{"from": f, "value": v} for f, v in said]}
    replay = replayed([row], block_size=1)
    assert replay.requests.id.tolist() == ["k/1", "k/2"]
    assert prompts(replay)[0] == "system: s\nassistant: Hello\nuser: a\nassistant: "
    assert replay.requests.cached_tokens[1] == replay.requests.prompt_tokens[0] + 1


MOONCAKE = [
    {"timestamp": 0, "input_length": 1100, "output_length": 900, "hash_ids": [0, 1, 2]},
    {"timestamp": 1, "input_length": 1600, "output_length": 5, "hash_ids": [0, 1, 3, 4]},
]


@pytest.mark.parametrize(
    ("block_size", "cached"), [(None, 1024), (16, 1024), (1024, 1024), (1536, 0)]
)
def test_mooncake_at_its_own_block_size_or_another(block_size, cached):
    replay = wm.replay(MOONCAKE, block_size)
    assert replay.requests.cached_tokens.tolist() == [0, cached]
    assert alarms(replay) == []


def test_what_a_hash_only_trace_cannot_tell():
    with pytest.raises(wm.WhymissError, match="one hash for every 512 tokens"):
        wm.replay(MOONCAKE, 100)
    with pytest.raises(wm.WhymissError, match="no tokens"):
        wm.replay(MOONCAKE).block_hashes(0)


def test_bailian_ids_are_chained():
    hashes = [[5, 2**63, 7], [6, 2**63, 7], [5, 2**63, 8]]
    rows = [{"chat_id": 10 + n, "input_length": 40, "hash_ids": h} for n, h in enumerate(hashes)]
    table = wm.replay(rows).requests
    assert dict(zip(table.id, table.cached_tokens, strict=True)) == {"10": 0, "11": 0, "12": 32}


def test_a_dataframe_with_gaps_reads_as_its_rows():
    rows = [
        {"prompt_token_ids": ids(0, 40), "lora_name": "a", "lora_int_id": 3},
        {"op": "reset"},
        {"prompt_token_ids": ids(0, 40), "output_token_ids": [1, 2]},
    ]
    assert wm.replay(pd.DataFrame(rows), 16).requests.equals(wm.replay(rows, 16).requests)


RENDERED = (FIXTURES / "prefix" / "rendering.jsonl").read_text().splitlines()


@pytest.mark.parametrize("case", [*map(json.loads, RENDERED)], ids=lambda case: case["name"])
def test_a_body_gives_the_prompt_that_vllm_made_of_it(case):
    row = {"path": case["path"], "request": case["body"]}
    assert rendered(row, case["template"]) == case["prompt"]


@pytest.mark.parametrize(
    ("guard", "fields"),
    [
        ("", ["system", "messages[0].content", "messages[1].content"]),
        ("{{ raise_exception('late') if messages[2] }}", ["system", "messages[0].content"]),
    ],
)
def test_later_system_messages_are_merged_only_for_a_template_that_refuses_them(guard, fields):
    body = chat(None, "hi", {"role": "system", "content": "more"}) | {"system": "rules"}
    [request] = replayed([body], chat_template=guard + DUMP)._analysis.simulation.log.requests
    assert [message.field for message in request.chat.messages] == fields
    assert len(request.chat.as_sent or ()) == (3 if guard else 0)


@pytest.mark.parametrize(
    ("body", "reads"),
    [
        ({"prompt": text(0, 40), "echo": True}, True),
        ({"prompt": text(0, 40), "echo": True, "logprobs": 0}, False),
        (chat(None, text(0, 40), echo=True), False),
    ],
)
def test_echoing_a_prompt_with_its_probabilities_skips_the_cache(body, reads):
    assert (replayed([body, body]).hit_rate > 0) == reads
