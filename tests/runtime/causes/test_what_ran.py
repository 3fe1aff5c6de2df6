"""Calls that ran no graph, or one that left something out."""

import contextlib
import logging

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import whymiss as wm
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


def doubled(x):
    return x * 2


def under(stance, target, *arguments):
    with torch.compiler.set_stance(stance), contextlib.suppress(RuntimeError):
        target(*arguments)


@pytest.mark.parametrize("warmed_earlier", [False, True])
@pytest.mark.parametrize("model", [doubled, nn.Tanh()], ids=["function", "module"])
@pytest.mark.parametrize(
    ("stance", "served_by"), [("eager_on_recompile", "eager"), ("fail_on_recompile", "error")]
)
def test_a_stance_that_forbids_a_recompile_still_shows_what_changed(
    stance, served_by, model, warmed_earlier
):
    target = compiled(model)
    if warmed_earlier:
        target(X)
    with wm.record() as run:
        target(X)
        for _ in range(2):
            under(stance, target, X.half())
    assert list(run.calls.served_by[1:]) == [served_by] * 2
    by_cause = {found.cause: found for found in findings_by_cause(run).values()}
    assert by_cause.keys() == ({"dtype", "eager"} if served_by == "eager" else {"dtype"})
    assert (by_cause["dtype"].before, by_cause["dtype"].after) == ("float32", "float16")
    assert by_cause["dtype"].subject in ("x", "input", "args[0]")
    assert all(f"stance {stance}" in found.summary for found in by_cause.values())


def test_force_eager():
    found = only_finding(recorded(under, "force_eager", compiled(doubled), X))
    assert (found.cause, found.subject) == ("eager", "doubled")
    assert "force_eager" in found.summary


def test_a_first_call_under_a_dispatch_mode_leaves_the_function_eager(tmp_path):
    def program(counted):
        target = compiled(doubled)
        with FlopCounterMode(display=False):
            counted(target)(X)
        for _ in range(2):
            target(X)

    run = recorded(program, lambda target: target)
    found = only_finding(run)
    assert (found.cause, found.subject) == ("eager", "doubled")
    assert "FlopCounterMode" in found.summary
    assert ("3 calls" in found.summary) == (count_graphs(run) == 0)
    assert wm.load(run.save(tmp_path / "run.json")).findings == run.findings
    good = recorded(program, lambda target: doubled)
    assert list(good.calls.served_by) == ["compile", "memory"]
    assert "eager" in [one.cause for one in wm.diff(good, run).findings]
    assert wm.diff(run, run).findings == []


def test_a_function_that_was_skipped_before_the_recording_has_no_known_reason():
    target = compiled(doubled)
    with torch._dynamo.config.patch(disable=True):
        target(X)
    with wm.record() as run:
        target(X)
    assert "unknown" in only_finding(run).summary


def test_a_loop_over_a_tensor_count_is_eager_once_it_runs_no_graph():
    ran = []

    def counting(graph, inputs):
        return lambda *arguments: ran.append(True) or graph(*arguments)

    def repeated(x, steps):
        for _ in range(steps):
            x = x + 1
        return x

    target, ran_a_graph = compiled(repeated, backend=counting), []
    with wm.record() as run:
        for steps in range(2, 7):
            ran.clear()
            target(X, torch.tensor(steps))
            ran_a_graph.append(bool(ran))
    assert list(run.calls.served_by != "eager") == ran_a_graph
    assert (("eager", "repeated") in findings_by_cause(run)) == (not all(ran_a_graph))


def test_a_function_with_no_work_on_tensors():
    run = record_calls(lambda x: x.ndim, [X], [X])
    assert list(run.calls.served_by) == ["eager", "eager"]
    assert "no operation on tensors" in only_finding(run).summary


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(2))
        self.unused = nn.Linear(2, 2)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def shift(module, inputs, output):
    return output + 1


@pytest.mark.parametrize("hooked", ["", "layers.1", "unused"])
@pytest.mark.parametrize("when", ["before", "after", "before recording"])
@pytest.mark.parametrize("through", ["module", "function"])
def test_a_wrong_hit_is_reported_exactly_when_a_hook_is_ignored(through, when, hooked):
    model = Stack()
    target = compiled(model if through == "module" else lambda x: model(x))
    if when != "before":
        target(X)
    if when != "after":
        model.get_submodule(hooked).register_forward_hook(shift)
    with wm.record() as run:
        target(X)
        if when == "after":
            model.get_submodule(hooked).register_forward_hook(shift)
        output = target(X)
    wrong = [found for found in run.findings if found.cause == "wrong_hit"]
    assert bool(wrong) == (not torch.equal(output, model(X)))
    if hooked == "layers.1" and when != "before":
        assert wrong[0].subject.endswith(".layers[1]")


def test_guarding_hooks_or_removing_the_hook_fixes_the_wrong_hit():
    def program(remove=False):
        model = Stack()
        target = compiled(model)
        target(X)
        handle = model.layers[0].register_forward_hook(shift)
        if remove:
            handle.remove()
        agrees.append(torch.equal(target(X), model(X)))

    agrees = []
    run = recorded(program)
    with with_first_fix(run):
        guarded = recorded(program)
    runs = [run, guarded, recorded(program, remove=True)]
    assert agrees == [False, True, True]
    assert [any(f.cause == "wrong_hit" for f in one.findings) for one in runs] == [
        True,
        False,
        False,
    ]


def test_recordings_that_overlap_restore_torchs_logger():
    logger = logging.getLogger("torch._functorch._aot_autograd.autograd_cache")
    before = logger.level, list(logger.filters)
    first, second = wm.record(), wm.record()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert (logger.level, logger.filters) == before


def test_the_bundled_autograd_cache_is_not_reported_as_uncached():
    with torch._functorch.config.patch(bundled_autograd_cache=True):
        run = record_calls(lambda x: x @ x.T, [X], backend="inductor")
    assert findings_by_cause(run) == {}


def test_a_global_hook_is_ignored_too_and_fails_the_gate():
    model = Stack()
    target = compiled(lambda x: model(x))
    target(X)
    with nn.modules.module.register_module_forward_hook(shift):
        with pytest.raises(AssertionError, match="every module"), wm.expect():
            output = target(X)
        assert not torch.equal(output, model(X))
        run = record_calls(lambda x: model(x), [X], [X])
    assert findings_by_cause(run) == {}


def test_a_hook_that_eager_would_not_run_either_is_no_wrong_hit():
    model = Stack()
    target = compiled(lambda x: model.forward(x))
    with wm.record() as run, torch.no_grad():
        target(X)
        model.register_forward_hook(shift)
        model.layers[0].register_full_backward_hook(lambda *arguments: None)
        target(X)
    assert findings_by_cause(run) == {}


def test_checkpointings_early_stop_is_not_recorded_as_an_error():
    target = compiled(Stack())
    with wm.record() as run:
        checkpoint(target, X.clone().requires_grad_(), use_reentrant=False).sum().backward()
    assert list(run.calls.served_by) == ["compile", "memory"]


def test_a_path_with_no_work_is_why_later_calls_are_eager():
    def optional(x, on):
        return x * 2 if on else x

    run = record_calls(optional, [X, True], [X, False], [X, False])
    assert "took a path with no operation" in findings_by_cause(run)["eager", "optional"].summary
