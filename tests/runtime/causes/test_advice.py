"""Advice fits what the code does with a value, and following it saves graphs."""

import re
import runpy

import pytest
import torch
import torch.distributed as dist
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

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

X = torch.ones(3, 2)


def multiplied(x, n):
    return x * n


def sliced(x, n):
    return x[:n].sum()


def looped(x, n):
    for _ in range(n):
        x = x.sin()
    return x


def branched(x, n):
    return x.sin() if n > 2 else x.cos()


def sized(x, n):
    return x.new_ones(n)


def dropped(x, n):
    return nn.functional.dropout(x, n)


@pytest.mark.parametrize(
    ("function", "values", "words"),
    [
        (multiplied, (0.5, 0.7), "Hold n in a tensor"),
        (multiplied, (2, 3), "Hold n in a tensor"),
        (sliced, (2, 3), "make it a dynamic integer"),
        (sized, (2, 3), "make it a dynamic integer"),
        (looped, (2, 3), "keep the loop outside"),
        (branched, (2, 3), "Make the test in the caller"),
        (dropped, (0.5, 0.7), "Keep n"),
    ],
)
def test_a_tensor_is_advised_only_for_arithmetic(function, values, words):
    advice = only_finding(record_calls(function, *([X, n] for n in values))).advice
    assert words in advice
    assert ("Hold" in advice) == (function is multiplied)


def test_passing_a_number_as_a_tensor_takes_one_graph():
    assert count_graphs(record_calls(multiplied, *([X, torch.tensor(n)] for n in (0.5, 0.7)))) == 1


class Position(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = 2

    def forward(self, x):
        self.seen += 1
        return x[: self.seen].sum()


class Widened(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.inner, self.outer = nn.Linear(2, width), nn.Linear(width, 2)

    def forward(self, x):
        return self.outer(self.inner(x))


def blocks_of_several_widths():
    for width in (5, 7, 9):
        block = Widened(width)
        block.compile(backend="eager")
        block(X)


def slice_to_an_item():
    def total(x, lengths):
        longest = lengths.amax().item()
        return x[:longest].sum()

    target = compiled(total)
    for length in (2, 3, 4):
        target(torch.ones(9), torch.tensor([length]))


def sizes_that_start_equal():
    target = compiled(lambda a, b: a[:, None] + b, dynamic=True)
    for size in (3, 5):
        target(torch.ones(3), torch.ones(size))


def varying_lengths():
    target = compiled(lambda ids, mask: ids * mask, dynamic=False)
    for length in (3, 5, 7):
        target(torch.ones(2, length), torch.ones(2, length))


def a_counter_that_slices():
    target = compiled(Position())
    for _ in range(3):
        target(torch.ones(9))


def a_slice_of_varying_length():
    target = compiled(sliced)
    for n in (2, 3, 4):
        target(torch.ones(9), n)


@pytest.mark.parametrize(
    ("program", "cause", "subject", "words"),
    [
        (blocks_of_several_widths, "shape", "self.inner.weight", "Weights cannot be padded"),
        (slice_to_an_item, "graph_break", "test_advice.py", "capture_scalar_outputs"),
        (sizes_that_start_equal, "shape", "b", "use_duck_shape = False"),
        (varying_lengths, "shape", "ids", "wm.buckets"),
        (a_slice_of_varying_length, "value", "n", "dynamic_sources"),
    ],
)
def test_the_first_fix_leaves_one_graph(program, cause, subject, words):
    run = recorded(program)
    found = only_finding(run)
    assert (found.cause, found.subject.partition(":")[0]) == (cause, subject)
    assert words in found.advice
    with with_first_fix(run):
        assert count_graphs(recorded(program)) == 1 < count_graphs(run)


def test_a_counter_on_a_module_can_be_dynamic():
    run = recorded(a_counter_that_slices)
    assert "allow_unspec_int_on_nn_module" in only_finding(run).advice
    with with_first_fix(run):
        assert count_graphs(recorded(a_counter_that_slices)) < count_graphs(run)


def test_padding_as_advised_stays_within_the_limit():
    lengths = [3, 40, 7, 12, 33, 5, 9, 21, 18, 27, 4, 11]
    with torch._dynamo.config.patch(recompile_limit=3):
        run = record_calls(lambda ids: ids + 1, *([torch.ones(n)] for n in lengths), dynamic=False)
        sizes, share = re.search(
            r"pad dim 0 of ids to (.*)\. Then (\d+)%", findings_by_cause(run)["shape", "ids"].advice
        ).groups()
        edges = list(map(int, re.findall(r"\d+", sizes)))
        padded = [min(edge for edge in edges if edge >= length) for length in lengths]
        fixed = record_calls(lambda ids: ids + 1, *([torch.ones(n)] for n in padded), dynamic=False)
    assert int(share) == round(100 * (1 - sum(lengths) / sum(padded)))
    assert "eager" in set(run.calls.served_by) - set(fixed.calls.served_by)


def test_the_line_that_specializes_a_dimension_is_named():
    def step(state, row):
        return (state + row).tanh()

    def scan(rows, step=step):
        state = rows[0]
        for position in range(len(rows)):
            state = step(state, rows[position])
        return state

    lengths = [torch.ones(length, 2) for length in (3, 4, 6)]
    run = record_calls(scan, *zip(lengths))
    found = only_finding(run)
    assert f"test_advice.py:{scan.__code__.co_firstlineno + 2}" in found.summary
    assert "range(len(rows))" in found.evidence["source line"]
    assert "cannot help" in found.advice
    body_only = recorded(lambda: [scan(rows.unbind(), compiled(step)) for rows in lengths])
    assert count_graphs(body_only) < count_graphs(run)


def test_appending_to_a_list_is_advised_out_of_the_function():
    history = []

    def logged(x):
        history.append(x.mean())
        return x * 2

    run = record_calls(logged, [X], [X], [X])
    assert only_finding(run).subject == "history"
    assert "Move the line that changes history out" in only_finding(run).advice
    target = compiled(lambda x: (x * 2, x.mean()))
    assert count_graphs(recorded(lambda: [history.append(target(X)[1]) for _ in range(3)])) == 1


def test_an_optimizers_break_is_expected_and_a_tensor_learning_rate_saves_graphs():
    def program(rate):
        weight = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.Adam([weight], lr=rate)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        step = compiled(lambda: optimizer.step())
        for _ in range(2):
            weight.grad = torch.ones(2)
            step()
            schedule.step()

    run = recorded(program, 0.1)
    by_cause = {found.cause: found for found in findings_by_cause(run).values()}
    assert len(findings_by_cause(run)) == 2
    assert by_cause["graph_break"].expected
    assert "The optimizer" in by_cause["graph_break"].summary
    assert by_cause["graph_break"].advice == ""
    assert "lr=torch.tensor" in by_cause["value"].advice
    assert count_graphs(recorded(program, torch.tensor(0.1))) < count_graphs(run)


def test_a_break_in_a_library_is_not_the_users_to_move(tmp_path):
    module = tmp_path / "site-packages" / "chatty" / "layers.py"
    module.parent.mkdir(parents=True)
    module.write_text("def act(x):\n    print('acting')\n    return x.relu()\n")
    act = runpy.run_path(str(module))["act"]
    found = only_finding(record_calls(lambda x: act(x.sin()), [X]))
    assert found.subject == "layers.py:2"
    assert found.advice.startswith("This line belongs to chatty, so it cannot be moved.")


@pytest.fixture
def one_rank(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield nn.parallel.DistributedDataParallel
    dist.destroy_process_group()


def test_ddps_graph_break_is_expected(one_rank):
    found = only_finding(record_calls(one_rank(Widened(3)), [X]))
    assert found.expected
    assert "DistributedDataParallel" in found.summary
    assert found.advice == ""


def test_ddp_around_torchs_own_module_compiles_nothing(one_rank):
    run = record_calls(one_rank(nn.Sequential(nn.Linear(2, 2))), [X], [X])
    if count_graphs(run):
        pytest.skip("this release compiles it")
    assert list(run.calls.served_by) == ["eager", "eager"]
    assert "made no graph" in str(run)
    assert "before wrapping it" in findings_by_cause(run)["eager", "Sequential"].advice
    fixed = recorded(lambda: one_rank(compiled(nn.Sequential(nn.Linear(2, 2))))(X))
    assert count_graphs(fixed) == 1
