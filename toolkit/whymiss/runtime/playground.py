"""Restart a one-kernel model from a compile cache, for the workbench's Keys tab.

Each start is a new process, so the caller needs no torch.
"""

import hashlib
import json
import sys
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from whymiss.findings import Cause, Finding
from whymiss.results import analysis_of
from whymiss.runtime.workers.processes import Subprocess

SOURCE = """\
import torch


class Model(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.table = torch.linspace(-20, 20, 16 * 8).sin().reshape(16, 8)

    def forward(self, input_ids, inputs_embeds):
        hidden = self.table[input_ids] if inputs_embeds is None else inputs_embeds
        hidden = torch.nn.functional.{activation}(hidden) * self.config["scale"]
        if self.config["shift"]:
            hidden = hidden + self.config["shift"]["amount"]
        if self.config["gain"]:
            hidden = hidden * self.config["gain"]["amount"]
        return hidden
"""
_NEW_POLICY: dict[str, Any] = {
    "cause": Cause.SETTING,
    "subject": "key policy",
    "summary": "The key is now made of other factors, so no earlier entry can match it.",
}

_NEVER_SAVED = Finding(
    cause=Cause.ABSENT,
    subject="the last start's entry",
    summary="Nothing changed since the last start, but that start did not save its entry.",
    advice="Save once the compile sizes are done, without waiting for the capture sizes.",
)


@dataclass(frozen=True)
class Settings:
    cache: Mapping[str, Any]
    """Arguments for CompileCache."""
    config: Mapping[str, Any]
    activation: str
    """Written into the model's source file."""

    @property
    def key_policy(self) -> dict[str, Any]:
        """The arguments that decide what is hashed."""
        return {name: value for name, value in self.cache.items() if name != "pending"}


class Restart(NamedTuple):
    """Holds a start's outcome as plain data, which outlives its process."""

    key: str
    hit: bool
    seconds: float
    equals_eager: bool | None
    factors: dict[str, Any]
    headline: str
    findings: list[Finding]


def restart(
    process: Subprocess, folder: Path, settings: Settings, earlier: Settings | None = None
) -> Restart | None:
    """Start the model once, or return None if cancelled. `earlier` is the last start's settings."""
    start = next(iter(list(process.run(_start, folder, settings))), None)
    if start and not start.hit and settings == earlier:
        # The last start had this key. Older entries, which the findings would name, are no cause.
        return start._replace(findings=[replace(_NEVER_SAVED, cost=start.seconds)])
    if start is None or earlier is None or earlier.key_policy == settings.key_policy:
        return start
    findings = [
        replace(found, **_NEW_POLICY) if found.cause == Cause.FIRST_COMPILE else found
        for found in start.findings
    ]
    return start._replace(findings=findings)


def _folder_for(settings: Settings, root: Path) -> Path:
    """Return the cache folder for this key policy.

    Policies cannot share entries. In a shared folder, a field that was only removed from the key
    would be reported as a field that changed.
    """
    policy = json.dumps(settings.key_policy, sort_keys=True).encode()
    folder = root / hashlib.sha256(policy).hexdigest()[:10]
    if not folder.exists():
        folder.mkdir(parents=True)
        # The device is still probed only once.
        (root / ".probes").mkdir(exist_ok=True)
        (folder / ".probes").symlink_to(root / ".probes")
    return folder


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
    cache = CompileCache(_folder_for(settings, folder), **settings.cache)
    start = cache.compile(model, inputs, settings.config, capture_sizes=[4], verify=True)
    yield Restart(
        start.key,
        start.hit,
        start.seconds,
        start.equals_eager,
        start.factors,
        analysis_of(start).headline(),
        start.findings,
    )
