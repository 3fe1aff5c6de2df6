"""Load the model that a sweep was given, and make inputs of any shape for it."""

import ast
import inspect
import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from whymiss.compiles import names
from whymiss.compiles.model import Call, Trace
from whymiss.compiles.results import Recording
from whymiss.compiles.sweeps.measurements import Shape
from whymiss.errors import WhymissError
from whymiss.results import analysis_of
from whymiss.runtime.internals import inductor
from whymiss.runtime.internals.inputs import Inputs, Model
from whymiss.runtime.tiny import TinyLlama
from whymiss.runtime.workers.processes import reason

MakeInputs = Callable[[Shape], object]


class Arguments(NamedTuple):
    """Describes the arguments of one recorded call."""

    tensors: dict[str, tuple[Shape, str]]
    """The shape and dtype of each, by parameter."""
    values: dict[str, object]


def arguments_by_shape(trace: Trace, function: str) -> dict[Shape, Arguments]:
    """Return one recorded call for each shape of the first tensor.

    The calls are those of `function`, or else of the function that was called most.
    """
    calls = [call for call in trace.calls if any(map(_can_be_swept, call.shapes.values()))]
    if not calls:
        raise WhymissError("That recording has no call with a tensor. A trace file holds no calls.")
    counts = Counter(call.function for call in calls)
    chosen = function if function in counts else counts.most_common(1)[0][0]
    found: dict[Shape, Arguments] = {}
    for call in calls:
        shape = next(filter(_can_be_swept, call.shapes.values()))
        if call.function == chosen and shape not in found:
            found[shape] = _arguments(call, trace)
    return found


def _can_be_swept(shape: Shape) -> bool:
    return bool(shape) and all(shape)


def _arguments(call: Call, trace: Trace) -> Arguments:
    # Only a graph knows its inputs' dtypes. The call's own compiles come last, and so prevail.
    dtypes = {
        names.source_name(tensor.source, compiled): tensor.dtype.removeprefix("torch.")
        for compiled in sorted(trace.compiles, key=lambda one: one.id in call.compiles)
        for tensor in compiled.inputs
    }
    values = {}
    for name, text in call.values.items():
        with suppress(ValueError, SyntaxError):  # A long string was cut short.
            values[name] = ast.literal_eval(text)
    tensors = {name: (shape, dtypes.get(name, "float32")) for name, shape in call.shapes.items()}
    return Arguments(tensors, values)


def load(name: str) -> nn.Module:
    """Load "tiny", or a Hugging Face name or folder. Code that comes with a model is not run."""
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


def find_modules(model: object, depth: int = 4) -> list[nn.Module]:
    """Return the model if it is a module, or else the modules that its code refers to."""
    if isinstance(model, nn.Module):
        return [model]
    held: list[object] = []
    if isinstance(model, partial):
        held = [model.func, *model.args, *model.keywords.values()]
    elif isinstance(model, list | tuple | dict):
        held = list(model.values() if isinstance(model, dict) else model)
    elif inspect.ismethod(model):
        held = [model.__self__]
    elif hasattr(model, "__wrapped__"):
        held = [model.__wrapped__]
    elif inspect.isfunction(model):
        with suppress(ValueError):  # A cell of its closure is empty.
            named = inspect.getclosurevars(model)
            held = [*named.nonlocals.values(), *named.globals.values(), *(model.__defaults__ or ())]
    return [module for one in held if depth for module in find_modules(one, depth - 1)]


def inputs_for(model: Model, make: MakeInputs | None, shape: Shape, device: str) -> Inputs:
    torch.manual_seed(0)
    if make is None:
        return _guess_inputs(model, shape, device)
    return Inputs.from_example(make(shape)).mapped(lambda tensor: tensor.to(device))


def inputs_like_call(calls: Mapping[Shape, Arguments], shape: Shape) -> object:
    """Make arguments like a recorded call's. Integers are ones, to suit ids and masks."""
    arguments = dict(calls[shape].values)
    for name, (size, type_name) in calls[shape].tensors.items():
        dtype = getattr(torch, type_name)
        arguments[name] = (torch.randn(size) if dtype.is_floating_point else torch.ones(size)).to(
            dtype
        )
    places = [f"args[{place}]" for place in range(len(arguments))]
    return [arguments[place] for place in places] if set(places) == set(arguments) else arguments


def _guess_inputs(model: Model, shape: Shape, device: str) -> Inputs:
    """Make token ids or random numbers, whichever the model accepts."""
    layers = [layer for module in find_modules(model) for layer in module.modules()]
    weights = (weight for layer in layers for weight in layer.parameters(recurse=False))
    dtype = next((weight.dtype for weight in weights if weight.is_floating_point()), None)
    numbers = Inputs.from_example(torch.randn(shape, dtype=dtype, device=device))
    tables = [layer for layer in layers if isinstance(layer, nn.Embedding | nn.EmbeddingBag)]
    if not tables:
        return numbers
    fewest = min(table.num_embeddings for table in tables)
    input_ids = torch.arange(math.prod(shape), device=device).reshape(shape) % fewest
    if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return Inputs.from_example({"input_ids": input_ids, "decoder_input_ids": input_ids.clone()})
    ids = Inputs.from_example(input_ids)
    # An embedding may be for positions alone, and may come after other layers that take its rows.
    first = next(layer for layer in layers if list(layer.parameters(recurse=False)))
    guesses = [ids, numbers] if first in tables else [numbers, ids]
    return next((guess for guess in guesses if _runs(model, guess)), guesses[0])


def _runs(model: Model, inputs: Inputs) -> bool:
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            inputs.mapped(torch.clone).pass_to(model)
    except Exception:
        return False
    return True


class GivenInputs(NamedTuple):
    make: Callable[[Shape], object]
    shapes: list[Shape] | None = None
    """Set where the inputs have shapes of their own."""


def parse_inputs(text: str, model: object, variables: Mapping[str, Any]) -> GivenInputs:
    """Evaluate the Compile tab's Inputs box.

    It holds an expression of `shape`, or one that gives a function, a recording or arguments.
    """
    namespace = {"torch": torch, **variables}
    try:
        tree = ast.parse(text, mode="eval")
        names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        of_shape = "shape" in names and not isinstance(tree.body, ast.Lambda)
        given = eval(f"lambda shape: ({ast.unparse(tree)})" if of_shape else text, namespace)
    except Exception as error:
        raise WhymissError(f"Inputs could not be evaluated: {reason(error)}.") from None
    if isinstance(given, Recording):
        inner = inductor.uncompiled(model)
        function = getattr(inner, "__name__", type(inner).__name__)
        calls = arguments_by_shape(analysis_of(given).trace, function)
        return GivenInputs(partial(inputs_like_call, calls), list(calls))
    if callable(given):
        return GivenInputs(given)
    if not (
        shapes := [tuple(one.shape) for one in Inputs.from_example(given).tensors() if one.ndim]
    ):
        raise WhymissError("Inputs must hold a tensor, such as torch.randn(shape).")
    return GivenInputs(lambda _shape: given, shapes[:1])
