"""Rules for well-known patterns: KV caches, peft's adapters, optimizers and DDP."""

import re

from whymiss.changes import Aspect
from whymiss.compiles import fixes
from whymiss.compiles.causes.rules.base import Explanation, MissGroup, RuleSet
from whymiss.compiles.causes.rules.values import describe_key_changes
from whymiss.findings import Cause

rules = RuleSet()

_ADAPTERS = re.compile(r"\.(?:lora_\w+|ia3_l|peft_config)$")
_ADAPTER_SETTING = re.compile(r"\.(?:lora_[AB]\.\w+\.weight|scaling\[.*\])$")
_ACTIVE_ADAPTER = re.compile(r"\._?(?:active_adapters?)\b")
_ADAPTERS_IN_USE = re.compile(r"\._?(?:disable_adapters|adapters_disabled|merged_adapters)\b")
_OPTIMIZER_SETTING = re.compile(r"param_groups\[\d+\]\['(lr|betas|momentum)'\]")
_STATIC_CACHE = (
    "transformers has StaticCache: make one with the largest max_cache_len that you need, pass it "
    "to every generate call, and reset it in between."
)


@rules.register(Cause.SHAPE, Aspect.PREFILL_DECODE)
def prefill_and_decode(group: MissGroup) -> Explanation:
    return Explanation(
        "Warm up with a prompt and a few new tokens. Or compile only the decode step.",
        remark="Prefill and decode each take a graph, as one fills the KV cache and one reads it."
        + group.describe_other_changes(lambda other: other.cause not in (Cause.SHAPE, Cause.VALUE)),
        is_expected=True,
    )


@rules.register(Cause.SHAPE, Aspect.KV_GROWS)
def growing_kv_cache(group: MissGroup) -> Explanation:
    return Explanation(
        "Compile with dynamic=True, or use a KV cache of fixed size. " + _STATIC_CACHE,
        remark="It grows with every token.",
        fixes=(fixes.DYNAMIC_BY_DEFAULT,),
    )


@rules.register(Cause.SHAPE, Aspect.KV_RESIZED)
def resized_kv_cache(group: MissGroup) -> Explanation:
    return Explanation(
        "Size the KV cache once, for the longest request. " + _STATIC_CACHE,
        remark="A static cache is sized for the prompt and max_new_tokens, unless it is given.",
    )


@rules.register(Cause.VALUE, Aspect.INDEX)
def layer_of_a_kv_cache(group: MissGroup) -> Explanation | None:
    if not re.search(r"cache|past_key", group.source_line) or "layer" not in group.change.subject:
        return None
    return Explanation(
        "Pass each block its own entry of the cache, or compile the whole model and not each "
        "block. Failing that, raise recompile_limit to cover every layer. An index cannot be "
        "dynamic.",
        remark="Each block indexes a cache with it, as with a KV cache, so none share a graph.",
    )


@rules.register(Cause.VALUE, Aspect.LENGTH, Aspect.KEYS)
def adapter_added(group: MissGroup) -> Explanation | None:
    if not _ADAPTERS.search(group.change.subject):
        return None
    return Explanation(
        "Load every adapter before the first call. Or keep one, and replace its weights with "
        "peft's hotswap_adapter after prepare_model_for_compiled_hotswap.",
        describe_key_changes(group),
        remark="The graph depends on which adapters are loaded, even those that are not active.",
    )


@rules.register(Cause.SHAPE)
@rules.register(Cause.VALUE, Aspect.VALUE)
def adapter_swapped(group: MissGroup) -> Explanation | None:
    if not _ADAPTER_SETTING.search(group.change.subject):
        return None
    what = "rank" if group.change.cause == Cause.SHAPE else "scaling, lora_alpha / r"
    return Explanation(
        "Before compiling, call peft.utils.hotswap.prepare_model_for_compiled_hotswap(model, "
        "target_rank=<the largest rank>). It pads the ranks and holds the scalings in tensors.",
        remark=f"The new LoRA adapter has another {what}.",
    )


@rules.register(Cause.VALUE, Aspect.VALUE, Aspect.LENGTH, Aspect.INDEX)
def adapter_activated(group: MissGroup) -> Explanation | None:
    if _ADAPTERS_IN_USE.search(group.change.subject):
        return Explanation(
            "The model takes one graph with its adapters, and one with them merged or disabled. "
            "Warm up in each state, or merge before compiling."
        )
    if not _ACTIVE_ADAPTER.search(group.change.subject):
        return None
    return Explanation(
        "Each active adapter takes a graph. Warm up with each, or keep one and replace its weights "
        "with peft's hotswap_adapter after prepare_model_for_compiled_hotswap."
    )


@rules.register(Cause.VALUE, Aspect.VALUE)
def scheduled_setting(group: MissGroup) -> Explanation | None:
    if not (found := _OPTIMIZER_SETTING.search(group.change.subject)):
        return None
    if found[1] == "lr":
        return Explanation(
            "Hold the learning rate in a tensor: give the optimizer lr=torch.tensor(...), and "
            "change it only in place, with `.fill_()`, as torch's schedulers do."
        )
    return Explanation(
        "If OneCycleLR or CyclicLR changes it, give that cycle_momentum=False: they write a new "
        "float at every step. If your own code does, hold it in a tensor and change that in place."
    )


@rules.register(Cause.GRAPH_BREAK, Aspect.OPTIMIZER, Aspect.DDP)
def optimizer_or_ddp_break(group: MissGroup) -> Explanation:
    owner = (
        "The optimizer" if group.change.aspect == Aspect.OPTIMIZER else "DistributedDataParallel"
    )
    rest = "update" if group.change.aspect == Aspect.OPTIMIZER else "model"
    return Explanation(
        "",
        summary=f"{owner} breaks the graph in its own code, around the {rest} and not inside it.",
        is_expected=True,
    )
