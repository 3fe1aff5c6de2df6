"""Cache entries that no start used are no fault."""

import json

import whymiss as wm

LOG = f"""\
INFO 06-10 12:00:03 [core.py:156] Initializing a V1 LLM engine (v0.35.0) with config: model='a/b'
INFO 06-10 12:00:11 [decorators.py:322] Directly load AOT compilation from path \
/cache/torch_compile_cache/torch_aot_compile/{"85" * 32}/rank_0_0/model
INFO 06-10 12:00:11 [monitor.py:62] torch.compile took 5.57 s in total
INFO 06-10 12:00:12 [core.py:445] init engine (profile, create kv cache, warmup model) took 6.51 s
"""


def test_old_entries_are_expected_beside_a_start_that_hit(tmp_path):
    for key, seconds in {"094695587d": 600, "37a97334e4": 1234}.items():
        (entry := tmp_path / "torch_compile_cache" / key / "rank_0_0/backbone").mkdir(parents=True)
        hashes = dict.fromkeys(["config_hash", "code_hash", "compiler_hash"], "72b1")
        factors = {"env": {"VLLM_ENGINE_READY_TIMEOUT_S": seconds}, **hashes}
        (entry / "cache_key_factors.json").write_text(json.dumps(factors))
    assert [found.expected for found in wm.investigate(tmp_path).findings] == [False]
    (tmp_path / "warm.log").write_text(LOG)
    assert [found.expected for found in wm.investigate(tmp_path).findings] == [True]
