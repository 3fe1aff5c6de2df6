"""No write replaces a file that its result was read from, or leaves a copy behind."""

import os
import shutil
import signal
import subprocess
import sys
import tarfile

import pytest

import whymiss as wm
from tests import samples
from tests.paths import FIXTURES
from whymiss import files

REQUESTS, LOG = samples.FILES["replay"], samples.VLLM / "logs" / "cold.log"
RECORDING = FIXTURES / "saved" / "recording-v1.json.gz"


def archived(path):
    with tarfile.open(archive := path.with_name("all.tar"), "w") as packed:
        packed.add(path, path.name)
    archive.replace(path)
    return path


def replayed_while_open(path):
    with path.open() as file:
        return wm.replay(file)


# Each is a file, and how a result comes to be read from a copy of it.
READS = {
    **{kind: (path, wm.load) for kind, path in samples.FILES.items() if path.is_file()},
    "list of logs": (REQUESTS, lambda path: wm.replay([REQUESTS, path])),
    "open file": (REQUESTS, replayed_while_open),
    "folder of logs": (REQUESTS, lambda path: wm.replay(path.parent)),
    "folder of traces": (samples.FILES["recording"], lambda path: wm.load(path.parent)),
    "server's log": (LOG, lambda path: wm.replay(REQUESTS, server=path)),
    "server's result": (LOG, lambda path: wm.replay(REQUESTS, server=[wm.load(path)])),
    "edited": (REQUESTS, lambda path: wm.replay(path).edited(lambda body: body)),
    "explanation": (REQUESTS, lambda path: wm.replay(path).explain("clock-2")),
    "tree": (samples.FILES["capture"], lambda path: wm.load(path).tree()),
    "bytecode": (RECORDING, lambda path: wm.load(path).bytecode("0/1")),
    "buckets": (RECORDING, wm.buckets),
    "diff of paths": (LOG, lambda path: wm.diff(LOG, path)),
    "diff of results": (LOG, lambda path: wm.diff(wm.load(path), LOG)),
    "investigation": (LOG, lambda path: wm.investigate(path.parent)),
    "archive": (LOG, lambda path: wm.investigate(archived(path).parent)),
}
del READS["sweep"]  # Its sample is a saved result.


def writers(result):
    yield result.to_html
    if result._analysis.noun not in ("request", "block tree", "frame's bytecode"):
        yield result.save
    if result._analysis.noun == "replay":
        yield lambda path: result.save(path, as_log=True)


@pytest.mark.parametrize("way", READS)
def test_a_source_is_never_replaced_under_any_name(way, tmp_path, monkeypatch):
    original, read = READS[way]
    (folder := tmp_path / "in").mkdir()
    source = folder / original.name
    shutil.copy(original, source)
    result, contents = read(source), source.read_bytes()
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(folder))
    for write in writers(result):
        for name in (source, "soft", "hard", f"in/../in/{source.name}", f"~/{source.name}"):
            with pytest.raises(wm.WhymissError, match="was read from this file"):
                write(name)
    assert source.read_bytes() == contents


def test_the_files_of_a_cache_folder_are_sources(tmp_path):
    shutil.copytree(samples.FILES["cache folder"], vllm := tmp_path / "vllm")
    inductor = samples.inductor_cache(tmp_path)
    for folder, pattern in ((vllm, "*/*/*/cache_key_factors.json"), (inductor, "fxgraph/*/*/*")):
        with pytest.raises(wm.WhymissError, match="was read from this file"):
            wm.load(folder).save(next(folder.glob(pattern)))


def test_a_cell_that_writes_beside_its_sources_can_be_run_again(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    shutil.copy(LOG, folder)
    for _ in range(2):
        found = wm.investigate(folder)
        found.to_html(folder / "report.html")
        saved = found.save(folder / "found.json")
        fixed = wm.replay(REQUESTS).save(tmp_path / "fixed.jsonl", as_log=True)
        assert wm.replay(fixed).hit_rate == wm.replay(REQUESTS).hit_rate
    reopened = wm.load(saved)
    assert repr(wm.load(reopened.save(saved))) == repr(reopened)
    with pytest.raises(wm.WhymissError, match="was read from this file"):
        reopened.to_html(saved)


def killed_in(step, path, setup="pass"):
    program = (
        f"import os; from whymiss import files; {setup}\n"
        f"os.{step} = lambda *_: os.kill(os.getpid(), {signal.SIGKILL})\n"
        f"files.write_atomically({str(path)!r}, b'new')"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL


def test_a_kill_while_writing_leaves_the_old_file_alone(tmp_path):
    try:
        os.close(os.open(tmp_path, os.O_TMPFILE | os.O_WRONLY))
    except (AttributeError, OSError):
        pytest.skip("needs files with no name")
    killed_in("fsync", files.write_atomically(tmp_path / "run.json", b"old"))
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_the_next_write_removes_what_a_killed_one_left(tmp_path):
    path = files.write_atomically(tmp_path / "run.json", b"old")
    killed_in("fsync", path, "vars(os).pop('O_TMPFILE', None)")
    assert len(list(tmp_path.iterdir())) == 2
    files.write_atomically(tmp_path / "other.json", b"other")
    assert sorted(file.read_bytes() for file in tmp_path.iterdir()) == [b"old", b"other"]
