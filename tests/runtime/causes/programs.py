"""Running a small program under a recording, and reading its findings."""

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


def calling(function, *calls, **options):
    """A recording of a compiled function that is called with each list of arguments."""

    def program():
        target = compiled(function, **options)
        for arguments in calls:
            target(*arguments)

    return recorded(program)


def causes(run):
    """The findings beyond first compiles, by cause and subject."""
    return {(f.cause, f.subject): f for f in run.findings if f.cause != "first_compile"}


def only(run):
    (found,) = causes(run).values()
    return found


def graphs(run):
    return int((run.compiles.graph != "").sum())


def with_first_fix(run):
    """A context in which the settings of the run's first fix hold."""
    stack = ExitStack()
    for name, value in candidates.for_run(run._trace)[0].settings:
        module, _, setting = name.rpartition(".")
        stack.enter_context(import_module(module).patch({setting: value}))
    return stack
