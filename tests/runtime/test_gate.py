"""A gate passes only what it watched, and passes what nobody can avoid."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys

import pytest
import torch
from torch import nn

import whymiss as wm
from tests.runtime.causes.programs import compiled, only_finding, record_calls, recorded
from whymiss.runtime import calls

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

X = torch.ones(2)


class Split(nn.Module):
    def __init__(self):
        super().__init__()
        self.before, self.after, self.scale = nn.Linear(2, 2), nn.Linear(2, 2), 2

    def forward(self, x):
        x = self.before(x)
        torch._dynamo.graph_break()
        return self.after(x) * self.scale


def failure_of(call):
    with pytest.raises(AssertionError), wm.expect() as run:
        call()
    return only_finding(run)


@pytest.mark.parametrize("name", ["before", "after"])
@pytest.mark.parametrize("block", [0, 1])
def test_an_ignored_hook_fails_in_any_frame_of_any_copy(name, block):
    blocks = [Split(), Split()]
    for one in blocks:
        one.compile(backend="eager")
        one(X)
    getattr(blocks[block], name).register_forward_hook(lambda *_: X * 0)
    with wm.expect():
        blocks[1 - block](X)
    found = failure_of(lambda: blocks[block](X))
    assert (found.cause, found.subject) == ("wrong_hit", f"self.{name}")


def without_scale(model):
    def keep(guards):
        return ["scale" not in guard.name for guard in guards]

    return torch._dynamo.optimize("eager", guard_filter_fn=keep)(model)


def test_a_value_whose_guard_was_dropped_is_a_wrong_hit_once_it_changes():
    step = without_scale(model := Split())
    with wm.record():
        step(X)
    with wm.expect():
        step(X)
    model.scale = 3
    found = failure_of(lambda: step(X))
    assert (found.cause, found.subject, found.before, found.after) == (
        "wrong_hit",
        "self.scale",
        2,
        3,
    )
    assert not torch.equal(step(X), model(X))


def test_guards_that_were_dropped_unseen_do_not_pass():
    step = without_scale(Split())
    step(X)
    found = failure_of(lambda: step(X))
    assert (found.subject, found.expected) == ("not watched", False)


@pytest.mark.parametrize("read", [lambda name: os.getenv(name), lambda name: os.environ.get(name)])
@pytest.mark.parametrize("first", [None, "plain"])
def test_a_changed_variable_recompiles_or_is_a_wrong_hit(read, first, monkeypatch):
    def route(x):
        return x * 2 if read("ROUTE") == "fused" else x + 5

    monkeypatch.setenv("ROUTE", first) if first else monkeypatch.delenv("ROUTE", raising=False)
    step = compiled(route)
    with wm.record() as run:
        step(X), step(X)
        monkeypatch.setenv("ROUTE", "fused")
        is_stale = not torch.equal(step(X), route(X))
    found = only_finding(run)
    assert found.cause == ("wrong_hit" if is_stale else "value")
    assert "ROUTE" in found.subject


def test_a_stale_credential_is_not_kept(monkeypatch, tmp_path):
    secret = "hf_" + "aB3dE6gH9" * 4
    monkeypatch.delenv("HF_TOKEN", raising=False)
    step = compiled(lambda x: x * 2 if os.getenv("HF_TOKEN") else x + 5)
    with wm.record() as run:
        step(X)
        monkeypatch.setenv("HF_TOKEN", secret)
        step(X)
    assert only_finding(run).cause == "wrong_hit"
    assert secret[:12] not in run.save(tmp_path / "run.json").read_text() + str(run)


def test_every_eager_call_counts_however_many_calls_came_first(monkeypatch):
    monkeypatch.setattr(calls, "MAX_CALLS", 3)
    step = compiled(lambda x: x.sin())
    step(X)
    with pytest.raises(AssertionError, match="saw 5"), wm.expect(eager_calls=4):
        for _ in range(10):
            step(X)
        with torch.compiler.set_stance("force_eager"):
            for _ in range(5):
                step(X)


def recompile():
    step = compiled(lambda x: x.sin())
    step(X), step(X.double())


@pytest.mark.parametrize("method", ["fork", "spawn"])
@pytest.mark.parametrize("collects_traces", [False, True])
def test_a_child_process_compiles_count(method, collects_traces, monkeypatch, tmp_path):
    if collects_traces:
        monkeypatch.setenv("TORCH_TRACE", str(tmp_path))
    before = dict(os.environ)
    with pytest.raises(AssertionError, match=r"(?s)saw 2.*\[dtype\] x"), wm.expect():
        child = multiprocessing.get_context(method).Process(target=recompile)
        child.start()
        child.join()
    assert os.environ.get("TORCH_TRACE") == before.get("TORCH_TRACE")
    assert len(list(tmp_path.rglob("*.log"))) == collects_traces


def test_a_run_that_is_terminated_saves_what_it_finished(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, signal, time, torch\n"
        "torch.compile(lambda x: x + 1, backend='eager')(torch.ones(2))\n"
        "os.kill(os.getpid(), signal.SIGTERM)\n"
        "time.sleep(60)\n"
    )
    command = [sys.executable, "-m", "whymiss", "run", "--save", "run.json", "job.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
    assert done.returncode == 128 + signal.SIGTERM
    assert list(wm.load(tmp_path / "run.json").calls.served_by) == ["compile"]


def test_the_limit_keeps_its_cause_when_torch_raises():
    step = compiled(lambda x, tag: x * len(tag), fullgraph=True)
    with wm.record() as run, pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
        for length in range(10):
            step(X, "a" * length)
    found = {one.cause: one for one in run.findings}
    assert set(found) == {"first_compile", "value", "recompile_limit"}
    assert "tag kept changing, and torch raised" in found["recompile_limit"].summary
    assert str(run).startswith("8 compiles")


def test_a_forbidden_recompile_keeps_its_cause():
    step = compiled(lambda x, mode: x.cos() if mode == "a" else x)
    step(X, "a")
    forbidden = torch._dynamo.config.patch(error_on_recompile=True)
    with wm.record() as run, forbidden, contextlib.suppress(torch._dynamo.exc.RecompileError):
        step(X, "b")
    assert (only_finding(run).cause, only_finding(run).subject) == ("value", "mode")


def test_state_that_the_code_fills_once_is_expected():
    model = nn.Linear(2, 2)
    update = compiled(torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9).step)
    run = recorded(lambda: [(model(X).sum().backward(), update()) for _ in range(3)])
    assert {(one.cause, one.expected) for one in run.findings} >= {("value", True)}
    assert all(one.expected for one in run.findings)


def test_state_that_keeps_growing_or_that_the_caller_sets_is_a_fault():
    def logged(x, log):
        log.append(len(log))
        return x + len(log)

    log = []
    assert not only_finding(record_calls(logged, [X, log], [X, log])).expected

    class Flagged(nn.Module):
        flag = False

        def forward(self, x):
            self.last = x
            return x.sin() if self.flag else x.cos()

    def program():
        step = compiled(model := Flagged())
        model.flag = False
        step(X)
        model.flag = True
        step(X)

    assert not only_finding(recorded(program)).expected
