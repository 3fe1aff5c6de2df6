"""What every trial's process starts under: its fix, the same seeds, and a private cache."""

import os
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from whymiss.runtime.internals import ambient

_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")


def impose(settings: Mapping[str, Any]) -> None:
    """None of this is undone, so call it only in a worker of ours."""
    _pin_cache_folders()
    ambient.impose(settings)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def _pin_cache_folders() -> None:
    """Many scripts name their own cache folder. A trial must neither read nor fill it."""
    pinned = {name: os.environ[name] for name in _CACHE_VARIABLES}
    environment: Any = os.environ

    class PinnedEnvironment(type(environment)):  # type: ignore[misc]
        def __setitem__(self, name: str, value: str) -> None:
            super().__setitem__(name, pinned.get(name, value))

    environment.__class__ = PinnedEnvironment
