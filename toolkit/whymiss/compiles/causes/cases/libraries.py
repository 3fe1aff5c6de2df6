"""Cases with a usual answer: KV caches, peft's adapters, optimizers and DistributedDataParallel."""

import re

from whymiss.compiles import fixes
from whymiss.compiles.causes.cases.story import (
    Account,
    Cases,
    Story,
)
from whymiss.compiles.causes.cases.values import keys_clause
from whymiss.findings import Cause

cases = Cases()

_ADAPTERS = re.compile(r"\.(?:lora_\w+|ia3_l|peft_config)$")
_ADAPTER_SETTING = re.compile(r"\.(?:lora_[AB]\.\w+\.weight|scaling\[.*\])$")
_ACTIVE_ADAPTER = re.compile(r"\._?(?:active_adapters?)\b")
_ADAPTERS_IN_USE = re.compile(r"\._?(?:disable_adapters|adapters_disabled|merged_adapters)\b")
_STATIC_CACHE = (
    "transformers has StaticCache: make one with the largest max_cache_len that you need, pass it "
    "to every generate call, and reset it in between."
)


@cases.of(Cause.SHAPE, "prefill_decode")
def prefill_and_decode(story: Story) -> Account:
    return Account(
        "Warm up with a prompt and a few new tokens. Or compile only the decode step.",
        remark="Prefill and decode each take a graph, as one fills the KV cache and one reads it."
        + story.also_changed(lambda other: other.cause not in (Cause.SHAPE, Cause.VALUE)),
        is_expected=True,
    )


@cases.of(Cause.SHAPE, "kv_grows")
def growing_kv_cache(story: Story) -> Account:
    return Account(
        "Compile with dynamic=True, or use a KV cache of fixed size. " + _STATIC_CACHE,
        remark="It grows with every token.",
        fixes=(fixes.DYNAMIC_BY_DEFAULT,),
    )


@cases.of(Cause.SHAPE, "kv_resized")
def resized_kv_cache(story: Story) -> Account:
    return Account(
        "Size the KV cache once, for the longest request. " + _STATIC_CACHE,
        remark="A static cache is sized for the prompt and max_new_tokens, unless it is given.",
    )


@cases.of(Cause.VALUE, "selects")
def layer_of_a_kv_cache(story: Story) -> Account | None:
    if not re.search(r"cache|past_key", story.source_line) or "layer" not in story.change.subject:
        return None
    return Account(
        "Pass each block its own entry of the cache, or compile the whole model and not each "
        "block. Failing that, raise recompile_limit to cover every layer. An index cannot be "
        "dynamic.",
        remark="Each block indexes a cache with it, as with a KV cache, so none share a graph.",
    )


@cases.of(Cause.VALUE, "length", "keys")
def adapter_added(story: Story) -> Account | None:
    if not _ADAPTERS.search(story.change.subject):
        return None
    return Account(
        "Load every adapter before the first call. Or keep one, and replace its weights with "
        "peft's hotswap_adapter after prepare_model_for_compiled_hotswap.",
        keys_clause(story),
        remark="The graph depends on which adapters are loaded, even those that are not active.",
    )


@cases.of(Cause.SHAPE)
@cases.of(Cause.VALUE, "value")
def adapter_swapped(story: Story) -> Account | None:
    if not _ADAPTER_SETTING.search(story.change.subject):
        return None
    what = "rank" if story.change.cause == Cause.SHAPE else "scaling, lora_alpha / r"
    return Account(
        "Before compiling, call peft.utils.hotswap.prepare_model_for_compiled_hotswap(model, "
        "target_rank=<the largest rank>). It pads the ranks and holds the scalings in tensors.",
        remark=f"The new LoRA adapter has another {what}.",
    )


@cases.of(Cause.VALUE, "value", "length")
def adapter_activated(story: Story) -> Account | None:
    if _ADAPTERS_IN_USE.search(story.change.subject):
        return Account(
            "The model takes one graph with its adapters, and one with them merged or disabled. "
            "Warm up in each state, or merge before compiling."
        )
    if not _ACTIVE_ADAPTER.search(story.change.subject):
        return None
    return Account(
        "Each active adapter takes a graph. Warm up with each, or keep one and replace its weights "
        "with peft's hotswap_adapter after prepare_model_for_compiled_hotswap."
    )


@cases.of(Cause.VALUE, "value")
def scheduled_learning_rate(story: Story) -> Account | None:
    if not re.search(r"param_groups\[\d+\]\['lr'\]$", story.change.subject):
        return None
    return Account(
        "Hold the learning rate in a tensor: give the optimizer lr=torch.tensor(...), which a "
        "scheduler then changes in place."
    )


@cases.of(Cause.GRAPH_BREAK, "optimizer", "ddp")
def by_design(story: Story) -> Account:
    owner = "The optimizer" if story.change.aspect == "optimizer" else "DistributedDataParallel"
    rest = "update" if story.change.aspect == "optimizer" else "model"
    return Account(
        "",
        summary=f"{owner} breaks the graph in its own code, around the {rest} and not inside it.",
        is_expected=True,
    )
