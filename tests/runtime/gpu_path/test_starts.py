"""The compile cache as a GPU uses it: half precision, TF32, and stand-ins for CUDA graphs."""

import pytest
import torch

import whymiss as wm
from tests.runtime.gpu_path import stand_ins
from whymiss.runtime import outputs
from whymiss.runtime.compile_cache.startup import Startup
from whymiss.runtime.generate import engines
from whymiss.runtime.internals.inputs import Inputs
from whymiss.runtime.tiny import TinyLlama


class Embedder(torch.nn.Module):
    def forward(self, input_ids, inputs_embeds):
        return (input_ids if inputs_embeds is None else inputs_embeds).mT


class Scaled(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.mul_(2))


@pytest.fixture(scope="module", autouse=True)
def scalar_kernels():
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        yield
    torch._inductor.cpu_vec_isa.valid_vec_isa_list.cache_clear()


@pytest.fixture
def tf32():
    with stand_ins.tf32():
        yield


@pytest.fixture
def capturing(monkeypatch):
    """Take the capture step as a GPU does."""
    stand_ins.cuda_graphs(monkeypatch)
    capture = Startup.capture

    def on_a_gpu(startup, sizes):
        with monkeypatch.context() as patch:
            patch.setattr(startup._sizing, "device", "cuda")
            capture(startup, sizes)

    monkeypatch.setattr(Startup, "capture", on_a_gpu)


def captured(model, example):
    from whymiss.runtime.compile_cache.cuda_graphs import CudaGraph

    return CudaGraph(
        lambda inputs: inputs.pass_to(model), Inputs.from_example(example), model, None
    )


def test_a_wrong_hit_that_raises_in_capture_is_still_reported(capturing, tmp_path):
    cache, x = wm.CompileCache(tmp_path, guards=False), torch.ones(8, 3)
    cache.compile(Embedder(), (x, None))
    start = cache.compile(Embedder(), (None, x), capture_sizes=[4], verify=True)
    assert [found.cause for found in start.findings] == ["wrong_hit"]
    assert any("No CUDA graph was captured at size 4" in note for note in start.notes)


def test_a_size_that_the_guards_refuse_is_noted(capturing, tmp_path):
    start = wm.CompileCache(tmp_path).compile(
        Embedder(), (torch.ones(8, 3), None), capture_sizes=[1]
    )
    assert "No CUDA graph was captured at size 1: its guards refuse that." in start.notes


@torch.no_grad()
def test_a_graph_updates_its_argument_and_refuses_weights_that_moved(monkeypatch):
    current = stand_ins.cuda_graphs(monkeypatch)
    model, x = Scaled(4, 4), torch.randn(2, 4)
    graph, copy = captured(model, torch.ones(2, 4)), x.clone()
    torch.testing.assert_close((graph(Inputs.from_example(x)), x), (model(copy), copy))
    assert current == ["cpu", "cpu"]

    model.load_state_dict(Scaled(4, 4).state_dict())
    assert graph.fits(Inputs.from_example(x))
    model.load_state_dict(Scaled(4, 4).state_dict(), assign=True)
    assert not graph.fits(Inputs.from_example(x))


def test_a_tensor_on_another_device_is_not_captured():
    with pytest.raises(wm.WhymissError, match="on another device"):
        captured(Embedder(), (torch.ones(2, 4, device="meta"), torch.tensor(0.7)))


def test_the_switch_for_tf32_is_in_the_key(tmp_path, request):
    cache = wm.CompileCache(tmp_path)
    plain = cache.compile(Embedder(), (torch.ones(8, 3), None))
    request.getfixturevalue("tf32")
    start = cache.compile(Embedder(), (torch.ones(8, 3), None), verify=True)
    assert (start.hit, start.equals_eager) == (False, True)
    assert plain.factors["compiler.matmul_precision"] == "highest"
    assert "cuda tf32" in start.factors["compiler.matmul_precision"]


def symptom_when_off_by(share, model):
    inputs = Inputs.from_example(torch.linspace(1, 2, 16).reshape(4, 4))
    mismatch = outputs.find_mismatch(lambda x: model(x) * (1 + share), model, inputs)
    return mismatch and mismatch.description


def test_rounding_in_bfloat16_is_no_wrong_hit_though_the_output_is_float32():
    def model(x):
        return x.bfloat16().sin().float()

    assert symptom_when_off_by(0.01, model) is None
    assert "is off by" in symptom_when_off_by(0.1, model)
    assert "is off by" in symptom_when_off_by(0.01, torch.sin)


def test_rounding_in_tf32_is_no_wrong_hit(tf32):
    assert symptom_when_off_by(0.002, lambda x: x @ x) is None
    assert "is off by" in symptom_when_off_by(0.02, lambda x: x @ x)


def test_generate_allows_for_tf32(tf32, monkeypatch):
    extend = engines.TinyEngine.extend

    def rounded_when_cached(engine, ids, past):
        logits, present = extend(engine, ids, past)
        return logits * (1.001 if past else 1), present

    monkeypatch.setattr(engines.TinyEngine, "extend", rounded_when_cached)
    served = wm.generate("tiny", [{"prompt_token_ids": list(range(9))}] * 2, block_size=4)
    assert served.requests.matches.tolist() == [True, True]


def test_generate_keeps_what_it_served_before_memory_ran_out(monkeypatch):
    prepare = engines.TinyEngine.prepare

    def short_of_memory(engine, request):
        if request.id == "c":
            raise torch.OutOfMemoryError
        prepare(engine, request)

    monkeypatch.setattr(engines.TinyEngine, "prepare", short_of_memory)
    served = wm.generate("tiny", [{"id": name, "prompt_token_ids": [1, 2]} for name in "abcd"])
    assert served.requests.id.tolist() == ["a", "b"]
    assert "ran out of memory after 2 of 4 requests" in " ".join(served.notes)


def test_another_kind_of_device_is_refused(tmp_path):
    with pytest.raises(wm.WhymissError, match="The inputs are on meta"):
        wm.CompileCache(tmp_path).compile(torch.sin, torch.ones(4, device="meta"))


def test_the_tiny_model_is_seeded_on_the_cpu_whatever_the_default_device(monkeypatch):
    monkeypatch.setattr(TinyLlama, "to", lambda model, device: model)
    with torch.device("meta"):
        weight = TinyLlama().head.weight
    assert torch.equal(weight, TinyLlama().head.weight)
