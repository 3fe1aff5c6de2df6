"""Tests the causes given when a server reports fewer cached tokens than were reusable."""

import pytest

import whymiss as wm
from tests.prefix.traffic import alarms, ids, replayed

SHARED = ids("shared", 3000)


def calls(*cached, gaps=60, shared=SHARED, scale=1.0, **labels):
    """Requests that share a prefix, with what the server reported for each."""
    rows, now = [], 1.7e9
    for number, count in enumerate(cached):
        now += gaps[number] if isinstance(gaps, list) else gaps
        prompt = shared + ids(number, 100)
        usage = {"prompt_tokens": round(len(prompt) * scale), "cached_tokens": count}
        times = {"start_time": now, "end_time": now + 4}
        rows.append({"prompt_token_ids": prompt, "usage": usage, **times, **labels})
    return rows


def causes(rows):
    return [cause for cause, _ in alarms(replayed(rows))]


@pytest.mark.parametrize("scale", [0.8, 1.0, 1.25])
def test_rounding_and_another_tokenizer_raise_no_alarm(scale):
    assert causes(calls(0, *[int(3000 * scale) // 128 * 128] * 4, scale=scale)) == []


def test_a_cache_that_was_warm_before_the_log_is_no_fault():
    assert causes(calls(2944, 2944, 2944)) == []


def test_a_prefix_under_a_hosted_minimum_is_no_fault():
    rows = calls(0, 2944) + calls(0, 0, shared=ids("short", 700), gaps=200)
    assert causes(rows) == []


def test_a_miss_after_the_longest_gap_has_expired():
    [finding] = replayed(calls(0, 2944, 0, 2944, gaps=[0, 60, 600, 60])).findings[1:2]
    assert (finding.cause, finding.where, finding.cost) == ("expired", ("2",), 2992)


@pytest.mark.parametrize("gaps", [[0, 900, 600, 60], [0, 60, 200, 60]])
def test_no_expiry_if_the_gap_is_short_or_a_longer_one_hit(gaps):
    assert causes(calls(0, 2944, 0, 2944, gaps=gaps)) == ["unknown"]


def test_calls_that_start_together_are_concurrent():
    assert causes(calls(0, 0, 0, 2944, gaps=[0, 1, 1, 60])) == ["concurrent"]


def test_overlap_explains_nothing_on_a_server_where_overlapping_calls_hit():
    assert causes(calls(0, 2944, 0, gaps=[0, 0.5, 1])) == ["unknown"]


def test_a_server_that_never_caches_is_uncached():
    assert causes(calls(0, 0, 0, 0, 0)) == ["uncached"]


def test_reported_misses_are_ranked_by_cost():
    assert causes(calls(0, 0, 2944, 0, 0, gaps=[0, 30, 30, 999, 999])) == ["expired", "unknown"]


def test_reported_usage_does_not_change_the_misses_table():
    rows = calls(0, 0, 0, 0, 0)
    silent = [{"prompt_token_ids": row["prompt_token_ids"]} for row in rows]
    assert replayed(rows).misses.equals(replayed(silent).misses)
    assert (replayed(rows).observed_hit_rate, replayed(silent).observed_hit_rate) == (0, None)


def test_a_saved_replay_keeps_the_servers_figures(tmp_path):
    replay = replayed(calls(0, 2944, 0, gaps=[0, 60, 600]))
    with pytest.warns(UserWarning, match="prompts"):
        opened = wm.load(replay.save(tmp_path / "replay.json"))
    assert (opened.findings, opened.observed_hit_rate) == (
        replay.findings,
        replay.observed_hit_rate,
    )


def test_one_outlier_hit_does_not_rule_out_expiry():
    assert causes(calls(0, 2944, *[0] * 9, gaps=[0, 1500, *[1200] * 9])) == ["expired"]


def test_a_burst_after_an_idle_hour_expires_once_and_then_overlaps():
    rows = calls(0, 2944, 0, 0, 0, gaps=[0, 60, 3600, 0.1, 0.1])
    assert causes(rows) == ["concurrent", "expired"]


def test_calls_that_are_all_far_apart_do_not_show_that_caching_is_off():
    assert causes(calls(0, 0, 0, 0, 0, gaps=3600)) == ["expired"]


def test_caching_off_is_decided_for_each_model():
    rows = calls(0, 2944, 2944, 2944, base_model="one") + calls(0, 0, 0, 0, base_model="two")
    assert causes(rows) == ["uncached"]


def test_a_tokenizer_that_differs_only_on_the_users_text_raises_no_alarm():
    assert causes(calls(0, 2944, 2944, 2944, scale=2)) == []
