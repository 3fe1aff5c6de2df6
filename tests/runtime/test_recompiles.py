"""Recompiles that people have reported, made to happen in real torch."""

import pytest
import torch
from torch import nn

import whymiss as wm
from tests.runtime.causes.programs import compiled, record_calls

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

X = torch.ones(2, 2)


def beyond_first_compiles(run):
    return [found for found in run.findings if found.cause != "first_compile"]


def finding_for_calls(function, *calls, **options):
    (found,) = beyond_first_compiles(record_calls(function, *calls, **options))
    return found


def fields_of(found):
    return found.cause, found.subject, found.before, found.after


def test_warm_up_inputs_made_under_inference_mode():
    with torch.inference_mode():
        warm_up = torch.ones(2, 2)
    with torch.no_grad():
        found = finding_for_calls(nn.Linear(2, 2), [warm_up], [X])
    assert fields_of(found) == ("global_state", "inference_mode", True, False)
    assert "tensor input was made or used under inference_mode" in found.summary


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        (torch.no_grad, ("grad_mode", True, False)),
        (torch.inference_mode, ("inference_mode", False, True)),
        (lambda: torch.autocast("cpu"), ("autocast", "off", "bfloat16")),
    ],
)
def test_a_change_of_mode_is_named_with_its_values(mode, expected):
    target = compiled(lambda x: x @ x)
    with wm.record() as run:
        target(X)
        with mode():
            target(X)
    assert list(map(fields_of, beyond_first_compiles(run))) == [("global_state", *expected)]


def test_the_thread_count_changes_after_warm_up():
    target, threads = compiled(lambda x: x @ x), torch.get_num_threads()
    try:
        with wm.record() as run:
            for count in (2, 1):
                torch.set_num_threads(count)
                target(X)
    finally:
        torch.set_num_threads(threads)
    assert list(map(fields_of, beyond_first_compiles(run))) == [
        ("global_state", "num_threads", 2, 1)
    ]


def test_a_batch_of_one_recompiles_a_dynamic_function():
    found = finding_for_calls(
        lambda x: x + 1, *([torch.ones(n, 3)] for n in (8, 4, 1)), dynamic=True
    )
    assert fields_of(found) == ("shape", "x", (8, 3), (1, 3))
    assert "mark_unbacked" in found.advice


def test_a_counter_on_a_module_is_one_finding_and_then_meets_the_limit():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.pos = 0
            self.register_buffer("cache", torch.ones(20))

        def forward(self, x):
            self.pos += 1
            return x + self.cache[: self.pos].sum()

    run = record_calls(Decoder(), *[[X]] * 12)
    counter, limit = sorted(beyond_first_compiles(run), key=lambda found: found.cause, reverse=True)
    assert fields_of(counter) == ("value", "self.pos", 0, 7)
    assert "(0, 1, 2, 3, 4, 5, 6 and 7)" in counter.summary
    assert "self.pos += 1" in counter.evidence["source line"]
    assert len(counter.where) == 7
    assert limit.cause == "recompile_limit"
    assert "4 calls then ran eagerly" in limit.summary


def test_each_prompt_length_recompiles():
    def prefill(input_ids):
        return input_ids.cumsum(1)

    run = record_calls(prefill, *([torch.ones(1, n)] for n in range(10, 60, 5)), dynamic=False)
    (found,) = (one for one in run.findings if one.cause == "shape")
    assert found.subject == "input_ids"
    assert "Make dim 1 of input_ids dynamic" in found.advice
    assert "graph" not in found.advice  # Only a trial may promise a count of them.


def masked(x, mask):
    return x * 2 if mask is None else x * mask


class Big:
    k = 2


class Small:
    k = 1


@pytest.mark.parametrize(
    ("function", "first", "second", "expected"),
    [
        (masked, [X, X + 1], [X, None], ("value", "mask", "a tensor", "None")),
        (masked, [X, None], [X, X + 1], ("value", "mask", "None", "a tensor")),
        (masked, [X, X + 1], [X, X], ("value", "x and mask", None, None)),
        (masked, [X, 2], [X, 3], ("value", "mask", 2, 3)),
        (masked, [X, 0.5], [X, 0.75], ("value", "mask", 0.5, 0.75)),
        (masked, [X, None], [X.t(), None], ("stride", "x", (2, 1), (1, 2))),
        (masked, [X, None], [X[0], None], ("shape", "x", (2, 2), (2,))),
        (masked, [X, None], [X.half(), None], ("dtype", "x", "float32", "float16")),
        (masked, [X, None], [X.to("meta"), None], ("device", "x", "cpu", "meta")),
        (
            masked,
            [X, None],
            [X.clone().requires_grad_(), None],
            ("value", "x.requires_grad", False, True),
        ),
        (lambda x, o: x * o.k, [X, Big()], [X, Small()], ("value", "o", "Big", "Small")),
        (lambda x, f: f(x), [X, torch.sin], [X, torch.cos], ("value", "f", None, None)),
        (lambda xs: sum(xs), [[X]], [[X, X + 1]], ("value", "xs", 1, 2)),
        (lambda x, d: x * d["k"], [X, {"k": 1}], [X, {"k": 2}], ("value", "d['k']", 1, 2)),
    ],
)
def test_one_changed_argument(function, first, second, expected):
    assert fields_of(finding_for_calls(function, first, second)) == expected


def test_a_change_that_recompiles_every_frame_of_a_split_function_is_one_finding():
    def inner(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    def outer(x):
        return inner(x.sin()).cos()

    run = record_calls(outer, [torch.ones(2)], [torch.ones(3)])
    by_cause = {found.cause: found for found in run.findings}
    assert len(run.findings) == 3
    assert by_cause["first_compile"].subject == "outer"
    line = inner.__code__.co_firstlineno + 2
    assert by_cause["graph_break"].subject == f"test_recompiles.py:{line}"
    assert len(by_cause["shape"].where) == len(run.compiles) / 2
    assert sum(found.cost for found in run.findings) == pytest.approx(run.compiles.seconds.sum())


def test_a_break_in_a_loop_leaves_the_function_eager():
    def loop(x):
        for _ in range(2):
            x = x + 1
            torch._dynamo.graph_break()
        return x

    with wm.record() as run:
        compiled(loop)(X)
    by_cause = {found.cause: found for found in run.findings}
    assert by_cause.keys() == {"graph_break", "eager"}
    assert "all of loop runs eagerly" in by_cause["graph_break"].summary


def test_a_compile_error():
    def broken(graph, inputs):
        raise RuntimeError("no such kernel")

    with pytest.raises(Exception, match="no such kernel"), wm.record() as run:
        torch.compile(masked, backend=broken)(X, None)
    (found,) = run.findings
    assert (found.cause, found.subject) == ("compile_error", "masked")
    assert "no such kernel" in found.evidence["error"]
    assert list(run.calls.served_by) == ["error"]


def test_diff_lists_only_the_recompiles_that_are_new():
    calls = [X, None], [X.half(), None], [X[0], None]
    before, after = record_calls(masked, *calls[:2]), record_calls(masked, *calls)
    assert [found.cause for found in wm.diff(before, after).findings] == ["shape"]


def test_freezing_a_parameter():
    model = nn.Linear(2, 2)
    target = compiled(lambda x: model(x))
    # Otherwise torch 2.11 skips a parameter's guards, and does not notice.
    checked = torch._dynamo.config.patch(skip_tensor_guards_with_matching_dict_tags=False)
    with checked, wm.record() as run:
        target(X)
        model.weight.requires_grad_(False)
        target(X)
    (found,) = beyond_first_compiles(run)
    assert fields_of(found) == ("value", "model.weight.requires_grad", True, False)


@pytest.mark.parametrize(
    ("function", "calls", "expected"),
    [
        (lambda a, b: a + b, [(X, X), (X, X + 1)], ("value", "a and b", None, None)),
        (lambda x, s: x * len(s), [(X, "a # b"), (X, "c # d")], ("value", "s", "a # b", "c # d")),
        (
            lambda d: sum(d.values()),
            [[{"a": X, "b": X + 1}], [{"b": X, "a": X + 1}]],
            ("value", "d", None, None),
        ),
        (
            lambda x: x + 1,
            [[X.numpy()], [X.double().numpy()]],
            ("dtype", "x", "float32", "float64"),
        ),
    ],
    ids=["aliases", "a hash sign", "key order", "numpy"],
)
def test_findings_use_the_users_own_names_and_values(function, calls, expected):
    assert fields_of(finding_for_calls(function, *calls)) == expected


@pytest.mark.parametrize("shape", [(50,), (5, 5)])
def test_no_advice_to_be_dynamic_where_that_cannot_help(shape):
    def branching(x):
        return x + 1 if len(x) > 10 else x - 1

    found = finding_for_calls(branching, [torch.ones(5)], [torch.ones(shape)], dynamic=True)
    assert found.cause == "shape"
    assert "mark the dimension" not in found.advice


def test_a_diff_reports_only_the_extra_recompiles_of_one_cause():
    def sizes(count):
        calls = ([torch.ones(size)] for size in range(2, 2 + count))
        return record_calls(lambda x: x + 1, *calls, dynamic=False)

    assert wm.diff(sizes(3), sizes(3)).findings == []
    (found,) = wm.diff(sizes(2), sizes(4)).findings
    assert (found.cause, found.where) == ("shape", ("0/2", "0/3"))


def test_a_redacted_report_holds_no_string_that_was_passed(tmp_path):
    calls = ([X, "confidential" + "!" * count] for count in range(3))
    run = record_calls(lambda x, prompt: x * len(prompt), *calls)
    assert "confidential" in run.to_html(tmp_path / "whole.html").read_text()
    assert "confidential" not in run.to_html(tmp_path / "redacted.html", redact=True).read_text()
