"""Real KV blocks, shared rightly and wrongly."""

import pytest
import torch

import whymiss as wm
from tests.released import assert_keeps_its_members

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = list(b"You are a careful assistant. Say what is in the box.")
NO_ADAPTER = wm.Rules(adapter="none")


def row(name, adapter=None, prompt=PROMPT, **fields):
    return {"id": name, "prompt_token_ids": prompt, "lora_name": adapter, **fields}


def serve(rows, rules="vllm-0.35", model="tiny", **options):
    return wm.generate(model, rows, rules, block_size=4, **{"device": "cpu"} | options)


def small_llama():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.2,
        eos_token_id=None,
    )
    torch.manual_seed(0)
    return transformers.LlamaForCausalLM(config)


def with_adapters(model, *names):
    peft = pytest.importorskip("peft")
    config = {"r": 4, "target_modules": ["k_proj", "v_proj"], "init_lora_weights": False}
    adapted = peft.get_peft_model(model, peft.LoraConfig(**config), names[0])
    for name in names[1:]:
        adapted.add_adapter(name, peft.LoraConfig(**config))
    return adapted


MODELS = [
    "tiny",
    small_llama,
    pytest.param(SMOL, marks=pytest.mark.slow),
]


@pytest.fixture(scope="module", params=MODELS)
def model(request):
    return request.param() if callable(request.param) else request.param


def test_a_second_adapter_is_wrong_without_the_adapter_in_the_hash(model):
    rows = [row("first", "sql"), row("second", "chat"), row("again", "chat"), row("base")]
    broken = serve(rows, NO_ADAPTER, model, max_tokens=2)
    assert list(broken.requests.matches) == [True, False, False, False]
    assert broken.requests.logit_error[1] > 0.05
    assert broken.findings[0].cause == "wrong_hit"
    assert broken.findings[0].where == ("second", "again", "base")
    assert "Measured: logits are off by up to" in broken.findings[0].summary

    fixed = serve(rows, "vllm-0.35", model, max_tokens=2)
    assert list(fixed.requests.cached_tokens) == [0, 0, 48, 0]
    assert fixed.requests.matches.all()
    assert fixed.requests.logit_error.max() < 1e-3
    assert_keeps_its_members("generation", fixed)
    assert list(fixed.requests.text) == list(fixed.requests.uncached_text)
    assert "wrong_hit" not in [found.cause for found in fixed.findings]


def test_blocks_filled_while_decoding_are_shared_too(model):
    opening = row("first", "sql", PROMPT[:3])  # Too short to fill a block itself.
    reply = serve([opening], model=model, max_tokens=10).requests.output_token_ids[0]
    follow_up = PROMPT[:3] + reply + PROMPT[:2]
    rows = [opening, row("other", "chat", follow_up), row("same", "sql", follow_up)]
    broken = serve(rows[:2], NO_ADAPTER, model, max_tokens=10).requests
    assert (broken.cached_tokens[1], broken.matches[1]) == (12, False)
    fixed = serve(rows, model=model, max_tokens=10).requests
    assert list(fixed.cached_tokens) == [0, 0, 12]
    assert fixed.matches.all()


def test_hits_are_the_replays_through_evictions_resets_and_rejections():
    rows = [
        row(str(n), [None, "sql"][n % 2], PROMPT[: 20 + n % 3 * 7], output_token_ids=PROMPT[n:9])
        for n in range(8)
    ]
    rows[5:5] = [{"op": "reset"}, row("long", prompt=PROMPT * 2)]
    served = serve(rows, num_blocks=14, max_tokens=1).requests
    replayed = wm.replay(rows, block_size=4, num_blocks=14).requests
    assert served[replayed.columns].equals(replayed)
    assert served.evicted_blocks.sum() > 0
    assert served.cached_tokens.sum() > 0
    assert served.matches.isna().tolist() == (served.status == "rejected").tolist()
    assert served.matches.all()
    assert (served.ttft.dropna() > 0).all()


def test_one_name_with_other_weights_is_wrong_when_the_key_has_only_the_name():
    rows = [row(path, "support", lora_path=path) for path in ("adapters/v1", "adapters/v2")]
    assert list(serve(rows, "vllm-0.20").requests.matches) == [True, False]
    assert list(serve(rows, "vllm-0.35").requests.matches) == [True, True]


def test_saved_peft_adapters_give_what_peft_itself_gives(tmp_path):
    adapted = with_adapters(small_llama(), "sql", "chat")
    adapted.save_pretrained(tmp_path)
    adapted.set_adapter("chat")
    expected = adapted.generate(torch.tensor([PROMPT]), max_new_tokens=8, do_sample=False)
    rows = [row("a", "sql"), row("b", "chat"), row("c", "chat")]
    folders = {name: tmp_path / name for name in ("sql", "chat")}
    for result in (serve(rows, model=small_llama(), adapters=folders), serve(rows, model=adapted)):
        assert result.requests.output_token_ids[2] == expected[0, len(PROMPT) :].tolist()
        assert not any("random" in note for note in result.notes)
    assert adapted.active_adapter == "chat"


def test_the_users_model_and_random_state_are_left_alone():
    model = small_llama()
    names, state = list(model.state_dict()), torch.get_rng_state()
    serve([row("a", "sql")], model=model)
    assert list(model.state_dict()) == names
    assert torch.equal(torch.get_rng_state(), state)


def test_chat_bodies_need_no_tokenizer_for_the_tiny_model():
    body = {"messages": [{"role": "user", "content": "What is in the box?"}]}
    result = serve([body | {"model": "base"}, body | {"model": "sql"}], NO_ADAPTER)
    assert list(result.requests.matches) == [True, False]


def test_a_redacted_report_has_no_replies(tmp_path):
    result = serve([row("a", "sql"), row("b", "chat")], NO_ADAPTER)
    assert "with no cache" in result.to_html(tmp_path / "full.html").read_text()
    assert "with no cache" not in result.to_html(tmp_path / "brief.html", redact=True).read_text()


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([row("a", mm=[{"identifier": "cat", "offset": 0, "length": 4}])], {}, "has an image"),
        ([{"hash_ids": [1], "input_length": 3}], {}, "hash-only"),
        ([row("a")], {"max_tokens": 0}, "max_tokens must be"),
        ([row("a")], {"model": torch.nn.Linear(1, 1)}, "not a Linear"),
    ],
)
def test_what_cannot_be_served_is_refused(rows, options, message):
    with pytest.raises(wm.WhymissError, match=message):
        serve(rows, **options)


def test_a_model_refuses_foreign_tokens_and_a_folder_that_is_no_adapter(tmp_path):
    with pytest.raises(wm.WhymissError, match="token id 999"):
        serve([row("a", prompt=[1, 999])], model=small_llama())
    with pytest.raises(wm.WhymissError, match="is not a peft adapter"):
        serve([row("a", "sql")], model=small_llama(), adapters={"sql": tmp_path})
