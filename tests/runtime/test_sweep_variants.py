"""Sweeps of what people choose between. Most use a backend that builds no kernel, for speed."""

import itertools
import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn

import whymiss as wm
from tests.runtime import quick
from tests.runtime.gpu_path import stand_ins
from whymiss.runtime import models
from whymiss.runtime.internals.inputs import Inputs
from whymiss.runtime.sweep import context, timing
from whymiss.runtime.sweep.request import block_by_block
from whymiss.runtime.tiny import TinyLlama

TRACED = {"traced": {"backend": "aot_eager"}}


@pytest.fixture(scope="module", autouse=True)
def quick_workers():
    with quick.workers():
        yield


class Block(nn.Linear):
    def forward(self, x):
        return super().forward(x).sin()


def stack():
    return nn.Sequential(Block(4, 4), Block(4, 4))


def each_block(model):
    for block in model:
        block.compile(backend="eager")


@pytest.fixture(scope="module")
def trained():
    variants = TRACED | {"blocks": each_block, "broken": lambda model: 1 / 0}
    states = ["cold", "disk", "eager"]
    return wm.sweep(
        stack().requires_grad_(False), [(2, 4)], states, variants=variants, backward=True
    )


def test_each_variant_has_its_rows_and_one_that_fails_costs_only_its_own(trained):
    table = trained.table.fillna({"observed": "gap"})
    assert table.groupby("variant", sort=False)["observed"].agg(list).to_dict() == {
        "traced": ["cold", "cold", "eager"],
        "blocks": ["cold", "cold", "eager"],
        "broken": ["gap", "gap", "eager"],
    }
    assert table.break_even.notna().tolist() == [True, True, False] * 2 + [False] * 3
    assert {(found.cause, found.subject) for found in trained.findings} >= {
        ("uncached", "backend"),
        ("compile_error", "cold, broken: compile failed"),
    }


def test_a_variant_is_compiled_its_own_way_and_with_gradients(trained):
    assert len(trained.recording((2, 4)).calls) == 1
    blocks = trained.recording((2, 4), variant="blocks")
    assert blocks.calls.function.tolist() == ["Block", "Block"]
    assert all(
        one.requires_grad for one in blocks._analysis.trace.compiles[0].inputs if one.is_weight
    )


def test_a_compiled_model_is_measured_as_it_is():
    each_block(model := stack())
    sweep = wm.sweep(model, [(2, 4)], ["cold", "aot"])
    recording = sweep.recording((2, 4))
    assert recording.calls.served_by.tolist() == ["compile", "memory"]
    assert recording.compiles.fx_cache.isna().all()
    assert sweep.table.note[1].startswith("not applicable")
    assert "already compiled (Block), and was measured as it is" in sweep.notes[0]


@pytest.mark.parametrize(
    ("model", "variants", "message"),
    [
        (torch.compile(lambda x: x + 1, backend="eager"), TRACED, "already compiled.*override"),
        (torch.sin, {"tuned": {"max_autotune": True}}, "'tuned'.*go under 'options'"),
    ],
)
def test_a_variant_that_cannot_apply_is_refused(model, variants, message):
    with pytest.raises(wm.WhymissError, match=message):
        wm.sweep(model, [(4,)], variants=variants)


def test_size_one_is_why_a_dynamic_sweep_compiles_twice():
    shapes = [(1, 16), (8, 16), (4, 16)]
    sweep = wm.sweep(lambda x: x + 1, shapes, ["cold"], dynamic=True, variants=TRACED)
    assert sweep.table.observed.tolist() == ["cold", "cold", "memory"]
    (found,) = sweep.findings
    assert "size 1" in found.summary and "dynamic" not in found.advice
    assert found.where == ("(8, 16) cold, traced",)


def test_recompiles_after_the_first_call_are_found_and_each_call_has_its_own_objects():
    class Counting(nn.Module):
        calls = 0

        def forward(self, x, cache):
            assert not cache.filled
            cache.filled = True
            if torch.compiler.is_compiling():
                self.calls = min(self.calls + 1, 2)
            return x * self.calls

    class Cache:
        filled = False

    with stand_ins.tf32():
        sweep = wm.sweep(
            Counting(),
            [(4,)],
            ["cold", "eager"],
            inputs=lambda shape: (torch.ones(shape), Cache()),
            variants=TRACED,
        )
    assert [(found.subject, found.where) for found in sweep.findings] == [
        ("self.calls", ("(4,) memory, traced",))
    ]
    assert len(sweep.recording((4,), "memory").compiles) == 2
    assert "matmul precision: cuda tf32" in sweep.notes[-1]


def test_interleaved_calls_keep_their_ratio_while_the_machine_slows():
    slowness = itertools.count(100)
    ratio = timing.interleaved_speedup(lambda: 3 * next(slowness), lambda: 2 * next(slowness))
    assert 1.48 < ratio.low <= ratio.median <= ratio.high < 1.5


def test_the_command_fails_when_its_worker_is_killed(tmp_path):
    (tmp_path / "mine.py").write_text("import os\ndef die(x):\n    os.kill(os.getpid(), 9)\n")
    command = [sys.executable, "-m", "whymiss", "sweep", "mine:die", "--variants", "default,blocks"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (1, "whymiss: a worker crashed\n")
    assert "too little memory" in run.stdout


def test_blocks_are_the_outermost_repeated_layers():
    layer = nn.TransformerEncoderLayer(8, 2, 8)
    for model in (TinyLlama(), nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)):
        block_by_block(model)
        compiled = [name for name, one in model.named_modules() if "_orig_mod" in one._modules]
        assert compiled == ["layers.0", "layers.1"]
    with pytest.raises(wm.WhymissError, match="no ModuleList"):
        block_by_block(nn.Linear(4, 4))


class WithOwnParameter(nn.Module):
    def __init__(self, takes_ids):
        super().__init__()
        self.position, self.table = nn.Parameter(torch.zeros(4)), nn.Embedding(10, 4)
        self.takes_ids = takes_ids

    def forward(self, x):
        return self.table(x) + self.position if self.takes_ids else x @ self.table.weight.T


@pytest.mark.parametrize(("takes_ids", "dtype"), [(True, torch.long), (False, torch.float32)])
def test_inputs_are_ids_or_numbers_as_the_model_takes_them(takes_ids, dtype):
    model = WithOwnParameter(takes_ids)
    for given in (model, model.forward):
        assert models.inputs_for(given, None, (2, 4), "cpu").args[0].dtype == dtype


def test_inputs_can_be_made_like_a_recordings_calls(fresh_dynamo):
    def masked(x, mask, scale=1):
        return x.masked_fill(mask, 0) * scale

    step = torch.compile(masked, backend="eager")
    with wm.record() as run:
        for size in (3, 5, 3):
            step(torch.ones(2, size).double(), torch.ones(size, dtype=torch.bool), scale=2)
    calls = models.arguments_by_shape(run._analysis.trace, "masked")
    assert list(calls) == [(2, 3), (2, 5)]
    made = models.inputs_for(masked, partial(models.inputs_like_call, calls), (2, 5), "cpu").kwargs
    assert (made["x"].dtype, made["mask"].dtype) == (torch.float64, torch.bool)
    assert (made["mask"].shape, made["scale"]) == ((5,), 2)


def test_a_training_step_uses_the_models_own_loss():
    weight = torch.ones(2, requires_grad=True)
    for _ in range(2):
        context.training_step(
            lambda: {"logits": weight * 5, "loss": weight.sum()}, Inputs((), {}), [weight]
        )
    assert weight.grad.tolist() == [1, 1]
    with pytest.raises(wm.WhymissError, match="needs an output with a gradient"):
        context.training_step(weight.argmax, Inputs((), {}), [weight])


def test_a_machine_is_busy_when_others_take_a_third_of_it():
    assert timing.is_busy(seconds_of_others=9, elapsed=10, cores=2)
    assert not timing.is_busy(seconds_of_others=9, elapsed=10, cores=16)
    assert not timing.is_busy(seconds_of_others=0.01, elapsed=0.001, cores=2)
