"""Recompiles in transformers and peft, on a tiny model with random weights."""

import peft
import pytest
import torch
import transformers
from peft.utils import hotswap

from tests.runtime.causes.programs import (
    compiled,
    count_graphs,
    findings_by_cause,
    only_finding,
    recorded,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fresh_dynamo")]

PROMPT = torch.arange(1, 7)[None]


def llama(layers=1):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=layers, eos_token_id=None, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def generate(model, prompt=PROMPT, new=3, **options):
    model.generate(prompt, max_new_tokens=new, do_sample=False, pad_token_id=0, **options)


def with_compiled_forward(model, **options):
    model.forward = compiled(model.forward, **options)
    return model


def test_a_dynamic_cache_grows_and_prefill_is_expected():
    def program(**options):
        generate(with_compiled_forward(llama(), **options), new=4)

    run = recorded(program)
    switch, growth = sorted(findings_by_cause(run).values(), key=lambda found: found.where)
    assert switch.subject == "input_ids"
    assert switch.expected
    assert "Prefill and decode" in switch.summary
    assert "KV cache" in growth.summary
    assert "LlamaForCausalLM" in growth.summary
    assert count_graphs(recorded(program, dynamic=True)) < count_graphs(run)


def test_a_static_cache_that_is_resized_is_one_finding():
    def program(make_options):
        model = with_compiled_forward(llama(), dynamic=False)
        options = make_options(model)
        for new in (3, 5):
            generate(model, new=new, **options())

    def one_cache(model):
        cache = transformers.StaticCache(model.config, max_cache_len=16)
        return lambda: cache.reset() or {"past_key_values": cache}

    run = recorded(program, lambda model: lambda: {"cache_implementation": "static"})
    switch, resized = sorted(findings_by_cause(run).values(), key=lambda found: found.where)
    assert switch.expected
    assert (resized.before, resized.after, len(resized.where)) == (8, 10, 2)
    assert "StaticCache" in resized.advice
    assert count_graphs(recorded(program, one_cache)) < count_graphs(run)


def test_each_block_picks_its_own_layer_of_the_cache():
    def program():
        model = llama(layers=3)
        for block in model.model.layers:
            block.compile(backend="eager")
        generate(model, new=2)

    run = recorded(program)
    faults = [found for found in findings_by_cause(run).values() if not found.expected]
    assert [found.subject for found in faults] == ["self.self_attn.layer_idx"]
    assert "tensor" not in faults[0].advice
    whole = recorded(lambda: generate(with_compiled_forward(llama(layers=3)), new=2))
    assert count_graphs(whole) < count_graphs(run)


def test_gradient_checkpointing_is_the_only_change():
    def program():
        model = llama().train()
        target = compiled(model)
        target(input_ids=PROMPT, use_cache=False)
        model.gradient_checkpointing_enable()
        target(input_ids=PROMPT, use_cache=False)

    found = findings_by_cause(recorded(program)).values()
    (change,) = (one for one in found if one.cause != "graph_break")
    assert change.subject == "self.model.gradient_checkpointing"
    assert not any("Move the line" in one.advice for one in found)


def lora(rank=4, alpha=4):
    return peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=["k_proj", "o_proj"])


def test_an_adapter_that_is_only_loaded_is_named():
    def program(load_first):
        model = peft.get_peft_model(llama(), lora())
        target = compiled(model)
        for step in ("load", "call", "call") if load_first else ("call", "load", "call"):
            if step == "load":
                model.add_adapter("legal", lora())
            else:
                target.eval()(input_ids=PROMPT, use_cache=False)

    run = recorded(program, load_first=False)
    found = only_finding(run)
    assert found.subject.endswith(".layers[0].self_attn.k_proj.lora_A")
    assert "'legal'" in found.summary
    assert "_modules[" not in str(run)
    assert (count_graphs(run), count_graphs(recorded(program, load_first=True))) == (2, 1)


def test_hot_swapping_needs_preparing():
    other = lora(alpha=8)

    def program(prepare):
        model = peft.get_peft_model(llama(), lora()).eval()
        if prepare:
            hotswap.prepare_model_for_compiled_hotswap(model, target_rank=4)
        target = compiled(model)
        target(input_ids=PROMPT, use_cache=False)
        weights = peft.get_peft_model(llama(), other).state_dict()
        weights = {name: weight for name, weight in weights.items() if "lora_" in name}
        hotswap.hotswap_adapter_from_state_dict(model, weights, "default", other)
        target(input_ids=PROMPT, use_cache=False)

    run = recorded(program, prepare=False)
    assert "scaling" in only_finding(run).summary
    assert "prepare_model_for_compiled_hotswap" in only_finding(run).advice
    assert (count_graphs(run), count_graphs(recorded(program, prepare=True))) == (2, 1)


def test_switching_the_active_adapter_gets_advice_that_peft_can_follow():
    def program():
        model = peft.get_peft_model(llama(), lora(), "first").eval()
        model.add_adapter("second", lora())
        forward = compiled(model)
        for name in ("first", "second"):
            model.set_adapter(name)
            forward(torch.ones(1, 4, dtype=torch.long))

    found = only_finding(recorded(program))
    assert (found.before, found.after) == ("first", "second")
    assert "hotswap_adapter" in found.advice
