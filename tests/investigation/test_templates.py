"""The templates work on what they ask for, with only their first cell changed."""

import shutil

import nbformat
import pytest

from tests.investigation.evidence import CACHE, LOGS, VARIABLE, causes, filled, log, words
from tests.paths import NOTEBOOKS, SAMPLES
from tests.prefix.traffic import ids


def run(name, **changed):
    notebook = nbformat.read(NOTEBOOKS / f"investigate-{name}.ipynb", as_version=4)
    first, *cells = (cell.source for cell in notebook.cells if cell.cell_type == "code")
    exec(first, names := {})
    exec("\n".join(cells), names := names | changed)
    return names["found"]


def test_a_slow_start_takes_the_archive_that_its_instructions_make(tmp_path):
    folder = filled(
        tmp_path / "evidence", {"earlier.log": log("cold"), "start.log": log("env-changed")}
    )
    shutil.make_archive(folder / "factors", "gztar", CACHE.parent, CACHE.name)
    found = run("slow-start", EVIDENCE=folder, REPORT=tmp_path / "report.html")
    assert causes(found) == [("setting", VARIABLE)]
    assert VARIABLE in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("evidence", "fixes"), [(SAMPLES / "multi-lora.jsonl", True), (LOGS / "cold.log", False)]
)
def test_a_low_hit_rate_plans_if_there_are_requests(evidence, fixes, capsys):
    found = run("low-hit-rate", EVIDENCE=evidence)
    assert bool(found.replay and len(found.replay.plan())) == fixes
    assert ("holds no requests" in capsys.readouterr().out) != fixes


def test_a_block_size_that_was_assumed_says_so_and_can_be_the_cause(tmp_path):
    rows = [{"prompt_token_ids": ids("shared", 60) + ids(n, 10)} for n in range(9)]
    found = run("low-hit-rate", EVIDENCE=filled(tmp_path, {"requests.jsonl": rows}))
    assert "64 tokens, vLLM's default, was assumed" in words(found)
    assert "The costliest prefix-cache miss is [block_boundary] block_size" in words(found)
    assert found.replay.plan().hit_rate.iloc[-1] > 0.6
