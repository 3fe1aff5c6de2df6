import json
import shutil
import subprocess
import sys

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
    refused = whymiss(log)
    assert (refused.returncode, "log.jsonl, line 2" in refused.stderr) == (2, True)
    assert "Skipped 1 bad line" in whymiss(log, "--skip-bad-lines").stdout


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
