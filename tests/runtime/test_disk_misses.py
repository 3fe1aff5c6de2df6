"""Disk-cache misses in real Inductor. The graphs are matrix products, which need no C++."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch._functorch import config as functorch
from torch._inductor import config as inductor

import whymiss as wm

pytestmark = pytest.mark.usefixtures("fresh_dynamo", "empty_disk_cache")


def square(x):
    return x @ x


def power(x, cubed):
    return x @ x @ x if cubed else x @ x


def branching(x):
    return x @ x @ x if x.shape[0] > 4 else x @ x


def recorded(function, *arguments, size=4, under=nullcontext):
    torch.compiler.reset()
    with under(), wm.record() as run:
        torch.compile(function)(torch.ones(size, size), *arguments)
    return run


def finding_fields(result):
    return sorted((one.cause, one.subject, one.before, one.after) for one in result.findings)


@contextmanager
def double_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


@contextmanager
def deterministic():
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("under", "expected"),
    [
        (double_by_default, [("global_state", "default_dtype", "float32", "float64")]),
        (deterministic, [("global_state", "deterministic_algorithms", False, True)]),
        (torch.no_grad, [("global_state", "grad_mode", True, False)]),
        (torch.inference_mode, [("global_state", "inference_mode", False, True)]),
        (
            lambda: inductor.patch(epilogue_fusion=False, max_fusion_size=3),
            [("setting", "epilogue_fusion", True, False), ("setting", "max_fusion_size", 64, 3)],
        ),
        (
            lambda: functorch.patch(cse=False),
            [("setting", "cse", True, False)]
            if torch.__version__ >= "2.13"
            else [("setting", "torch._functorch.config", None, None)],  # It logs no values.
        ),
    ],
)
def test_a_changed_mode_or_setting_is_the_cause_of_a_disk_miss(under, expected):
    assert finding_fields(wm.diff(recorded(square), recorded(square, under=under))) == expected


def test_the_code_is_not_blamed_for_a_graph_that_an_input_changed():
    comparison = wm.diff(recorded(branching), recorded(branching, size=8))
    assert finding_fields(comparison) == [("shape", "x", (4, 4), (8, 8))]
    assert "graph diff" in comparison.findings[0].evidence


def test_the_code_is_not_blamed_for_a_graph_that_a_python_value_changed():
    comparison = wm.diff(recorded(power, False), recorded(power, True))
    assert finding_fields(comparison) == [("value", "cubed", False, True)]


def test_an_edit_is_not_hidden_by_another_change(tmp_path):
    def version(body):
        script = tmp_path / f"{len(body)}.py"
        script.write_text(f"def f(x):\n    return {body}\n")
        namespace = {"__name__": "model"}
        exec(compile(script.read_text(), script, "exec"), namespace)
        return namespace["f"]

    comparison = wm.diff(recorded(version("x @ x")), recorded(version("x @ x @ x"), size=8))
    assert [fields[:2] for fields in finding_fields(comparison)] == [("graph", "f"), ("shape", "x")]


def test_a_renamed_argument_is_a_needless_key():
    def renamed(hidden):
        return hidden @ hidden

    with wm.record() as run:
        for function in (square, renamed):
            torch.compile(function)(torch.ones(4, 4))
    assert run.compiles.fx_cache[1] == "hit"
    # Newer releases leave the names out of the key.
    expected = [("needless_key", "input names", "x", "hidden")] * (
        run.compiles.aot_cache[1] != "hit"
    )
    assert finding_fields(run) == [("first_compile", "square", None, None), *expected]


def test_a_custom_pass_turns_caching_off():
    def with_a_pass():
        return inductor.patch(post_grad_custom_post_pass=lambda graph: None)

    runs = [recorded(square, under=with_a_pass) for _ in range(2)]
    (found,) = wm.diff(*runs).findings
    assert found.cause == "uncached"
    assert "uuid()" in found.advice
    assert runs[1].compiles.fx_cache[0] == "bypass"


def test_an_operation_that_cannot_be_cached_is_found_in_the_users_code():
    def factor(x):
        return torch.linalg.cholesky(x)

    with wm.record() as run:
        torch.compile(factor)(torch.eye(4))
    if run.compiles.fx_cache[0] != "bypass":
        pytest.skip("this torch caches an operation that checks for errors")
    (found,) = (one for one in run.findings if one.cause == "uncached")
    assert f"test_disk_misses.py:{factor.__code__.co_firstlineno + 1}." in found.advice


def test_an_entry_that_was_removed_is_absent(empty_disk_cache):
    before = recorded(square)
    empty_disk_cache()
    assert [found.cause for found in wm.diff(before, recorded(square)).findings] == ["absent"]


def test_training_saves_no_entry_until_backward_has_run():
    def train():
        torch.compiler.reset()
        with wm.record() as run:
            torch.compile(square)(torch.ones(4, 4, requires_grad=True))
        return run

    (found,) = wm.diff(train(), train()).findings
    assert found.cause == "absent"
    assert "backward" in found.advice


def test_unrelated_functions_of_one_name_are_not_compared():
    class Square(torch.nn.Module):
        def forward(self, x):
            return x @ x

    class Cube(torch.nn.Module):
        def forward(self, x):
            return x @ x @ x

    with wm.record() as run:
        for model in (Square(), Cube()):
            torch.compile(model)(torch.ones(4, 4))
    assert {found.cause for found in run.findings} == {"first_compile"}


def test_of_several_values_only_one_that_the_graph_shows_is_blamed():
    def rolled(x, dim, mode):
        return x.unsqueeze(dim) @ x if mode != "square" else x @ x

    first = recorded(rolled, 0, "a")
    assert finding_fields(wm.diff(first, recorded(rolled, 1, "b"))) == [("value", "dim", 0, 1)]


def test_values_that_the_graph_does_not_show_are_reported_as_uncertain():
    def either(x, one, other):
        return x @ x if one + other == "ab" else x @ x @ x

    found = wm.diff(recorded(either, "a", "b"), recorded(either, "c", "d")).findings
    assert ["may be why" in each.summary for each in found] == [True, True]
