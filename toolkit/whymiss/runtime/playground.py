"""A one-kernel model that is restarted from one compile cache, with its config and key changed.

It serves the workbench's Keys tab. Each start is a new process, so the caller needs no torch.
"""

import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from whymiss.findings import Finding
from whymiss.runtime.workers.processes import Host

SOURCE = """\
import torch


class Model(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.table = torch.linspace(-2, 2, 16 * 8).reshape(16, 8)

    def forward(self, input_ids, inputs_embeds):
        hidden = self.table[input_ids] if inputs_embeds is None else inputs_embeds
        hidden = torch.nn.functional.{activation}(hidden) * self.config["scale"]
        if self.config["shift"]:
            hidden = hidden + self.config["shift"]["amount"]
        if self.config["gain"]:
            hidden = hidden * self.config["gain"]["amount"]
        return hidden
"""


@dataclass(frozen=True)
class Settings:
    cache: Mapping[str, Any]
    """Arguments for CompileCache."""
    config: Mapping[str, Any]
    activation: str
    """Written into the model's source file."""


class Restart(NamedTuple):
    """What a start leaves once its process has gone."""

    key: str
    hit: bool
    seconds: float
    equals_eager: bool | None
    factors: dict[str, Any]
    headline: str
    findings: list[Finding]


def restart(host: Host, folder: Path, settings: Settings) -> Restart | None:
    """None if the host was cancelled."""
    return next(iter(list(host.run(f"{__name__}:_start", folder, settings))), None)


def _start(folder: Path, settings: Settings) -> Iterator[Restart]:
    import torch

    from whymiss.runtime import devices
    from whymiss.runtime.compile_cache import CompileCache

    home = Path(tempfile.mkdtemp())
    (home / "keys_model.py").write_text(SOURCE.format(activation=settings.activation))
    sys.path.insert(0, str(home))
    with torch.device(devices.resolve("auto")):
        model, input_ids = import_module("keys_model").Model(settings.config), torch.arange(8)
    embeds = settings.config["enable_prompt_embeds"]
    inputs = (None, model.table[input_ids]) if embeds else (input_ids, None)
    cache = CompileCache(folder, **settings.cache)
    start = cache.compile(model, inputs, settings.config, capture_sizes=[4], verify=True)
    yield Restart(
        start.key,
        start.hit,
        start.seconds,
        start.equals_eager,
        start.factors,
        start._headline(),
        start.findings,
    )
