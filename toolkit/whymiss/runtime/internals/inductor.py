"""Control Inductor's cache folders, its settings and its one-time start-up."""

import os
import shutil
import sysconfig
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch._dynamo
from torch._inductor import config, cpu_vec_isa, utils
from torch.compiler._cache import CacheArtifactManager
from torch.utils._triton import has_triton_package, triton_hash_with_backend

from whymiss.errors import WhymissError

_FOLDER_VARIABLES = {"TORCHINDUCTOR_CACHE_DIR": ".", "TRITON_CACHE_DIR": "triton"}
_INCLUDE_VARIABLES = ("CPATH", "C_INCLUDE_PATH")


def require_compiler(device: str) -> None:
    if missing := _missing_for_cpu() if device == "cpu" else _missing_for_gpu():
        raise WhymissError(f"torch.compile needs {missing}")


def _missing_for_cpu() -> str | None:
    compilers = config.cpp.cxx
    names = [compilers] if isinstance(compilers, str) else [name for name in compilers if name]
    if any(map(shutil.which, names)):
        return None
    return (
        f"a C++ compiler on the CPU, and {names[-1]} was not found. "
        "Install g++ or clang++, or name one in the CXX environment variable."
    )


def _missing_for_gpu() -> str | None:
    """Name what Triton lacks to build its C extension, as is common in runtime images."""
    if not has_triton_package():
        return "Triton on a GPU. Install a CUDA build of torch, which brings it, or use the CPU."
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    if not any(map(shutil.which, names)):
        return (
            f"a C compiler on a GPU, for Triton, and {names[0]} was not found. "
            "Install gcc, or name one in the CC environment variable."
        )
    folders = [sysconfig.get_path("include"), sysconfig.get_config_var("INCLUDEPY")]
    folders += os.pathsep.join(os.getenv(name, "") for name in _INCLUDE_VARIABLES).split(os.pathsep)
    if not any(Path(folder, "Python.h").exists() for folder in folders if folder):
        return "Python.h on a GPU, for Triton. Install Python's headers, such as python3-dev."
    return None


@contextmanager
def cache_folder(folder: Path) -> Iterator[None]:
    """Use only this cache folder. Kernels in memory are dropped, so that they reach it."""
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


def without_tuning_files(device: str) -> Any:
    """Keep a GPU kernel from writing its tuning to its first folder, long after that has gone."""
    return config.patch({} if device == "cpu" else {"autotune_local_cache": False})


def tagged(tag: str) -> Any:
    """Add a tag to the keys of both disk caches."""
    settings: Any = torch.compiler.config
    return settings.patch(cache_key_tag=tag)


def warm_up(device: str) -> None:
    """Import the compiler, and find the CPU's vector instructions or start CUDA and Triton."""
    import torch._inductor.compile_fx

    if device == "cpu":
        cpu_vec_isa.pick_vec_isa()
        return
    with torch.cuda.device(device):
        torch.zeros(1, device=device)
        # These hash Triton's files, and build its driver's C extension.
        torch._inductor.codecache.CacheBase.get_system()
        triton_hash_with_backend()


def start_compile_workers(device: str) -> None:
    """Wait for the processes that compile GPU kernels. Until then, Inductor takes one at a time."""
    if device != "cpu":
        from torch._inductor.async_compile import AsyncCompile

        AsyncCompile.wait_pool_ready()


def forget_compiles() -> None:
    """Discard every compiled function. Call it only in a worker of ours."""
    torch.compiler.reset()
    CacheArtifactManager.clear()


def uncompiled(model: Any) -> Any:
    """Return the original of a compiled module or function, and anything else unchanged."""
    if isinstance(model, torch.nn.Module):
        return getattr(model, "_orig_mod", model)
    return torch._dynamo.eval_frame.innermost_fn(model)


def settings() -> dict[str, Any]:
    """Return the settings that Inductor's own cache key holds."""
    custom_passes = {
        name: value
        for name in dir(config)
        if "custom" in name and name.endswith("_pass") and (value := getattr(config, name))
    }
    return {**config.save_config_portable(), **custom_passes}
