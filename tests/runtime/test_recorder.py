"""What `record` captures, and that it changes nothing."""

import logging
import subprocess
import sys
import threading
from collections import Counter

import pytest
import torch
from torch._dynamo import eval_frame
from torch._dynamo.utils import counters

import whymiss as wm
from whymiss.runtime import calls

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def eager(function, **options):
    return torch.compile(function, backend="eager", **options)


def scaled(x, scale):
    return x * len(scale)


def test_hits_and_misses_equal_torchs_own_counters(empty_disk_cache):
    def product(x):
        return (x @ x).relu()

    counters.clear()
    with wm.record() as run:
        for size in (4, 4, 8, 4):
            torch.compiler.reset()
            torch.compile(product)(torch.ones(size, size))
    table = run.compiles
    assert list(table.fx_cache) == ["miss", "hit", "miss", "hit"]
    for result, count in Counter(table.fx_cache).items():
        assert counters["inductor"][f"fxgraph_cache_{result}"] == count
    for result, count in Counter(table.aot_cache).items():
        assert counters["aot_autograd"][f"autograd_cache_{result}"] == count
    assert list(run.calls.served_by) == ["compile", "disk", "compile", "disk"]
    assert list(table.shapes) == [{"x": (size, size)} for size in (4, 4, 8, 4)]
    assert "check_tensor(L['x']" in table.guards[0]
    assert "relu" in table.graph[0]
    assert "async_compile" in table.code[0]
    assert table.phases[0]["cpp"] > 0
    assert (table.seconds <= run.calls.seconds).all()
    assert {(found.cause, found.subject) for found in run.findings} == {
        ("first_compile", "product"),
        ("shape", "x"),
    }


def test_outputs_and_keys_are_the_same_with_and_without_recording(empty_disk_cache):
    def product(x):
        return x @ x

    x = torch.rand(5, 5)
    with wm.record():
        recorded = torch.compile(product)(x)
    torch.compiler.reset()
    counters.clear()
    assert torch.equal(torch.compile(product)(x), recorded)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert counters["inductor"]["fxgraph_cache_hit"] == 1


def test_everything_is_restored_even_after_an_exception():
    def state():
        aot = logging.getLogger("torch._functorch._aot_autograd.autograd_cache")
        hook = eval_frame.set_guard_complete_hook(None)
        hooks = dict(torch._dynamo.convert_frame._bytecode_hooks)
        taps = [h for h in logging.getLogger("torch.__trace").handlers if "Tap" in repr(type(h))]
        patched = eval_frame._callback_from_stance, eval_frame._maybe_set_eval_frame
        return aot.level, list(aot.filters), hook, hooks, taps, patched

    before = state()
    with pytest.raises(ZeroDivisionError), wm.record() as run:
        eager(scaled)(torch.ones(2), "a")
        _ = 1 / 0
    assert state() == before
    assert list(run.compiles.function) == ["scaled"]


def test_calls_say_what_served_them():
    compiled = eager(scaled)
    compiled(torch.ones(2), "a")  # Compiled before recording began.
    with torch._dynamo.config.patch(recompile_limit=2), wm.record() as run:
        for scale in ["a", "bb", "a", "ccc", "dddd", "bb"]:
            compiled(torch.ones(2), scale=scale)
    assert list(zip(run.calls.served_by, run.calls.compiles, strict=True)) == [
        ("memory", ("0/0",)),
        ("compile", ("0/1",)),
        ("memory", ("0/0",)),
        ("eager", ("0/2",)),
        ("eager", ()),
        ("memory", ("0/1",)),
    ]
    assert run.calls.shapes[0] == {"x": (2,)}
    assert run.calls.arguments[4] == {"scale": "'dddd'"}


def test_a_call_inside_an_except_block_did_not_raise():
    with wm.record() as run:
        try:
            raise KeyError
        except KeyError:
            eager(scaled)(torch.ones(2), "a")
    assert list(run.calls.served_by) == ["compile"]


def test_calls_from_other_threads_are_seen():
    compiled = eager(scaled)
    with wm.record() as run:
        compiled(torch.ones(2), "a")
        thread = threading.Thread(target=compiled, args=(torch.ones(2), "a"))
        thread.start()
        thread.join()
    assert list(run.calls.served_by) == ["compile", "memory"]


def test_a_cell_run_twice_says_how_to_start_afresh():
    compiled = eager(scaled)
    for _ in range(2):
        with wm.record() as run:
            compiled(torch.ones(2), "a")
    assert run.compiles.empty
    assert run.findings == []
    assert "Nothing compiled" in str(run)
    assert "torch.compiler.reset()" in str(run)


def test_a_recording_can_be_read_inside_its_block_and_can_nest():
    with wm.record() as outer:
        eager(scaled)(torch.ones(2), "a")
        assert len(outer.compiles) == 1
        with wm.record() as inner:
            eager(scaled)(torch.ones(2), "bb")
    assert list(outer.compiles.id) == ["0/0", "0/1"]
    assert list(outer.calls.served_by) == ["compile", "compile"]
    assert list(inner.calls.served_by) == ["compile"]


def test_torchs_own_modules_go_by_the_users_names():
    with wm.record() as run:
        eager(torch.nn.Linear(4, 2))(torch.ones(3, 4))
    assert run.compiles.function[0] == run.calls.function[0] == "Linear"
    assert run.compiles.shapes[0] == {"input": (3, 4)}


def test_a_long_run_keeps_the_calls_that_compile(monkeypatch):
    monkeypatch.setattr(calls, "MAX_CALLS", 1)
    compiled = eager(scaled)
    with wm.record() as run:
        for scale in ["a", "a", "a", "a", "bb"]:
            compiled(torch.ones(2), scale)
    assert list(run.calls.served_by) == ["compile", "memory", "compile"]
    assert "2 later calls" in run.notes[0]


def test_bytecode_belongs_to_its_compile_and_is_remembered():
    with wm.record() as run:
        eager(scaled)(torch.ones(2), "a")
        torch.compiler.reset()
        eager(lambda x: x.cos())(torch.ones(2))
    assert "cos" in run.bytecode("0/0").original
    assert run.bytecode("0/0")._analysis is run.bytecode("0/0")._analysis
    with pytest.raises(wm.WhymissError, match=r"no compile '7/0'. It has 0/0"):
        run.bytecode("7/0")


def test_a_saved_recording_reopens_whole_and_decompiles_without_torch(tmp_path):
    with wm.record() as run:
        for scale in ["a", "bb"]:
            eager(scaled)(torch.ones(2), scale)
    path = run.save(tmp_path / "run.json.gz")
    reopened = wm.load(path)
    assert reopened.compiles.equals(run.compiles)
    assert reopened.calls.equals(run.calls)
    assert reopened.findings == run.findings
    script = (
        "import sys, whymiss as wm\n"
        "sys.modules['torch'] = None\n"
        "code = wm.load(sys.argv[1]).bytecode('0/1')\n"
        "assert 'depyf' not in sys.modules\n"
        "print(code.source, end='')"
    )
    source = subprocess.check_output([sys.executable, "-c", script, path], text=True)
    assert source == run.bytecode("0/1").source
