"""What `make test-gpu` checks. Each takes a device, and returns its figures as text."""

import os
import tempfile
from pathlib import Path

import torch

import whymiss as wm
from whymiss import prose
from whymiss.compiles.sweeps.measurements import STATES
from whymiss.runtime import playground
from whymiss.runtime.workers.processes import Subprocess


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(16, 16)

    def forward(self, x):
        return self.linear(x.mul_(2)).sin()


def kernel_phase(device):
    return "cpp" if device == "cpu" else "triton"


def times(sweep):
    assert sweep.table.observed.tolist() == sweep.table.state.tolist(), sweep
    return ", ".join(
        f"{row.state} {prose.seconds(row.seconds)}" for row in sweep.table.itertuples()
    )


def sweep_in_every_state(device):
    """A sweep of the tiny model, in every state"""
    sweep = wm.sweep("tiny", [(1, 8)], list(STATES), device)
    assert kernel_phase(device) in sweep.table.phases[0], sweep
    assert not Path(os.environ["TRITON_CACHE_DIR"]).exists()
    return times(sweep)


def sweep_of_a_training_step(device):
    """A sweep of a function's training step, with `reduce-overhead`"""
    model = torch.nn.Linear(16, 16)
    variants = {"graphs": {"mode": "reduce-overhead"}}
    states = ["cold", "memory", "eager"]
    sweep = wm.sweep(
        lambda x: model(x).sin(), [(4, 16)], states, device, variants=variants, backward=True
    )
    assert sweep._analysis.data.machine["device"] == device
    return times(sweep)


def recording(device):
    """A recording"""
    step = torch.compile(lambda x: x.sin() + 1)
    run = wm.record(lambda: [step(torch.ones(n, device=device)) for n in (64, 64, 32)])
    assert run.calls.served_by.tolist() == ["compile", "memory", "compile"], run
    assert "shape" in {found.cause for found in run.findings}, run
    return f"kernels {prose.seconds(run.compiles.phases[0][kernel_phase(device)])}"


def compile_cache(device):
    """The compile cache, with CUDA graphs"""
    cache, model = wm.CompileCache(tempfile.mkdtemp()), Net().to(device)

    def inputs(size):
        return torch.randn(size, 16, device=device)

    miss, hit = (cache.compile(model, inputs, capture_sizes=[4, 8], verify=True) for _ in "12")
    assert (miss.hit, hit.hit, miss.equals_eager, hit.equals_eager) == (False, True, True, True)
    assert sorted(hit._analysis.captured) == ([] if device == "cpu" else [4, 8]), hit
    for weights in (model.state_dict(), Net().to(device).state_dict()):
        model.load_state_dict(weights, assign=True)
        given = [inputs(size) for size in (4, 8, 4)]
        copies = [x.clone() for x in given]
        with torch.no_grad():
            expected = list(map(model, copies))
        torch.testing.assert_close((list(map(hit, given)), given), (expected, copies))
    return f"miss {prose.seconds(miss.seconds)}, hit {prose.seconds(hit.seconds)}"


def wrong_hit(_device):
    """The Keys tab's wrong hit, under `enable_prompt_embeds`"""
    folder, policy = Path(tempfile.mkdtemp()), {"only": ["scale"], "guards": False}
    for embeds in (False, True):
        config = {"scale": 2, "shift": None, "gain": None, "enable_prompt_embeds": embeds}
        start = playground.restart(
            Subprocess(), folder, playground.Settings(policy, config, "silu")
        )
    assert [found.cause for found in start.findings] == ["wrong_hit"], start
    return ""


def generation(device):
    """`generate`, with a wrong hit between adapters"""
    prompt = list(b"You are a careful assistant. Say what is in the box.")
    rows = [{"prompt_token_ids": prompt, "lora_name": name} for name in ("sql", "chat", "sql")]
    with torch.device(device):
        served = wm.generate("tiny", rows, wm.Rules(adapter="none"), block_size=4, device=device)
    assert served.requests.matches.tolist() == [True, False, True], served
    return ""


def sweep_on_the_cpu(_device):
    """A sweep on the CPU, beside the GPU"""
    return times(wm.sweep(torch.sin, [(4,)], ["cold"], "cpu"))


def skipped_cuda_graphs(device):
    """CUDA graphs that are skipped for a changed input"""
    step = torch.compile(lambda x: x.add_(1).sin(), mode="reduce-overhead")
    run = wm.record(lambda: [step(torch.ones(8, device=device)) for _ in range(3)])
    (found,) = [one for one in run.findings if one.subject == "CUDA graphs skipped"]
    assert "mutated" in found.summary, run
    return ""


def cuda_graphs_recorded_again(device):
    """CUDA graphs that are recorded again for other parameters"""
    step = torch.compile(lambda layer, x: layer(x).cos(), mode="reduce-overhead")
    layers, x = [torch.nn.Linear(8, 8).to(device) for _ in range(2)], torch.ones(8, device=device)
    with wm.record() as run, torch.no_grad():
        for layer in layers:
            for _ in range(3):
                torch.compiler.cudagraph_mark_step_begin()
                step(layer, x)
    assert "CUDA graphs recorded again" in [one.subject for one in run.findings], run
    return ""


def trial_waits_for_the_gpu(device):
    """A trial's time, with work still queued when it returns"""
    step = torch.compile(lambda x: x + 1, backend="eager")

    def work():
        step(torch.ones(2, device=device))
        with torch.cuda.device(device):
            torch.cuda._sleep(10**10)  # In cycles: over 3 s at any clock below 3.3 GHz.

    seconds = wm.record(work).what_if().seconds[0]
    assert seconds > 3, seconds
    return prose.seconds(seconds)


ANYWHERE = [
    sweep_in_every_state,
    sweep_of_a_training_step,
    recording,
    compile_cache,
    wrong_hit,
    generation,
]
ALL = [
    *ANYWHERE,
    sweep_on_the_cpu,
    skipped_cuda_graphs,
    cuda_graphs_recorded_again,
    trial_waits_for_the_gpu,
]
