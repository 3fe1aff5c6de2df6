"""Traces that real torch wrote, each with a cause known from how it was made."""

import pytest

import whymiss as wm
from tests.paths import FIXTURES

RELEASES = ["2.11", "2.13", "2.16"]


def trace(name, release="2.13"):
    return FIXTURES / "traces" / release / f"{name}.log.gz"


def changes(result):
    return {
        (found.cause, found.subject): (found.before, found.after, found.where)
        for found in result.findings
        if found.cause != "first_compile"
    }


@pytest.mark.parametrize(
    ("release", "name", "cause", "subject", "before", "after"),
    [
        *((r, "change_code", "graph", "forward", None, None) for r in RELEASES),
        *((r, "change_dtype", "dtype", "x", "float32", "float64") for r in RELEASES),
        *((r, "change_inductor_flag", "setting", "epilogue_fusion", True, False) for r in RELEASES),
        ("2.13", "change_env", "setting", "cache_key_tag", "", "build-2"),
        ("2.13", "change_grad_mode", "global_state", "grad_mode", False, True),
        ("2.13", "change_shape", "shape", "x", (4, 16), (8, 16)),
        ("2.13", "change_threads", "global_state", "num_threads", 1, 2),
    ],
)
def test_one_change_gives_one_finding(release, name, cause, subject, before, after):
    (found,) = wm.diff(trace("cold", release), trace(name, release)).findings
    assert (found.cause, found.subject, found.before, found.after) == (
        cause,
        subject,
        before,
        after,
    )
    missed = wm.load(trace(name, release)).compiles.iloc[0]
    assert found.cost == pytest.approx(missed.seconds - missed.phases["dynamo"])
    assert found.advice


@pytest.mark.parametrize(
    ("release", "before", "after"),
    [
        *((release, "cold", "warm") for release in RELEASES),
        ("2.13", "cold", "comment_only_edit"),
        ("2.13", "dynamic", "dynamic_other_size"),
    ],
)
def test_a_hit_blames_nothing_and_says_where_the_time_went(release, before, after):
    comparison = wm.diff(trace(before, release), trace(after, release))
    assert comparison.findings == []
    assert "No miss" in str(comparison)
    assert "Cache lookup and load" in " ".join(str(comparison).split())


def test_an_edit_comes_with_the_graph_diff():
    (found,) = wm.diff(trace("cold"), trace("change_code")).findings
    edits = [line for line in found.evidence["graph diff"].splitlines()[2:] if line[0] in "+-"]
    assert "silu" in edits[0]
    assert "gelu" in edits[-1]


def test_a_memory_address_in_the_key_text_is_not_a_change():
    (found,) = wm.diff(trace("cold"), trace("change_threads")).findings
    assert found.evidence["changed key components"] == "cpp_runtime_thread_count: 1 -> 2"


def test_guard_miss():
    (found,) = wm.diff(trace("dynamic"), trace("dynamic_far_size")).findings
    assert (found.cause, found.subject) == ("guard_miss", "x")
    assert "x.size()[0] <= 4096" in found.before
    assert [one.cause for one in wm.load(trace("dynamic_far_size")).findings] == ["guard_miss"]


def test_renamed_argument():
    (found,) = wm.diff(trace("cold_with_aot_key"), trace("rename_argument")).findings
    assert (found.cause, found.before, found.after) == ("needless_key", "x", "h")


def test_the_same_key_missing_again_is_an_absent_entry():
    first, again = wm.load(trace("graph_breaks")), wm.load(trace("graph_breaks"))
    assert not wm.diff(first, again).findings
    for compiled in again._analysis.trace.compiles:
        compiled.start += 3600
    (found,) = wm.diff(first, again).findings
    assert (found.cause, found.where) == ("absent", ("0/0", "1/0", "2/0", "3/0"))


def test_a_run_with_caching_off_saves_nothing_for_the_next():
    (found,) = wm.diff(trace("caches_disabled"), trace("cold")).findings
    assert found.cause == "absent"
    assert "caching off" in found.summary


@pytest.mark.parametrize(("old", "new"), [("2.11", "2.13"), ("2.13", "2.16")])
def test_a_new_release_is_reported_without_its_consequences(old, new):
    (found,) = wm.diff(trace("cold", old), trace("cold", new)).findings
    assert (found.cause, found.subject) == ("version", "torch")
    assert (found.before[:4], found.after[:4]) == (old, new)


@pytest.mark.parametrize(
    ("name", "cause", "subject"),
    [
        ("cold", "first_compile", "MLP.forward"),
        ("backward", "first_compile", "MLP.forward"),
        ("cache_bypass", "uncached", "Unsupported post grad custom pass"),
        ("caches_disabled", "uncached", "force_disable_caches"),
    ],
)
def test_a_single_run_gives_its_one_cause(name, cause, subject):
    assert [(one.cause, one.subject) for one in wm.load(trace(name)).findings] == [(cause, subject)]


@pytest.mark.parametrize("release", RELEASES)
def test_each_recompile_is_compared_with_the_right_earlier_compile(release):
    assert changes(wm.load(trace("recompiles", release))) == {
        ("dtype", "x"): ("float32", "float64", ("0/1",)),
        ("value", "mode"): ("pos", "neg", ("0/2",)),
        ("value", "extra"): (0, 1, ("0/3",)),
        ("global_state", "grad_mode"): (True, False, ("0/4",)),
        ("shape", "x"): ((4, 8), (6, 8), ("0/5",)),
        ("value", "SCALE"): (2, 3, ("0/6",)),
    }


@pytest.mark.parametrize("release", RELEASES)
def test_recompile_limit(release):
    assert changes(wm.load(trace("recompile_limit", release))) == {
        ("value", "tag"): ("a", "c", ("0/1", "0/2")),
        ("recompile_limit", "f"): (None, "recompile_limit (3)", ("0/3",)),
    }


def test_the_code_after_a_graph_break_is_a_first_compile():
    run = wm.load(trace("graph_breaks"))
    costs = {found.subject: found.cost for found in run.findings}
    assert set(costs) == {"f", "app.py:9", "app.py:11", "app.py:13"}
    assert sum(costs.values()) == pytest.approx(run.compiles.seconds.sum())
    assert costs["f"] > 0.98 * run.compiles.seconds.sum()


def test_phases_add_up_to_torchs_own_total():
    (row,) = wm.load(trace("cold")).compiles.itertuples()
    assert row.shapes == {"x": (4, 16)}
    assert set(row.phases) == {"dynamo", "aot_autograd", "cache_load", "inductor", "cpp"}
    assert sum(row.phases.values()) == row.seconds == pytest.approx(4.688, abs=0.02)
    assert row.phases["inductor"] + row.phases["cpp"] == pytest.approx(3.904, rel=0.1)


def test_a_backward_counts_towards_its_forward():
    (row,) = wm.load(trace("backward")).compiles.itertuples()
    assert row.seconds == pytest.approx(22.53 + 13.2, abs=0.05)
    assert row.code.count("# AOT ID") == 2


@pytest.mark.filterwarnings("ignore:.*checksum")
def test_every_public_tlparse_log_loads_and_draws(outside_data, tmp_path):
    phases = set()
    for path in (outside_data / "tlparse").iterdir():
        if path.name != "LICENSE":
            run = wm.load(path)
            phases.update(*run.compiles.phases)
            assert "data:image/png" in run.to_html(tmp_path / "report.html").read_text()
    assert {"triton", "autotune", "cuda_graphs"} <= phases


def test_the_second_miss_under_a_reused_id_is_explained(outside_data):
    run = wm.load(outside_data / "tlparse" / "cache_hit_miss.log.gz")
    assert list(run.compiles.query("id == '1/0'").fx_cache) == ["miss", "hit", "miss"]
    (found,) = (one for one in run.findings if one.cause == "graph")
    assert "-            sub = child_3 - child_4" in found.evidence["graph diff"]
