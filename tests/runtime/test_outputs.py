from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from whymiss.runtime import outputs

X = torch.tensor([1.0, 0.0, float("nan"), -float("inf")])


@dataclass(slots=True)
class Scores:
    logits: object


def holding_itself(value):
    (loop := [value]).append(loop)
    return loop


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: {"a": [(x, None, "text")]},
        lambda x: x.numpy(),
        lambda x: x[0].item(),
        lambda x: x.bfloat16(),
        lambda x: x[:2].to(torch.complex64),
        lambda x: x.to_sparse(),
        lambda x: SimpleNamespace(cache=Scores(x), opaque=object()),
        holding_itself,
    ],
)
def test_rounding_agrees_and_a_real_change_does_not(wrap):
    expected = outputs.leaves(wrap(X))
    assert outputs.agree(expected, outputs.leaves(wrap(X + 1e-6)))
    assert not outputs.agree(expected, outputs.leaves(wrap(X + 0.1)))


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (torch.tensor([10**6]), torch.tensor([10**6 + 1])),
        (torch.ones(2), torch.ones(1, 2)),
        (torch.ones(2), torch.ones(2).double()),
        ([1], [1, 1]),
        ({"a": 1}, {"b": 1}),
        (np.array(["a"]), np.array(["b"])),
        (torch.ones(1), None),
    ],
)
def test_integers_shapes_types_and_keys_must_match(one, other):
    assert not outputs.agree(outputs.leaves(one), outputs.leaves(other))


@pytest.mark.parametrize("nothing", [None, [], [None, None], object(), len])
def test_some_results_hold_nothing_to_compare(nothing):
    assert outputs.leaves(nothing) == []
