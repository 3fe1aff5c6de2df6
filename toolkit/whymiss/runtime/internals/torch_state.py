"""Copy torch's settings and modes into a worker, and isolate the worker from the user's caches."""

import os
import pkgutil
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, Self

import numpy as np
import torch
from torch._dynamo import callback, eval_frame

from whymiss.compiles.fixes import CONFIGS

# A remote cache is the user's too.
_REMOTE_CACHES = (
    "torch._dynamo.config.automatic_dynamic_remote_pgo",
    "torch._functorch.config.enable_remote_autograd_cache",
    "torch._inductor.config.autotune_remote_cache",
    "torch._inductor.config.fx_graph_remote_cache",
)
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


@dataclass(frozen=True)
class TorchState:
    """Holds the settings and modes that affect a compile, and that a new process would lack."""

    settings: dict[str, Any]
    stance: Any
    grad: bool
    inference: bool
    dtype: torch.dtype
    device: torch.device
    threads: int
    deterministic: tuple[bool, bool]
    matmul_precision: str | None = None
    autocast: dict[str, torch.dtype] = field(default_factory=dict)

    @classmethod
    def current(cls) -> Self:
        precision = None
        with suppress(RuntimeError):  # It refuses once the newer switches have been used.
            precision = torch.get_float32_matmul_precision()
        return cls(
            {
                f"{module}.{name}": value
                for module in CONFIGS
                for name, value in import_module(module)._get_dict(skip_default=True).items()
            },
            eval_frame._stance,
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            torch.get_default_dtype(),
            torch.get_default_device(),
            torch.get_num_threads(),
            (
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            precision,
            {
                device: torch.get_autocast_dtype(device)
                for device in ("cpu", "cuda")
                if torch.is_autocast_enabled(device)
            },
        )

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Apply the state to this process.

        Most of it is not undone, so call it only in a worker.
        """
        assign(self.settings)
        eval_frame._set_stance(self.stance)
        torch.set_default_dtype(self.dtype)
        torch.set_num_threads(self.threads)
        if self.deterministic[0]:
            torch.use_deterministic_algorithms(True, warn_only=self.deterministic[1])
        if self.matmul_precision not in (None, "highest"):
            torch.set_float32_matmul_precision(self.matmul_precision)
        if self.device.type != "cpu":
            torch.set_default_device(self.device)
        with ExitStack() as modes:
            if self.inference:
                modes.enter_context(torch.inference_mode())
            modes.enter_context(torch.set_grad_enabled(self.grad))
            for device, dtype in self.autocast.items():
                modes.enter_context(torch.autocast(device, dtype))
            yield


def current_values(names: Iterable[str]) -> dict[str, Any]:
    """Return the value of each of these settings that this torch release has."""
    values = {}
    for name in names:
        with suppress(AttributeError, ImportError):
            values[name] = pkgutil.resolve_name(name)
    return values


def assign(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        module, _, attribute = name.rpartition(".")
        setattr(pkgutil.resolve_name(module), attribute, value)


def _enforce(settings: Mapping[str, Any]) -> None:
    """Set these now, and again as the first compile starts, in case the program has set its own.

    That is the effect of a line pasted just before the first call. Remote caches are turned off.
    """
    wanted = {**dict.fromkeys(current_values(_REMOTE_CACHES), False), **settings}
    pending = [wanted]
    assign(wanted)
    callback.on_compile_start(lambda *_: assign(pending.pop()) if pending else None)


def turn_off_remote_caches() -> None:
    assign(dict.fromkeys(current_values(_REMOTE_CACHES), False))


def isolate_worker(settings: Mapping[str, Any]) -> None:
    """Apply a fix's settings, fix the seeds and pin the cache folders. None is undone."""
    _pin_cache_folders()
    _enforce(settings)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def _pin_cache_folders() -> None:
    """Ignore later changes to the cache folders, so a trial never uses a script's own."""
    pinned = {name: os.environ[name] for name in _CACHE_VARIABLES}
    environment: Any = os.environ

    class PinnedEnvironment(type(environment)):  # type: ignore[misc]
        def __setitem__(self, name: str, value: str) -> None:
            super().__setitem__(name, pinned.get(name, value))

    environment.__class__ = PinnedEnvironment
