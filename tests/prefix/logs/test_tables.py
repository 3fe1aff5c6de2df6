"""Dates, numbers and damaged rows read as people have them."""

import csv
import io
import json
import sys
from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import whymiss as wm
from tests.prefix.logs import exports
from tests.prefix.logs.exports import notes, read, texts
from tests.prefix.traffic import chat, ids

FORMS = [
    "%Y/%m/%d %H:%M:%S",
    "%d.%m.%Y %H:%M:%S",
    "%d/%m/%Y %H:%M:%S",
    "%m/%d/%Y %I:%M:%S %p",
    "%m/%d/%y %H:%M:%S",
    "%b %d, %Y, %I:%M:%S %p",
    "%b %d, %Y @ %H:%M:%S.000",
    "%d/%b/%Y:%H:%M:%S +0000",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%Y-%m-%d %H:%M:%S UTC",
    "%a %d/%m/%Y %H:%M:%S",
    "%A, %m/%d/%Y %I:%M:%S %p",
    "%a %b %d %H:%M:%S UTC %Y",
    "%Y%m%d%H%M%S",
]


def starts(values):
    log = read([{"prompt": "a", "time": value} for value in values], order="file")
    return [request.start for request in log.requests], notes(log)


@pytest.mark.parametrize("form", FORMS)
@given(st.integers(0, 10**8))
def test_a_column_of_dates_reads_in_any_form(form, seconds):
    first = datetime(2025, 1, 1, tzinfo=UTC) + timedelta(seconds=seconds)
    times = [first + timedelta(days=days, hours=5 * days) for days in range(0, 20, 3)]
    found, said = starts(time.strftime(form) for time in times)
    assert (found, "ambiguous" in said) == ([time.timestamp() for time in times], False)


@pytest.mark.parametrize("dates", [("02/03/2026", "03/03/2026"), ("03/02/2026", "03/03/2026")])
def test_dates_that_stay_ambiguous_are_read_as_close_together_and_say_so(dates):
    found, said = starts(f"{date} 09:00" for date in dates)
    assert (found, "ambiguous" in said) == ([exports.EPOCH, exports.EPOCH + 86_400], True)


@pytest.mark.parametrize(
    "time",
    [
        "Mon Mar 02 2026 10:00:00 GMT+0100 (CET)",
        "2026/03/02 10:00+01:00",
        "2026-03-02 01:00:00 PST",
        "Mon Mar  2 02:00:00 PDT 2026",
        20260302090000,
        pd.Timestamp("2026-03-02T09"),
    ],
)
def test_a_zone_is_kept_and_none_is_utc(time):
    assert starts([time])[0] == [exports.EPOCH]


def as_csv(rows, **dialect):
    csv.writer(output := io.StringIO(), lineterminator="\n", **dialect).writerows(rows)
    return output.getvalue()


@given(st.integers(0, 10**8), st.sampled_from([",", ".", " ", "\u00a0", "'", ""]))
def test_a_count_may_have_its_thousands_marked(count, mark):
    whole, cached = (f"{number:,}".replace(",", mark) for number in (count + 1, count))
    table = as_csv([["prompt", "prompt_tokens", "cached_tokens"], ["a", whole, cached]])
    [request] = read(table).requests
    assert (request.observed_prompt, request.observed) == (count + 1, count)


def test_a_duration_may_have_a_decimal_comma():
    table = "prompt;start_time;latency_s\na;100;1,5\n"
    assert read(table).requests[0].end == 101.5


PROMPTS = [f'Where is "order" {n}, please?' for n in range(6)]
WRITERS = {
    "JSON Lines": lambda: [json.dumps({"id": n, "prompt": p}) for n, p in enumerate(PROMPTS)],
    "CSV": lambda: [as_csv([[n, p, "m"]]).rstrip() for n, p in enumerate(PROMPTS)],
}


@pytest.mark.parametrize("name", WRITERS)
@given(st.integers(0, 5), st.integers(4, 28))
def test_one_cut_line_costs_that_line_and_is_reported(name, at, length):
    lines = WRITERS[name]()
    lines[at] = lines[at][:length]
    header = ["id,prompt,model"] if name == "CSV" else []
    replay = wm.load("\n".join([*header, *lines, ""]))
    assert list(replay.requests.id) == [str(n) for n in range(6) if n != at]
    assert f"line {at + 1 + len(header)}:" in replay.notes[0]


@given(st.integers(1, 60))
def test_a_log_whose_start_was_cut_off_loses_only_that_line(length):
    text = "".join(json.dumps(chat("s", prompt)) + "\n" for prompt in PROMPTS)
    replay = wm.load(text[length:])
    assert (len(replay.requests), "line 1:" in replay.notes[0]) == (5, True)


def test_a_broken_item_of_an_array_costs_only_itself():
    array = json.dumps([{"prompt": prompt} for prompt in PROMPTS], indent=2)
    assert texts(read(array.replace('2, please?"', "2"))) == PROMPTS[:2] + PROMPTS[3:]


def test_an_open_quote_does_not_take_the_plain_rows_after_it():
    assert texts(read('id,prompt\n1,a\n2,"b\n3,c\n4,d\n5,"e"\n')) == list("acde")


def test_a_log_that_is_mostly_bad_is_refused_unless_the_caller_insists():
    log = '{"prompt": "a"}\n{"prompt": 1}\n{"prompt": 2}\n'
    with pytest.raises(wm.WhymissError, match="line 2: prompt must be"):
        wm.replay(log)
    assert len(wm.replay(log, skip_bad_lines=True).requests) == 1


TABLES = {
    "pairs": [{"request": exports.body(n), "response": exports.completion(n)} for n in (0, 1)],
    "ids": [
        {"prompt_token_ids": [*ids(0, 40), n], "lora_name": n * "a" or None} for n in (0, 1, 1)
    ],
}


@pytest.mark.parametrize("name", TABLES)
def test_parquet_and_its_frames_read_as_the_rows_do(name, tmp_path):
    pytest.importorskip("pyarrow")
    pd.DataFrame(TABLES[name]).to_parquet(path := tmp_path / "log")
    expected = wm.replay(TABLES[name])
    for replay in (wm.load(path), wm.load(tmp_path), wm.replay(pd.read_parquet(path))):
        assert replay.requests.equals(expected.requests)
        assert texts(replay._analysis.simulation.log) == texts(expected._analysis.simulation.log)


@pytest.mark.parametrize("rows", [*TABLES.values(), [chat("s", "q")]])
def test_a_csv_of_printed_arrays_is_refused_with_the_cause(rows, tmp_path):
    pytest.importorskip("pyarrow")
    pd.DataFrame(rows).to_parquet(path := tmp_path / "log")
    with pytest.raises(wm.WhymissError, match="holds a NumPy array"):
        wm.replay(pd.read_parquet(path).to_csv())


def test_parquet_without_pyarrow_says_what_to_install(tmp_path, monkeypatch):
    (path := tmp_path / "log.parquet").write_bytes(b"PAR1\0")
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(wm.WhymissError, match="pip install pyarrow"):
        wm.load(path)


@pytest.mark.parametrize("data", [b"PK\x03\x04" + bytes(40), '{"prompt": "a"}'.encode("utf-16-le")])
def test_what_is_not_text_is_named(data, tmp_path):
    (path := tmp_path / "log").write_bytes(data)
    with pytest.raises(wm.WhymissError, match="not a text file"):
        wm.replay(path)


@given(st.integers(-11, 11), st.integers(0, 400))
def test_both_readers_of_a_servers_log_prefer_the_collectors_clock(zone, day):
    first = datetime(2026, 12, 31, 23, 59, 50, tzinfo=UTC) + timedelta(days=day)
    messages = [
        (0, 0, "vLLM API server version 0.35.0"),
        (20, 1, "init engine (profile, create kv cache, warmup model) took 5.0 seconds"),
        (30, 1, "Received request a: prompt: None, prompt_token_ids: [1], lora_request: None."),
    ]
    log = ""
    for seconds, summer_time, message in messages:
        now = first + timedelta(seconds=seconds)
        local = now + timedelta(hours=zone + summer_time)
        log += f"{now:%Y-%m-%dT%H:%M:%S}.5Z INFO {local:%m-%d %H:%M:%S} [a.py:1] {message}\n"
    [start] = wm.load(log)._analysis.starts
    assert start.seconds == 20
    assert read(log).requests[0].start == first.timestamp() + 30.5
