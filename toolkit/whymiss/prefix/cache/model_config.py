"""Works out a model's KV cache groups and block size from its Hugging Face config.

The config is read as plain data, and none of the model's code is run.
"""

import math
import os
import re
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from whymiss import files, prose
from whymiss.errors import WhymissError

Config = Mapping[str, Any]

if TYPE_CHECKING:
    ModelOrConfig = Any
else:

    class ModelOrConfig:
        """What `read` takes. JSON has no such type, so no saved file can name a model to fetch."""


_HUB_NAME = re.compile(r"\w[\w.-]{0,95}(?:/\w[\w.-]{0,95})?(?<!\.json)")
_INNER = ("thinker_config", "text_config", "llm_config", "language_config")
_LARGEST = 1 << 40

FULL, _SLIDING, RECURRENT = "full", "sliding", "recurrent"
_MOST_LAYERS = 4096
_NEARLY_AS_MANY = 1.5

_CACHES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("full_attention", "attention", "*"), (FULL,)),
    # A sparse layer reads only some tokens, but caches them all.
    **dict.fromkeys(("indexed_attention", "deepseek_sparse_attention"), (FULL,)),
    "sliding_attention": (_SLIDING,),
    **dict.fromkeys(("linear_attention", "mamba", "mamba2", "conv", "M"), (RECURRENT,)),
    "hybrid": (RECURRENT, FULL),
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

_DEFAULT_BLOCK = 64
_LATENT_BLOCK = 128
_HALF = 2
"""Bytes. vLLM serves a float32 checkpoint in half precision too, unless told otherwise."""


def read_config(model: Any) -> Config:
    """Return the language model's settings from a name, folder, file, dict, config or model."""
    if isinstance(model, str | os.PathLike):
        model = _load(model)
    config = getattr(model, "config", model)
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        raise WhymissError(
            "model must be a Hugging Face name, a folder, a config.json or a config."
        )
    for name in _INNER:
        if isinstance(inner := config.get(name), Mapping):
            # An inner config often leaves its precision to the outer one.
            outer = {key: one for key, one in config.items() if inner.get(key) is None}
            config = {**inner, **outer}
    return dict(config)


def find_local_config(name: str) -> Path | None:
    """Find a model's config.json in a folder or Hugging Face's cache, without downloading."""
    try:
        if (path := Path(name, "config.json")).is_file():
            return path
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(name, "config.json")
    except (ImportError, ValueError, OSError):
        return None
    return Path(cached) if isinstance(cached, str) else None


def optional_int(config: Config, *names: str) -> int | None:
    """Return the first of the named settings that is a positive integer."""
    values = map(config.get, names)
    return next((one for one in values if type(one) is int and 0 < one < _LARGEST), None)


def required_int(config: Config, *names: str) -> int:
    if value := optional_int(config, *names):
        return value
    raise WhymissError(f"The model's config has no {names[0]}, which its cache's size needs.")


def block_bytes(config: Config, block_size: int, groups: int, cache_dtype: str) -> float:
    """Size a block, which holds one group's layers. vLLM makes its groups equal in size."""
    layers = required_int(config, "num_hidden_layers", "n_layer")
    is_single = "32" in str(config.get("dtype") or config.get("torch_dtype"))
    number = _bytes_per_number(cache_dtype, 4 if is_single else _HALF)
    return block_size * layers * numbers_per_token(config) * number / groups


def _bytes_per_number(cache_dtype: str, models_own: int) -> float:
    """Read the width in a `--kv-cache-dtype` such as fp8_e4m3. Scales are not counted."""
    bits = re.search(r"(?:fp|float|int)(4|8|16|32)(?![0-9])", cache_dtype)
    return int(bits[1]) / 8 if bits else models_own


def numbers_per_token(config: Config) -> int:
    """Count the numbers that one attention layer caches for a token."""
    if config.get("kv_lora_rank"):
        # Latent attention caches one compressed vector in place of keys and values.
        return required_int(config, "kv_lora_rank") + required_int(config, "qk_rope_head_dim")
    heads = ("num_attention_heads", "n_head")
    head = optional_int(config, "attention_head_dim", "head_dim")
    head = head or required_int(config, "hidden_size", "n_embd") // required_int(config, *heads)
    return 2 * required_int(config, "num_key_value_heads", *heads) * max(head, 1)


def _load(model: files.PathLike) -> Any:
    path = Path(model).expanduser()
    if files.is_folder(path):
        path /= "config.json"
    elif isinstance(model, str) and _HUB_NAME.fullmatch(model) and not path.exists():
        return _download(model)
    return files.parse_json(files.read_text(path), path)


def _download(name: str) -> Any:
    try:
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(name, "config.json"))
    except Exception as error:
        reason = prose.shorten(str(error), 200)
        raise WhymissError(f"The config of {name} cannot be loaded: {reason}") from error
    try:
        from transformers import AutoConfig

        # It fills in what the file leaves to the defaults.
        return AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
    except Exception:  # Not installed, too old for this model, or asked to run its code.
        return files.parse_json(files.read_text(path), path)


def cache_groups(config: Config) -> tuple[str, ...]:
    """Group a model's layers as vLLM 0.35 does, and name each group as `Server` does.

    Every group has room for the same number of layers, so that any block of the pool fits any
    group. A kind with more layers than that takes several groups.
    """
    counts = Counter(_layer_cache_kinds(_with_defaults(config)))
    if not counts:
        raise WhymissError("The model's config lists no layer that has a cache.")
    fewest, most = min(counts.values()), max(counts.values())
    room = most if most < fewest * _NEARLY_AS_MANY else fewest
    return tuple(kind for kind, count in counts.items() for _ in range(-(-count // room)))


def raise_not_modelled(what: str) -> NoReturn:
    raise WhymissError(
        f"{what} is not modelled. To replay on the nearest thing that is, give groups in place "
        "of the model."
    )


def _with_defaults(config: Config) -> Config:
    family = re.sub(r"(?:_moe|_vl|_5_vl)?(?:_text)?$", "", str(config.get("model_type")))
    return {**_DEFAULTS.get(family, {}), **config}


def _layer_cache_kinds(config: Config) -> list[str]:
    """Return the kind of each layer's cache, in order."""
    for setting, what in _NOT_MODELLED.items():
        # Some models look both ways within an image only.
        if config.get(setting) not in (None, False, 0, [], "vision"):
            raise_not_modelled(f"{what} ({setting} in the config)")
    if _ENCODERS.search(str(config.get("model_type"))):
        raise_not_modelled("An encoder, which keeps no cache,")
    names = _listed_layer_types(config) or _derived_layer_types(config)
    # The last layers of some models read an earlier layer's cache.
    names = names[: max(len(names) - (optional_int(config, "num_kv_shared_layers") or 0), 0)]
    for name in names:
        if not isinstance(name, str) or name not in _CACHES:
            is_chunked = name == "chunked_attention"
            raise_not_modelled(
                "Chunked local attention" if is_chunked else f"A layer of type {name!r:.60}"
            )
    kinds = [kind for name in names for kind in _CACHES[name]]
    if _SLIDING in kinds and FULL in kinds and _widths_differ(config):
        raise_not_modelled("A model whose groups need different block sizes, as Gemma 4's do,")
    window = _window(config)
    sliding = f"{_SLIDING}:{window}" if window else FULL
    return [sliding if kind == _SLIDING else kind for kind in kinds]


def _listed_layer_types(config: Config) -> list[Any]:
    """Return the layers' types, if the config spells them out."""
    for setting in ("layer_types", "layers_block_type", "block_types"):
        if isinstance(listed := config.get(setting), list | tuple) and listed:
            return list(listed)
    if isinstance(pattern := config.get("hybrid_override_pattern"), str):
        return list(pattern)
    if isinstance(flags := config.get("attn_type_list"), list):
        return ["attention" if flag else "linear_attention" for flag in flags]
    return []


def _derived_layer_types(config: Config) -> list[str]:
    count = optional_int(config, "num_hidden_layers", "n_layer", "num_layers", "n_layers")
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
    """Return the full-attention layers' positions, or None if the model has no recurrent state."""
    if config.get("model_type") in ("mamba", "mamba2", "falcon_mamba", "rwkv", "xlstm"):
        return ()
    if every := optional_int(config, "full_attention_interval"):
        return range(every - 1, count, every)
    if every := optional_int(config, "attn_layer_period"):
        return range(optional_int(config, "attn_layer_offset") or 0, count, every)
    for setting in ("attn_layer_indices", "full_attn_idxs"):
        if isinstance(positions := config.get(setting), list):
            return positions
    linear = config.get("linear_attn_config")
    if isinstance(linear, Mapping) and isinstance(from_one := linear.get("full_attn_layers"), list):
        return [at for at in range(count) if at + 1 in from_one]
    if sign := next((name for name in config if _SIGN_OF_STATE.search(str(name))), None):
        raise_not_modelled(f"A recurrent model whose config has {sign!r:.60} but no layer_types")
    return None


def _full_among_sliding(config: Config, count: int) -> Container[int]:
    if not _window(config):
        return range(count)
    pattern = config.get("sliding_window_pattern")
    if isinstance(pattern, str) and pattern:  # Local and global layers, as in "LLLG".
        return {at for at in range(count) if pattern[at % len(pattern)] == "G"}
    if every := optional_int(config, "sliding_window_pattern", "_sliding_window_pattern"):
        return range(every - 1, count, every)
    return range(optional_int(config, "max_window_layers") or 0)


def _window(config: Config) -> int | None:
    if config.get("use_sliding_window") is False:
        return None
    window = optional_int(config, "sliding_window")
    if not window and config.get("sliding_window"):
        raise_not_modelled(f"A sliding_window of {config['sliding_window']!r:.60}")
    return window


def _widths_differ(config: Config) -> bool:
    """Tell whether full and sliding layers cache different amounts for a token."""
    by_layer = config.get("per_layer_config")
    overrides = list(by_layer.values()) if isinstance(by_layer, Mapping) else []
    names = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
    overrides.append({name: config.get(global_name) for name, global_name in names.items()})

    def width(layer: Config) -> int:
        return math.prod(
            optional_int(layer, name) or optional_int(config, name) or 1 for name in names
        )

    return any(width(layer) != width(config) for layer in overrides if isinstance(layer, Mapping))


def hybrid_block_size(
    config: Config, groups: Sequence[str], cache_dtype: str = "auto"
) -> int | None:
    """Return the block size that vLLM 0.35 needs for attention mixed with state, or None.

    A state takes one block, and all blocks have the same bytes. So a block grows, by whole
    default blocks, until its tokens' keys and values are as large as a state.
    """
    if RECURRENT not in groups or len(set(groups)) == 1:
        return None
    try:
        state = _state_bytes(config)
        token = numbers_per_token(config) * _bytes_per_number(cache_dtype, _HALF)
    except WhymissError as error:
        raise WhymissError(
            "This model's block size follows from the size of its recurrent state, which cannot "
            'be told from its config. Give block_size: vLLM logs it after "Setting attention '
            'block size to".'
        ) from error
    unit = _LATENT_BLOCK if config.get("kv_lora_rank") else _DEFAULT_BLOCK
    return unit * max(math.ceil(state / (unit * token)), 1)


def _state_bytes(config: Config) -> int:
    """Size one layer's recurrent state: its convolution's last inputs and a matrix a head."""
    number = partial(required_int, config)
    if "conv_L_cache" in config:
        return number("conv_dim", "hidden_size") * (number("conv_L_cache") - 1) * _HALF
    if "linear_key_head_dim" in config:  # A gated delta net.
        depth, kernel = number("linear_key_head_dim"), number("linear_conv_kernel_dim")
        width = number("linear_num_value_heads") * number("linear_value_head_dim")
        groups = number("linear_num_key_heads")
    else:  # Mamba 2.
        depth = number("mamba_d_state", "ssm_state_size")
        kernel = number("mamba_d_conv", "conv_kernel")
        heads = number("mamba_n_heads", "mamba_num_heads", "n_mamba_heads")
        width = heads * number("mamba_d_head", "mamba_head_dim", "mamba_headdim")
        groups = number("mamba_n_groups", "n_groups", "mamba_ngroups")
    convolution = (width + 2 * groups * depth) * (kernel - 1) * _HALF
    return convolution + width * depth * _matrix_precision(config)


def _matrix_precision(config: Config) -> int:
    family = str(config.get("model_type"))
    if family.startswith("nemotron_h"):
        stated = config.get("mamba_ssm_cache_dtype", "float32")
    else:
        stated = config.get("mamba_ssm_dtype") if family.startswith("qwen3_5") else None
    return 4 if "32" in str(stated) else _HALF
