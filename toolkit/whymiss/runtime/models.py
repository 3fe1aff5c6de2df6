"""The model that a sweep was given, and inputs of any shape for it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from whymiss.compiles.sweeps.measurements import Shape
from whymiss.errors import WhymissError
from whymiss.runtime.internals.inputs import Inputs, Model
from whymiss.runtime.tiny import TinyLlama
from whymiss.runtime.workers.processes import reason

MakeInputs = Callable[[Shape], object]


def load(name: str) -> nn.Module:
    """The model "tiny", or a Hugging Face name or folder. Code that comes with one is not run."""
    if name == "tiny":
        return TinyLlama()
    try:
        import transformers
    except ImportError:
        raise WhymissError(
            f"Loading {name!r} needs transformers: pip install transformers. "
            "The model 'tiny' needs nothing."
        ) from None
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        architecture = next(iter(config.architectures or ()), "AutoModel")
        # One pass over a prompt has no use for a KV cache.
        config.use_cache = False
        loader = getattr(transformers, architecture, transformers.AutoModel)
        model: nn.Module = loader.from_pretrained(name, config=config)
    except Exception as error:
        raise WhymissError(
            f"{name!r} is not 'tiny', nor a Hugging Face model that loads: {reason(error)}."
        ) from None
    return model.eval()


def inputs_for(model: Model, make: MakeInputs | None, shape: Shape, device: str) -> Inputs:
    torch.manual_seed(0)
    given = _guessed(model, shape) if make is None else make(shape)
    return Inputs.of(given).mapped(lambda tensor: tensor.to(device))


def _guessed(model: Any, shape: Shape) -> object:
    """Token ids if the model starts with an embedding, and otherwise random numbers."""
    layers = model.modules() if isinstance(model, nn.Module) else ()
    first = next((layer for layer in layers if list(layer.parameters(recurse=False))), None)
    if not isinstance(first, nn.Embedding):
        return torch.randn(
            shape, dtype=next(first.parameters()).dtype if first is not None else None
        )
    input_ids = torch.arange(math.prod(shape)).reshape(shape) % first.num_embeddings
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return {"input_ids": input_ids, "decoder_input_ids": input_ids.clone()}
    return input_ids
