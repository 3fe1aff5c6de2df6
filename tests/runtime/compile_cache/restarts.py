"""Starting a model from a CompileCache, each time in a process that has compiled nothing."""

import importlib
import multiprocessing
import os
import signal
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import torch

import whymiss as wm

MODEL = """\
import torch
from activations import activate


class Model(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.table = torch.linspace(-2, 2, 64).reshape(16, 4)

    def forward(self, input_ids, inputs_embeds):
        hidden = self.table[input_ids] if inputs_embeds is None else inputs_embeds
        hidden = activate(hidden) * self.config.get("scale", 1)
        if self.config.get("shift"):
            hidden = hidden + self.config["shift"]["amount"]
        if self.config.get("gain"):
            hidden = hidden * self.config["gain"]["amount"]
        return hidden
"""

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch._inductor.compile_fx", "pandas"])
# Left to itself, multiprocessing makes a folder and complains at exit that ours has gone with it.
multiprocessing.current_process()._config["tempdir"] = tempfile.gettempdir()


class Project:
    """A user's source folder, and a cache folder beside it."""

    def __init__(self, root):
        self.source, self.cache = root / "source", root / "cache"
        self.source.mkdir()
        (self.source / "model.py").write_text(MODEL)
        self.use("silu")

    def use(self, activation):
        text = f"import torch\n\ndef activate(x):\n    return torch.nn.functional.{activation}(x)\n"
        (self.source / "activations.py").write_text(text)

    def start(self, config=None, sizes=None, prepare=None, **policy):
        with ProcessPoolExecutor(1, _context) as process:
            return process.submit(_start, self, config or {}, sizes or {}, prepare, policy).result()

    def entries(self):
        return sorted(path for path in self.cache.iterdir() if not path.name.startswith("."))


def causes(start):
    return [(found.cause, found.subject) for found in start.findings]


def _start(project, config, sizes, prepare, policy):
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(project.source))
    torch._inductor.config.cpp.vec_isa_ok = False  # See tests/runtime/quick.py.
    model, input_ids = importlib.import_module("model").Model(config), torch.arange(8)
    if prepare:
        prepare(project)
    embeds = config.get("enable_prompt_embeds")
    inputs = (None, model.table[input_ids]) if embeds else (input_ids, None)
    start = wm.CompileCache(project.cache, **policy).compile(
        model, inputs, config, verify=True, **sizes
    )
    names = ["hit", "saved", "key", "equals_eager", "findings", "notes", "table", "seconds"]
    built = {path.name for path in start._analysis.scratch.rglob("*.so")}
    return SimpleNamespace(built=built, **{name: getattr(start, name) for name in names})


def edit_after_import(project):
    project.use("relu")


def die_while_writing(project):
    """At the last moment before the entry would appear."""
    rename = Path.rename

    def fatal(path, target):
        if path.parent == project.cache:
            os.kill(os.getpid(), signal.SIGKILL)
        return rename(path, target)

    Path.rename = fatal


def declare_a_switch(project):
    os.environ["MY_SWITCH"] = "1"
