"""Extracts the server settings that a replay needs from a start-up log or a metrics page."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from whymiss.deployments.startup.model import ServerStart
from whymiss.prefix.server_config import ServerFacts

_MODELLED_RELEASE = (0, 35)
_FIRST_ASYNC_BY_DEFAULT = (0, 14)
_READS_A_TOKEN_AHEAD = re.compile("eagle|mtp")
_INTERVAL = "prefix_cache_retention_interval"
_NOT_MODELLED = {
    "prefix_match_unit": "prefix_match_unit",
    "kv_transfer_config": "KV connector",
    "disable_hybrid_kv_cache_manager": "--disable-hybrid-kv-cache-manager",
    "disable_sliding_window": "--disable-sliding-window",
    "long_prefill_token_threshold": "long_prefill_token_threshold",
}


def from_start(start: ServerStart, block_size: int | None, num_blocks: int | None) -> ServerFacts:
    """Collect a start's facts. `block_size` and `num_blocks` are those that the log states."""
    if start.is_sglang:
        return from_sglang(start.prefix_hit_rate)
    given, sizes, release = start.effective_settings, start.sizes, start.release
    method, drafts = _drafting(start)
    is_modelled = _READS_A_TOKEN_AHEAD.search(method)
    arguments = {
        "speculative_tokens": drafts if is_modelled else None,
        "block_size": block_size,
        "num_blocks": num_blocks,
        "max_num_seqs": _count(given.get("max_num_seqs")),
        "max_num_batched_tokens": sizes.get("batched_tokens")
        or _count(given.get("max_num_batched_tokens")),
        "max_loras": (_count(given.get("max_loras")) or 1) if given.get("enable_lora") else None,
    }
    is_older = release < _MODELLED_RELEASE if release else None
    # From 0.35, a window has room for every step in flight.
    stages = _count(given.get("pipeline_parallel_size")) or 1
    scheduling = _scheduling(start)
    in_flight = 1 if is_older else stages + scheduling.get("async_scheduling", True)
    gpus = stages * (_count(given.get("tensor_parallel_size")) or 1)
    caches = given.get("enable_prefix_caching")
    return ServerFacts(
        arguments={name: one for name, one in arguments.items() if one}
        | _interval(given)
        | scheduling,
        release=release,
        is_older=is_older,
        model=start.model,
        architecture=start.architecture,
        has_state=start.has_state or None,
        tokens=sizes.get("tokens"),
        concurrency=start.concurrency,
        max_model_len=sizes.get("longest") or _count(given.get("max_model_len")),
        steps_in_flight=in_flight,
        speculative_tokens=drafts,
        saves_states_in_steps=not is_older and given.get("device_config") != "cpu",
        group_sizes=start.group_sizes or None,
        kv_cache_dtype=_dtype(given.get("kv_cache_dtype")),
        pool_gib=start.pool_gib and start.pool_gib * gpus,
        offload_gib=_ratio(given.get("kv_offloading_size")),
        caches_prefixes=caches if isinstance(caches, bool) else None,
        engines=_count(given.get("data_parallel_size")),
        model_names=start.model_names or None,
        adapters=_adapters(given.get("lora_modules")) or None,
        hit_rate=start.prefix_hit_rate,
        not_modelled=_not_modelled(given)
        + ["speculative decoding"] * bool(drafts and not is_modelled),
    )


def from_metrics(
    configs: Sequence[Mapping[str, str]], sizes: Mapping[str, int | None]
) -> ServerFacts:
    """Collect a page's facts from `configs`, the labels of each engine's `cache_config_info`."""
    if not configs:
        return ServerFacts()
    constants = {"None": None, "True": True, "False": False}
    given = {name: constants.get(text, text) for name, text in configs[0].items()}
    engines = len({config.get("engine") for config in configs})
    tokens = _count(given.get("kv_cache_size_tokens")) if engines == 1 else None
    concurrency = _ratio(given.get("kv_cache_max_concurrency"))
    is_attention_free = given.get("is_attention_free") is True
    state_sizes = (given.get("mamba_block_size"), given.get("mamba_page_size_padded"))
    return ServerFacts(
        arguments={name: size for name, size in sizes.items() if size} | _interval(given),
        is_older=True if _INTERVAL not in given else None,
        has_state=is_attention_free or any(map(_count, state_sizes)) or None,
        has_attention=not is_attention_free,
        window=_count(given.get("sliding_window")),
        tokens=tokens,
        max_model_len=math.ceil(tokens / concurrency - 1e-6) if tokens and concurrency else None,
        caches_prefixes=given.get("enable_prefix_caching") is not False,
        engines=engines,
        kv_cache_dtype=_dtype(given.get("cache_dtype")),
        offload_gib=_ratio(given.get("kv_offloading_size")),
        not_modelled=_not_modelled(given),
    )


def from_sglang(hit_rate: float | None) -> ServerFacts:
    own_cache = "own cache, which is SGLang's, and follows vLLM's rules"
    return ServerFacts(hit_rate=hit_rate, not_modelled=[own_cache])


def _drafting(start: ServerStart) -> tuple[str, int | None]:
    """Return the method of speculative decoding and its drafts. Two lines name them differently."""
    logged = (start.settings.get(kind, {}).get("speculative_config") for kind in ("args", "config"))
    given = {name: one for part in logged if isinstance(part, dict) for name, one in part.items()}
    drafts = _count(given.get("num_spec_tokens") or given.get("num_speculative_tokens"))
    return str(given.get("method")), drafts


def _scheduling(start: ServerStart) -> dict[str, bool]:
    """Read whether scheduling is async. Most logs say nothing while it is on."""
    stated = False if start.is_synchronous else start.effective_settings.get("async_scheduling")
    if stated is None and start.release and start.release < _FIRST_ASYNC_BY_DEFAULT:
        stated = False
    return {"async_scheduling": stated} if isinstance(stated, bool) else {}


def _dtype(value: object) -> str | None:
    return str(value) if re.fullmatch(r"(?!auto|None)\w{1,30}", str(value)) else None


def _adapters(modules: object) -> dict[str, str]:
    listed = modules if isinstance(modules, list) else []
    return {
        str(one["name"]): str(one.get("path") or f"adapters/{one['name']}")
        for one in listed
        if isinstance(one, dict) and "name" in one
    }


def _interval(given: Mapping[str, Any]) -> dict[str, int | None]:
    """Read the retention interval, for which None and 0 both differ from being absent."""
    value = given.get(_INTERVAL, "")
    if value is None:
        return {_INTERVAL: None}
    return {_INTERVAL: int(value)} if re.fullmatch(r"[0-9]{1,12}", str(value)) else {}


def _not_modelled(given: Mapping[str, Any]) -> list[str]:
    found = [words for name, words in _NOT_MODELLED.items() if given.get(name)]
    if given.get("enable_chunked_prefill") is False:
        found.append("--no-enable-chunked-prefill")
    if given.get("scheduling_policy") == "priority":
        found.append("scheduling by priority")
    return found


def _count(value: object) -> int | None:
    return int(str(value)) if re.fullmatch(r"[1-9][0-9]{0,11}", str(value)) else None


def _ratio(value: object) -> float | None:
    return float(str(value)) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,20})?", str(value)) else None
