"""Real two-process gloo jobs on loopback."""

import os
import socket
import subprocess
import sys

import pytest
import torch

import whymiss as wm

pytestmark = pytest.mark.skipif(not torch.distributed.is_available(), reason="needs gloo")

JOB = """
import sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
step = torch.compile(lambda x: x * 2, backend="eager")
total = step(torch.ones(2))
if dist.get_rank() == 1:
    step(torch.ones(2).double())
dist.all_reduce(total)
assert total.tolist() == [4, 4]
if sys.argv[1:] == ["--fail"]:
    sys.exit(3) if dist.get_rank() == 1 else time.sleep(600)
dist.destroy_process_group()
"""


def on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    return ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]


def python_m(folder, *arguments, **variables):
    (folder / "job.py").write_text(JOB)
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    return subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback} | variables,
        capture_output=True,
        text=True,
    )


def assert_holds_both_ranks(path):
    run = wm.load(path)
    assert list(run.compiles["rank"]) == list(run.calls["rank"]) == [0, 1, 1]
    assert "dtype" in [found.cause for found in run.findings]


@pytest.mark.slow
def test_one_command_records_both_ranks(tmp_path):
    command = ["whymiss", "run", "--save", "run.json", "torchrun", *on_loopback(), "-m", "job"]
    ended = python_m(tmp_path, *command)
    assert ended.returncode == 0, ended.stderr
    assert_holds_both_ranks(tmp_path / "run.json")


@pytest.mark.slow
def test_ranks_that_each_run_whymiss_give_one_report_even_if_one_fails(tmp_path):
    each = ["-m", "whymiss", "run", "--save", "run.json", "job.py", "--fail"]
    ended = python_m(tmp_path, "torch.distributed.run", *on_loopback(), *each)
    assert ended.returncode == 1
    assert ended.stdout.count("[dtype]") == 1, ended.stderr
    assert_holds_both_ranks(tmp_path / "run.json")


@pytest.mark.slow
def test_a_rank_with_no_way_to_merge_overwrites_no_other(tmp_path):
    (tmp_path / "empty.py").touch()
    command = ["whymiss", "run", "empty.py", "--save", "run.json.gz"]
    ended = python_m(tmp_path, *command, RANK="1", WORLD_SIZE="2")
    assert ended.returncode == 0, ended.stderr
    assert [path.name for path in tmp_path.glob("*.gz")] == ["run.rank1.json.gz"]
