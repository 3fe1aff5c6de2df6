"""Provide a compile cache of vLLM's design over torch's AOT artifacts, with a configurable key."""

from collections.abc import Iterable
from pathlib import Path

import torch

from whymiss import files
from whymiss.errors import WhymissError, check_choice
from whymiss.runtime import devices
from whymiss.runtime.compile_cache import hashing, sizes
from whymiss.runtime.compile_cache.policy import SOURCES, KeyPolicy
from whymiss.runtime.compile_cache.start import Start
from whymiss.runtime.compile_cache.startup import Startup
from whymiss.runtime.internals import inductor
from whymiss.runtime.internals.inputs import Model


class CompileCache:
    """Keeps compiled models in a folder. Loading one runs code, so trust the folder.

    The defaults are safe. `ignore` opts config fields out of the key, by dotted name. `env`
    declares the environment variables that count, and `version` is your own code's.

    Each of these brings back a fault that vLLM once had:

    - `only=[...]` hashes just the fields named, so a new field is left out.
    - `source="version"`, `"commit"` or `"none"` stands in place of the traced files.
    - `placeholders=False` lets an absent section give up its place.
    - `guards=False` saves artifacts that check nothing.
    - `pending="all_sizes"` saves only once the capture sizes are compiled too.
    """

    def __init__(
        self,
        folder: files.PathLike,
        *,
        ignore: Iterable[str] = (),
        env: Iterable[str] = (),
        version: str | None = None,
        only: Iterable[str] | None = None,
        source: str = "files",
        placeholders: bool = True,
        guards: bool = True,
        pending: str = "compile_sizes",
    ) -> None:
        check_choice("source", source, SOURCES)
        check_choice("pending", pending, ["compile_sizes", "all_sizes"])
        self.folder = Path(folder).expanduser().absolute()
        self._waits_for_captures = pending == "all_sizes"
        self._policy = KeyPolicy(
            ignore=_names("ignore", ignore),
            only=None if only is None else _names("only", only),
            env=_names("env", env),
            source=source,
            version=None if version is None else str(version),
            placeholders=bool(placeholders),
            guards=bool(guards),
        )

    def key(self, config: object) -> str:
        """Return the part of the key that a config and the environment decide. `audit` takes it."""
        return hashing.digest(self._policy.settings(config))[:10]

    def compile(
        self,
        model: Model,
        inputs: object,
        config: object = None,
        *,
        compile_sizes: Iterable[int] = (),
        capture_sizes: Iterable[int] = (),
        verify: bool = False,
    ) -> Start:
        """Load `model`'s artifacts, or compile and save them. Call the result as the model.

        `inputs` is a tuple of example arguments, whose first dimension is the size, or a function
        from a size to arguments. One artifact serves any size, and each of `compile_sizes` gets
        its own. `verify` runs the examples and compares them with the uncompiled model.

        `capture_sizes` are recorded as CUDA graphs at each start on a GPU, and are not in the key.
        That needs a module or its method, with all tensors on one GPU and no `.item()`. Each list
        takes at most 1,024 sizes. Size 1 is served only if it is in `compile_sizes`.
        """
        if not callable(model):
            raise WhymissError(f"model must be a module or a function, not {type(model).__name__}.")
        compiled = sizes.checked("compile_sizes", compile_sizes)
        captured = sizes.checked("capture_sizes", capture_sizes)
        self._make_folder()
        with torch.no_grad(), inductor.without_shared_header():
            sizing = sizes.SizedInputs(inputs, max(compiled + captured, default=0))
            if not (sizing.device == "cpu" or devices.is_gpu(sizing.device)):
                raise WhymissError(f"The inputs are on {sizing.device}. Use the CPU or CUDA.")
            inductor.require_compiler(sizing.device)
            model = inductor.uncompiled(model)
            startup = Startup(self.folder, self._policy, model, sizing, config, compiled)
            startup.load_or_compile({*compiled, *(captured if self._waits_for_captures else ())})
            startup.capture(captured)
            if verify:
                startup.verify()
        return Start(startup.start)

    def __repr__(self) -> str:
        return f"CompileCache({str(self.folder)!r})"

    def _make_folder(self) -> None:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            cause = f"cannot be a cache folder: {error.strerror}."
            raise WhymissError.at(self.folder, None, cause) from None


def _names(argument: str, given: Iterable[str]) -> tuple[str, ...]:
    names = tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    if not all(isinstance(name, str) for name in names):
        raise WhymissError(f"{argument} must be a list of names, not {given!r}.")
    return tuple(map(str, names))
