import gzip
import re
import subprocess
import sys
from contextlib import suppress

import pytest
from hypothesis import given

import whymiss as wm
from tests.mutation import mutations
from tests.paths import FIXTURES


def log(name):
    return gzip.decompress((FIXTURES / "traces" / "2.13" / f"{name}.log.gz").read_bytes())


def records(data):
    return re.split(rb"(?m)^(?=V\d{4} )", data)[1:]


def load(folder, data, name="trace.log"):
    (folder / name).write_bytes(data)
    return wm.load(folder / name)


LIMIT = log("recompile_limit")


@pytest.mark.parametrize(
    "saved",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.decode().encode("utf-16"),
        lambda data: gzip.compress(data, 1),
        lambda data: b"\n\n" + data.replace(b"\nV1", b"\n\nV1") + b"\n\n",
        lambda data: data.rstrip(b"\n"),
        lambda data: data.replace(b"\n", b"  \n"),
        lambda data: data.replace(b"\n", b" \t\r\n"),
        lambda data: b"\n".join(line.ljust(200) for line in data.splitlines()),
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, saved):
    assert repr(load(tmp_path, saved(LIMIT))) == repr(load(tmp_path, LIMIT))


@pytest.mark.filterwarnings("ignore:The trace is truncated")
@pytest.mark.parametrize("into_record", [3, 70, 400])
def test_a_truncated_file_gives_its_complete_records_and_warns(tmp_path, into_record):
    start = LIMIT.rindex(b"\nV", 0, LIMIT.rindex(b'{"dynamo_cpp_guards_str"')) + 1
    line = LIMIT.count(b"\n", 0, start) + 1
    with pytest.warns(UserWarning, match=rf"trace.log, line {line}: the file is truncated"):
        run = load(tmp_path, LIMIT[: start + into_record])
    assert list(run.compiles.id) == ["0/0", "0/1", "0/2"]
    assert "during compile 0/2" in " ".join(str(run).split())


def test_a_truncated_gzip_file_gives_its_complete_records(tmp_path):
    packed = gzip.compress(LIMIT, 1)
    with pytest.warns(UserWarning, match="truncated"):
        run = load(tmp_path, packed[: len(packed) * 2 // 3])
    assert run.compiles.fx_cache[0] == "miss"


@pytest.mark.filterwarnings("ignore:.*truncated")
def test_a_compile_cut_before_its_cache_record_is_not_called_uncached(tmp_path):
    cold = log("cold")
    run = load(tmp_path, cold[: cold.rindex(b"\nV", 0, cold.index(b'"inductor_output_code"'))])
    assert "uncached" not in [found.cause for found in run.findings]


def test_unknown_records_are_skipped_and_counted(tmp_path):
    novel = b'V1225 02:32:06.845000 9199 torch/new.py:1] {"novel": {}, "frame_id": 0}\n'
    run = load(tmp_path, novel + LIMIT + novel)
    assert run.notes == ["Skipped 2 unknown records: novel."]
    assert len(run.compiles) == 4


def test_junk_between_records_is_named_by_line(tmp_path):
    first, *rest = records(LIMIT)
    line = first.count(b"\n") + 1
    with pytest.warns(UserWarning, match=rf"line {line}: skipped 1 unreadable record"):
        run = load(tmp_path, b"".join([first, b"Segmentation fault\n", *rest]))
    assert len(run.compiles) == 4


def test_forked_workers_that_share_a_file_are_kept_apart(tmp_path):
    """Their records interleave, their ids collide, and one payload is damaged."""
    cold, warm = records(log("cold")), records(log("warm"))
    mixed = [record for pair in zip(cold, warm, strict=False) for record in pair]
    data = b"".join([*mixed, *cold[len(warm) :]]).replace(b"\tTREE_GUARD", b"\tTREE_GUARd", 1)
    with pytest.warns(UserWarning, match="1 payload failed the checksum"):
        run = load(tmp_path, data)
    assert list(run.compiles.id) == ["0/0", "0/0"]
    assert list(run.compiles.fx_cache) == ["miss", "hit"]
    assert run.compiles.process.nunique() == 2
    assert any("2 processes" in note for note in run.notes)


def test_ranks_that_disagree_are_named_with_the_cause(tmp_path):
    for rank, name in enumerate(["warm", "warm", "change_threads"]):
        (tmp_path / f"dedicated_log_torch_trace_rank_{rank}_x.log").write_bytes(log(name))
    run = wm.load(tmp_path)
    (note,) = run.notes
    assert re.search(r"compile 0/0: ranks 0 and 1: .*FX hit.*; rank 2: .*FX miss", note)
    assert [(found.cause, found.subject) for found in run.findings] == [
        ("global_state", "num_threads")
    ]


def test_the_times_of_ranks_are_not_added(tmp_path):
    for rank in range(2):
        (tmp_path / f"dedicated_log_torch_trace_rank_{rank}_x.log").write_bytes(log("cold"))
    run = wm.load(tmp_path)
    (found,) = run.findings
    assert (found.cause, found.cost) == ("first_compile", run.compiles.seconds.max())


def test_a_folder_that_holds_two_runs_compares_them(tmp_path):
    (tmp_path / "b.log").write_bytes(log("cold"))
    (tmp_path / "a.log").write_bytes(log("change_shape"))
    assert {found.cause for found in wm.load(tmp_path).findings} == {"first_compile", "shape"}


def test_a_trace_has_no_bytecode_and_says_how_to_get_it(tmp_path):
    with pytest.raises(wm.WhymissError, match=r"A trace file holds no bytecode. Record with"):
        load(tmp_path, LIMIT).bytecode("0/0")


def test_reading_and_explaining_need_neither_torch_nor_numpy():
    script = (
        "import sys, whymiss as wm\n"
        "sys.modules['torch'] = sys.modules['numpy'] = None\n"
        "print(wm.load(sys.argv[1]).findings[1].subject)"
    )
    path = FIXTURES / "traces" / "2.13" / "recompile_limit.log.gz"
    assert subprocess.check_output([sys.executable, "-c", script, path], text=True) == "tag\n"


_WANTED = rb"recompile_reasons|guards_str|dynamo_start|describe_[ts]|create_symbol|_break_reason"
SMALL = b"".join(
    record
    for name in ("recompiles", "graph_breaks")
    for record in records(log(name))
    if re.search(_WANTED, record[:200]) and len(record) < 5000
)


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(mutations(SMALL))
def test_mutated_traces_give_a_result_or_a_clear_error(tmp_path_factory, data):
    with suppress(wm.WhymissError):
        run = load(tmp_path_factory.mktemp("trace"), data)
        assert repr(run) and repr(wm.diff(run, run))
        assert len(run.compiles) == len(run._analysis.trace.compiles)
