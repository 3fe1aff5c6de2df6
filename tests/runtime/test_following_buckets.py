"""A plan is followed with real torch.compile, and takes no more graphs than it promised."""

import random

import pytest
import torch

import whymiss as wm

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


class Counted:
    """A function compiled for static shapes, with a count of its graphs."""

    def __init__(self, function):
        torch.compiler.reset()
        self.graphs = 0
        self.function = torch.compile(function, backend=self._backend, dynamic=False)

    def _backend(self, graph, inputs):
        self.graphs += 1
        return graph.forward


def up(size, edges):
    return min(edge for edge in edges if edge >= size)


def served(function, work, pad=lambda *sizes: sizes):
    counted = Counted(function)
    with wm.record() as run:
        work(counted.function, pad)
    return run, counted.graphs


def planned_and_followed(function, work, max_graphs):
    """`work(function, pad)` passes its sizes through `pad`."""
    plan = wm.buckets(served(function, work)[0], max_graphs)
    edges = list(plan.edges.values()) if isinstance(plan.edges, dict) else [plan.edges]
    run, graphs = served(function, work, lambda *sizes: tuple(map(up, sizes, edges)))
    assert graphs <= plan.graphs <= max_graphs
    return plan, graphs, set(run.calls.served_by)


def embed(tokens):
    return tokens + 1


def ragged_batches(function, pad):
    rng = random.Random(7)
    for step in range(120):
        length = 4 + round(rng.expovariate(1 / 150))
        function(torch.zeros(pad(5 if step % 15 == 14 else 16, length)))


def test_long_tailed_lengths_and_some_short_batches_stay_within_the_limit():
    plan, graphs, served_by = planned_and_followed(embed, ragged_batches, 8)
    assert list(plan.edges) == ["dim 0 of tokens", "dim 1 of tokens"]
    assert (graphs, served_by, plan.findings) == (plan.graphs, {"compile", "memory"}, [])
    warmed = Counted(embed)
    for shapes in plan.warmup.shapes:
        warmed.function(torch.zeros(shapes["tokens"]))
    with wm.record() as run:
        ragged_batches(warmed.function, lambda *sizes: tuple(map(up, sizes, plan.edges.values())))
    assert set(run.calls.served_by) == {"memory"}


def test_a_plan_that_warns_of_the_limit_does_run_eagerly():
    with torch._dynamo.config.patch(recompile_limit=2):
        plan, _, served_by = planned_and_followed(embed, ragged_batches, 3)
    assert [(one.cause, one.before) for one in plan.findings] == [("recompile_limit", 2)]
    assert "eager" in served_by


def split(x):
    x = x + 1
    torch._dynamo.graph_break()
    return x * 2


def scaled(x, scale, step):
    return x * scale


class Dropping(torch.nn.Module):
    def forward(self, x):
        return torch.nn.functional.dropout(x, 0.5, self.training)


def lengths(function, pad):
    for length in (3, 4, 20):
        function(torch.zeros(pad(length)))


def two_dtypes(function, pad):
    for length in (3, 4, 20):
        for dtype in (torch.float32, torch.int64):
            function(torch.zeros(pad(length), dtype=dtype))


def two_grad_modes(function, pad):
    for enabled in (True, False):
        with torch.set_grad_enabled(enabled):
            lengths(function, pad)


def train_and_eval(module, pad):
    for training in (True, False):
        lengths(module.train(training), pad)


def two_scales_and_an_unused_counter(function, pad):
    for step, (length, scale) in enumerate((n, k) for n in (3, 4, 20) for k in (2, 3)):
        function(torch.zeros(pad(length)), scale, step)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "work", "named"),
    [
        (split, lengths, "each shape takes 2 graphs"),
        (embed, two_dtypes, "differ in tokens.dtype."),
        (embed, two_grad_modes, "differ in grad_mode."),
        (Dropping(), train_and_eval, "differ in self.training."),
        (scaled, two_scales_and_an_unused_counter, "differ in scale."),
    ],
)
def test_what_else_doubles_the_graphs_is_counted(function, work, named):
    plan, graphs, _ = planned_and_followed(function, work, 5)
    assert (plan.edges, plan.graphs, graphs) == ([4, 20], 4, 4)
    assert named in plan.notes[0]


def test_calls_past_the_limit_are_counted_for_each_dtype_that_they_may_have_had():
    with torch._dynamo.config.patch(recompile_limit=2):
        run, _ = served(embed, two_dtypes)
    plan = wm.buckets(run, 5)
    assert (plan.edges, plan.graphs, plan.warmup.calls.sum()) == ([4, 20], 4, 6)


def test_sizes_may_be_tensors_and_their_shapes():
    sizes = [3, 4, 20]
    for given in (
        torch.tensor(sizes),
        torch.tensor(sizes, dtype=torch.bfloat16, requires_grad=True),
        list(torch.tensor(sizes)),
        [torch.zeros(2, size).shape for size in sizes],
    ):
        assert wm.buckets(given, 2).edges == [4, 20]
    with pytest.raises(wm.WhymissError, match="give their lengths"):
        wm.buckets([torch.zeros(size) for size in sizes])
