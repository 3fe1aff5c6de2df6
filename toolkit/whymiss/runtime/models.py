"""The model that a sweep was given, and inputs of any shape for it."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial

import torch
from torch import nn

from whymiss.compiles.sweeps.measurements import Shape
from whymiss.compiles.sweeps.recorded_inputs import Arguments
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


def modules_behind(model: object, depth: int = 3) -> list[nn.Module]:
    """The model if it is a module, or else those that its method, closure or globals name."""
    if isinstance(model, nn.Module):
        return [model]
    held: list[object] = []
    if isinstance(model, partial):
        held = [model.func, *model.args, *model.keywords.values()]
    elif inspect.ismethod(model):
        held = [model.__self__]
    elif hasattr(model, "__wrapped__"):
        held = [model.__wrapped__]
    elif inspect.isfunction(model):
        with suppress(ValueError):  # A cell of its closure is empty.
            named = inspect.getclosurevars(model)
            held = [*named.nonlocals.values(), *named.globals.values(), *(model.__defaults__ or ())]
    return [module for one in held if depth for module in modules_behind(one, depth - 1)]


def inputs_for(model: Model, make: MakeInputs | None, shape: Shape, device: str) -> Inputs:
    torch.manual_seed(0)
    if make is None:
        return _guessed(model, shape, device)
    return Inputs.of(make(shape)).mapped(lambda tensor: tensor.to(device))


def like_recorded(calls: Mapping[Shape, Arguments], shape: Shape) -> object:
    """Arguments like a recorded call's. Integers are ones, which suit both ids and masks."""
    arguments = dict(calls[shape].values)
    for name, (size, type_name) in calls[shape].tensors.items():
        dtype = getattr(torch, type_name)
        arguments[name] = (torch.randn(size) if dtype.is_floating_point else torch.ones(size)).to(
            dtype
        )
    places = [f"args[{place}]" for place in range(len(arguments))]
    return [arguments[place] for place in places] if set(places) == set(arguments) else arguments


def _guessed(model: Model, shape: Shape, device: str) -> Inputs:
    """Token ids or random numbers, whichever the model takes."""
    layers = [layer for module in modules_behind(model) for layer in module.modules()]
    weights = (weight for layer in layers for weight in layer.parameters(recurse=False))
    dtype = next((weight.dtype for weight in weights if weight.is_floating_point()), None)
    numbers = Inputs.of(torch.randn(shape, dtype=dtype, device=device))
    tables = [layer for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    if not tables:
        return numbers
    fewest = min(table.num_embeddings for table in tables)
    input_ids = torch.arange(math.prod(shape), device=device).reshape(shape) % fewest
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return Inputs.of({"input_ids": input_ids, "decoder_input_ids": input_ids.clone()})
    ids = Inputs.of(input_ids)
    # An embedding may be for positions alone, and may come after other layers that take its rows.
    first = next(layer for layer in layers if list(layer.parameters(recurse=False)))
    guesses = [ids, numbers] if first in tables else [numbers, ids]
    return next((guess for guess in guesses if _runs(model, guess)), guesses[0])


def _runs(model: Model, inputs: Inputs) -> bool:
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            inputs.mapped(torch.clone).fed_to(model)
    except Exception:
        return False
    return True
