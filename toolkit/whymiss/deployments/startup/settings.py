"""Parses and compares the settings that a log prints as Python reprs, without evaluating them."""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from whymiss.changes import Change, between

_MAX_DEPTH = 8

_TOKEN = re.compile(r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+"|[()\[\]{},]""")
_NAMED = re.compile(r"""\s*(?:([\w.]+)=|['"]([^'"]+)['"]\s*:)\s*(.*)""", re.S)
_OPENING = re.compile(r"\s*(?:[\w.]*\(|\{|\[)")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_CONSTANTS = {
    "None": None,
    "null": None,
    "True": True,
    "true": True,
    "False": False,
    "false": False,
}
_SAME_SETTING = {"max_seq_len": "max_model_len", "model_tag": "model", "model_path": "model"}

# vLLM leaves these out of its key, or they only concern the API server. `*` matches anything.
_NOT_IN_THE_KEY = """
    seed host port uds api_key ssl_* allowed_* root_path middleware uvicorn_* api_server_count
    served_model_name *tokenizer* chat_template* response_role *tool* *reasoning* lora_modules
    max_cpu_loras *log_* *_logging* enable_prompt_tokens_details enable_request_id_headers hf_token
    download_dir load_format *_load_strategy model_loader_extra_config config_format
    gpu_memory_utilization kv_cache_memory_bytes num_gpu_blocks_override swap_space
    enable_prefix_caching prefix_caching_hash_algo *chunked_prefill* async_scheduling
    scheduling_policy stream_interval long_prefill_token_threshold renderer_num_workers
    kv_events_config* kv_transfer_config* observability_config* profiler_config* pooler_config*
    structured_outputs_config* decoding_config* otlp_* mm_processor_* limit_mm_per_prompt*
    media_io_kwargs* data_parallel_rank data_parallel_address data_parallel_*_port master_*
    node_rank nnodes distributed_executor_backend disable_custom_all_reduce *debug_dump_path
    *local_cache_dir *_flashinfer_autotune *_warmup subparser dispatch_function
""".split()  # noqa: SIM905


def parse(text: str) -> dict[str, Any]:
    """Parse `a=1, b=Config(c=[2])`, `{'a': 1}` or `Namespace(a=1)` into nested dicts."""
    text = _ADDRESS.sub("", text)
    opening = _OPENING.match(text)
    return _fields(list(_items(text[opening.end() if opening else 0 :])), 0)


def merged(sources: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Return the effective settings: the arguments, overridden by the engine's configuration."""
    pairs = (pair for kind in ("args", "config") for pair in sources.get(kind, {}).items())
    return {_SAME_SETTING.get(name, name): value for name, value in pairs}


def differences(
    before: Mapping[str, Mapping[str, Any]], after: Mapping[str, Mapping[str, Any]]
) -> list[Change]:
    """Return the settings that differ, among those that both logs print."""
    both = before.keys() & after.keys()
    old, new = (merged({kind: side[kind] for kind in both}) for side in (before, after))
    env = between(before["env"], after["env"], "env") if "env" in both else ()
    return [*between(old, new), *env]


def may_be_in_the_key(change: Change) -> bool:
    return not any(fnmatchcase(change.subject, pattern) for pattern in _NOT_IN_THE_KEY)


def _items(text: str) -> Iterator[str]:
    """Split at the outermost commas, up to the bracket that closes the text."""
    depth = start = 0
    for token in _TOKEN.finditer(text):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if depth < 0 or (depth == 0 and token[0] == ","):
            yield text[start : token.start()]
            start = token.end()
        if depth < 0:
            return
    yield text[start:]


def _fields(items: list[str], depth: int) -> dict[str, Any]:
    named = filter(None, map(_NAMED.match, items))
    return {match[1] or match[2]: _value(match[3], depth + 1) for match in named}


def _value(text: str, depth: int) -> Any:
    if (opening := _OPENING.match(text)) and depth < _MAX_DEPTH:
        items = [item for item in _items(text[opening.end() :]) if item.strip()]
        if opening[0].endswith("["):
            return [_value(item, depth + 1) for item in items]
        if fields := _fields(items, depth):
            return fields
    word = text.strip().partition("\n")[0]  # A later line belongs to another message.
    if re.fullmatch(r"-?\d{1,30}", word):
        return int(word)
    return _CONSTANTS.get(word, word.strip("'\""))
