"""A cost is what the fix would save, and advice does what it says when it is followed."""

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
    with_first_fix,
)
from whymiss.compiles import fixes

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

X = torch.ones(2)


def test_a_break_is_charged_only_the_tracing_that_it_wasted():
    def denoise(x):
        return (x * 2 if x.sum() > 0 else x).sin()

    run = record_calls(denoise, [X])
    before, after = run._analysis.trace.compiles
    costs = {found.cause: found.cost for found in run.findings}
    assert costs["graph_break"] <= before.restart_seconds
    assert costs["first_compile"] >= after.seconds


def test_compiled_autograds_captures_are_compiles_with_causes():
    layer = nn.Linear(3, 3)
    with torch._dynamo.config.patch(compiled_autograd=True):
        run = record_calls(
            lambda x: layer(x).sin().sum().backward(), [torch.ones(2, 3)], [torch.ones(3, 3)]
        )
    assert "truncated" not in str(run)
    assert all(run.compiles.function)
    where = {(found.cause, found.subject): found.where for found in run.findings}
    first, again = where["first_compile", "compiled autograd"], where["shape", "x"]
    assert [id.partition("/")[0] for id in first] == ["!0", "!0"]
    assert [id.partition("/")[0] for id in again][1:] == ["!1", "!1"]


def test_an_integer_that_is_dynamic_already_is_not_advised_to_be():
    class Window:
        seen = 2

    def push(x, window):
        full = window.seen >= 8
        window.seen += 1
        return x.roll(1) if full else x + window.seen

    window = Window()
    window.seen = 2
    found = only_finding(record_calls(push, *[[X, window]] * 10, dynamic=True))
    assert "dynamic already" in found.advice


@pytest.mark.parametrize(
    ("message", "line"),
    [
        ("Set torch._dynamo.config.allow_rnn=True to", "torch._dynamo.config.allow_rnn = True"),
        (
            "Set torch._dynamo.trace_autograd_ops=True",
            "torch._dynamo.config.trace_autograd_ops = True",
        ),
        ("`torch.fx.experimental._config.use_duck_shape = False`", fixes.NO_DUCK_SIZING.line),
        ("torch.backends.cudnn.enabled = False", None),
    ],
)
def test_any_setting_that_torch_names_is_a_fix(message, line):
    assert [fix.line for fix in fixes.named_in(message)] == ([line] if line else [])


def test_the_setting_in_torchs_hint_compiles_an_lstm():
    rnn = nn.LSTM(2, 2)

    def program():
        compiled(lambda x: rnn(x)[0].sin())(torch.ones(3, 1, 2))

    with with_first_fix(recorded(program)):
        assert not findings_by_cause(recorded(program))


def test_a_cycled_momentum_ends_with_cycle_momentum_off():
    def train(**options):
        model = nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=40, **options)
        update = compiled(optimizer.step, backend="aot_eager")
        for _ in range(3):
            model(X).sum().backward()
            update()
            schedule.step()

    (found,) = [one for one in recorded(train).findings if not one.expected]
    assert "cycle_momentum=False" in found.advice
    assert all(one.expected for one in recorded(train, cycle_momentum=False).findings)


def test_one_update_for_each_parameter_becomes_one_graph_over_a_list():
    parameters = list(nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 5)).parameters())

    def update(grad, parameter):
        return parameter - grad

    found = only_finding(record_calls(update, *[[one.detach() * 2, one] for one in parameters]))
    assert (found.subject, "in one list" in found.advice) == ("parameter", True)
    together = record_calls(lambda every: [update(one * 2, one) for one in every], [parameters])
    assert count_graphs(together) == 1


@pytest.mark.parametrize(
    ("alter", "words"),
    [
        (nn.utils.parametrizations.weight_norm, "remove_parametrizations"),
        (lambda layer: setattr(layer, "forward", torch.sin), "replaced or wrapped"),
    ],
)
def test_a_module_that_was_altered_is_to_be_altered_first(alter, words):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.proj = nn.Linear(2, 2)

        def forward(self, x):
            return self.proj(x).sin()

    def program():
        step = compiled(model := Net())
        step(X)
        alter(model.proj)
        step(X)

    assert words in only_finding(recorded(program)).advice


@pytest.mark.parametrize("dynamic", [None, True])
@pytest.mark.parametrize("sizes", [(1, 2), (64, 1)])
def test_a_size_of_one_is_not_advised_to_be_dynamic(sizes, dynamic):
    run = record_calls(lambda x: x.sin(), *([torch.ones(n, 3)] for n in sizes), dynamic=dynamic)
    is_dynamic_already = dynamic and sizes[0] > 1
    words = "Warm up with that size too" if is_dynamic_already else "Warm up with size 1"
    assert words in only_finding(run).advice


def test_a_class_that_is_defined_again_is_to_be_defined_once():
    def program():
        for _ in range(2):

            class Net(nn.Module):
                def forward(self, x):
                    return x * self.training

            compiled(Net())(X)

    assert "Define the class once" in only_finding(recorded(program)).advice


def test_an_input_that_follows_its_weights_is_not_to_be_padded():
    class Block(nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.conv = nn.Conv1d(channels, 2, 1)

        def forward(self, x):
            return self.conv(x)

    def program():
        for channels in (2, 3, 4):
            compiled(Block(channels))(torch.ones(2, channels, 3))

    found = only_finding(recorded(program))
    assert "weights differ in size" in found.summary
    assert "wm.buckets" not in found.advice


def test_static_shapes_are_not_blamed_on_a_first_size_of_one():
    calls = [[torch.ones(size)] for size in (1, 2, 4, 8)]
    run = record_calls(lambda x: x * 2, *calls, dynamic=False)
    assert "dynamic=False" in only_finding(run).summary
    with with_first_fix(run):
        assert count_graphs(record_calls(lambda x: x * 2, *calls, dynamic=False)) == 2


@pytest.mark.parametrize("shape", [(1, 1), (4, 1), (4, 2)])
def test_the_advised_layout_leaves_one_graph(shape):
    columns = [torch.ones(shape[0], width)[:, : shape[1]] for width in (6, 7)]
    found = only_finding(record_calls(lambda x: x + 1, *zip(columns)))
    mended = [eval("x" + found.advice.split("`")[1], {"torch": torch, "x": x}) for x in columns]
    assert count_graphs(record_calls(lambda x: x + 1, *zip(mended))) == 1


def test_the_items_of_one_list_are_one_finding_and_no_loop_that_is_only_near():
    def pick(x, order):
        return x[list(range(3))][order]

    orders = [[0, 1, 2], [1, 0, 2], [1, 2, 0]]
    found = only_finding(record_calls(pick, *([torch.ones(3), one] for one in orders)))
    assert found.subject.startswith("order[")
    assert "counts a loop" not in found.summary


def test_a_batch_that_varies_is_advised_apart_from_a_layer_that_was_replaced():
    def program():
        step = compiled(lambda x: model(x))
        model = nn.Linear(4, 4)
        step(torch.ones(7, 4)), step(torch.ones(8, 4))
        model = nn.Linear(8, 4)
        step(torch.ones(9, 8))

    found = only_finding(recorded(program))
    assert "Make dim 0 of x dynamic" in found.advice
    assert "weights differ in size" in found.summary


def test_the_paste_for_integers_that_change_together_covers_them_all():
    def mask(rows, columns):
        return torch.ones(rows, columns)

    calls = [[n, n + 1] for n in (3, 5, 7)]
    run = record_calls(mask, *calls, dynamic=False)
    for found in findings_by_cause(run).values():
        with torch.compiler.config.patch(dynamic_sources=""):
            exec(found.advice.split("`")[1])
            assert count_graphs(record_calls(mask, *calls, dynamic=False)) == 1


def test_what_compiles_only_because_its_caller_met_the_limit_follows_from_the_limit():
    inner = compiled(lambda x, tag: x * len(tag))
    with torch._dynamo.config.patch(recompile_limit=2):
        calls = [[X, "a" * length] for length in range(4)]
        found = findings_by_cause(record_calls(lambda x, name: inner(x, name) + 1, *calls))
    assert set(found) == {("value", "name"), ("recompile_limit", "<lambda>")}
    assert "0 calls" not in found["recompile_limit", "<lambda>"].summary


def test_a_container_that_keeps_growing_was_not_filled_once():
    def put(items, x):
        items["out"] = x + 1

    calls = [[dict.fromkeys(map(str, range(size)), X), X] for size in range(3)]
    assert "expected" not in only_finding(record_calls(put, *calls)).summary


def test_a_compile_that_fails_says_why():
    def program():
        with pytest.raises(torch._dynamo.exc.Unsupported):
            compiled(lambda x: x if x.sum() > 0 else -x, fullgraph=True)(X)

    assert "Data-dependent branching" in only_finding(recorded(program)).summary


@pytest.mark.slow
def test_a_bypass_under_freezing_is_lifted_by_the_first_fix():
    model = nn.Linear(4, 4).eval()

    @torch.no_grad()
    def program():
        torch.compile(lambda x: model(x))(torch.ones(2, 4))

    with torch._inductor.config.patch(freezing=True):
        run = recorded(program)
        assert "Freezing" in only_finding(run).advice
        with with_first_fix(run):
            assert findings_by_cause(recorded(program)) == {}


def test_classes_that_inherit_one_method_are_one_finding_until_each_has_its_own():
    class Step(nn.Module):
        def forward(self, x):
            return x * self.scale

    def program(own):
        for scale in range(2, 6):
            members = {"scale": scale}
            if own:
                exec("def forward(self, x): return x * self.scale", members)
            compiled(type(f"Step{scale}", (Step,), members)())(X)

    found = only_finding(recorded(program, own=False))
    assert (found.subject, len(found.where)) == ("self", 3)
    assert "a method of its own" in found.advice
    assert not findings_by_cause(recorded(program, own=True))


def test_an_index_is_advised_to_be_a_tensor_and_not_a_dynamic_integer():
    def by_integer(cache, step):
        return cache[:, step] + cache[:, : step + 1].sum(1)

    def by_tensor(cache, step):
        return cache.index_select(1, step)

    cache, steps = torch.ones(3, 8), range(2, 6)
    found = only_finding(record_calls(by_integer, *([cache, n] for n in steps), dynamic=False))
    assert "index_select" in found.advice
    assert "dynamic_sources" not in found.advice
    calls = ([cache, torch.tensor([n])] for n in steps)
    assert count_graphs(record_calls(by_tensor, *calls, dynamic=False)) == 1


def below(x, n):
    kept = x.clone()
    kept[kept > n] = 0
    return kept


def first_rows(x, n):
    return x[torch.arange(n)]


@pytest.mark.parametrize(
    ("function", "values"), [(below, (0.5, 1.5)), (below, (2, 3)), (first_rows, (2, 3))]
)
def test_a_number_that_only_helps_to_compute_an_index_is_not_called_one(function, values):
    run = record_calls(function, *([torch.ones(3, 4), n] for n in values), dynamic=False)
    assert "index" not in only_finding(run).summary


def test_a_compiled_model_that_is_parametrized_later_is_to_be_so_first():
    class Scale(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(2, 2))

        def forward(self, x):
            return x * self.weight

    def program():
        model = Scale()
        compiled(model)(X)
        compiled(nn.utils.parametrizations.weight_norm(model))(X)

    assert "before the first call" in only_finding(recorded(program)).advice
