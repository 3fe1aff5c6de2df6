"""Every format reads the same from a file, a pipe, pasted text or a log collector."""

import csv
import gzip
import io
import json
import os
import random
import subprocess
import sys
import threading
import warnings
from contextlib import suppress

import pytest

import whymiss as wm
from tests.paths import FIXTURES, SAMPLES
from tests.prefix.traffic import ids
from tests.rendering import as_json
from tests.samples import FILES, VLLM
from whymiss import files
from whymiss.errors import DamagedInputWarning

ROWS = [
    {"id": f"r{n}", "prompt_token_ids": ids("shared", 200) + ids(n, 9), "lora_name": f"a{n % 2}"}
    for n in range(6)
]
TIME = "2026-01-02T03:04:05.123456789Z"


def as_csv(rows, header=None, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n", **dialect)
    writer.writerows([header or rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def server_line(row):
    return (
        f"INFO 01-02 03:04:05 [logger.py:41] Received request {row['id']}: prompt: None, "
        f"prompt_token_ids: {row['prompt_token_ids']}, lora_request: None.\n"
    )


FORMATS = {
    "trace": files.read_text(FIXTURES / "traces" / "2.13" / "graph_breaks.log.gz"),
    "recompile messages": files.read_text(FIXTURES / "traces" / "recompiles.txt"),
    "JSON Lines": files.read_text(FILES["replay"]),
    "JSON array": json.dumps(ROWS, indent=1) + "\n",
    "CSV": as_csv(ROWS),
    "vLLM's request log": "".join(map(server_line, ROWS)),
    "start-up log": files.read_text(FILES["start-up log"]),
    "factors": files.read_text(next(VLLM.rglob("cache_key_factors.json"))),
    "KV events": files.read_text(FILES["capture"]),
    "metrics": files.read_text(FILES["metrics"]),
    "saved": files.read_text(FIXTURES / "saved" / "recording-v1.json.gz") + "\n",
}
BY_LINE = [name for name in FORMATS if name not in ("factors", "saved")]


def split_lines(text, size):
    """Each line in pieces of at most `size`, with whether the piece is its last."""
    for line in text.removesuffix("\n").split("\n"):
        for at in range(0, max(len(line), 1), size):
            yield line[at : at + size], at + size >= len(line)


def docker(text, size=16_384):
    return "".join(
        json.dumps({"log": piece + "\n" * last, "stream": "stderr", "time": TIME}) + "\n"
        for piece, last in split_lines(text, size)
    )


def prefixed(text, prefix):
    return "".join(f"{prefix}{line}\n" for line, _ in split_lines(text, len(text)))


WRAPPINGS = {
    "Docker": docker,
    "Docker, in small pieces": lambda text: docker(text, max(100, len(text.split("\n")[0]) // 4)),
    "Docker with a terminal": lambda text: docker(text.replace("\n", "\r\n")),
    "CRI": lambda text: "".join(
        f"{TIME} stdout {'F' if last else 'P'} {piece}\n" for piece, last in split_lines(text, 500)
    ),
    "timestamps": lambda text: prefixed(text, f"{TIME} "),
    "fence": lambda text: f"Here it is:\n\n```text\n{text.rstrip()}\n```\n",
    "CR": lambda text: text.replace("\r", "").replace("\n", "\r"),
}


def outcome(result):
    """All that `--json` prints, less the line numbers and file names that a wrapper may move."""
    printed = json.loads(as_json(result))
    for name in ("silences", "entries"):
        printed.pop(name, None)
    for row in printed.get("verdicts", ()):
        del row["line"]
    return printed


def saved_as(tmp_path, contents):
    path = tmp_path / "input"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return path


def through_a_pipe(tmp_path, data, read=wm.load):
    os.mkfifo(pipe := tmp_path / "pipe")

    def write():
        with suppress(BrokenPipeError):
            pipe.write_bytes(data)

    writer = threading.Thread(target=write)
    writer.start()
    try:
        return read(pipe)
    finally:
        writer.join()


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_a_pipe_and_pasted_text_give_the_same_findings(name, tmp_path, monkeypatch):
    text = FORMATS[name]
    expected = outcome(wm.load(saved_as(tmp_path, text)))
    assert outcome(wm.load(text)) == expected
    assert outcome(through_a_pipe(tmp_path, gzip.compress(text.encode("utf-16"), 1))) == expected
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
    assert outcome(wm.load("-")) == expected
    for wrapping, wrap in WRAPPINGS.items():
        with warnings.catch_warnings(action="error"):
            assert outcome(wm.load(saved_as(tmp_path, wrap(text)))) == expected, wrapping


def test_a_long_piped_log_loses_no_request():
    log = "".join(json.dumps({"prompt_token_ids": ids(n, 160)}) + "\n" for n in range(4000))
    command = [sys.executable, "-m", "whymiss", "replay", "/dev/stdin"]
    ended = subprocess.run(command, input=log, capture_output=True, text=True, check=True)
    assert "over 4,000 requests" in " ".join(ended.stdout.split())


def test_the_two_streams_of_a_container_may_interleave():
    first, second = (json.dumps(row) + "\n" for row in ROWS[:2])
    pieces = [("stdout", first[:50]), ("stderr", second), ("stdout", first[50:])]
    log = "".join(json.dumps({"log": text, "stream": name}) + "\n" for name, text in pieces)
    assert list(wm.replay(log).requests.id) == ["r1", "r0"]


@pytest.mark.parametrize("cut", ["gzip", "Docker"])
@pytest.mark.parametrize("name", BY_LINE)
def test_a_cut_ending_gives_what_is_whole_and_a_warning(name, cut, tmp_path):
    data = (
        gzip.compress(FORMATS[name].encode())[:-12]
        if cut == "gzip"
        else docker(FORMATS[name])[:-70]
    )
    with pytest.warns(DamagedInputWarning, match="truncated"):
        result = wm.load(saved_as(tmp_path, data))
    assert repr(result).startswith("Warning: ")


@pytest.mark.filterwarnings("ignore::whymiss.errors.DamagedInputWarning")
@pytest.mark.parametrize("name", ["JSON Lines", "JSON array", "CSV", "vLLM's request log"])
def test_a_request_log_cut_anywhere_keeps_only_whole_requests(name):
    text = FORMATS[name]
    if name == "CSV":  # With the prompt last, since a cut in an unquoted last cell leaves no sign.
        text = as_csv([dict(reversed(row.items())) | {"id": f'"{row["id"]}"'} for row in ROWS])
    whole = wm.replay(text).requests
    for length in random.Random(0).sample(range(len(text) // 2, len(text)), 25):
        kept = wm.replay(text[:length]).requests
        assert kept.prompt_tokens.equals(whole.prompt_tokens[: len(kept)])


def test_a_cut_last_line_is_a_warning_even_when_bad_lines_are_errors():
    lines = [json.dumps(row) for row in ROWS]
    with pytest.warns(DamagedInputWarning, match="line 6: the file is truncated"):
        assert len(wm.replay("\n".join(lines)[:-20], skip_bad_lines=False).requests) == 5
    with pytest.raises(wm.WhymissError, match="line 6: is not valid JSON"):
        wm.replay("\n".join(lines)[:-20] + "\n", skip_bad_lines=False)


@pytest.mark.filterwarnings("ignore::whymiss.errors.DamagedInputWarning")
@pytest.mark.parametrize("hits", ["300000.0", "3.00001e+05"])
def test_a_metrics_page_cut_anywhere_never_gives_a_wrong_rate(hits):
    page = "".join(
        f'vllm:prefix_cache_{name}_total{{engine="{engine}"}} {value}\n'
        for name, value in (("queries", "1e+06"), ("hits", hits))
        for engine in (0, 1)
    )
    rates = set()
    for length in range(page.index("\n") + 2, len(page) + 1):
        with suppress(wm.WhymissError):
            metrics = wm.load(page[:length])
            rates.add(round(metrics.hit_rate, 4))
            assert len(metrics.engines) == 2 or repr(metrics).startswith("Warning")
    assert rates == {0.3}


@pytest.mark.parametrize(
    "text",
    [
        as_csv(ROWS, ["ID", "Prompt Token IDs", "Lora Name"]),
        as_csv(ROWS, ["id", "promptTokenIds", "LoRA-name"]),
        "Requests of March, all tenants\n\n" + as_csv(ROWS),
        "sep=;\n" + as_csv(ROWS, delimiter=";"),
        as_csv(
            [
                row | {"Cached Tokens": gap}
                for row, gap in zip(ROWS, ["N/A", "NaN"] * 3, strict=True)
            ]
        ),
        json.dumps([row | {"cached_tokens": float("nan")} for row in ROWS]),
        json.dumps([row | {"cached_tokens": "N/A"} for row in ROWS]),
        json.dumps(
            [row | {"prompt_token_ids": [*map(float, row["prompt_token_ids"])]} for row in ROWS]
        ),
    ],
    ids=["spaces", "cases", "title", "sep", "gaps", "NaN", "N/A", "floats"],
)
def test_ordinary_exports_read_as_clean_ones(text):
    assert outcome(wm.load(text)) == outcome(wm.replay(ROWS))


def test_a_csvs_cached_tokens_count_and_its_other_columns_are_named():
    replay = wm.load(as_csv([row | {"Cached Tokens": "0", "Team": "x"} for row in ROWS]))
    assert replay.requests.observed_tokens.tolist() == [0] * 6
    assert "These columns were not used: Team." in replay.notes


def test_a_csv_row_with_too_many_cells_is_refused():
    with pytest.raises(wm.WhymissError, match="line 2: has 3 cells under 2 columns"):
        wm.replay("id,prompt\n1,Hello, world\n", tokenizer="words")


def test_ids_that_are_not_whole_are_refused():
    with pytest.raises(wm.WhymissError, match="whole numbers"):
        wm.replay([{"prompt_token_ids": [1.0, 2.5]}])


@pytest.mark.parametrize("indent", [None, 2])
def test_kv_events_may_be_an_array(indent):
    array = json.dumps([*map(json.loads, FORMATS["KV events"].splitlines())], indent=indent)
    assert wm.load(array).blocks.equals(wm.load(FILES["capture"]).blocks)


def test_a_folder_says_what_it_joined_and_what_it_skipped():
    joined, skipped, *_ = wm.load(SAMPLES).notes
    assert "traces/after.log.gz, traces/before.log.gz and traces/recompiles.log.gz as one" in joined
    assert "multi-lora.jsonl" in skipped
    assert "metrics.txt" in wm.load(VLLM).notes[0]
    assert not [note for note in wm.load(FILES["cache folder"]).notes if "Skipped" in note]
    with pytest.raises(wm.WhymissError, match=r"Name one of cold.log \(start-up log\)"):
        wm.load(VLLM / "logs")


def test_pasted_text_needs_no_disk(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    assert wm.load(FORMATS["metrics"]).hit_rate == 848 / 2825


def test_a_document_past_the_limit_is_refused_by_its_size():
    stream = io.BytesIO(b'[{"prompt_token_ids": [' + b"1, " * 2_000_000)
    with pytest.raises(wm.WhymissError, match="larger than the limit of 1,024 MiB"):
        wm.load(files.Source("huge.json", stream, size=files.MAX_DOCUMENT_BYTES + 1))
    assert stream.tell() < 2 * files.MIB
