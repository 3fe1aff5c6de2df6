"""what_if measures ways to a faster start, and each paste does what was measured."""

import pytest
import torch
from torch import nn

import whymiss as wm
from tests.runtime import quick
from whymiss.compiles.trials import starts, verdict
from whymiss.compiles.trials.model import FixTrial, StartTrial, Trials

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def stack(copies):
    class Block(nn.Linear):
        def forward(self, x):
            return (x + super().forward(x).tanh() * 2).sin()

    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(*(Block(4, 4) for _ in range(copies)))

        def forward(self, x):
            return self.blocks(x)

    return Stack()


def ways_of(table):
    return {way["way"]: way for way in table.attrs["starts"]}


def test_compiling_by_block_is_measured_and_its_paste_gives_one_small_graph(tmp_path):
    model, x = stack(12), torch.ones(2, 4, requires_grad=True)
    whole = torch.compile(model, backend="eager", dynamic=False)
    run = wm.record(lambda: whole(x))
    ways = ways_of(table := run.what_if())
    assert list(ways) == ["as it is", "compile each Block"]
    blocks = ways["compile each Block"]
    assert (blocks["error"], blocks["agrees"]) == (None, True)
    assert blocks["first_saved"] == ways["as it is"]["first_seconds"] - blocks["first_seconds"]
    assert "compile each Block" in repr(table)
    assert "compile each Block" in str(wm.load(run.save(tmp_path / "run.json")))
    assert "compile each Block" in run.save(tmp_path / "run.html").read_text()

    exec(blocks["paste"], {"model": model})
    pasted = wm.record(lambda: model(x))
    assert list(pasted.calls.served_by) == ["compile"] + ["memory"] * 11
    assert pasted.compiles.aot_cache.isna().all()


@pytest.mark.slow
def test_every_way_starts_with_inductor_and_returns_the_same_values():
    whole, x = torch.compile(stack(12)), torch.ones(2, 4)
    with quick.workers(), torch.no_grad():
        ways = ways_of(wm.record(lambda: whole(x)).what_if())
    assert [(way["error"], way["agrees"]) for way in ways.values()] == [(None, True)] * 6
    paste = ways["compile each Block and skip the C++ set-up"]["paste"]
    config, names = torch._inductor.config, {"torch": torch, "model": stack(2)}
    with config.patch({"cpp.vec_isa_ok": None, "cpp_cache_precompile_headers": True}):
        exec(paste, names)
        assert (config.cpp.vec_isa_ok, config.cpp_cache_precompile_headers) == (True, False)
    assert all(block._compiled_call_impl for block in names["model"].blocks)


def test_only_a_sound_way_that_clearly_saves_time_is_offered():
    plain = StartTrial("as it is", "", 10, 10, 1)
    blocks = StartTrial("compile each Block", "blocks", 4, 4, 2)
    folder = StartTrial("keep the cache folder", "folder", 3, 2, 1, keeps_files=True)
    wrong = StartTrial("load an AOT artifact", "aot", 1, 1, 1, agrees=False)
    trials = Trials([FixTrial("as it is", graphs=1)], starts=[plain, blocks, folder, wrong])
    assert [code for _, code in verdict.pastes(trials)] == ["blocks", "folder"]
    assert "2.0 times as long" in starts.summary(trials)
    trials.starts = [plain, StartTrial("compile each Block", "blocks", 9.5, 9.5, 1)]
    assert not verdict.pastes(trials)


def test_a_fixs_paste_ends_the_eager_calls_of_a_process_that_met_the_limit():
    step = torch.compile(lambda x, tag: x * len(tag), backend="eager")

    def work():
        return [step(torch.ones(2), "a" * length) for length in range(12)]

    ((_, paste),) = wm.record(work).what_if().attrs["pastes"]
    with torch._dynamo.config.patch(recompile_limit=8):
        exec(paste, {"torch": torch})
        assert "eager" not in list(wm.record(work).calls.served_by)
