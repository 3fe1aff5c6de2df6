"""A start-up log or a metrics page as the server of a replay."""

import json

import pytest
from typer.testing import CliRunner

import whymiss as wm
from tests.paths import SAMPLES
from tests.prefix.traffic import ids
from whymiss.cli import app

COLD, METRICS = SAMPLES / "vllm" / "logs" / "cold.log", SAMPLES / "vllm" / "metrics.txt"
ROWS = [{"prompt_token_ids": ids("shared", 64) + ids(n, 40)} for n in range(3)]


def log(*messages, release="0.35.0", **arguments):
    lines = [f"vLLM API server version {release}", f"non-default args: {arguments}", *messages]
    return "".join(f"INFO 03-02 09:00:00 [core.py:1] {line}\n" for line in lines)


def sized(blocks, per_request, length):
    return (
        f"GPU KV cache size: {int(blocks / per_request * length):,} tokens, Maximum concurrency "
        f"for {length:,} tokens per request: {blocks / per_request:.2f}x"
    )


def page(**labels):
    pairs = ",".join(f'{name}="{value}"' for name, value in labels.items())
    return f"# TYPE vllm:cache_config_info gauge\nvllm:cache_config_info{{{pairs}}} 1.0\n"


def served(server, **options):
    replay = wm.replay(ROWS, server=server, **options)
    return replay._analysis.simulation.setup.server, " ".join(replay.notes)


def test_a_real_log_gives_the_pool_and_the_limits():
    server, notes = served(COLD)
    assert server == wm.Server(
        block_size=16,
        num_blocks=64,
        max_num_seqs=4,
        max_num_batched_tokens=256,
        async_scheduling=False,
    )
    assert "Read from the start-up log: vLLM 0.35; block_size=16; num_blocks=64" in notes
    assert "Assumed: full attention in every layer." in notes
    assert served(wm.load(COLD)) == served(str(COLD)) == (server, notes)


def test_a_real_metrics_page_gives_the_pool_and_says_what_it_lacks():
    server, notes = served(METRICS)
    assert server == wm.Server(block_size=16, num_blocks=64)
    assert "Assumed: full attention in every layer; max_num_seqs=256" in notes
    assert "far too high" not in notes


def test_stated_settings_override_logged_ones():
    server, notes = served([COLD, METRICS, wm.Server(["full", "recurrent"]), {"max_num_seqs": 256}])
    assert server.groups == ("full", "recurrent")
    assert (server.max_num_seqs, server.max_num_batched_tokens) == (256, 256)
    assert "Given: groups; max_num_seqs." in notes
    assert served(COLD, num_blocks=9)[0].num_blocks == 9
    assert served(COLD, block_size=32)[0].num_blocks == 32


def test_a_recurrent_models_size_in_tokens_is_not_blocks_times_block_size():
    text = log(
        "Resolved architecture: Qwen3_5MoeForConditionalGeneration",
        "Resolved architecture: Qwen3_5MoeMTP",
        "Setting attention block size to 512 tokens to ensure that attention page size is >= "
        "mamba page size.",
        sized(1000, 16 + 3 * 3, 8192),
    )
    server, notes = served(text)
    assert (server.groups.count("recurrent"), server.block_size, server.num_blocks) == (
        3,
        512,
        1000,
    )
    assert "as is usual for Qwen3.5" in notes
    assert wm.load(text).num_blocks is None


@pytest.mark.parametrize(("is_async", "window_blocks"), [(False, 35), (True, 67)])
def test_the_config_of_the_logged_model_gives_its_windows(tmp_path, is_async, window_blocks):
    config = {"model_type": "gpt_oss", "num_hidden_layers": 4, "sliding_window": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    text = log(
        "Chunked prefill is enabled with max_num_batched_tokens=512.",
        sized(777, 256 + window_blocks, 4096),
        model=str(tmp_path),
        block_size=16,
        async_scheduling=is_async,
    )
    server, notes = served(text)
    assert (server.groups, server.num_blocks) == (("sliding:32", "full"), 777)
    assert "from the model's config" in notes
    assert str(tmp_path) not in notes


def test_a_pool_that_full_attention_cannot_explain_is_flagged():
    assert "far too high" in served(log(sized(777, 291, 4096), block_size=16))[1]
    assert "far too high" not in served(log(sized(777, 256, 4096), block_size=16))[1]
    server, notes = served(log(sized(777, 63, 1000), block_size=16))
    assert server.num_blocks == 777
    assert "far too high" not in notes


def test_an_older_release_keeps_its_keys_and_gets_the_hybrid_rules_of_0_35():
    text = log("Resolved architecture: GptOssForCausalLM", release="0.11.0")
    assert "vllm-0.11" in repr(wm.replay(ROWS, server=text))
    assert "older than vLLM 0.35" in served(text)[1]
    assert wm.replay(
        ROWS, rules="vllm-0.20", server=text
    )._analysis.simulation.setup.rules == wm.Rules("vllm-0.20")


def test_the_notes_name_server_features_that_are_not_modelled():
    text = log(
        enable_prefix_caching=False,
        data_parallel_size=2,
        speculative_config={"num_speculative_tokens": 3},
    )
    notes = served(text)[1]
    for words in (
        "Prefix caching is off",
        "replicas to 2",
        "server's speculative",
        "unbounded pool",
    ):
        assert words in notes


def test_a_metrics_page_shows_state_a_window_and_the_interval():
    sizes = {"block_size": 16, "num_gpu_blocks": 90}
    server = served(page(**sizes, mamba_block_size=16, prefix_cache_retention_interval=None))[0]
    assert server == wm.Server(
        ["recurrent", "full"], block_size=16, num_blocks=90, prefix_cache_retention_interval=None
    )
    server, notes = served(page(**sizes, sliding_window=48))
    assert server.groups == ("sliding:48",)
    assert "older than vLLM 0.35" in notes


@pytest.mark.parametrize(
    ("server", "words"),
    [
        (SAMPLES / "multi-lora.jsonl", "not a replay"),
        ([], "server must be"),
        ([COLD, {"max_seqs": 3}], "max_num_seqs"),
        ([COLD, {"block_size": "large"}], "block_size must be"),
        ([COLD, {"groups": "full", "model": {}}], "not both"),
        (log("Resolved architecture: Llama4ForConditionalGeneration"), "Chunked local attention"),
    ],
)
def test_an_invalid_server_argument_is_refused(server, words):
    with pytest.raises(wm.WhymissError, match=words):
        served(server)


def test_the_command_takes_a_server_and_its_options(tmp_path):
    (path := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, ROWS)))

    def run(*options):
        return CliRunner().invoke(app, ["replay", str(path), "--json", *map(str, options)])

    def cached(*options):
        return [row["cached_tokens"] for row in json.loads(run(*options).stdout)["requests"]]

    hybrid = ("--server", METRICS, "--groups", "full,sliding:32")
    assert cached(*hybrid) == [0, 0, 64]
    assert cached(*hybrid, "--retention-interval", "all") == [0, 64, 64]
    assert cached("--groups", "full,sliding:32", "--retention-interval", 64) == [0, 64, 64]
    assert "number of tokens" in str(run(*hybrid, "--retention-interval", "often").exception)


def test_the_pools_of_two_starts_are_not_mixed():
    assert "windows or recurrent state" not in served([COLD, METRICS])[1]
    server, notes = served([COLD, page(block_size=16, num_gpu_blocks=4000)])
    assert server.num_blocks == 4000
    assert "disagree on num_blocks (64 and 4000)" in notes
    assert "windows or recurrent state" not in notes


def test_a_block_size_that_is_unlikely_with_recurrent_state_is_noted():
    assert "Give the server's own block_size" in served(wm.Server(["full", "recurrent"]))[1]
    assert "own block_size" not in served(wm.Server(["full", "recurrent"], block_size=528))[1]


CONFIG = {"num_hidden_layers": 32, "num_attention_heads": 8, "hidden_size": 1024}
"""128 KiB a token in 16 bits, so 512 blocks of 16 to a GiB."""


@pytest.mark.parametrize(
    ("text", "is_async"),
    [
        (log(), True),
        (log(async_scheduling=False), False),
        (log("Async scheduling will be disabled because it is not supported"), False),
        (log(release="0.11.0"), False),
    ],
)
def test_scheduling_is_async_unless_the_log_shows_otherwise(text, is_async):
    assert served(text)[0].async_scheduling is is_async


@pytest.mark.parametrize(("method", "drafts"), [("mtp", 3), ("eagle3", 3), ("ngram", 0)])
def test_drafts_are_read_for_the_methods_that_change_hits(method, drafts):
    config = f"speculative_config=SpeculativeConfig(method='{method}', num_spec_tokens=3)"
    server, notes = served(log(f"Initializing a V1 LLM engine (v0.35.0) with config: {config}"))
    assert server.speculative_tokens == drafts
    assert ("leaves out this server's speculative" in notes) == (not drafts)


def test_the_cpu_tier_is_sized_from_the_best_evidence_at_hand():
    given = {"block_size": 16, "kv_offloading_size": 4.0, "tensor_parallel_size": 2}
    memory = "Available KV cache memory: 0.5 GiB", sized(700, 256, 4096)
    assert served(log(*memory, **given))[0].offload_blocks == 2800
    assert served([log(**given), {"model": CONFIG}])[0].offload_blocks == 2048
    assert served([log(**given, kv_cache_dtype="fp8"), {"model": CONFIG}])[0].offload_blocks == 4096
    assert "a CPU tier that never evicts" in served(log(**given))[1]
    assert "leaves out this server's CPU tier" in served([log(**given), {"groups": "recurrent"}])[1]
    tier = 'vllm:kv_offload_config_info{cpu_num_chunks="50",cpu_blocks_per_chunk="4"} 1.0\n'
    assert served(page(block_size=16, kv_offloading_size=4.0) + tier)[0].offload_blocks == 200


def test_the_caches_dtype_sets_the_memory_of_a_block():
    table = wm.replay(ROWS, server=log(block_size=16, kv_cache_dtype="fp8_e4m3")).capacity(CONFIG)
    assert set(table.num_blocks / table.gib) == {1024}


def test_the_log_says_how_many_groups_there_are():
    groups = f"kv cache group sizes {(32,) * 7}"
    server, _ = served(log("Resolved architecture: Gemma3ForCausalLM", groups))
    assert (server.groups, server.block_size) == ((*["sliding:1024"] * 6, "full"), 32)
    assert "far too high" in served(log(groups))[1]
