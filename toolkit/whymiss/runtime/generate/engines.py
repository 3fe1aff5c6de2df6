"""Wrap models so that they can switch LoRA weights and continue from given keys and values."""

import copy
import inspect
import warnings
import zlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from whymiss import prose
from whymiss.errors import WhymissError
from whymiss.prefix.requests.model import Request
from whymiss.runtime import models
from whymiss.runtime.tiny import KeysAndValues, TinyLlama
from whymiss.runtime.workers.processes import reason

Past = Sequence[KeysAndValues]

_RANK = 8
_BASE_WEIGHTS = (None, None, None)


class Engine(ABC):
    stop_ids: Collection[int] = ()

    def __init__(self, device: str) -> None:
        self._device = device
        self._random_adapters: dict[str, None] = {}

    @abstractmethod
    def prepare(self, request: Request) -> None:
        """Switch to the request's weights, or refuse it."""

    @abstractmethod
    def extend(self, ids: Sequence[int], past: Past | None) -> tuple[Tensor, Past]:
        """Return the logits after the last of `ids`, and `past` extended by their KV."""

    def choose(self, logits: Tensor) -> int:
        return int(logits.argmax())

    def notes(self) -> list[str]:
        if not self._random_adapters:
            return []
        return [
            f"No weights were found for {prose.listing(self._random_adapters)}, so each has "
            "random LoRA weights, seeded by its path."
        ]

    def _seed_for(self, request: Request) -> int:
        self._random_adapters[request.adapter.name if request.adapter else "the updated base"] = (
            None
        )
        return zlib.crc32(repr(request.weights).encode())


class TinyEngine(Engine):
    def __init__(self, device: str) -> None:
        super().__init__(device)
        self._model = TinyLlama().to(device)
        self._projections = [
            layer for name, layer in self._model.named_modules() if name.endswith("_proj")
        ]
        self._lora: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self._wrapped_ids = False
        for projection in self._projections:
            projection.register_forward_hook(self._add_lora)

    def prepare(self, request: Request) -> None:
        self._lora = {}
        self._wrapped_ids |= request.ids(0, request.prompt_length).max() >= self._vocabulary
        if request.weights != _BASE_WEIGHTS:
            generator = torch.Generator().manual_seed(self._seed_for(request))
            for layer in self._projections:
                down = torch.randn(layer.in_features, _RANK, generator=generator, device="cpu")
                up = torch.randn(_RANK, layer.out_features, generator=generator, device="cpu")
                scale = 0.5 * (layer.in_features * _RANK) ** -0.5
                self._lora[layer] = (down * scale).to(self._device), up.to(self._device)

    def extend(self, ids: Sequence[int], past: Past | None) -> tuple[Tensor, Past]:
        tokens = torch.tensor([ids], device=self._device) % self._vocabulary
        logits, present = self._model.extend(tokens, past)
        return logits[0, -1], present

    def choose(self, logits: Tensor) -> int:
        """Choose only letters, so that two replies can be told apart by eye."""
        return ord("a") + int(logits[ord("a") : ord("z") + 1].argmax())

    def notes(self) -> list[str]:
        notes = ["The tiny model is untrained, so its text is noise. Compare it, don't read it."]
        if self._wrapped_ids:
            notes.append(f"Token ids were taken modulo its vocabulary of {self._vocabulary}.")
        return notes + super().notes()

    @property
    def _vocabulary(self) -> int:
        return self._model.config.vocab_size

    def _add_lora(self, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
        if layer not in self._lora:
            return output
        down, up = self._lora[layer]
        return output + inputs[0] @ down @ up


class HuggingFaceEngine(Engine):
    def __init__(self, model: Any, device: str, given_paths: Collection[str]) -> None:
        super().__init__(device)
        self._model = model.to(device).eval()
        self._given_paths = given_paths
        self._own_adapters = set(getattr(model, "peft_config", ()))
        self._loaded: dict[object, str] = {}
        self._config = config = model.config.get_text_config()
        if not model.can_generate() or config.is_encoder_decoder:
            raise WhymissError(
                f"generate needs a causal language model, not {type(model).__name__}."
            )
        kinds = set(getattr(config, "layer_types", None) or ["full_attention"])
        if kinds != {"full_attention"}:
            raise WhymissError(f"generate models full attention only, not {prose.listing(kinds)}.")
        # transformers is renaming this argument.
        bare = model.get_base_model() if self._own_adapters else model
        renamed = "cache" in inspect.signature(bare.forward).parameters
        self._cache_keyword = "cache" if renamed else "past_key_values"
        stop = config.eos_token_id
        self.stop_ids = stop if isinstance(stop, list) else [stop]

    def prepare(self, request: Request) -> None:
        self._check_fits(request)
        if request.weights == _BASE_WEIGHTS:
            if self._has_adapters:
                self._model.base_model.disable_adapter_layers()
            return
        if request.weights not in self._loaded:
            self._loaded[request.weights] = self._load(request)
            self._model.to(self._device).eval()
        self._model.base_model.enable_adapter_layers()
        self._model.set_adapter(self._loaded[request.weights])

    def extend(self, ids: Sequence[int], past: Past | None) -> tuple[Tensor, Past]:
        from transformers import DynamicCache

        cache: Any = DynamicCache()
        for layer, (keys, values) in enumerate(past or ()):
            cache.update(keys, values, layer)
        tokens = torch.tensor([ids], device=self._device)
        options = {self._cache_keyword: cache, "use_cache": True, "logits_to_keep": 1}
        output = self._model(input_ids=tokens, **options)
        return output.logits[0, -1], [(layer.keys, layer.values) for layer in cache.layers]

    @property
    def _has_adapters(self) -> bool:
        return bool(self._own_adapters or self._loaded)

    def _check_fits(self, request: Request) -> None:
        if (largest := request.ids(0, request.fed_length).max()) >= self._config.vocab_size:
            raise WhymissError(
                f"Request {request.id} has the token id {largest}, and the model's vocabulary ends "
                f"at {self._config.vocab_size - 1}. Use the model's own tokenizer."
            )
        longest = getattr(self._config, "sliding_window", None) or getattr(
            self._config, "max_position_embeddings", None
        )
        if longest and request.fed_length > longest:
            raise WhymissError(f"Request {request.id} is longer than the model's {longest} tokens.")

    def _load(self, request: Request) -> str:
        """Give the model the request's adapter, and return the name that it has there."""
        if request.adapter and request.adapter.name in self._own_adapters:
            return request.adapter.name
        try:
            import peft
        except ImportError:
            raise WhymissError("Adapters need peft: pip install peft.") from None
        name, path = f"whymiss_{len(self._loaded)}", request.adapter and request.adapter.path
        # A log may name a folder. Only the caller may name something to download.
        if path and (path in self._given_paths or Path(path, "adapter_config.json").is_file()):
            try:
                if self._has_adapters:
                    self._model.load_adapter(path, name)
                else:
                    self._model = peft.PeftModel.from_pretrained(self._model, path, name)
            except Exception as error:
                cause = f"is not a peft adapter for this model: {reason(error)}."
                raise WhymissError.at(path, None, cause) from None
            return name
        torch.default_generator.manual_seed(self._seed_for(request))
        config = peft.LoraConfig(
            r=_RANK, lora_alpha=2, target_modules="all-linear", init_lora_weights=False
        )
        with warnings.catch_warnings(action="ignore"):  # peft announces GPT-2's transposed layers.
            if self._has_adapters:
                self._model.add_adapter(name, config)
            else:
                self._model = peft.get_peft_model(self._model, config, name)
        return name


def engine_for(model: Any, device: str, given_paths: Collection[str]) -> Engine:
    if model == "tiny":
        return TinyEngine(device)
    if isinstance(model, str | Path):
        # In half precision, rounding alone would part a cached pass from an uncached one.
        return HuggingFaceEngine(models.load(str(model)).float(), device, given_paths)
    if not hasattr(model, "can_generate"):
        raise WhymissError(
            f'model must be "tiny" or a Hugging Face model, not a {type(model).__name__}.'
        )
    return HuggingFaceEngine(copy.deepcopy(model), device, given_paths)


def tokenizer_of(model: Any) -> str | None:
    if isinstance(model, str | Path):
        return "bytes" if model == "tiny" else str(model)
    return getattr(getattr(model, "config", None), "name_or_path", None) or None
