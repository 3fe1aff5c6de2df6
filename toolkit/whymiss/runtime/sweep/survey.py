"""A sweep's first worker: it runs the model uncompiled at each shape, and times that if asked."""

import platform
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from whymiss.compiles.sweeps.measurements import Gap, Measurement, Shape
from whymiss.errors import WhymissError
from whymiss.runtime import rounding
from whymiss.runtime.internals import compiled
from whymiss.runtime.sweep import timing
from whymiss.runtime.sweep.bench import Bench
from whymiss.runtime.sweep.messages import Machine
from whymiss.runtime.workers.processes import reason


class Trying(NamedTuple):
    """The shape to blame if the worker dies."""

    shape: Shape


class Tried(NamedTuple):
    eager: Measurement
    compiled_parts: list[str]
    """The functions and modules that it met already compiled."""


def survey(bench: Bench, shapes: Sequence[Shape]) -> Iterator[Machine | Trying | Tried]:
    """It may stop before the last shape, which a new worker must then try."""
    yield _machine(bench.device)
    _check_options(bench)
    for shape in shapes:
        yield Trying(shape)
        tried = _tried(bench, shape)
        yield tried
        if tried.eager.gap and bench.device != "cpu":
            return  # After a failed kernel, every CUDA call in the process fails.


def _tried(bench: Bench, shape: Shape) -> Tried:
    try:
        with torch.compiler.set_stance("force_eager"):
            call = partial(bench.time, bench.model, bench.inputs(shape))
            with compiled.noting_calls() as parts:
                call()
            if "eager" not in bench.request.states:
                return Tried(Measurement(shape, "eager"), parts)
            seconds, busy = timing.steady(call)
    except Exception as error:
        return Tried(Measurement(shape, "eager", gap=Gap("bad input", reason(error))), [])
    eager = Measurement(shape, "eager", "eager", {"run": seconds}, busy=busy)
    return Tried(eager, parts)


def _check_options(bench: Bench) -> None:
    for name, variant in bench.variants.items():
        if variant and not callable(variant):
            try:
                torch.compile(lambda: None, **variant)
            except Exception as error:
                nested = " Inductor's settings go under 'options'." * isinstance(error, TypeError)
                raise WhymissError(
                    f"torch.compile refuses the variant {name!r}: {reason(error)}.{nested}"
                ) from None


def _machine(device: str) -> Machine:
    facts = {"device": device, "torch": str(torch.__version__), "Python": platform.python_version()}
    if device == "cpu":
        facts["hardware"] = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        facts["threads"] = str(torch.get_num_threads())
    else:
        facts["hardware"] = torch.cuda.get_device_name(device)
    if (precision := rounding.matmul_precision()) != "highest":
        facts["matmul precision"] = precision
    return Machine(facts)
