"""The cause of a recompile is what the user changed, whichever guard failed first."""

import functools
import itertools

import numpy as np
import pytest
import torch
from torch import nn

from tests.runtime.causes.programs import (
    compiled,
    count_graphs,
    findings_by_cause,
    only_finding,
    record_calls,
    recorded,
)

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

X = torch.ones(3, 2)


def test_two_changes_in_one_call_are_both_named_with_their_own_guards():
    def act(x, kind):
        return x.relu() if kind == "relu" else x.tanh()

    found = findings_by_cause(record_calls(act, [X, "relu"], [X[:2], "tanh"], dynamic=False))
    assert found.keys() == {("shape", "x"), ("value", "kind")}
    assert found["value", "kind"].evidence["failed guard"] == "kind == 'relu'"
    assert "size mismatch" in found["shape", "x"].evidence["failed guard"]


def test_a_size_that_the_earlier_graph_covers_is_no_second_cause():
    run = record_calls(lambda x: x + 1, [X], [torch.ones(5, 2).double()], dynamic=True)
    assert findings_by_cause(run).keys() == {("dtype", "x")}


class Slot(nn.Module):
    def __init__(self, position):
        super().__init__()
        self.position = position

    def forward(self, x, states):
        return x + states[self.position]


@pytest.mark.parametrize("keys", [(0, 1, 2), ("left", "middle", "right")], ids=["list", "dict"])
def test_an_index_is_the_cause_and_not_the_item_that_it_picks(keys):
    items = [X.clone(), X.double(), X[:1].clone()]
    states = items if keys[0] == 0 else dict(zip(keys, items, strict=True))

    def program():
        for key in keys:
            slot = Slot(key)
            slot.compile(backend="eager")
            slot(X, states)

    run = recorded(program)
    found = only_finding(run)
    assert (found.subject, found.before, found.after) == ("self.position", keys[0], keys[2])
    assert "picks an item of states" in found.summary
    assert "tensor" not in found.advice
    assert set(run.calls.function) == {"Slot"}


def test_passing_the_item_in_place_of_its_index_takes_one_graph():
    states = [X.clone() for _ in range(3)]
    indexed = record_calls(lambda x, states, n: x + states[n], *([X, states, n] for n in range(3)))
    passed = record_calls(lambda x, state: x + state, *([X, state] for state in states))
    assert "pass it in" in only_finding(indexed).advice
    assert (count_graphs(indexed), count_graphs(passed)) == (3, 1)


def test_one_attribute_of_every_layer_is_one_finding():
    model = nn.Sequential(*(nn.LeakyReLU(0.1) for _ in range(4)))

    def program():
        target = compiled(model)
        target(X)
        for changed in (model[:3], model[3:]):
            for layer in changed:
                layer.negative_slope = 0.2
            target(X)

    found = only_finding(recorded(program))
    assert found.subject == "self[0].negative_slope"
    assert found.where == ("0/1", "0/2")
    assert "Hold" not in found.advice  # leaky_relu takes no tensor there.


def test_different_models_behind_torchs_wrapper_are_first_compiles():
    def program():
        encoder, decoder = (compiled(nn.Sequential(nn.Linear(*n))) for n in ((2, 5), (5, 2)))
        for _ in range(2):
            decoder(encoder(X))

    (found,) = recorded(program).findings
    assert (found.cause, found.where) == ("first_compile", ("0/0", "0/1"))
    assert "share one wrapper" in found.summary


def test_one_model_behind_torchs_wrapper_still_recompiles():
    assert only_finding(record_calls(nn.Sequential(nn.Linear(2, 5)), [X], [X[:2]])).cause == "shape"


def test_models_behind_torchs_wrapper_share_its_limit():
    def program():
        for layer in (nn.ReLU(), nn.Tanh(), nn.GELU(), nn.SiLU()):
            compiled(layer)(X)

    with torch._dynamo.config.patch(recompile_limit=2):
        run = recorded(program)
    found = only_finding(run)
    assert "share one wrapper" in found.summary
    assert "2 calls then ran eagerly" in found.summary


def test_different_functions_behind_one_decorator_are_first_compiles():
    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    def halve(x):
        return x / 2

    def add(x, y):
        return x + y

    def program():
        compiled(logged(halve))(X)
        compiled(logged(add))(X, X + 1)
        compiled(logged(halve))(X.double())

    run = recorded(program)
    assert {(found.cause, found.subject) for found in run.findings} == {
        ("first_compile", "halve"),
        ("first_compile", "add"),
        ("dtype", "x"),
    }


def test_a_function_redefined_for_each_call_is_one_finding():
    found = only_finding(
        record_calls(lambda f, x: f(x), *([eval("lambda t: t.exp()"), X] for _ in range(3)))
    )
    assert (found.subject, found.where) == ("f", ("0/1", "0/2"))


def test_a_numpy_scalar_of_the_same_value_is_a_change_of_type():
    scales = [0.25, np.float64(0.25), np.float32(0.25)]
    found = only_finding(record_calls(lambda x, k: x * k, *([X, k] for k in scales)))
    assert (found.subject, found.before, found.after) == ("k", "float", "numpy.float32")
    assert count_graphs(record_calls(lambda x, k: x * k, *([X, float(k)] for k in scales))) == 1


def test_a_key_that_was_added_is_named():
    found = only_finding(
        record_calls(lambda d: sum(d.values()), [{"a": X}], [{"a": X, "extra": X + 1}])
    )
    assert "d gained the key 'extra'" in found.summary
    assert "stack" not in found.advice


def test_a_key_that_is_tested_is_named_as_a_key():
    def biased(x, d):
        return x + d["a"] if "a" in d else x * 2

    assert only_finding(record_calls(biased, [X, {"b": 1}], [X, {"a": 1}])).subject == "d['a']"


def project(x):
    return x @ x.T


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({"backend": "eager"}, {"backend": "aot_eager"}, ("backend", "eager", "aot_eager")),
        ({"backend": "eager"}, {"backend": "eager", "dynamic": True}, ("dynamic", "None", True)),
        ({}, {"mode": "reduce-overhead"}, ("mode", "default", "reduce-overhead")),
        ({}, {"options": {"epilogue_fusion": False}}, ("epilogue_fusion", True, False)),
    ],
    ids=["backend", "dynamic", "mode", "options"],
)
def test_the_option_that_differs_is_named(first, second, expected):
    if expected[0] == "backend" and torch.__version__ < "2.13":
        expected = "backend", None, None  # Its guard does not describe them.
    found = only_finding(
        recorded(lambda: [torch.compile(project, **one)(X) for one in (first, second)])
    )
    assert (found.cause, found.subject, found.before, found.after) == ("setting", *expected)


def test_a_fresh_backend_object_for_each_call_is_named():
    def program(make_backend):
        for _ in range(3):
            torch.compile(project, backend=make_backend())(X)

    def one_backend(graph, inputs):
        return graph

    run = recorded(program, lambda: lambda graph, inputs: graph)
    assert only_finding(run).subject == "backend"
    assert "new object" in only_finding(run).summary
    assert (count_graphs(run), count_graphs(recorded(program, lambda: one_backend))) == (3, 1)


def test_a_device_context_is_named_with_its_device():
    def program():
        target = compiled(project)
        target(X)
        with torch.device("cpu"):
            target(X)

    found = only_finding(recorded(program))
    assert (found.cause, found.subject, found.after) == ("global_state", "default_device", "cpu")
    assert "with torch.device" in found.advice


def test_a_validation_pass_is_expected_and_its_last_batch_of_one_is_not():
    def program(validation_sizes):
        model = nn.Sequential(nn.Linear(2, 2), nn.Dropout())
        target = compiled(model)
        for size in (6, 4):
            target(torch.ones(size, 2))
        model.eval()
        with torch.no_grad():
            for size in validation_sizes:
                target(torch.ones(size, 2))

    run = recorded(program, (9, 1))
    found = findings_by_cause(run)
    assert found.keys() == {("shape", "input"), ("global_state", "grad_mode")}
    assert found["global_state", "grad_mode"].expected
    assert found["shape", "input"].where == ("0/1", "0/3")
    assert "size 1" in found["shape", "input"].summary
    assert not found["shape", "input"].expected
    assert count_graphs(recorded(program, (9, 9))) == count_graphs(run) - 1


def test_a_warm_up_with_gradients_is_not_expected():
    def program():
        target = compiled(nn.Linear(2, 2).eval())
        target(X)
        with torch.no_grad():
            target(X)

    assert not only_finding(recorded(program)).expected


def test_a_handwritten_kv_cache():
    def attend(tokens, kv_cache):
        if kv_cache is None:
            return tokens[..., None] * 2
        return torch.cat([kv_cache, tokens[..., None]], 1)

    def program():
        target = compiled(attend, dynamic=False)
        cache = target(torch.ones(2, 5), None)
        for _ in range(3):
            cache = target(torch.ones(2, 1), cache)

    found = findings_by_cause(recorded(program))
    assert found.keys() == {("shape", "tokens"), ("shape", "kv_cache")}
    assert found["shape", "tokens"].expected
    assert (found["shape", "kv_cache"].before, found["shape", "kv_cache"].after) == (5, 7)


def marked(*dims):
    tensor = X.clone()
    for dim in dims:
        torch._dynamo.mark_dynamic(tensor, dim)
    return tensor


@pytest.mark.skipif(torch.__version__ < "2.13", reason="earlier releases do not guard marks so")
def test_a_change_of_mark_dynamic_names_the_tensor():
    found = only_finding(record_calls(lambda x: x + 1, [X], [marked(0)], [marked(0, 1)]))
    assert (found.cause, found.subject, found.where) == ("shape", "x", ("0/1", "0/2"))
    assert "mark_dynamic" in found.summary


def test_views_that_start_to_overlap():
    def both(a, b):
        return a.add_(1) + b.add_(1)

    base = torch.ones(10)
    calls = [base[:4], base[5:9]], [base[:4], base[2:6]]
    found = only_finding(record_calls(both, *calls, backend="aot_eager", dynamic=True))
    assert found.subject == "a and b"
    assert "overlap" in found.summary


def test_an_integer_that_no_longer_equals_a_size():
    def scaled(x, n):
        return x + 1 if n == x.size(0) else x * n

    found = only_finding(record_calls(scaled, [X, 3], [X, 7], dynamic=True))
    assert (found.cause, found.subject, found.before, found.after) == ("value", "n", 3, 7)


@pytest.mark.parametrize(
    "make",
    [lambda n: iter((1,) * n), lambda n: iter(range(n)), itertools.count],
    ids=["tuple", "range", "count"],
)
def test_an_iterator_is_named(make):
    run = record_calls(lambda x, items: x * next(items), [X, make(2)], [X, make(3)])
    if (run.compiles.graph == "").any():
        pytest.skip("this release cannot trace it")
    assert ("value", "items") in findings_by_cause(run)


def test_a_reduced_precision_flag_is_reported_as_a_bool():
    matmul = torch.backends.cuda.matmul

    def program():
        target = compiled(project)
        target(X)
        matmul.allow_bf16_reduced_precision_reduction = False
        target(X)

    try:
        found = only_finding(recorded(program))
    finally:
        matmul.allow_bf16_reduced_precision_reduction = True
    assert (found.before, found.after) == (True, False)


def test_the_text_shows_the_guard_and_the_line_and_the_diff_names_its_compiles():
    def repeat(x, mode):
        return x * len(mode)

    run = record_calls(repeat, [X, "a"], [X, "bb"], [X, "ccc"])
    assert "Guard: mode == 'a'" in str(run)
    assert "Line: return x * len(mode)" in str(run)
    assert only_finding(run).evidence["graph diff"].startswith("--- before (0/0)\n+++ after (0/1)")


def test_arguments_of_one_name_are_one_finding_only_if_they_changed_alike():
    def rows(x):
        return x.sin()

    def columns(x):
        return x.cos()

    def program(other_shapes):
        for function, shapes in ((rows, [(2,), (3,)]), (columns, other_shapes)):
            for shape in shapes:
                compiled(function)(torch.ones(shape))

    for other_shapes, places in (([(2,), (3,)], [2]), ([(5, 5), (5, 6)], [1, 1])):
        found = [one for one in recorded(program, other_shapes).findings if one.cause == "shape"]
        assert [len(one.where) for one in found] == places


def test_eval_alone_is_expected_and_what_else_changed_is_said():
    def program():
        model = nn.Sequential(nn.Dropout())
        target = compiled(lambda x: model(x))
        target(X)
        model.eval()
        target(X.double())

    found = only_finding(recorded(program))
    assert found.expected
    assert found.summary.startswith("Expected: ")
    assert "dtype of x changed from float32 to float64" in found.summary


def passing_on(function):
    return functools.wraps(function)(lambda *a, **k: function(*a, **k))


@pytest.mark.parametrize("decorator", [torch.no_grad(), torch.inference_mode(), passing_on])
def test_two_functions_behind_any_one_decorator_are_told_apart(decorator):
    @decorator
    def up(x):
        return x + 1

    @decorator
    def down(y):
        return y - 1

    def program():
        for function, x in ((up, X), (down, X[0]), (down, X[0].half())):
            compiled(function)(x)

    found = only_finding(recorded(program))
    assert (found.cause, found.subject, found.where) == ("dtype", "y", ("0/2",))


def test_an_attribute_that_the_first_call_fills_in():
    class Lazy(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.arange(2.0)
            return x * self.table

    found = only_finding(record_calls(Lazy(), [X], [X]))
    assert (found.subject, found.before, found.after) == ("self.table", "None", "a tensor")
    assert found.expected


@pytest.mark.parametrize("name", ["cos_cache", "past_values"])
def test_a_single_token_is_no_decode_step_without_a_kv_cache(name):
    function = eval(f"lambda ids, {name}: ids * {name}.sum()")
    table = torch.ones(2, 3, 4)
    found = only_finding(
        record_calls(function, [torch.ones(2, 5), table], [torch.ones(2, 1), table])
    )
    assert not found.expected


def test_one_flag_under_two_names_is_one_finding():
    model = nn.Sequential(nn.Identity())
    model.adapters_off = model[0].skip_adapter = False

    def program():
        target = compiled(lambda x: x + model.adapters_off + model[0].skip_adapter)
        target(X)
        model.adapters_off = model[0].skip_adapter = True
        target(X)

    assert only_finding(recorded(program)).cause == "value"


def test_the_line_is_the_users_own_and_not_one_inside_torch():
    model = nn.LeakyReLU(0.1)

    def activate(x):
        return model(x)

    def program():
        for slope in (0.1, 0.2):
            model.negative_slope = slope
            compiled(activate)(X)

    run = recorded(program)
    if "User stack trace" not in run._analysis.trace.compiles[1].failed_guards[0]:
        pytest.skip("this release logs no stack with a guard")
    assert only_finding(run).evidence["source line"].startswith("return model(x)")


def test_an_attribute_that_a_graph_only_stores_is_not_called_unset():
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.length, self.table = None, None

        def forward(self, x):
            if len(x) != self.length:
                self.length, self.table = len(x), torch.arange(len(x)).cos()
            return x * self.table

    run = record_calls(Rotary(), *([torch.ones(n)] for n in (8, 8, 12, 12, 20)))
    assert set(findings_by_cause(run)) == {("value", "self.length"), ("shape", "x")}


def test_a_variable_that_a_submodules_method_closes_over_has_its_name():
    table = {"a": torch.ones(2), "b": torch.zeros(2)}

    class Lookup(nn.Module):
        def forward(self, x):
            return x + table[self.key]

    def program():
        for key in table:
            layer = Lookup()
            layer.key = key
            compiled(lambda x, layer: layer(x))(torch.ones(2), layer)

    advice = only_finding(recorded(program)).advice
    assert "forward.<locals>.table" in advice
    assert "cell_contents" not in advice


def test_a_function_called_forward_is_not_named_after_a_layer_that_it_calls():
    layer = nn.Linear(2, 2)

    def forward(x):
        return layer(x)

    (found,) = record_calls(forward, [torch.ones(2)]).findings
    assert found.subject == "forward"


def test_an_object_that_is_a_dicts_key_is_named():
    scales = {}

    class Processor:
        pass

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.processor = Processor()
            scales[self.processor] = 2

        def forward(self, x):
            return x * scales[self.processor]

    blocks = [Block(), Block()]
    found = only_finding(recorded(lambda: [compiled(block)(X) for block in blocks]))
    assert (found.cause, found.subject) == ("value", "self.processor")


def test_a_closures_variable_has_its_name_behind_a_key_with_a_space():
    def scaled(word):
        return {"my step": lambda x: x * len(word)}

    run = record_calls(lambda x, steps: steps["my step"](x), [X, scaled("a")], [X, scaled("bb")])
    assert only_finding(run).subject == "word"
