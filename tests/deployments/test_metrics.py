import pytest
from hypothesis import given

import whymiss as wm
from tests.mutation import mutations, read_with
from tests.paths import SAMPLES
from whymiss.deployments import metrics

RECORDED = SAMPLES / "vllm" / "metrics.txt"


def page(hits, queries, engine=0, created=100, name="prefix_cache"):
    labels = f'{{engine="{engine}",model_name="m"}}'
    return (
        f"vllm:{name}_hits_total{labels} {hits}\nvllm:{name}_hits_created{labels} {created}\n"
        f"vllm:{name}_queries_total{labels} {queries}\n"
    )


def config(engine=0, blocks=64, caching=True):
    labels = f'block_size="16",enable_prefix_caching="{caching}",engine="{engine}"'
    return f'vllm:cache_config_info{{{labels},num_gpu_blocks="{blocks}"}} 1.0\n'


def test_a_recorded_page_gives_the_hit_rate_and_the_pool():
    recorded = wm.load(RECORDED)
    assert (recorded.hit_rate, recorded.block_size, recorded.num_blocks) == (848 / 2825, 16, 64)


def test_engines_are_summed_and_the_pool_is_one_engines():
    both = wm.load(page(10, 100) + page(50, 100, engine=1) + config(0, 128) + config(1, 128))
    assert (both.hit_rate, both.num_blocks) == (0.3, 64)
    assert both.engines["hit_rate"].tolist() == [0.1, 0.5]


def test_old_and_new_names_are_not_added():
    both = wm.load(page(10, 100) + page(10, 100, name="gpu_prefix_cache"))
    assert both.engines[["hits", "queries"]].values.tolist() == [[10, 100]]


@pytest.mark.parametrize(
    "text",
    [
        page(25, 100, name="gpu_prefix_cache"),
        page(25, 100).replace("vllm:", "vllm_"),
        "HTTP/1.1 200 OK\n\n" + page("2.5e+01", "100 1798167392000"),
        page(1, 10) + page(25, 100),
        '# TYPE vllm:gpu_prefix_cache_hit_rate gauge\nvllm:gpu_prefix_cache_hit_rate{m="m"} 0.25\n',
        'sglang:prompt_tokens_total{m="m"} 100\n'
        'sglang:cached_tokens_total{m="m",cache_source="a"} 20\n'
        'sglang:cached_tokens_total{m="m",cache_source="b"} 5\n',
    ],
)
def test_other_forms_of_page(text):
    assert wm.load(text).hit_rate == 0.25


def test_diff_gives_the_rate_between_two_pages():
    assert wm.diff(page(10, 100), page(100, 200)).hit_rate == 0.9
    assert wm.diff(page(10, 100), page(10, 100)).hit_rate is None


@pytest.mark.parametrize("after", [page(5, 20, created=200), page(50, 200, created=200)])
def test_diff_notices_a_restart(after):
    change = wm.diff(page(10, 100), after)
    assert change.hit_rate == 0.25
    assert "restarted" in change.notes[0]


def test_pages_in_the_wrong_order_are_refused():
    with pytest.raises(wm.WhymissError, match="Swap them"):
        wm.diff(page(100, 200), page(10, 100))


def test_caching_that_is_off_is_a_finding():
    (finding,) = wm.load(page(0, 0) + config(caching=False)).findings
    assert (finding.cause, finding.subject) == ("uncached", "enable_prefix_caching")


@pytest.mark.parametrize("value", ["NaN", "-1", "ten", ""])
def test_a_bad_sample_is_refused_with_its_line(value):
    with pytest.raises(wm.WhymissError, match="line 3"):
        wm.load(page(1, value))


@given(mutations((page(10, 100) + config()).encode()))
def test_a_damaged_page_gives_a_result_or_an_error(tmp_path_factory, data):
    path = tmp_path_factory.getbasetemp() / "mutated.txt"
    path.write_bytes(data)
    try:
        result = read_with(metrics, path)
        assert result.hit_rate is None or 0 <= result.hit_rate <= 1
        assert repr(result) + repr(wm.diff(result, RECORDED))
    except wm.WhymissError as error:
        assert error.reason


def test_ray_serves_names_are_read():
    lines = [
        f'ray_vllm_prefix_cache_{name}_total{{ReplicaId="r{replica}",engine="0"}} {value}.0\n'
        for replica in range(2)
        for name, value in (("queries", 1000), ("hits", 200 + 200 * replica))
    ]
    metrics = wm.load("".join(lines))
    assert (metrics.hit_rate, len(metrics.engines)) == (0.3, 2)
