"""Define a Llama-style model that compiles in seconds and needs no download."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum, auto
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from whymiss.errors import WhymissError, check_choice

KeysAndValues = tuple[Tensor, Tensor]
"""One layer's past, each of shape (batch, heads, tokens, head size)."""

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
}
_ROPE_BASE = 10_000.0


class RunnerType(StrEnum):
    GENERATE = auto()
    POOLING = auto()


class ConvertType(StrEnum):
    NONE = auto()
    EMBED = auto()
    CLASSIFY = auto()


@dataclass(frozen=True, kw_only=True)
class TinyConfig:
    """Sets the model's size, and the engine settings that vLLM's config holds beside it."""

    vocab_size: int = 256
    hidden_size: int = 64
    intermediate_size: int = 128
    num_layers: int = 2
    num_heads: int = 4
    activation: str = "silu"
    enable_prompt_embeds: bool = False
    """Callers pass embeddings, and None for the token ids."""
    runner_type: RunnerType = RunnerType.GENERATE
    """Pooling gives one vector for the prompt rather than one for each token."""
    convert_type: ConvertType = ConvertType.NONE
    """Replaces the language-model head: by nothing, or by a classifier."""
    log_level: str = "INFO"
    seed: int = 0

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, _ACTIVATIONS)
        check_choice("runner_type", self.runner_type, [*map(str, RunnerType)])
        check_choice("convert_type", self.convert_type, [*map(str, ConvertType)])


class TinyLlama(nn.Module):
    """Runs a tiny Llama. One config gives the same weights, and torch's seed is left alone."""

    def __init__(self, config: TinyConfig | None = None) -> None:
        super().__init__()
        self.config = config = config or TinyConfig()
        self.pools = config.runner_type == RunnerType.POOLING
        # Each device draws other numbers from one seed.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.default_generator.manual_seed(config.seed)
            self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
            self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_layers))
            self.norm = nn.RMSNorm(config.hidden_size, eps=1e-6)
            self.head = _head(config)
        self.to(torch.get_default_device()).requires_grad_(False).eval()

    def forward(self, input_ids: Tensor | None, inputs_embeds: Tensor | None = None) -> Tensor:
        hidden = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        hidden, _ = self._through_layers(hidden, None)
        output: Tensor = self.head(hidden.mean(dim=1) if self.pools else hidden)
        return output

    def extend(
        self, input_ids: Tensor, past: Sequence[KeysAndValues] | None = None
    ) -> tuple[Tensor, list[KeysAndValues]]:
        """Return the logits for tokens that follow `past`, and each layer's extended past."""
        hidden, present = self._through_layers(self.embed_tokens(input_ids), past)
        return self.head(hidden), present

    def example_inputs(self, batch: int, length: int) -> tuple[Tensor | None, Tensor | None]:
        """Return arguments for `forward`, as an engine with this config would pass them."""
        tokens = torch.arange(batch * length, device=self.embed_tokens.weight.device)
        input_ids = (tokens * 7 % self.config.vocab_size).reshape(batch, length)
        if self.config.enable_prompt_embeds:
            return None, self.embed_tokens(input_ids)
        return input_ids, None

    def _through_layers(
        self, hidden: Tensor, past: Sequence[KeysAndValues] | None
    ) -> tuple[Tensor, list[KeysAndValues]]:
        present = []
        for index, layer in enumerate(self.layers):
            hidden, keys_and_values = layer(hidden, None if past is None else past[index])
            present.append(keys_and_values)
        return self.norm(hidden), present


def full_config(changes: Mapping[str, Any] | TinyConfig | None) -> dict[str, Any]:
    """Return every field of the config as a dict, with `changes` applied and checked."""
    changes = asdict(changes) if isinstance(changes, TinyConfig) else changes or {}
    if not isinstance(changes, Mapping):
        raise WhymissError(f"The config of 'tiny' is a dict, not {type(changes).__name__}.")
    defaults = asdict(TinyConfig())
    for name in changes:
        check_choice("A field of 'tiny'", name, defaults)
    checked = asdict(TinyConfig(**changes))
    return checked | {
        "runner_type": RunnerType(checked["runner_type"]),
        "convert_type": ConvertType(checked["convert_type"]),
    }


def build(config: Mapping[str, Any]) -> tuple[TinyLlama, tuple[Tensor | None, Tensor | None]]:
    model = TinyLlama(TinyConfig(**config))
    return model, model.example_inputs(1, 8)


class Layer(nn.Module):
    def __init__(self, config: TinyConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, eps=1e-6)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, eps=1e-6)
        self.mlp = FeedForward(config)

    def forward(self, hidden: Tensor, past: KeysAndValues | None) -> tuple[Tensor, KeysAndValues]:
        attended, present = self.self_attn(self.input_layernorm(hidden), past)
        hidden = hidden + attended
        return hidden + self.mlp(self.post_attention_layernorm(hidden)), present


class Attention(nn.Module):
    def __init__(self, config: TinyConfig) -> None:
        super().__init__()
        self.num_heads = config.num_heads
        self.q_proj = _linear(config.hidden_size, config.hidden_size)
        self.k_proj = _linear(config.hidden_size, config.hidden_size)
        self.v_proj = _linear(config.hidden_size, config.hidden_size)
        self.o_proj = _linear(config.hidden_size, config.hidden_size)

    def forward(self, hidden: Tensor, past: KeysAndValues | None) -> tuple[Tensor, KeysAndValues]:
        start = 0 if past is None else past[0].shape[2]
        positions = torch.arange(start, start + hidden.shape[1], device=hidden.device)
        queries = _rotated(self._by_head(self.q_proj(hidden)), positions)
        keys = _rotated(self._by_head(self.k_proj(hidden)), positions)
        values = self._by_head(self.v_proj(hidden))
        visible = None
        if past is not None:
            keys, values = torch.cat([past[0], keys], dim=2), torch.cat([past[1], values], dim=2)
            visible = torch.arange(keys.shape[2], device=hidden.device) <= positions[:, None]
        attended = functional.scaled_dot_product_attention(
            queries, keys, values, visible, is_causal=past is None
        )
        return self.o_proj(attended.transpose(1, 2).flatten(2)), (keys, values)

    def _by_head(self, projected: Tensor) -> Tensor:
        return projected.view(*projected.shape[:2], self.num_heads, -1).transpose(1, 2)


class FeedForward(nn.Module):
    def __init__(self, config: TinyConfig) -> None:
        super().__init__()
        self.activation = config.activation
        self.gate_proj = _linear(config.hidden_size, config.intermediate_size)
        self.up_proj = _linear(config.hidden_size, config.intermediate_size)
        self.down_proj = _linear(config.intermediate_size, config.hidden_size)

    def forward(self, hidden: Tensor) -> Tensor:
        gate = _ACTIVATIONS[self.activation](self.gate_proj(hidden))
        output: Tensor = self.down_proj(gate * self.up_proj(hidden))
        return output


def _rotated(heads: Tensor, positions: Tensor) -> Tensor:
    """Apply the rotary position embedding."""
    half = heads.shape[-1] // 2
    frequencies = _ROPE_BASE ** (-torch.arange(half, device=heads.device) / half)
    angles = positions[:, None] * frequencies
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    first, second = heads[..., :half], heads[..., half:]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _head(config: TinyConfig) -> nn.Module:
    if config.convert_type == ConvertType.EMBED:
        return nn.Identity()
    classifies = config.convert_type == ConvertType.CLASSIFY
    return _linear(config.hidden_size, 2 if classifies else config.vocab_size)


def _linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    # Wider than torch's default, under which attention is nearly flat and context barely counts.
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    return layer
