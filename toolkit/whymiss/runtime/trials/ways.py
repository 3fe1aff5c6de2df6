"""The ways to a faster start. Each does in a worker what its paste would do in the program."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from whymiss.compiles.trials.candidates import Prospects
from whymiss.compiles.trials.model import AS_IT_IS
from whymiss.runtime.internals import replacing
from whymiss.runtime.internals.replacing import Compiler

# Before its first kernel, Inductor builds a test of each instruction set, and a header.
_SET_UP = {
    "torch._inductor.config.cpp.vec_isa_ok": (True, "Only with the CPU and compiler used here."),
    "torch._inductor.config.cpp_cache_precompile_headers": (False, "Few kernels do not repay it."),
}

_KEEP_FOLDER = """\
# At the top of the program. Name a folder that outlives the process and its machine.
import os
os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.abspath("compile-cache")"""

_SHIP_ARTIFACTS = """\
# Before the first call:
from pathlib import Path
shipped = Path("artifacts.bin")
if shipped.exists():
    torch.compiler.load_cache_artifacts(shipped.read_bytes())
# After warming up:
if not shipped.exists():
    shipped.write_bytes(torch.compiler.save_cache_artifacts()[0])"""

_COMPILE_BLOCKS = """\
# In place of compiling the whole of `model`:
for block in model.modules():
    if type(block).__name__ == {block!r}:
        block.compile({arguments})"""

_AHEAD_OF_TIME = """\
# In place of compiling `model`. `inputs` is one call's arguments, as a tuple or a dict:
import whymiss as wm
model = wm.CompileCache("aot-cache").compile(model, inputs)"""


@dataclass
class Way:
    """Starts the work as it is, on a machine that keeps nothing."""

    name: str = AS_IT_IS
    paste: str = ""
    keeps_files: bool = False
    """Whether a later start differs from the first."""
    settings: tuple[tuple[str, Any], ...] = ()

    @property
    def whole_paste(self) -> str:
        lines = [f"{name} = {value!r}  # {_SET_UP[name][1]}" for name, value in self.settings]
        return "\n".join([*lines, self.paste]).strip()

    def prepare(self, kept: Path) -> None:
        """Act before the work is loaded. Only what is under `kept` lasts to the next start."""

    def finish(self, kept: Path) -> None:
        """Act after the work has run. Raise LookupError if this way did not apply to it."""


@dataclass
class KeptFolder(Way):
    name: str = "keep the cache folder"
    paste: str = _KEEP_FOLDER
    keeps_files: bool = True

    def prepare(self, kept: Path) -> None:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=str(kept), TRITON_CACHE_DIR=str(kept / "triton"))


@dataclass
class ShippedArtifacts(Way):
    name: str = "ship the cache's artifacts"
    paste: str = _SHIP_ARTIFACTS
    keeps_files: bool = True

    def prepare(self, kept: Path) -> None:
        if (shipped := kept / "artifacts.bin").exists():
            torch.compiler.load_cache_artifacts(shipped.read_bytes())

    def finish(self, kept: Path) -> None:
        if not (shipped := kept / "artifacts.bin").exists():
            if not (saved := torch.compiler.save_cache_artifacts()):
                raise LookupError("save_cache_artifacts had nothing to save")
            shipped.write_bytes(saved[0])


@dataclass
class Blocks(Way):
    block: str = ""

    def prepare(self, kept: Path) -> None:
        replacing.replace_compiles(self._compile_blocks)

    def finish(self, kept: Path) -> None:
        if not self.paste:
            raise LookupError(f"what is compiled does not name a module that holds a {self.block}")

    def _compile_blocks(self, target: Any, held: list[torch.nn.Module], compiler: Compiler) -> Any:
        parts = (part for module in held for part in module.modules() if part is not module)
        if not (blocks := [part for part in parts if type(part).__name__ == self.block]):
            return None
        for block in blocks:
            replacing.compile_in_place(block, compiler)
        self.paste = _COMPILE_BLOCKS.format(block=self.block, arguments=compiler.arguments)
        return target


@dataclass
class AheadOfTime(Way):
    name: str = "load an AOT artifact"
    keeps_files: bool = True

    def prepare(self, kept: Path) -> None:
        self._folder = kept
        replacing.replace_compiles(self._load_or_compile)

    def finish(self, kept: Path) -> None:
        if not self.paste:
            raise LookupError("an artifact is built from a whole module, with default options")

    def _load_or_compile(self, target: Any, held: list[torch.nn.Module], compiler: Compiler) -> Any:
        from whymiss.runtime.compile_cache import CompileCache  # It imports pandas.

        if not isinstance(target, torch.nn.Module) or compiler.arguments not in (
            "",
            "fullgraph=True",
        ):
            return None
        started: list[Any] = []

        def call(*args: Any, **kwargs: Any) -> Any:
            if args and kwargs and not started:
                raise LookupError("an artifact takes positional or keyword arguments, not both")
            if not started:
                with replacing.paused():
                    started.append(CompileCache(self._folder).compile(target, kwargs or args))
            return started[0](*args, **kwargs)

        self.paste = _AHEAD_OF_TIME
        return call


def worth_trying(found: Prospects, has_ranks: bool) -> Iterator[Way]:
    """Yield the ways that may help. A job's ranks inherit only the environment."""
    cold = Blocks(f"compile each {found.block}", block=found.block) if found.block else None
    if cold and not has_ranks:
        yield cold
    if found.builds_cpp and not has_ranks:
        name = f"{cold.name} and " if cold else ""
        settings = tuple((setting, value) for setting, (value, _) in _SET_UP.items())
        yield replace(cold or Way(), name=f"{name}skip the C++ set-up", settings=settings)
    if found.is_cacheable:
        yield KeptFolder()
    if found.is_cacheable and not has_ranks:
        yield ShippedArtifacts()
    if found.is_one_inference_graph and not has_ranks:
        yield AheadOfTime()
