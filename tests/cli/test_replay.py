import json
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import whymiss as wm
from tests.paths import FIXTURES, SAMPLES
from whymiss.cli import app

SAMPLE = SAMPLES / "multi-lora.jsonl"


def whymiss(*arguments):
    command = [sys.executable, "-m", "whymiss", "replay", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True)


def test_json_holds_the_tables_and_the_fixes():
    done = whymiss(SAMPLE, "--num-blocks", 36, "--what-if", "--json", "--fail-on", "wrong_hit")
    report = json.loads(done.stdout)
    assert done.returncode == 0
    assert sum(row["cached_tokens"] for row in report["requests"]) == 216
    assert [row["cause"] for row in report["what_if"]] == ["volatile_text", "evicted"]


def test_an_old_release_fails_on_a_reloaded_adapter():
    log = FIXTURES / "prefix" / "exchanges.jsonl.gz"
    adapters = ["--adapter", "sql=adapters/sql", "--adapter", "support=adapters/support"]
    done = whymiss(log, "--rules", "vllm-0.20", *adapters, "--fail-on", "wrong_hit")
    assert done.returncode == 1
    assert "[wrong_hit] sql" in done.stdout
    assert "assumed" not in done.stdout.lower()


def test_a_bad_line_is_refused_or_skipped(tmp_path):
    (log := tmp_path / "log.jsonl").write_text('{"prompt_token_ids": [1]}\n{oops\n')
    refused = whymiss(log, "--strict")
    assert (refused.returncode, "log.jsonl, line 2" in refused.stderr) == (2, True)
    assert "Skipped 1 bad line" in whymiss(log).stdout


def test_a_piped_log_is_saved_with_a_word_about_its_prompts(tmp_path):
    command = [sys.executable, "-m", "whymiss", "replay", "-", "--save", tmp_path / "saved.json"]
    log = SAMPLES / "support-desk.jsonl"
    ended = subprocess.run(command, input=log.read_text(), capture_output=True, text=True)
    assert "saved.json holds prompts" in ended.stderr
    assert ended.stdout == f"{wm.load(tmp_path / 'saved.json')}\n" == f"{wm.replay(log)}\n"


def test_an_output_never_overwrites_the_input(tmp_path):
    log = shutil.copy(SAMPLES / "support-desk.jsonl", tmp_path / "log.jsonl")
    ended = CliRunner().invoke(app, ["replay", str(log), "--save", str(log)])
    assert "would overwrite" in str(ended.exception)


def invoked(*arguments):
    return CliRunner().invoke(app, ["replay", *map(str, arguments)])


def test_the_plan_is_printed_and_its_log_written(tmp_path):
    fixed = tmp_path / "fixed.jsonl"
    plan = json.loads(invoked(SAMPLE, "--fixed-log", fixed, "--json").stdout)["plan"]
    assert [step["cause"] for step in plan] == ["volatile_text"]
    assert wm.replay(fixed).hit_rate == pytest.approx(plan[-1]["hit_rate"])
    assert "move the volatile text" in invoked(SAMPLE, "--plan").stdout.partition("Plan:")[2]


def test_one_request_is_explained():
    printed = invoked(SAMPLE, "--explain", "clock-2").stdout
    assert "Request clock-1:" in printed
    assert "volatile_text" in printed.partition("Request clock-2:")[2]
    assert "No request has the id" in str(invoked(SAMPLE, "--explain", "nobody").exception)


@pytest.mark.parametrize(("least", "status"), [(0.1, 0), (0.9, 1)])
def test_a_low_hit_rate_fails(least, status):
    assert invoked(SAMPLE, "--min-hit-rate", least).exit_code == status


def test_the_servers_own_rate_is_what_fails(tmp_path):
    row = {"prompt_token_ids": list(range(640)), "cached_tokens": 0}
    (log := tmp_path / "log.jsonl").write_text(f"{json.dumps(row)}\n" * 9)
    assert invoked(log, "--min-hit-rate", 0.5).exit_code == 1


def test_a_field_is_named_by_its_path(tmp_path):
    rows = [{"prompt_token_ids": list(range(200)), "hop": {"box": box}} for box in "ab"]
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    report = json.loads(invoked(log, "--field", "replica=hop.box", "--json").stdout)
    assert [(row["replica"], row["cached_tokens"]) for row in report["requests"]] == [
        ("a", 0),
        ("b", 0),
    ]
