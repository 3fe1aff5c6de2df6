"""A model's config as plain data, read without running any of the model's code."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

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


def read(model: Any) -> Config:
    """The language model's settings, from a name, a folder, a file, a dict, a config or a model."""
    if isinstance(model, str | os.PathLike):
        model = _opened(model)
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


def at_hand(name: str) -> Path | None:
    """The config.json of a model that is on this machine, in a folder or Hugging Face's cache."""
    try:
        if (path := Path(name, "config.json")).is_file():
            return path
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(name, "config.json")
    except (ImportError, ValueError, OSError):
        return None
    return Path(cached) if isinstance(cached, str) else None


def optional(config: Config, *names: str) -> int | None:
    """The first of these settings that is a positive whole number."""
    values = map(config.get, names)
    return next((one for one in values if type(one) is int and 0 < one < _LARGEST), None)


def number(config: Config, *names: str) -> int:
    if value := optional(config, *names):
        return value
    raise WhymissError(f"The model's config has no {names[0]}, which its cache's size needs.")


def precision(config: Config) -> int:
    """The bytes in one of the model's numbers."""
    return 4 if "32" in str(config.get("dtype") or config.get("torch_dtype")) else 2


def numbers_per_token(config: Config) -> int:
    """What one attention layer caches for a token."""
    if config.get("kv_lora_rank"):
        # Latent attention caches one compressed vector in place of keys and values.
        return number(config, "kv_lora_rank") + number(config, "qk_rope_head_dim")
    heads = ("num_attention_heads", "n_head")
    head = optional(config, "attention_head_dim", "head_dim")
    head = head or number(config, "hidden_size", "n_embd") // number(config, *heads)
    return 2 * number(config, "num_key_value_heads", *heads) * max(head, 1)


def _opened(model: files.PathLike) -> Any:
    path = Path(model).expanduser()
    if files.is_folder(path):
        path /= "config.json"
    elif isinstance(model, str) and _HUB_NAME.fullmatch(model) and not path.exists():
        return _fetched(model)
    return files.parse_json(files.read_text(path), path)


def _fetched(name: str) -> Any:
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
