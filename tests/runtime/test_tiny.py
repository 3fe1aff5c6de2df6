import pytest
import torch

from whymiss import WhymissError
from whymiss.runtime.tiny import TinyConfig, TinyLlama


def test_extending_a_past_equals_one_pass_over_the_whole_prompt():
    model = TinyLlama()
    input_ids, _ = model.example_inputs(2, 12)
    start, past = model.extend(input_ids[:, :7])
    rest, present = model.extend(input_ids[:, 7:], past)
    torch.testing.assert_close(torch.cat([start, rest], dim=1), model(input_ids))
    assert present[0][0].shape == (2, 4, 12, 16)


def test_weights_follow_the_seed_and_leave_the_random_state_alone():
    state = torch.get_rng_state()
    first, again, other = (TinyLlama(TinyConfig(seed=seed)).head.weight for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_prompt_embeds_replace_the_ids_and_give_the_same_output():
    plain, embedded = TinyLlama(), TinyLlama(TinyConfig(enable_prompt_embeds=True))
    inputs = embedded.example_inputs(1, 5)
    assert inputs[0] is None
    assert torch.equal(embedded(*inputs), plain(*plain.example_inputs(1, 5)))


def test_an_unknown_choice_is_refused():
    with pytest.raises(WhymissError, match="Did you mean 'pooling'"):
        TinyConfig(runner_type="pool")
