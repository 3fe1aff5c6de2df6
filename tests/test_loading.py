import json
import pickle
from contextlib import suppress

import pytest
from hypothesis import given

import whymiss as wm
from tests.mutation import mutations
from tests.paths import FIXTURES, SAMPLES
from whymiss import files

SAVED = FIXTURES / "saved" / "recording-v1.json.gz"
TRACE = FIXTURES / "traces" / "2.13" / "cold.log.gz"


@pytest.mark.parametrize(
    ("path", "kind"),
    [
        (TRACE, "Recording"),
        (FIXTURES / "traces" / "recompiles.txt", "Recording"),
        (SAVED, "Recording"),
        (SAMPLES / "sweep-tiny.json.gz", "Sweep"),
        (SAMPLES / "multi-lora.jsonl", "Replay"),
        (SAMPLES / "vllm" / "torch_compile_cache", "CacheFolder"),
        (SAMPLES / "vllm" / "metrics.txt", "Metrics"),
        (SAMPLES / "vllm" / "kv-events.jsonl", "Capture"),
        (min((SAMPLES / "vllm" / "logs").iterdir()), "StartupLog"),
    ],
)
def test_every_kind_is_recognised_by_content_and_prints_and_exports(tmp_path, path, kind):
    if path.is_file():
        (tmp_path / "unnamed").write_bytes(path.read_bytes())
        path = tmp_path / "unnamed"
    result = wm.load(path)
    assert type(result).__name__ == kind
    assert all(finding.subject in str(result) for finding in result.findings)
    assert f"whymiss: {result._analysis.noun}" in result.to_html(tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "the file is empty"),
        (b"Dear reader,\n", "not a trace or a log .it starts 'Dear reader,'"),
        (pickle.dumps({"a": bytes(range(256))}), "not a text file"),
        (b'{"format": "whymiss", "version": 99, "kind": "x", "data": 0}', "Upgrade whymiss"),
        (b'{"format": "whymiss", "version": 1, "kind": "recording", "data": 0}', "is damaged"),
    ],
)
def test_other_files_are_refused_with_the_reason(tmp_path, contents, cause):
    (path := tmp_path / "file.log").write_bytes(contents)
    with pytest.raises(wm.WhymissError, match=f"file.log: .*{cause}"):
        wm.load(path)


def test_a_missing_file_and_an_empty_folder(tmp_path):
    with pytest.raises(wm.WhymissError, match="nowhere: cannot be read: No such file"):
        wm.load(tmp_path / "nowhere")
    with pytest.raises(wm.WhymissError, match="TORCH_TRACE must be set before"):
        wm.load(tmp_path)


def test_diff_needs_two_of_a_kind():
    with pytest.raises(wm.WhymissError, match="not a recording and a replay"):
        wm.diff(TRACE, SAMPLES / "multi-lora.jsonl")


def test_a_recording_saved_in_format_1_opens_whole():
    run = wm.load(SAVED)
    assert list(run.calls.served_by) == ["compile", "memory", "compile"]
    assert list(run.compiles.shapes) == [{"x": (4, 4)}, {"x": (8, 8)}]
    assert list(run.compiles.fx_cache) == ["miss", "miss"]
    assert {found.cause for found in run.findings} == {"first_compile", "shape"}
    assert "BINARY_OP" in run.bytecode("0/1").original


def test_a_saved_file_still_opens_after_a_tool_has_sorted_and_indented_it(tmp_path):
    tidied = json.dumps(json.loads(files.read_text(SAVED)), sort_keys=True, indent=2)
    (path := tmp_path / "run.json").write_text(tidied)
    assert wm.load(path).findings == wm.load(SAVED).findings


def _without_long_texts(document):
    for compiled in document["data"]["compiles"]:
        compiled["configs"], compiled["code"] = {}, []
        for lookup in compiled["lookups"]:
            del lookup["components"][3:]
    return json.dumps(document).encode()


@given(mutations(_without_long_texts(json.loads(files.read_text(SAVED)))))
def test_mutated_saved_files_give_a_result_or_a_clear_error(tmp_path_factory, data):
    (path := tmp_path_factory.mktemp("saved") / "run.json").write_bytes(data)
    with suppress(wm.WhymissError):
        result = wm.load(path)
        assert repr(result)
