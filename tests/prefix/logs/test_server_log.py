"""vLLM's own request log, in the wordings of its releases."""

import json

import pytest
from hypothesis import given

import whymiss as wm
from tests.mutation import mutations
from tests.prefix.traffic import chat, ids, prompts

IDS = ids(0, 40)
LORA = "LoRARequest(lora_name='sql', lora_int_id=4, lora_path='adapters/v2', base_model_name=None)"
PARAMS = "params: SamplingParams(n=1, stop=[], stop_token_ids=[2])"


def old(name, prompt, tokens, lora=None):
    return [
        f"Received request {name}: prompt: {prompt!r}, {PARAMS}, prompt_token_ids: {tokens}, "
        f"lora_request: {lora}, prompt_adapter_request: None."
    ]


def new(name, prompt, tokens, lora=None):
    return [
        f"Request {name} details: prompt: {prompt!r}, prompt_token_ids: {tokens}, "
        "prompt_embeds shape: None.",
        f"Received request {name}: {PARAMS}, lora_request: {lora}.",
    ]


def body(name, value):
    return [f"Request {name} JSON body: {json.dumps(value)}"]


def written(folder, messages):
    prefix = "\x1b[1;36m(APIServer pid=7)\x1b[0;0m INFO 01-02 03:04:05 [request_logger.py:61] "
    lines = ["Starting vLLM API server", *messages]
    (path := folder / "server.log").write_text("".join(f"{prefix}{line}\n" for line in lines))
    return path


@pytest.mark.parametrize("wording", [old, new])
def test_ids_and_adapters(wording, tmp_path):
    lines = [*wording("a", None, IDS), *wording("b", None, IDS, LORA), *wording("a", None, IDS)]
    table = wm.replay(written(tmp_path, lines), 16).requests
    assert table[["id", "adapter", "cached_tokens"]].to_numpy().tolist() == [
        ["a", None, 0],
        ["b", "sql", 0],
        ["a#2", None, 32],
    ]


@pytest.mark.parametrize("wording", [old, new])
def test_text_is_not_templated_again_nor_read_as_fields(wording, tmp_path):
    prompt = f'It\'s "é"\n, prompt_token_ids: [1, 2], lora_request: {LORA}'
    replay = wm.replay(written(tmp_path, wording("chatcmpl-1", prompt, None)), tokenizer="words")
    assert prompts(replay) == [prompt]
    assert replay.requests.adapter.tolist() == [None]


def test_a_body_adds_the_salt_and_outputs_are_cached(tmp_path):
    lines = [
        *body("1", chat(None, "hi", cache_salt="s")),
        *body("2", {"prompt": "hi"}),
        *new("chatcmpl-1", "hi", IDS[:20]),
        f"Generated response chatcmpl-1 (streaming delta) details: output_token_ids: {IDS[20:21]}",
        f"Generated response chatcmpl-1 (streaming complete) details: output_token_ids: {IDS[20:]}",
        *new("cmpl-2-0", "hi", IDS),
        *body("3", {"prompt": "hi", "cache_salt": "s"}),
        *new("cmpl-from-a-header-0", "hi", IDS),
    ]
    assert wm.replay(written(tmp_path, lines), 16).requests.cached_tokens.tolist() == [0, 0, 32]


def test_a_server_log_with_only_request_bodies_is_read(tmp_path):
    lines = [*body("1", chat(None, "hi")), new("chatcmpl-1", None, None)[1]]
    assert prompts(wm.replay(written(tmp_path, lines), tokenizer="words")) == [
        "user: hi\nassistant: "
    ]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (new("a", None, None)[1:], "line 2: .*without its prompt.*VLLM_REQUEST_BODY_LOG_LEVEL"),
        ([body("a", chat(None, "hi"))[0][:-9]], "line 2: .*--max-log-len"),
        (old("a", "a prompt that was cut to forty character", IDS), "line 2: .*--max-log-len"),
        ([new("a", None, IDS)[0][:99]], "line 2: .*cut short"),
        ([], "is not a request log"),
    ],
)
def test_what_is_missing_is_named(lines, message, tmp_path):
    with pytest.raises(wm.WhymissError, match=message):
        wm.replay(written(tmp_path, lines))


_GOOD = "\n".join(
    [*body("1", chat(None, "x")), *new("chatcmpl-1", "é", [1, 2], LORA), *old("b", "y", None)]
)


@given(mutations(_GOOD.encode()))
def test_a_damaged_log_gives_a_result_or_our_error(tmp_path_factory, data):
    (path := tmp_path_factory.getbasetemp() / "damaged.log").write_bytes(data)
    try:
        assert wm.replay(path, 1, tokenizer="words").findings
    except wm.WhymissError as error:
        assert str(path) in str(error)
