"""Run a small program under a recording, and read its findings."""

from contextlib import ExitStack
from importlib import import_module

import torch

import whymiss as wm
from whymiss.compiles.trials import candidates


def compiled(function, **options):
    return torch.compile(function, **{"backend": "eager", **options})


def recorded(program, *arguments, **named):
    torch.compiler.reset()
    with wm.record() as run:
        program(*arguments, **named)
    return run


def record_calls(function, *calls, **options):
    """Compile a function, call it with each list of arguments, and return the recording."""

    def program():
        target = compiled(function, **options)
        for arguments in calls:
            target(*arguments)

    return recorded(program)


def findings_by_cause(run):
    """Map (cause, subject) to each finding but the first compiles."""
    return {(f.cause, f.subject): f for f in run.findings if f.cause != "first_compile"}


def only_finding(run):
    (found,) = findings_by_cause(run).values()
    return found


def count_graphs(run):
    return int((run.compiles.graph != "").sum())


def with_first_fix(run):
    """Return a context that applies the settings of the first fix suggested for a run."""
    stack = ExitStack()
    for name, value in candidates.for_run(run._analysis.trace)[0].settings:
        module, _, setting = name.rpartition(".")
        stack.enter_context(import_module(module).patch({setting: value}))
    return stack
