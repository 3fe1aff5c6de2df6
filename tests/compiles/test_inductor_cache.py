"""Opening an Inductor cache folder, with no torch, and comparing it with traces."""

import os
import pickle
import shutil
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import whymiss as wm
from tests.mutation import mutations
from tests.paths import FIXTURES
from tests.rendering import as_json
from tests.samples import FILES, inductor_cache
from whymiss.cli import app
from whymiss.compiles.inductor import reader
from whymiss.errors import DamagedInputWarning

TRACES = FIXTURES / "traces" / "2.13"
COLD = TRACES / "cold.log.gz"


@pytest.fixture
def folder(tmp_path):
    return inductor_cache(tmp_path)


@pytest.fixture
def entry(folder):
    (path,) = folder.glob("fxgraph/*/*/*")
    return path


def beside(entry, data, name="a" * 51):
    """A file under another key."""
    (key := entry.parent.with_name("f" + "b" * 51)).mkdir(exist_ok=True)
    (key / name).write_bytes(data)
    return key / name


def words(result):
    return [(one.cause, one.subject, one.summary, one.before, one.after) for one in result.findings]


def test_a_folder_lists_its_entries(folder, entry):
    cache = wm.load(folder)
    assert cache.entries.drop(columns="seconds").to_dict("records") == [
        {
            "key": wm.load(COLD)._analysis.trace.compiles[0].lookups[1].key,
            "function": "forward",
            "file": "app.py",
            "kind": "inference",
            "shapes": [(32, 16), (32,), (4, 16), (16, 32), (16,)],
            "dtypes": ["float32"],
            "condition": None,
            "torch": "2.13.0+cpu",
            "bytes": entry.stat().st_size,
            "kernels": "built",
        }
    ]
    assert cache.entries.seconds[0] > 0
    assert (cache.findings, cache.notes) == ([], [])
    for part in (folder / "fxgraph", folder.parent, entry):
        assert wm.load(part).entries.equals(cache.entries)


@pytest.mark.parametrize(
    ("trace", "cause"),
    [
        ("change_code", "graph"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("change_dtype", "dtype"),
                ("change_env", "setting"),
                ("change_grad_mode", "global_state"),
                ("change_inductor_flag", "setting"),
                ("change_shape", "shape"),
                ("change_threads", "global_state"),
                ("../2.16/cold", "version"),
            ]
        ),
    ],
)
def test_the_folder_explains_a_miss_as_the_trace_that_filled_it_does(folder, trace, cause):
    run, cold = wm.load(TRACES / f"{trace}.log.gz"), wm.load(COLD)
    assert [one.cause for one in wm.diff(folder, run).findings] == [cause]
    assert words(wm.diff(folder, run)) == words(wm.diff(cold, run))
    assert words(wm.diff(run, folder)) == words(wm.diff(run, cold))


@pytest.mark.parametrize(
    ("trace", "causes", "status"),
    [
        ("warm", [], "same key"),
        ("cold", ["absent"], "same key"),
        ("rename_argument", ["unknown"], "same key"),
        ("dynamic", ["first_compile"], "new graph"),
    ],
)
def test_a_run_with_the_same_key_or_with_other_code(folder, trace, causes, status):
    compared = wm.diff(folder, TRACES / f"{trace}.log.gz")
    assert [one.cause for one in compared.findings] == causes
    assert list(compared.table.status) == [status]


@pytest.mark.slow
def test_the_commands_take_a_folder(folder):
    assert "holds 1 entry" in CliRunner().invoke(app, ["explain", str(folder)]).stdout
    arguments = ["diff", str(folder), str(TRACES / "change_shape.log.gz"), "--fail-on", "shape"]
    ended = CliRunner().invoke(app, arguments)
    assert (ended.exit_code, "from (4, 16) to" in ended.stdout) == (1, True)


@pytest.mark.slow
def test_a_folder_compares_only_with_runs_and_folders(folder):
    with pytest.raises(
        wm.WhymissError, match="not a folder of Inductor graphs and a compile-cache"
    ):
        wm.diff(folder, FILES["cache folder"])
    assert "no Inductor key" in wm.diff(folder, FIXTURES / "traces" / "recompiles.txt").notes[0]


@pytest.mark.parametrize("removed", ["*.main.so", "*.main.*"])
def test_lost_kernels_are_named(folder, tmp_path, removed):
    whole = shutil.copytree(folder, tmp_path / "whole")
    for path in list(min(folder.glob("*/*.main.so")).parent.glob(removed)):
        path.unlink()
    cache = wm.load(folder)
    assert list(cache.entries.kernels) == ["lost"]
    for result in (cache, wm.diff(folder, TRACES / "warm.log.gz"), wm.diff(whole, folder)):
        assert [(one.subject, one.where) for one in result.findings] == [
            ("built C++ kernels", (cache.entries.key[0][:8],))
        ]


def test_a_copy_of_fxgraph_alone_does_not_show_its_kernels(folder, tmp_path):
    cache = wm.load(shutil.copytree(folder / "fxgraph", tmp_path / "from-the-server"))
    assert (list(cache.entries.kernels), cache.findings) == (["unknown"], [])


def test_a_vllm_cache_that_holds_one_is_still_vllms(folder, tmp_path):
    root = shutil.copytree(FILES["cache folder"] / "094695587d", tmp_path / "094695587d")
    before = as_json(wm.load(root))
    shutil.copytree(folder, root / "inductor_cache")
    assert as_json(wm.load(root)) == before
    assert len(wm.load(root / "inductor_cache").entries) == 1


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_hostile_pickle_runs_nothing(folder, entry, tmp_path):
    made = tmp_path / "made"
    payload = pickle.dumps(Hostile(made), protocol=2)
    beside(entry, payload, "bare")
    # A true entry's start, with a call in place of the rest.
    start = entry.read_bytes().partition(b"CompiledFxGraph")[0][11:]
    beside(entry, b"\x80\x04" + start + b"CompiledFxGraph00" + payload[2:], "disguised")
    with pytest.warns(DamagedInputWarning, match="disguised"):
        cache = wm.load(folder)
    assert as_json(wm.diff(cache, COLD))
    assert not made.exists()
    pickle.loads((entry.parent.with_name("f" + "b" * 51) / "disguised").read_bytes())
    assert made.exists()  # So it was a fair test.


@pytest.mark.parametrize(
    ("damage", "note"),
    [
        (lambda data: data[:-1000], "it is cut short or damaged"),
        (lambda data: b"", "it is empty"),
        (lambda data: bytes(len(data)), "it does not start as an entry does"),
        (lambda data: data[:64] + b"\x8d" + b"\xff" * 7 + b"\x7f", "it is cut short or damaged"),
    ],
    ids=["cut", "empty", "zeroed", "endless string"],
)
def test_a_damaged_entry_is_named_and_the_rest_is_read(folder, entry, damage, note):
    beside(entry, entry.read_bytes(), "whole")
    entry.write_bytes(damage(entry.read_bytes()))
    with pytest.warns(DamagedInputWarning, match=f"{entry.name}: {note}"):
        cache = wm.load(folder)
    assert cache.entries.kind.count() == 1
    assert [one.cause for one in wm.diff(cache, COLD).findings] == ["load_failure"]
    shutil.rmtree(entry.parent.with_name("f" + "b" * 51))
    with pytest.raises(wm.WhymissError, match=f"no entry that can be read. .*{entry.name}: {note}"):
        wm.load(folder)


def test_an_altered_entry_fails_its_checksum(folder, entry):
    entry.write_bytes(entry.read_bytes().replace(b"[4, 16]", b"[5, 16]"))
    with pytest.warns(DamagedInputWarning, match="fails its checksum"):
        assert len(wm.load(folder).entries) == 1


def test_a_huge_entry_goes_unread_and_foreign_files_are_skipped(folder, entry):
    os.truncate(beside(entry, entry.read_bytes()[:300]), reader.MAX_ENTRY_BYTES + 1)
    beside(entry, b"Dear reader,", "letter.txt")
    beside(entry, b"half", ".123.456.tmp")
    os.mkfifo(entry.with_name("pipe"))
    with pytest.warns(DamagedInputWarning, match="larger than the limit of 256 MiB"):
        cache = wm.load(folder)
    assert (len(cache.entries), cache.findings) == (2, [])
    assert [note.partition(":")[0].rpartition("/")[2] for note in cache.notes[1:]] == [
        "letter.txt",
        "pipe",
    ]


def test_an_empty_cache_opens(tmp_path):
    (tmp_path / "fxgraph").mkdir()
    assert "holds no graph" in repr(wm.load(tmp_path))
    assert wm.load(tmp_path).to_html(tmp_path / "report.html").exists()
    assert [one.cause for one in wm.diff(tmp_path, COLD).findings] == ["first_compile"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::whymiss.errors.DamagedInputWarning")
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_mutated_entries_give_a_result_or_a_clear_error(folder, entry, data):
    mutated = beside(entry, data.draw(mutations(entry.read_bytes())))
    cache = wm.load(folder)
    assert entry.parent.name in set(cache.entries.key)
    assert repr(cache)
    with suppress(wm.WhymissError):
        assert repr(wm.diff(entry, mutated))
