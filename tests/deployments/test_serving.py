"""The statistics of a running server: its timeline, and what a fall can be said to show."""

import json

import pandas as pd
import pytest
from typer.testing import CliRunner

import whymiss as wm
from tests.paths import SAMPLES
from whymiss.cli import app

COLD = (SAMPLES / "vllm" / "logs" / "cold.log").read_text()
DAYS = [(80, "12-24"), (5, "12-26")]


def line(second, rate, engine=0, usage=40, waiting=0, tail="", day="08-05"):
    return (
        f"(APIServer pid=1) INFO {day} 12:{second // 60:02}:{second % 60:02} [loggers.py:257] "
        f"Engine {engine:03}: Avg prompt throughput: 900.0 tokens/s, Avg generation throughput: "
        f"50.0 tokens/s, Running: 4 reqs, Waiting: {waiting} reqs, GPU KV cache usage: "
        f"{usage:.1f}%, Prefix cache hit rate: {rate:.1f}%{tail}\n"
    )


def falling(**after):
    """Engine 1 falls from 80% to 30% at 12:01:40, and engine 0 holds."""
    return "".join(
        line(10 * n, 75) + (line(10 * n, 80, 1) if n < 10 else line(10 * n, 30, 1, **after))
        for n in range(20)
    )


def headline(log):
    return log._analysis.headline()


def test_a_log_opens_without_its_start_and_has_a_row_for_each_line():
    log = wm.load(line(0, 30) + line(0, 50, 1, 90, 7, ", External prefix cache hit rate: 12.5%"))
    first, second = log.timeline.to_dict("records")
    assert pd.isna(first["external_hit_rate"])
    assert second == {
        "time": pd.Timestamp("2000-08-05 12:00:00"),
        "engine": 1,
        "hit_rate": 0.5,
        "external_hit_rate": 0.125,
        "kv_usage": 0.9,
        "running": 4,
        "waiting": 7,
    }
    assert "30.0% to 50.0%, across 2 engines" in headline(log)
    assert "torch.compile" not in headline(log)
    assert (log.came_up, log.findings, wm.diff(log, log).findings) == (True, [], [])


def test_a_fall_is_named_with_what_moved_and_no_cause():
    said = headline(wm.load(falling(usage=98, waiting=20)))
    assert "Engine 1's hit rate fell from 80% to 30% between 08-05 12:01:30 and 12:01:40" in said
    assert "KV cache usage went from 40% to 98% and waiting requests went from 0 to 20." in said
    assert "does not show why" in said
    assert "did not move with it" in headline(wm.load(falling()))


@pytest.mark.parametrize("busy", [range(20, 28), range(15, 60)], ids=["a spike", "a lead"])
def test_pressure_is_named_if_it_passes_or_comes_before_a_slow_fall(busy):
    lines = (
        line(10 * n, min(max(120 - 2 * n, 30), 80), usage=98 if n in busy else 40)
        for n in range(60)
    )
    assert "Meanwhile KV cache usage went from 40% to 98%." in headline(wm.load("".join(lines)))


def test_processes_that_share_a_log_are_engines_of_their_own():
    lines = (
        line(10 * n, rate).replace("APIServer pid=1", f"ServeReplica:llm pid={rate}, ip=10.0.0.1")
        for n in range(12)
        for rate in (80, 30)
    )
    log = wm.load("".join(lines))
    assert log.timeline.groupby("engine").hit_rate.nunique().tolist() == [1, 1]
    assert "fell" not in headline(log)


@pytest.mark.parametrize("days", [["02-28", "03-01", "03-02"], ["02-28", "02-29", "03-01"]])
def test_days_around_the_end_of_february_keep_their_dates(days):
    timeline = wm.load("".join(line(0, 30, day=day) for day in days)).timeline
    assert timeline.time.dt.strftime("%m-%d").tolist() == days


def test_one_odd_line_and_a_restart_are_no_falls():
    assert "fell" not in headline(wm.load("".join(line(n, 80 - 60 * (n == 5)) for n in range(12))))
    before, after = ("".join(line(n, rate, day=day) for n in range(6)) for rate, day in DAYS)
    assert "fell" in headline(wm.load(before + after))
    assert "fell" not in headline(wm.load(before + COLD + after))


def test_a_log_leads_with_serving_once_that_is_most_of_it():
    assert headline(wm.load(COLD)).startswith("The compile cache")
    log = wm.load(COLD + "".join(line(60 * n, 30, day="12-26") for n in range(30)))
    assert headline(log).startswith("The last prefix-cache hit rate that it logged is 30.0%. ")
    assert "The compile cache" in headline(log)


def test_a_collector_gives_the_year_and_containers_name_the_engines():
    lines = (f"{pod}  | 2026-08-05T10:00:0{n}Z {line(n, 30)}" for n in range(2) for pod in "ab")
    table = wm.load("".join(lines)).timeline
    assert table.engine.nunique() == 2
    assert table.time.max() == pd.Timestamp("2026-08-05 10:00:01")


def test_the_chart_has_a_line_for_each_engine_and_a_saved_log_keeps_them(tmp_path):
    log = wm.load(falling())
    assert [list(one.get_ydata()) for one in log.plot().axes[0].lines] == [
        [0.75] * 20,
        [0.8] * 10 + [0.3] * 10,
    ]
    saved = log.save(tmp_path / "log.json")
    assert wm.load(saved).timeline.equals(log.timeline)
    printed = json.loads(CliRunner().invoke(app, ["explain", str(saved), "--json"]).stdout)
    assert len(printed["timeline"]) == 40
    with pytest.raises(wm.WhymissError, match="lines of statistics"):
        wm.load(COLD.partition("Avg prompt")[0]).plot("timeline")


def test_an_investigation_takes_it_for_no_start(tmp_path):
    (tmp_path / "tail.log").write_text(falling())
    found = wm.investigate(tmp_path)
    assert found.starts.empty
    assert "fell from 80% to 30%" in " ".join(str(found).split())
    (tmp_path / "cold.log").write_text(COLD)
    assert len(wm.investigate(tmp_path).starts) == 1
