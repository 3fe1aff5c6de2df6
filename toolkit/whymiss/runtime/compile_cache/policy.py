"""Choose what goes into a key: vLLM's four groups of factors, or a faulty subset of them."""

import os
import platform
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module, metadata
from typing import Any

import torch

from whymiss import credentials
from whymiss.errors import WhymissError, check_choice
from whymiss.keys.configs import fields_of
from whymiss.runtime import rounding
from whymiss.runtime.compile_cache import hashing
from whymiss.runtime.internals import inductor
from whymiss.runtime.internals.inputs import Model

Factors = dict[str, Any]

SOURCES = ("files", "version", "commit", "none")


@dataclass(frozen=True)
class KeyPolicy:
    ignore: tuple[str, ...]
    only: tuple[str, ...] | None
    env: tuple[str, ...]
    source: str
    version: str | None
    placeholders: bool
    guards: bool

    def settings(self, config: object) -> Factors:
        """Return the `env` and `config` groups, with each credential replaced by a checksum."""
        if config is not None and fields_of(config) is None:
            raise WhymissError(
                f"config must be a dict or a dataclass, not {type(config).__name__}."
            )
        for name in self.only or ():
            _check_field(config, name)
        hashed = credentials.hidden_with_digest(
            self._selected({} if config is None else config, "")
        )
        hashed.pop(hashing.CLASS, None)
        if not self.placeholders:
            # As vLLM once did: a list that each section joins only if it is there.
            hashed = {"sections": [value for value in hashed.values() if value is not None]}
        env = credentials.hidden_with_digest({name: os.environ.get(name) for name in self.env})
        return {"env": env, "config": hashed}

    def code(self, model: Model) -> Factors:
        """Return the `code` group without the traced files, which only a compile can list."""
        group = {} if self.version is None else {"version": self.version}
        if self.source == "version" and not group:
            return {"version": _package_version(model)}
        return group | {"commit": _commit(model)} if self.source == "commit" else group

    def compiler(self, model: Model, device: str, compile_sizes: Sequence[int]) -> Factors:
        kind = torch.device(device).type
        return {
            "model": hashing.name_of(model),
            "compile_sizes": list(compile_sizes),
            "guards": self.guards,
            "torch": f"{torch.__version__} ({torch.version.git_version[:10]})",
            "python": ".".join(platform.python_version_tuple()[:2]),
            "system": _system(device),
            "threads": torch.get_num_threads() if kind == "cpu" else None,
            "default_dtype": str(torch.get_default_dtype()),
            "autocast": torch.is_autocast_enabled(kind) and str(torch.get_autocast_dtype(kind)),
            "matmul_precision": rounding.matmul_precision(),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
            "inductor_config": hashing.to_json(inductor.settings(), "inductor_config"),
        }

    def _selected(self, value: object, name: str) -> Any:
        fields = fields_of(value)
        named = (*self.ignore, *(self.only or ()))
        if fields is None or (name and not any(_is_within(other, name) for other in named)):
            return hashing.to_json(value, f"config.{name}")
        paths = {key: f"{name}.{key}" if name else key for key in fields}
        return hashing.class_tag(value) | {
            key: self._selected(item, paths[key])
            for key, item in fields.items()
            if self._hashes(paths[key])
        }

    def _hashes(self, name: str) -> bool:
        return name not in self.ignore and (
            self.only is None
            or any(
                name == other or _is_within(name, other) or _is_within(other, name)
                for other in self.only
            )
        )


def field_digests(value: object, name: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield a digest of every field, in the key or not, to trace a wrong hit to one."""
    if (fields := fields_of(value)) and depth < hashing.MAX_DEPTH:
        for key, item in fields.items():
            yield from field_digests(item, f"{name}.{key}" if name else key, depth + 1)
    elif name:
        try:
            # A quick hash would let a weak password be guessed.
            yield (
                name,
                hashing.digest(credentials.hidden_with_digest(hashing.to_json(value, name), name)),
            )
        except WhymissError:
            return


def _is_within(inner: str, outer: str) -> bool:
    return inner.startswith(f"{outer}.")


def _check_field(section: object, name: str) -> None:
    """Refuse a name in `only` that is no field. It would leave the real one out of the key."""
    for part in name.split("."):
        if section is None:
            return
        fields = fields_of(section) or {}
        check_choice(f"The field {name!r} in only=", part, fields)
        section = fields[part]


def _system(device: str) -> dict[str, Any]:
    if device == "cpu":
        return {"device": f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"}
    versions = {"cuda": torch.version.cuda, "triton": import_module("triton").__version__}
    return {"device": torch.cuda.get_device_name(device), "version": versions}


def _package_version(model: Model) -> str:
    package = hashing.definition(model).__module__.partition(".")[0]
    distributions = metadata.packages_distributions().get(package)
    if not distributions:
        raise WhymissError(
            f"source='version' needs version=, because {package} is not an installed package."
        )
    return metadata.version(distributions[0])


def _commit(model: Model) -> str:
    file = hashing.file_of(hashing.definition(model).__module__)
    folder = file.parent if file else "."
    try:
        command = ["git", "-C", str(folder), "rev-parse", "HEAD"]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        raise WhymissError.at(
            folder, None, "source='commit' needs git, and a repository here that has a commit."
        ) from None
