"""Where Inductor keeps its files, and what it does once in a process."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch._inductor import config, cpu_vec_isa, utils
from torch.compiler._cache import CacheArtifactManager

from whymiss.errors import WhymissError

_FOLDER_VARIABLES = {"TORCHINDUCTOR_CACHE_DIR": ".", "TRITON_CACHE_DIR": "triton"}


def require_compiler(device: str) -> None:
    compilers = config.cpp.cxx
    names = [compilers] if isinstance(compilers, str) else [name for name in compilers if name]
    if device == "cpu" and not any(map(shutil.which, names)):
        raise WhymissError(
            f"torch.compile needs a C++ compiler on the CPU, and {names[-1]} was not found. "
            "Install g++ or clang++, or name one in the CXX environment variable."
        )


@contextmanager
def cache_folder(folder: Path) -> Iterator[None]:
    """Use this folder alone. Kernels held in memory are forgotten, or they would never reach it."""
    before = {name: os.environ.get(name) for name in _FOLDER_VARIABLES}
    os.environ.update({name: str(folder / inner) for name, inner in _FOLDER_VARIABLES.items()})
    utils.clear_caches()
    try:
        # A remote cache would turn a cold start into a hit.
        with (
            config.patch(fx_graph_remote_cache=False, autotune_remote_cache=False),
            torch._functorch.config.patch(enable_remote_autograd_cache=False),
        ):
            yield
    finally:
        utils.clear_caches()
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


def without_shared_header() -> Any:
    """Turn off the precompiled header, which torch keeps in the user's own cache regardless."""
    return config.patch(cpp_cache_precompile_headers=False)


def without_threads() -> Any:
    """Compile on this thread alone, so that the process can still be forked."""
    return config.patch(compile_threads=1)


def warm_up(device: str) -> None:
    """Import the compiler and, on the CPU, find out which vector instructions work."""
    import torch._inductor.compile_fx

    if device == "cpu":
        cpu_vec_isa.pick_vec_isa()
    else:
        torch.cuda.init()


def forget_compiles() -> None:
    """Discard every compiled function. Call it only in a worker of ours."""
    torch.compiler.reset()
    CacheArtifactManager.clear()


def uncompiled(model: Any) -> Any:
    """The module or function that was given to `torch.compile`, if it was."""
    if isinstance(model, torch.nn.Module):
        return getattr(model, "_orig_mod", model)
    return torch._dynamo.eval_frame.innermost_fn(model)


def settings() -> dict[str, Any]:
    """The settings that Inductor's own cache key holds."""
    custom_passes = {
        name: value
        for name in dir(config)
        if "custom" in name and name.endswith("_pass") and (value := getattr(config, name))
    }
    return {**config.save_config_portable(), **custom_passes}
