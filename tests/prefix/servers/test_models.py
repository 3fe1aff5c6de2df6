"""A server's groups and block size, from a model's config."""

import json

import pytest

import whymiss as wm
from tests.prefix.traffic import ids

QWEN_3_5 = {
    "model_type": "qwen3_5_moe",
    "text_config": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 40,
        "full_attention_interval": 4,
        "head_dim": 256,
        "num_key_value_heads": 2,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
        "mamba_ssm_dtype": "float32",
    },
}
QWEN_2 = {"model_type": "qwen2", "num_hidden_layers": 28, "sliding_window": 512}


def layers(count, family="llama", **settings):
    return {"model_type": family, "num_hidden_layers": count, **settings}


def mixed(sliding, full):
    kinds = ["sliding_attention"] * sliding + ["full_attention"] * full
    return {"layer_types": kinds, "sliding_window": 8}


@pytest.mark.parametrize(
    ("config", "groups"),
    [
        (layers(32), ["full"]),
        (layers(32, "mistral", sliding_window=4096), ["sliding:4096"]),
        (layers(32, "mistral", sliding_window=None), ["full"]),
        (layers(42, "gemma2"), ["sliding:4096", "full"]),
        (layers(24, "gpt_oss"), ["sliding:128", "full"]),
        (
            {"text_config": layers(62, "gemma3_text", sliding_window=1024)},
            [*["sliding:1024"] * 6, "full"],
        ),
        (QWEN_2, ["full"]),
        (QWEN_2 | {"use_sliding_window": True, "max_window_layers": 14}, ["full", "sliding:512"]),
        (layers(8, sliding_window=8, sliding_window_pattern="LLLG"), [*["sliding:8"] * 3, "full"]),
        (mixed(13, 12), ["sliding:8", "full"]),
        (mixed(18, 12), ["sliding:8", "sliding:8", "full"]),
        (mixed(4, 4) | {"num_kv_shared_layers": 4}, ["sliding:8"]),
        (QWEN_3_5, [*["recurrent"] * 3, "full"]),
        ({"hybrid_override_pattern": "M-M*E"}, ["recurrent", "recurrent", "full"]),
        (layers(8, attn_layer_period=4, attn_layer_offset=0), ["full", *["recurrent"] * 3]),
        (layers(8, "falcon_h1"), ["recurrent", "full"]),
        (layers(8, "mamba2"), ["recurrent"]),
    ],
)
def test_layers_are_grouped_as_vllm_groups_them(config, groups):
    assert list(wm.Server(model=config, block_size=16).groups) == groups


def test_a_block_grows_until_it_is_as_large_as_a_state():
    # A real start of this model logged 1,072, with 3 speculative tokens in the convolution and
    # blocks in steps of 16. In 0.35's steps of 64, both it and the plain model need 1,088.
    assert wm.Server(model=QWEN_3_5).block_size == 1088
    halved = QWEN_3_5["text_config"] | {"mamba_ssm_dtype": None}
    assert wm.Server(model=halved).block_size == 576
    assert wm.Server(model=layers(24, "gpt_oss")).block_size is None


def test_a_folder_or_a_file_is_read_and_its_code_is_not_run(tmp_path):
    config = QWEN_3_5 | {"auto_map": {"AutoConfig": "remote.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "remote.py").write_text("raise SystemExit")
    for model in (tmp_path, str(tmp_path), tmp_path / "config.json"):
        assert wm.Server(model=model) == wm.Server(model=QWEN_3_5)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"text_config": layers(48, "llama4_text")}, "Chunked local attention"),
        ({"layer_types": ["chunked_attention"]}, "Chunked local attention"),
        (layers(6, "t5", is_encoder_decoder=True), "encoder-decoder"),
        (layers(6, cross_attention_layers=[3]), "Cross-attention"),
        (layers(6, "bert"), "An encoder"),
        ({"layer_types": ["novel"]}, "'novel'"),
        ({"layer_types": [["full_attention"]]}, "A layer of type"),
        (mixed(5, 1) | {"head_dim": 256, "global_head_dim": 512}, "different block sizes"),
        (mixed(5, 1) | {"per_layer_config": {"05": {"head_dim": 512}}}, "different block sizes"),
        (layers(6, mamba_d_state=16), "mamba_d_state"),
        (layers(6, sliding_window=[8, None]), "sliding_window"),
        ({"layer_types": ["mamba", "attention"]}, "Give block_size"),
        (layers(10**9), "num_hidden_layers"),
        ("no/such/config.json", "cannot be read"),
        (3, "model must be"),
    ],
)
def test_what_is_not_modelled_is_refused_by_name(model, words):
    with pytest.raises(wm.WhymissError, match=words):
        wm.Server(model=model)


def test_groups_and_a_model_are_not_both_taken():
    with pytest.raises(wm.WhymissError, match="not both"):
        wm.Server(["full"], model=layers(2))


@pytest.mark.filterwarnings("ignore:.*prompts")
def test_a_saved_replay_keeps_the_groups_and_cannot_name_a_model(tmp_path):
    rows = [{"prompt_token_ids": ids("shared", 64) + ids(n, 40)} for n in range(3)]
    replay = wm.replay(rows, 16, server=wm.Server(model=mixed(1, 1)))
    path = replay.save(tmp_path / "replay.json")
    assert wm.load(path).requests.cached_tokens.tolist() == [0, 0, 64]
    text = path.read_text()
    assert '"model":null' in text
    path.write_text(text.replace('"model":null', '"model":"no/such/config.json"'))
    with pytest.raises(wm.WhymissError, match="damaged"):
        wm.load(path)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "gpt_oss", "qwen3_next", "mistral"])
def test_a_config_without_layer_types_means_what_transformers_makes_of_it(family):
    config = pytest.importorskip("transformers").AutoConfig.for_model(family)
    left_out = ("layer_types", "sliding_window", "_sliding_window_pattern")
    bare = {name: value for name, value in config.to_dict().items() if name not in left_out}
    assert wm.Server(model=bare) == wm.Server(model=config)
