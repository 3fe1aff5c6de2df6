"""what_if runs real work in real workers. Each call costs an import of torch, so tests are wide."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch

import whymiss as wm
from whymiss.compiles import fixes
from whymiss.runtime.internals import torch_state
from whymiss.runtime.trials import run as trials_run
from whymiss.runtime.trials import worker
from whymiss.runtime.trials.work import TrialRequest

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

PASTED = [fixes.DYNAMIC_SOURCES, *(name for name, _ in fixes.CAPTURE_SCALARS.settings)]
PASTED += [name for name, _ in fixes.NO_DUCK_SIZING.settings]


def graphs_after_pasting(line, work):
    before = torch_state.current_values(PASTED)
    torch.compiler.reset()
    try:
        exec(line, {"torch": torch})
        return int((wm.record(work).compiles.graph != "").sum())
    finally:
        torch_state.assign(before)


def best_of(table):
    return table[table.helps].sort_values("graphs", kind="stable").iloc[0]


def test_what_if_finds_one_graph_for_varying_lengths_and_leaves_the_caller_unchanged():
    class Noisy(torch.nn.Linear):
        def forward(self, tokens, mask):
            return {"hidden": [super().forward(tokens) * mask + torch.rand(4)]}

    model, ran = torch.compile(Noisy(4, 4), backend="eager", dynamic=False), []

    def work():
        ran.append(os.getpid())
        return [model(torch.randn(n, 4), torch.ones(n, 1)) for n in (2, 3, 5)]

    work()
    run = wm.record(work)
    before = (
        torch_state.TorchState.current(),
        dict(os.environ),
        torch.get_rng_state().tolist(),
        list(ran),
    )
    table = run.what_if()
    assert before == (
        torch_state.TorchState.current(),
        os.environ,
        torch.get_rng_state().tolist(),
        ran,
    )
    assert wm.record(work).compiles.empty

    assert list(table.columns[:5]) == ["fix", "graphs", "eager_calls", "seconds", "error"]
    assert (table.fix[0], table.graphs[0], table.eager_calls[0]) == ("as it is", 3, 0)
    best = best_of(table)
    assert (best.graphs, best.agrees, best.error) == (1, True, None)
    assert best.line in repr(table)
    assert "side effects repeat" in " ".join(repr(table).split())
    assert graphs_after_pasting(best.line, work) == 1


def a_slice_by_item():
    @torch.compile(backend="eager")
    def trimmed(rows, widths):
        return rows[:, : widths.max().item()].sum()

    return [trimmed(torch.rand(2, 9), torch.tensor([2, width])) for width in (4, 7, 3)]


def sizes_that_start_equal():
    outer = torch.compile(lambda a, b: a[:, None] * b, backend="eager", dynamic=True)
    return [outer(torch.rand(5), torch.rand(size)) for size in (5, 7)]


def test_item_and_duck_sizing_each_come_down_to_one_graph():
    def work():
        return a_slice_by_item(), sizes_that_start_equal()

    table = wm.record(work).what_if()
    graphs = table.set_index("line").graphs
    assert graphs[""] == 3 + 2
    assert graphs[fixes.CAPTURE_SCALARS.line] == 1 + 2
    assert graphs[fixes.NO_DUCK_SIZING.line] == 3 + 1
    best = best_of(table)
    assert (best.graphs, best.agrees) == (1 + 1, True)
    assert graphs_after_pasting(best.line, work) == 1 + 1


def test_nothing_helps_a_loop_over_a_dimension():
    @torch.compile(backend="eager")
    def total(rows):
        return sum(rows[at] for at in range(len(rows)))

    def work():
        for count in (2, 3, 4):
            total(torch.ones(count, 2))

    table = wm.record(work).what_if()
    assert len(table) > 1
    assert set(table.graphs) == {3}
    assert not table.helps.any()
    assert table.agrees.isna().all()
    assert "Nothing helps" in repr(table)


@pytest.mark.slow
def test_a_trial_that_crashes_hangs_or_changes_values_gets_a_row(monkeypatch):
    monkeypatch.setattr(trials_run, "_IDLE_SECONDS", 3)

    def work():
        if torch.compiler.config.dynamic_sources:
            os.kill(os.getpid(), signal.SIGKILL)
        if torch._dynamo.config.capture_scalar_outputs:
            threading.Event().wait()
        a_slice_by_item(), sizes_that_start_equal()
        return torch.fx.experimental._config.use_duck_shape

    table = wm.record(work).what_if()
    rows = table.set_index("line")
    assert "did nothing for" in rows.error[fixes.CAPTURE_SCALARS.line]
    assert "killed by SIGKILL" in table.error[table.line.str.contains("dynamic_sources")].iloc[0]
    assert rows.graphs[fixes.NO_DUCK_SIZING.line] < table.graphs[0]
    assert rows.agrees[fixes.NO_DUCK_SIZING.line] is False
    assert not table.helps.any()


@pytest.mark.slow
def test_an_interrupt_keeps_finished_rows_and_random_output_blames_no_fix(tmp_path):
    caller = os.getpid()

    def work():
        assert not torch.is_grad_enabled()
        assert torch._dynamo.config.recompile_limit == 5
        (tmp_path / f"{os.getpid()}.ran").touch()
        # After the recording, the work as it is, one fix, and the work as it is again.
        if len(list(tmp_path.glob("*.ran"))) == 5:
            (tmp_path / "worker").write_text(f"{os.getpid()} {os.environ['TMPDIR']}")
            os.kill(caller, signal.SIGINT)
            time.sleep(600)
        return sizes_that_start_equal(), os.getpid()

    with torch.no_grad(), torch._dynamo.config.patch(recompile_limit=5):
        run = wm.record(work)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        table = run.what_if()
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert list(table.graphs) == [2, 1]
    assert list(table.agrees) == [None, None]
    assert "cancelled" in repr(table)
    assert "Run twice" in repr(table)
    worker, folder = (tmp_path / "worker").read_text().split(" ", 1)
    assert not psutil.pid_exists(int(worker)) or psutil.Process(int(worker)).status() == "zombie"
    assert not Path(folder).exists()


@pytest.mark.slow
def test_a_module_is_tried_from_the_command_line_and_keeps_its_own_cache(tmp_path):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "__main__.py").write_text(
        "import multiprocessing, os, sys, torch\n"
        "multiprocessing.set_start_method('spawn')\n"
        "os.environ['TORCHINDUCTOR_CACHE_DIR'] = os.path.abspath('mine')\n"
        "print(os.environ['TORCHINDUCTOR_CACHE_DIR'], file=open('caches', 'a'))\n"
        "os.chdir('job')\n"
        "torch.compiler.config.dynamic_sources = \"L['a']\"\n"
        "f = torch.compile(lambda a, b: a.sum() + b.sum(), backend='eager', dynamic=False)\n"
        "for n in map(int, sys.argv[1:]):\n"
        "    f(torch.ones(n), torch.ones(n + 10))\n"
    )
    options = ["--what-if", "--json", "--html", "r.html", "--save", "r.json", "--fail-on", "any"]
    command = [sys.executable, "-m", "whymiss", "run", *options, "-m", "job", "2", "3", "4"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 1, ended.stderr
    rows = json.loads(ended.stdout)["what_if"]
    best = min(rows, key=lambda row: row["graphs"])
    assert (rows[0]["graphs"], best["graphs"]) == (3, 1)
    assert best["line"] == """torch.compiler.config.dynamic_sources = "L['a'],L['b']\""""
    assert "side effects repeat" in ended.stderr
    assert "What if" in (tmp_path / "r.html").read_text()
    assert best["line"] in repr(wm.load(tmp_path / "r.json"))
    own, *private = (tmp_path / "caches").read_text().splitlines()
    assert own == str(tmp_path / "mine")
    assert len({own, *private}) == len(rows) + 1


def test_a_recording_without_its_work_says_what_to_do(tmp_path):
    with wm.record() as block:
        pass
    for run in (block, wm.load(wm.record(lambda: None).save(tmp_path / "run.json"))):
        with pytest.raises(wm.WhymissError, match=r"wm\.record\(work\)\.what_if\(\)"):
            run.what_if()


def test_work_that_cannot_be_sent_says_why():
    lock = threading.Lock()
    with pytest.raises(wm.WhymissError, match=r"cannot be sent.*lock"):
        wm.record(lambda: lock.locked()).what_if()


@pytest.mark.parametrize("wrong", [torch.ones(1), lambda x: x, lambda: (yield)])
def test_record_refuses_what_it_cannot_call(wrong):
    with pytest.raises(wm.WhymissError, match="function"):
        wm.record(wrong)


def test_a_setting_that_this_torch_lacks_is_a_row_and_starts_no_worker():
    search = worker._FixSearch(TrialRequest(None, Path(), False, None))
    fix = fixes.CompileFix("gone", (("torch._dynamo.config.not_in_this_release", True),))
    assert "has no torch._dynamo.config.not_in_this_release" in search._run(fix).trial.error
