"""The block size of a model that mixes attention with recurrent state."""

from collections.abc import Sequence
from functools import partial

from whymiss.errors import WhymissError
from whymiss.prefix.models import config as configs
from whymiss.prefix.models.config import Config

_DEFAULT_BLOCK = 64
_LATENT_BLOCK = 128
_HALF = 2
"""Bytes. vLLM serves a float32 checkpoint in half precision too, unless told otherwise."""


def block_size_of(config: Config, groups: Sequence[str]) -> int | None:
    """The size that vLLM 0.35 picks on one GPU, or None if the model leaves it free.

    A state takes one block, and all blocks have the same bytes. So a block grows, by whole
    default blocks, until its tokens' keys and values are as large as a state.
    """
    if "recurrent" not in groups or len(set(groups)) == 1:
        return None
    try:
        state, token = _state_bytes(config), configs.numbers_per_token(config) * _HALF
    except WhymissError as error:
        raise WhymissError(
            "This model's block size follows from the size of its recurrent state, which cannot "
            'be told from its config. Give block_size: vLLM logs it after "Setting attention '
            'block size to".'
        ) from error
    unit = _LATENT_BLOCK if config.get("kv_lora_rank") else _DEFAULT_BLOCK
    return unit * max(-(-state // (unit * token)), 1)


def _state_bytes(config: Config) -> int:
    """One layer's state: the last inputs of its convolution, and a matrix for each head."""
    number = partial(configs.number, config)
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
