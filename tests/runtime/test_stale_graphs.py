"""A graph whose result differs from eager's after a change is a wrong hit, and no other is."""

import gc
import random
import weakref

import pytest
import torch
from torch import nn

import whymiss as wm

pytestmark = pytest.mark.usefixtures("fresh_dynamo")

X = torch.arange(1.0, 5.0)


def new_model():
    """Build a model of classes of its own, since the changes below edit them."""

    class Base(nn.Module):
        gain = 2

        @staticmethod
        def shift(x):
            return x + 1

    class Model(Base):
        def __init__(self):
            super().__init__()
            self.proj, self.act = nn.Linear(4, 4), nn.Sigmoid()
            self.layers = nn.ModuleList([nn.Linear(4, 4)])
            self.weight = nn.Parameter(torch.ones(4))
            self.scales, self.by_name, self.pair = [1, 2], {"a": 1}, (1, 2)
            self.last, self.mask, self.dtype = torch.sin, None, torch.float32

        def widen(self, x, by=3):
            return x * by

        def forward(self, x):
            x = self.shift(self.widen(self.act(self.proj(x)))) * self.gain * self.weight
            x = x * sum(self.scales) * sum(self.by_name.values()) * self.pair[1]
            for layer in self.layers:
                x = layer(x)
            x = x if self.mask is None else x * self.mask
            return self.last(x).to(self.dtype).double()

    torch.manual_seed(0)
    return Model()


def subtract(self, x, by=3):
    return x - by


CHANGES = {
    "self.proj": lambda m: vars(m).update(proj=nn.Linear(4, 4)),
    "self.weight": lambda m: vars(m).update(weight=X),
    "type(self).widen": lambda m: setattr(type(m).widen, "__code__", subtract.__code__),
    "type(self).widen.__defaults__": lambda m: setattr(type(m).widen, "__defaults__", (5,)),
    "type(self).shift": lambda m: setattr(type(m), "shift", staticmethod(lambda x: x - 1)),
    "type(self).gain": lambda m: setattr(type(m), "gain", 7),
    "self.gain": lambda m: setattr(m, "gain", 7),
    "self.widen": lambda m: setattr(m, "widen", torch.cos),
    "self.scales": lambda m: m.scales.append(4),
    "self.by_name": lambda m: m.by_name.update(b=3),
    "self.pair": lambda m: setattr(m, "pair", (1, 5)),
    "self.last": lambda m: setattr(m, "last", torch.cos),
    "self.mask": lambda m: setattr(m, "mask", X),
    "self.dtype": lambda m: setattr(m, "dtype", torch.bfloat16),
    "self.act": lambda m: setattr(m, "act", nn.Tanh()),
    "self.act.forward": lambda m: setattr(m.act, "forward", torch.tanh),
    "self.layers": lambda m: m.layers.append(nn.Linear(4, 4)),
}
HARMLESS = [
    lambda m: setattr(m, "proj", nn.Linear(4, 4)),
    lambda m: setattr(m, "scales", [1, 2]),
    lambda m: setattr(m, "unread", 1),
    lambda m: setattr(type(m), "gain", 2),
    lambda m: m.weight.data.mul_(2),
]


def drop_all(guards):
    return [False] * len(guards)


FILTERS = pytest.mark.parametrize("keep", [None, drop_all])


def wrong_hits(run):
    return [found for found in run.findings if found.cause == "wrong_hit"]


def run_changed(change, keep):
    model = new_model()
    step = torch._dynamo.optimize("eager", guard_filter_fn=keep)(model)
    with wm.record() as run:
        step(X)
        change(model)
        is_stale = not torch.equal(step(X), model(X))
    return [found.subject for found in wrong_hits(run)], is_stale


@FILTERS
@pytest.mark.parametrize("subject", CHANGES)
def test_a_change_recompiles_or_is_one_wrong_hit(subject, keep):
    if subject.endswith("__defaults__") and torch.__version__ < "2.13":
        pytest.skip("earlier releases do not say which defaults a graph used")
    subjects, is_stale = run_changed(CHANGES[subject], keep)
    assert subjects == [subject] * is_stale
    assert is_stale or not keep


@FILTERS
@pytest.mark.parametrize("change", HARMLESS)
def test_a_change_that_the_graph_follows_is_no_wrong_hit(change, keep):
    assert run_changed(change, keep) == ([], False)


@pytest.mark.parametrize("seeds_first", [False, True])
def test_a_draw_that_is_repeated_is_a_wrong_hit(seeds_first):
    def jitter(x, rng):
        if seeds_first:
            rng.seed(1)
        return x + rng.randint(1, 10**6)

    step, ours, eagers = torch.compile(jitter, backend="eager"), random.Random(0), random.Random(0)
    with wm.record() as run:
        agree = [torch.equal(step(X, ours), jitter(X, eagers)) for _ in range(3)]
    assert [found.subject for found in wrong_hits(run)] == ([] if all(agree) else ["rng"])


def test_a_guard_that_a_stance_skips_fails_the_gate_once_it_would_fail():
    step = torch.compile(model := new_model(), backend="eager")
    step(X)
    with torch.compiler.set_stance(skip_guard_eval_unsafe=True):
        with wm.expect():
            step(X)
        model.mask = X
        with pytest.raises(AssertionError, match="old value"), wm.expect() as run:
            assert not torch.equal(step(X), model(X))
    (found,) = run.findings
    assert (found.cause, found.subject) == ("wrong_hit", "self.mask")


def test_a_wrong_hit_is_the_same_once_saved(tmp_path):
    step = torch.compile(model := new_model(), backend="eager")
    with wm.record() as run:
        step(X)
        type(model).gain = 7
        step(X)
    (found,) = wrong_hits(wm.load(run.save(tmp_path / "run.json")))
    assert (found.subject, found.before, found.after) == ("type(self).gain", 2, 7)


def test_what_is_noted_keeps_no_module_alive():
    def scale(x, model):
        return model(x)

    step, model = torch.compile(scale, backend="eager"), new_model()
    with wm.record():
        step(X, model), step(X, model)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(("rows", "repeats"), [(12, 7), (4, 5), (1, 5), (10, 6)])
def test_a_dropped_test_of_a_size_is_a_wrong_hit_only_on_its_other_side(rows, repeats):
    def scale(x, repeats):
        return x * repeats if x.shape[0] > 8 and repeats % 2 else x

    drop = torch._dynamo.optimize("eager", dynamic=True, guard_filter_fn=drop_all)
    step, x = drop(scale), torch.ones(rows, 1 + rows % 3)
    with wm.record() as run:
        step(torch.ones(10, 3), 5)
        is_stale = not torch.equal(step(x, repeats), scale(x, repeats))
    subject = "repeats" if rows > 8 else "x.size()[0]"
    assert [found.subject for found in wrong_hits(run)] == [subject] * is_stale
