"""What torch.compile returned survives pickling, with its options."""

import pickle

import pytest
import torch

import whymiss as wm
from whymiss.runtime.internals import compiled
from whymiss.runtime.workers import pickling

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

OPTIONS = {"backend": "eager", "dynamic": False}


def copied(thing):
    return pickle.loads(pickling.dump(thing, "It", compiled.reduce).data)


class Doubler(torch.nn.Module):
    def forward(self, x):
        return x * 2


def in_place():
    (model := Doubler()).compile(**OPTIONS)
    return model


def by_its_forward():
    model = Doubler()
    model.forward = torch.compile(model.forward, **OPTIONS)
    return model


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.compile(lambda x: x * 2, **OPTIONS),
        lambda: torch.compile(torch.sin, **OPTIONS),
        lambda: torch.compile(Doubler(), **OPTIONS),
        lambda: torch.compile(torch.nn.Tanh(), **OPTIONS),
        in_place,
        by_its_forward,
    ],
)
def test_a_compiled_function_that_has_run_keeps_its_options_when_pickled(make):
    original = make()
    expected = original(torch.ones(2))
    copy = copied(original)
    torch.compiler.reset()
    run = wm.record(lambda: [copy(torch.ones(size)) for size in (2, 3, 4)])
    assert list(run.calls.served_by) == ["compile"] * 3
    assert copy(torch.ones(2)).equal(expected)


@pytest.mark.parametrize("recursive", [True, False])
def test_fullgraph_and_disable_are_kept(recursive):
    outside = torch.compiler.disable(lambda x: x + 1, recursive=recursive)
    copy = copied(torch.compile(lambda x: outside(x) * 2, backend="eager", fullgraph=True))
    with pytest.raises(Exception, match="disable"):
        copy(torch.ones(2))


def test_a_hook_on_the_wrapper_is_kept():
    model = torch.compile(Doubler(), **OPTIONS)
    model.register_forward_hook(lambda module, inputs, output: -output)
    assert copied(model)(torch.ones(1)).item() == -2
