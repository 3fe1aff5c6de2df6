"""Using the compiled model, in this process."""

import os
import shutil

import pytest
import torch

import whymiss as wm
from tests.paths import FIXTURES
from tests.released import assert_keeps_its_members
from tests.runtime.compile_cache.restarts import causes
from whymiss.files import write_atomically
from whymiss.runtime.compile_cache import entries, hashing
from whymiss.runtime.internals.aot import Artifact

FOLDERS = ["TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"]
SCALE = 2.0


class Net(torch.nn.Module):
    def __init__(self, activation=torch.sin):
        super().__init__()
        self.linear = torch.nn.Linear(4, 4)
        self.activation = activation

    def forward(self, x):
        return self.activation(self.linear(x)) * SCALE


class Keyed(Net):
    def forward(self, x):
        return self.linear(x) + bool(self.api_key) + len(self.config["db"])


@pytest.fixture(scope="module", autouse=True)
def scalar_kernels():
    with torch._inductor.config.patch({"cpp.vec_isa_ok": False}):
        yield
    # Otherwise this process would go on believing that the CPU has no vector instructions.
    torch._inductor.cpu_vec_isa.valid_vec_isa_list.cache_clear()


def inputs(length):
    return torch.randn(2, length, 4)


@pytest.fixture(scope="module")
def filled_folder(tmp_path_factory):
    cache = wm.CompileCache(tmp_path_factory.mktemp("cache"))
    before = [os.environ[name] for name in FOLDERS]
    assert cache.compile(Net(), inputs, compile_sizes=[1]).saved
    assert [os.environ[name] for name in FOLDERS] == before
    return cache.folder


@pytest.fixture
def cache(filled_folder, tmp_path):
    """A copy for each test, because a miss writes to it."""
    return wm.CompileCache(shutil.copytree(filled_folder, tmp_path / "cache"))


def test_the_size_picks_the_artifact_and_new_weights_are_used(cache, monkeypatch):
    model = Net()
    start = cache.compile(model, inputs, compile_sizes=[1], capture_sizes=[4])
    assert start.hit
    used, run = [], Artifact.__call__
    monkeypatch.setattr(Artifact, "__call__", lambda *call: used.append(call[0]) or run(*call))
    for x in map(inputs, [1, 4, 50]):
        torch.testing.assert_close(start(x), model(x))
    assert used == [start._analysis.ready[size].artifact for size in ["1", "general", "general"]]
    assert start.findings == []
    assert any("none was captured" in note for note in start.notes)


def test_the_folder_holds_no_credential_and_its_change_is_a_miss(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "s3cret-one")
    config = {"db": {"password": "s3cret-two"}, "args": ["--api-key", "s3cret-three"]}
    cache, model = wm.CompileCache(tmp_path, env=["HF_TOKEN"]), Keyed()
    model.config, model.api_key = config, "s3cret-five"
    assert cache.compile(model, inputs, config).saved
    start = cache.compile(model, inputs, config)
    assert start.hit
    model.api_key = ""
    torch.testing.assert_close(start(x := inputs(3)), model(x))
    assert [found.subject for found in start.findings] == ["model.api_key"]
    assert cache.key(config | {"db": {"password": "s3cret-four"}}) != cache.key(config)
    stored = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path.name for path in stored if b"s3cret" in path.read_bytes()] == []


def test_a_call_that_the_guards_refuse_runs_uncompiled_and_is_reported(cache, monkeypatch):
    model = Net()
    start = cache.compile(model, inputs, compile_sizes=[1])
    x = torch.randn(3, 5, 4)
    torch.testing.assert_close(start(x), model(x))
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    torch.testing.assert_close(start(x[:2]), model(x[:2]))
    assert causes(start) == [("guard_miss", "x"), ("guard_miss", "SCALE")]


def test_another_function_in_an_attribute_is_no_hit_though_the_key_is_the_same(cache):
    start = cache.compile(Net(torch.cos), inputs, compile_sizes=[1], verify=True)
    assert (start.hit, start.equals_eager) == (False, True)
    assert causes(start) == [("guard_miss", "model.activation")]


def test_a_start_prints_and_exports(cache, tmp_path):
    start = cache.compile(Net(), inputs, compile_sizes=[1])
    assert f"Hit on {start.key}: loaded 2 artifacts" in repr(start)
    assert "could not save" in start.to_html(tmp_path / "start.html").read_text()
    assert start.factors["compiler.compile_sizes"] == [1]
    assert_keeps_its_members("start", start)
    assert_keeps_its_members("compile cache", cache)


def test_an_entry_of_format_1_keeps_its_key(tmp_path):
    (entry,), damaged = entries.scan(FIXTURES / "saved" / "compile-cache-v1")
    assert (entry.folder.name, damaged) == ("0b47d0e760", {})
    settings = {group: entry.factors[group] for group in ("env", "config")}
    assert wm.CompileCache(tmp_path).key({"scale": 2}) == hashing.digest(settings)[:10]


def test_a_redacted_start_has_no_key_of_its_input_and_a_full_disk_leaves_nothing(
    tmp_path, monkeypatch
):
    def disk_full(path, data):
        write_atomically(path, b"")
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("whymiss.files.write_atomically", disk_full)
        cache = wm.CompileCache(tmp_path / "cache")
        start = cache.compile(lambda batch: batch["zebra"].mT, ({"zebra": inputs(3)},))
    start({"zebra": inputs(3).double()})
    assert not start.saved
    assert list(cache.folder.glob(".staging*")) == []
    assert "zebra" in start.to_html(tmp_path / "whole.html").read_text()
    assert "zebra" not in start.to_html(tmp_path / "redacted.html", redact=True).read_text()


def test_a_model_with_a_graph_break_is_refused_with_the_reason(tmp_path):
    def branching(x):
        return x + 1 if x.sum() > 0 else x

    with pytest.raises(wm.WhymissError, match=r"cannot be compiled as one graph.*[Dd]ata-dep"):
        wm.CompileCache(tmp_path).compile(branching, torch.ones(4))


def test_same_named_code_and_added_hooks_are_not_hits(tmp_path):
    cache, x = wm.CompileCache(tmp_path), inputs(3)
    hooked = Net(lambda t: t)
    hooked.linear.register_forward_hook(lambda module, given, output: output * 5)
    models = [lambda t: t, lambda t: t.mT, Net(lambda t: t), Net(lambda t: t.mT), hooked]
    for model in models:
        start = cache.compile(model, x, verify=True)
        assert not start.hit and start.equals_eager
    assert cache.compile(models[1], x, verify=True).hit


def test_the_headline_tells_a_crash_from_a_wrong_output(tmp_path, monkeypatch):
    cache = wm.CompileCache(tmp_path, guards=False)

    def headline(model):
        return repr(cache.compile(model, inputs, verify=True)).splitlines()[0]

    assert headline(Net()).endswith("The output equals eager.")
    wider = Net()
    wider.linear = torch.nn.Linear(4, 8)
    assert headline(wider).endswith("It crashed when it was run.")
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert headline(Net()).endswith("The output is not eager's.")
