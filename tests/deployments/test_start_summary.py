"""What a log says besides its compiles: how it ended, where it stalled and how it serves."""

import pytest

import whymiss as wm
from tests.investigation.evidence import MADE_UP, causes, log, words

_REAL_NAMES = {"caching-off": "qwen-hybrid-caching-off", "hidden-stall": "stall"}
BANNER = "INFO 03-02 09:00:00 [api_server.py:1] vLLM API server version 0.25.1\n"


@pytest.fixture(params=["made up", "from a GPU"])
def path_of(request):
    if request.param == "made up":
        return lambda name: MADE_UP / f"{name}.log"
    folder = request.getfixturevalue("outside_data") / "gpu-logs"
    return lambda name: folder / f"{_REAL_NAMES.get(name, name)}.log.gz"


@pytest.fixture(params=[wm.load, wm.investigate])
def read(request, path_of):
    return lambda name: request.param(path_of(name))


def test_caching_that_is_off_and_a_hybrid_model(read):
    result = read("caching-off")
    assert ("uncached", "enable_prefix_caching") in causes(result)
    assert "Prefix caching is off. The model is hybrid" in words(result)


def test_a_start_that_never_came_up(read):
    assert "This start never came up" in words(read("died"))
    assert "never came up" not in words(read("next-start"))


@pytest.mark.parametrize("compare", [wm.diff, wm.investigate])
def test_the_start_after_one_that_died_blames_no_volume_and_finds_the_warm_up(compare, path_of):
    result = compare(path_of("died"), path_of("next-start"))
    assert causes(result) == [("first_compile", "eagle_head")]
    assert "The cache volume works" in words(result)
    assert "died before it stored eagle_head" in words(result)
    assert ": the warm-up run (+6" in words(result)
    assert "VLLM_CACHE_ROOT" not in words(result)


def test_a_stall_inside_a_logged_step(read):
    assert '143 s passed after "Warming up FlashInfer attention"' in words(read("hidden-stall"))


def test_sglangs_hit_rate_comes_from_its_prefill_batches(read, request):
    rate = "88.9%" if "GPU" in request.node.name else "87.1%"
    assert f"SGLang's hit rate is {rate}" in words(read("sglang"))
    assert "does not model SGLang's cache" in words(read("sglang"))


def test_sglangs_metrics():
    page = wm.load(MADE_UP / "sglang-metrics.txt")
    assert page.hit_rate == 0.5
    assert "does not model SGLang's cache" in words(page)
    counted = 'sglang:prompt_tokens_total{m="m"} 400.0\nsglang:cached_tokens_total{m="m"} 300.0\n'
    assert wm.load((MADE_UP / "sglang-metrics.txt").read_text() + counted).hit_rate == 0.75


def test_came_up_is_none_for_an_excerpt():
    died = (MADE_UP / "died.log").read_text()
    excerpt = died.split("\n", 2)[2]
    assert [wm.load(text).came_up for text in (log("cold"), died, excerpt)] == [True, False, None]


def test_the_error_that_ended_a_start_is_named_and_a_restart_is_another_start():
    crashed = (MADE_UP / "died.log").read_text() + (
        "ERROR 03-02 09:00:20 [core.py:1] torch.OutOfMemoryError: CUDA out of memory.\n"
        "ERROR 03-02 09:00:21 [core.py:1] RuntimeError: Engine core initialization failed.\n"
    )
    assert "never came up: line 8 raises torch.OutOfMemoryError" in words(wm.load(crashed))
    again = wm.load(crashed + (MADE_UP / "next-start.log").read_text().replace(" 09:", " 10:"))
    assert again.came_up
    assert "1 earlier start never came up" in words(again)


def test_graphs_that_are_captured_twice_add_up_and_kernels_have_their_phase():
    lines = {
        "00:30": "JIT kernel warmup finished in 30.00s.",
        "00:50": "Graph capturing finished in 20 secs, took 0.10 GiB",
        "01:15": "Graph capturing finished in 25 secs, took 0.10 GiB",
        "01:20": "Encoder graph capturing finished in 5 secs, took 0.10 GiB",
        "01:22": "init engine (profile, create kv cache, warmup model) took 82.00 s",
    }
    text = "".join(f"INFO 03-02 09:{time} [a.py:1] {line}\n" for time, line in lines.items())
    phases = dict(wm.load(BANNER + text).phases.values)
    assert phases == {"kernels": 30, "cuda_graphs": 50, "engine": 2}


def test_diff_explains_a_change_in_total_time_either_way():
    assert "38 s longer: torch.compile (+38 s)" in words(wm.diff(log("warm"), log("env-changed")))
    assert "39 s less: torch.compile (-35 s)" in words(wm.diff(log("cold"), log("warm")))
