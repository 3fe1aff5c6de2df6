import enum
import os
from argparse import Namespace
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Literal

import pytest
import torch

import whymiss as wm
from tests.released import assert_keeps_its_members
from whymiss.runtime.audit import variants


def causes(audit):
    return {found.subject: found.cause for found in audit.findings}


def test_the_tiny_model_shows_the_three_fields_that_vllm_suspected(tmp_path):
    vary = dict.fromkeys(["enable_prompt_embeds", "runner_type", "convert_type"])
    cache = wm.CompileCache(tmp_path, only=["activation", "log_level"])
    vary |= {"log_level": "DEBUG", "activation": "relu"}
    audit = wm.audit("tiny", {"num_layers": 1}, vary, cache.key)
    assert causes(audit) == {
        "enable_prompt_embeds": "wrong_hit",
        "runner_type": "wrong_hit",
        "convert_type": "wrong_hit",
        "log_level": "needless_key",
    }
    assert "+argument [0]: None" in audit.findings[0].evidence["graph diff"]
    assert "mean(dim = 1)" in audit.findings[1].evidence["graph diff"]
    row = audit.table.set_index("field").loc["activation"]
    assert (row.key_changed, row.graph_changed) == (True, True)


class Kernel(enum.Enum):
    PLAIN = 1
    ALSO_PLAIN = 2
    FUSED = 3


@dataclass(frozen=True)
class Rope:
    theta: float = 10.0


@dataclass(frozen=True)
class Config:
    rope: Rope = field(default_factory=Rope)
    kernel: Kernel = Kernel.PLAIN
    dtype: Literal["float32", "float64"] = "float32"
    table: float = 1.0
    seed: int = 0
    label: str = "a"
    tidy: bool = False
    width: int = 4
    fatal: bool = False


def build(config):
    import switches

    if config.fatal:
        os._exit(3)
    torch.manual_seed(config.seed)
    dtype = getattr(torch, config.dtype)
    linear = torch.nn.Linear(config.width, 4, dtype=dtype)

    @torch.compiler.assume_constant_result
    def table():
        return torch.full((4,), config.table)

    def model(x):
        x = linear(x) * config.rope.theta + table()
        if config.tidy:
            tidier = x.cos()
            x = tidier
        else:
            x = x.cos()
        x = x.sin() if config.kernel is Kernel.FUSED else x
        return (x.relu() if switches.AT_IMPORT else x), config.label

    return model, (torch.ones(2, 4, dtype=dtype),)


@pytest.fixture(scope="module")
def audit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modules")
    (folder / "switches.py").write_text("import os\nAT_IMPORT = os.environ.get('MY_ROUTE')\n")
    vary = {"rope.theta": 10.000001, "table": 2.0, "seed": 1, "label": "b", "width": 5}
    vary |= dict.fromkeys(["kernel", "dtype", "tidy", "fatal"]) | {"MY_ROUTE": 1, "MY_POD": "b"}

    def key(config):
        return hash((config.seed, config.kernel.name, None, os.environ.get("MY_POD")))

    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return wm.audit(build, Config(), vary, key)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("rope.theta", "wrong_hit"),  # a constant in the graph's text
        ("table", "wrong_hit"),  # a tensor that the graph holds
        ("dtype", "wrong_hit"),  # the inputs' signature
        ("label", "wrong_hit"),  # a constant that only the bytecode holds
        ("MY_ROUTE", "wrong_hit"),  # read as a module is imported
        ("seed", "needless_key"),  # weights are inputs
        ("MY_POD", "needless_key"),
        ("kernel", None),  # one value needs it, though another does not
        ("tidy", None),  # only a variable's name differs
        ("width", "unknown"),
        ("fatal", "unknown"),
    ],
)
def test_each_kind_of_change_gets_its_cause(audit, name, cause):
    assert causes(audit).get(name) == cause


def test_a_failed_variant_says_why(audit):
    notes = audit.table.set_index("field").note
    assert "cannot be multiplied" in notes["width"]
    assert "exited with 3" in notes["fatal"]
    assert "MY_ROUTE" not in os.environ


def test_a_redacted_report_has_the_table_and_no_graph(audit, tmp_path):
    assert ".relu()" in audit.to_html(tmp_path / "whole.html").read_text()
    redacted = audit.to_html(tmp_path / "redacted.html", redact=True).read_text()
    assert "graph changed" in redacted
    assert ".relu()" not in redacted


def test_an_audit_keeps_its_members(audit):
    assert_keeps_its_members("audit", audit)


def test_a_saved_audit_opens(audit, tmp_path):
    reopened = wm.load(audit.save(tmp_path / "audit.json"))
    assert repr(reopened) == repr(audit)
    assert reopened.table.verdict.equals(audit.table.verdict)


def test_any_config_that_the_cache_takes_can_be_varied():
    config = Namespace(inner=SimpleNamespace(fused=True), k=1)
    (variant,) = variants.plan(config, None)
    assert variant.applied_to(config) == Namespace(inner=SimpleNamespace(fused=False), k=1)
    assert config.inner.fused


def scaled(config):
    return lambda x: x * config["k"], (torch.ones(2),)


def test_a_key_that_never_repeats_is_refused():
    with pytest.raises(wm.WhymissError, match="for the same config"):
        wm.audit(scaled, {"k": 1}, {"k": 2}, lambda config: os.getpid())


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (["k"], "must give its other value"),
        ({"k": 1}, "is 1 already"),
        ({"scael": 2}, "Did you mean 'scale'"),
        (None, "nothing to vary"),
        ({f"VARIABLE_{number}": 1 for number in range(1001)}, "at most 1,000"),
    ],
)
def test_a_bad_plan_is_refused_before_any_work(vary, message):
    with pytest.raises(wm.WhymissError, match=message):
        wm.audit(scaled, {"k": 1, "scale": 1}, vary, str)


def test_a_field_on_a_path_that_the_example_did_not_take_is_unknown():
    def branching(config):
        return lambda x: x * 2 if x.sum() > 0 else x * config["negative"], (torch.ones(2),)

    audit = wm.audit(branching, {"negative": 1}, {"negative": 3}, lambda config: config)
    assert causes(audit) == {"negative": "unknown"}
