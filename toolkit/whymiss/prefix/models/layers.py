"""From a model's layers to the groups in which vLLM 0.35 caches them."""

import math
import re
from collections import Counter
from collections.abc import Container, Mapping
from typing import Any, NoReturn

from whymiss.errors import WhymissError
from whymiss.prefix.models.config import Config, optional

_FULL, _SLIDING, _RECURRENT = "full", "sliding", "recurrent"
_MOST_LAYERS = 4096
_NEARLY_AS_MANY = 1.5

_CACHES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("full_attention", "attention", "*"), (_FULL,)),
    # A sparse layer reads only some tokens, but caches them all.
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), (_FULL,)),
    "sliding_attention": (_SLIDING,),
    **dict.fromkeys(("linear_attention", "mamba", "mamba2", "conv", "M"), (_RECURRENT,)),
    "hybrid": (_RECURRENT, _FULL),
    **dict.fromkeys(("mlp", "moe", "-", "E"), ()),
}
"""What a layer caches, by each name that configs give it."""

_DEFAULTS: dict[str, Config] = {
    "gemma2": {"sliding_window": 4096, "sliding_window_pattern": 2, "num_hidden_layers": 26},
    "gemma3": {"sliding_window": 4096, "sliding_window_pattern": 6, "num_hidden_layers": 26},
    "gpt_oss": {"sliding_window": 128, "sliding_window_pattern": 2, "num_hidden_layers": 36},
    "cohere2": {"sliding_window": 4096, "sliding_window_pattern": 4, "num_hidden_layers": 40},
    "olmo3": {"sliding_window": 4096, "sliding_window_pattern": 4, "num_hidden_layers": 32},
    "mistral": {"sliding_window": 4096, "num_hidden_layers": 32},
    "qwen2": {"use_sliding_window": False},
    "qwen3": {"use_sliding_window": False},
    "qwen3_next": {"full_attention_interval": 4},
    "qwen3_5": {"full_attention_interval": 4},
    "llama4": {"attention_chunk_size": 8192},
}
"""What a config.json may leave out, by its model_type."""

_NOT_MODELLED = {
    "is_encoder_decoder": "An encoder-decoder model",
    "cross_attention_layers": "Cross-attention",
    "add_cross_attention": "Cross-attention",
    "attention_chunk_size": "Chunked local attention",
    "attention_layers": "GPT-Neo's local attention",
    "compress_ratios": "Compressed attention",
    "use_bidirectional_attention": "Bidirectional attention",
}
_ENCODERS = re.compile(r"bert|^(?:electra|mpnet|vit|clip|siglip)$")
_SIGN_OF_STATE = re.compile(r"mamba|ssm_|^linear_(?:attn|conv|key)|^lru_|^state_size$|^conv_L")


def groups_of(config: Config) -> tuple[str, ...]:
    """A model's groups, as `Server` names them.

    Every group has room for the same number of layers, so that any block of the pool fits any
    group. A kind with more layers than that takes several groups.
    """
    counts = Counter(_caches(_with_defaults(config)))
    if not counts:
        raise WhymissError("The model's config lists no layer that has a cache.")
    fewest, most = min(counts.values()), max(counts.values())
    room = most if most < fewest * _NEARLY_AS_MANY else fewest
    return tuple(kind for kind, count in counts.items() for _ in range(-(-count // room)))


def refuse(what: str) -> NoReturn:
    raise WhymissError(
        f"{what} is not modelled. To replay on the nearest thing that is, give groups in place "
        "of the model."
    )


def _with_defaults(config: Config) -> Config:
    family = re.sub(r"(?:_moe|_vl|_5_vl)?(?:_text)?$", "", str(config.get("model_type")))
    return {**_DEFAULTS.get(family, {}), **config}


def _caches(config: Config) -> list[str]:
    """The kind of each layer's cache, in order."""
    for setting, what in _NOT_MODELLED.items():
        # Some models look both ways within an image only.
        if config.get(setting) not in (None, False, 0, [], "vision"):
            refuse(f"{what} ({setting} in the config)")
    if _ENCODERS.search(str(config.get("model_type"))):
        refuse("An encoder, which keeps no cache,")
    names = _listed(config) or _by_rule(config)
    # The last layers of some models read an earlier layer's cache.
    names = names[: max(len(names) - (optional(config, "num_kv_shared_layers") or 0), 0)]
    for name in names:
        if not isinstance(name, str) or name not in _CACHES:
            is_chunked = name == "chunked_attention"
            refuse("Chunked local attention" if is_chunked else f"A layer of type {name!r:.60}")
    kinds = [kind for name in names for kind in _CACHES[name]]
    if _SLIDING in kinds and _FULL in kinds and _widths_differ(config):
        refuse("A model whose groups need different block sizes, as Gemma 4's do,")
    window = _window(config)
    sliding = f"{_SLIDING}:{window}" if window else _FULL
    return [sliding if kind == _SLIDING else kind for kind in kinds]


def _listed(config: Config) -> list[Any]:
    """The layers' types, if the config spells them out."""
    for setting in ("layer_types", "layers_block_type", "block_types"):
        if isinstance(listed := config.get(setting), list | tuple) and listed:
            return list(listed)
    if isinstance(pattern := config.get("hybrid_override_pattern"), str):
        return list(pattern)
    if isinstance(flags := config.get("attn_type_list"), list):
        return ["attention" if flag else "linear_attention" for flag in flags]
    return []


def _by_rule(config: Config) -> list[str]:
    count = optional(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
    if not count or count > _MOST_LAYERS:
        raise WhymissError(
            f"The model's config needs layer_types, or num_hidden_layers up to {_MOST_LAYERS:,}."
        )
    if config.get("model_type") == "falcon_h1":
        return ["hybrid"] * count
    full, others = _full_among_recurrent(config, count), "mamba"
    if full is None:
        full, others = _full_among_sliding(config, count), "sliding_attention"
    return ["attention" if layer in full else others for layer in range(count)]


def _full_among_recurrent(config: Config, count: int) -> Container[int] | None:
    """The positions of the full-attention layers, or None if the model has no recurrent state."""
    if config.get("model_type") in ("mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm"):
        return ()
    if every := optional(config, "full_attention_interval"):
        return range(every - 1, count, every)
    if every := optional(config, "attn_layer_period"):
        return range(optional(config, "attn_layer_offset") or 0, count, every)
    for setting in ("attn_layer_indices", "full_attn_idxs"):
        if isinstance(positions := config.get(setting), list):
            return positions
    linear = config.get("linear_attn_config")
    if isinstance(linear, Mapping) and isinstance(from_one := linear.get("full_attn_layers"), list):
        return [at for at in range(count) if at + 1 in from_one]
    if sign := next((name for name in config if _SIGN_OF_STATE.search(str(name))), None):
        refuse(f"A recurrent model whose config has {sign!r:.60} but no layer_types")
    return None


def _full_among_sliding(config: Config, count: int) -> Container[int]:
    if not _window(config):
        return range(count)
    pattern = config.get("sliding_window_pattern")
    if isinstance(pattern, str) and pattern:  # Local and global layers, as in "LLLG".
        return {at for at in range(count) if pattern[at % len(pattern)] == "G"}
    if every := optional(config, "sliding_window_pattern", "_sliding_window_pattern"):
        return range(every - 1, count, every)
    return range(optional(config, "max_window_layers") or 0)


def _window(config: Config) -> int | None:
    if config.get("use_sliding_window") is False:
        return None
    window = optional(config, "sliding_window")
    if not window and config.get("sliding_window"):
        refuse(f"A sliding_window of {config['sliding_window']!r:.60}")
    return window


def _widths_differ(config: Config) -> bool:
    """Whether full and sliding layers cache different amounts. vLLM evens that out in tokens."""
    by_layer = config.get("per_layer_config")
    overrides = list(by_layer.values()) if isinstance(by_layer, Mapping) else []
    overrides.append(
        {
            "head_dim": config.get("global_head_dim"),
            "num_key_value_heads": config.get("num_global_key_value_heads"),
        }
    )

    def width(layer: Config) -> int:
        names = ("head_dim", "num_key_value_heads")
        return math.prod(optional(layer, name) or optional(config, name) or 1 for name in names)

    return any(width(layer) != width(config) for layer in overrides if isinstance(layer, Mapping))
