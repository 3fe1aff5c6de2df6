"""The checkers of lessons 1 to 4. Each runs the answer, and none holds one."""

import os
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import whymiss as wm
from course.scratch import empty_folder
from course.verdicts import checker, is_list_of, require

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_TEMPERATURES = (0.5, 0.7, 0.9, 1.2, 1.5)
_SETTINGS = {"seed": 0, "bias": True, "training": False, "port": 8000}
_OTHER_VALUES = {"seed": 1, "bias": False, "training": True, "port": 8001}
_HINTS = {
    "seed": "A graph holds operations. Does it hold the weights' values?",
    "bias": "Does the layer do the same arithmetic without one?",
    "training": "What does dropout do when the model is not training?",
    "port": "Does the model ever read it?",
}


@checker("`probabilities(logits, temperature)` has to return a tensor.")
def check_sampler(probabilities: Callable[[torch.Tensor, float], Any]) -> str:
    """Lesson 1: five temperatures give the right values, from one compile."""
    logits = torch.linspace(-2, 2, 32, device=_DEVICE).reshape(4, 8)
    torch.compiler.reset()
    with wm.record() as run:
        results = [probabilities(logits.clone(), each) for each in _TEMPERATURES]
    for temperature, result in zip(_TEMPERATURES, results, strict=True):
        require(
            _is_close(result, (logits / temperature).softmax(-1)),
            f"the probabilities are wrong at a temperature of {temperature}. "
            "They have to equal `(logits / temperature).softmax(-1)`.",
        )
    graphs = list(run.compiles["graph"].dropna())
    require(
        any(re.search(r"softmax|\bexp\b", graph) for graph in graphs),
        "the softmax has to run in a compiled graph.",
    )
    require(
        len(graphs) == 1,
        f"five calls needed {len(graphs)} compiles. A Python number is guarded on "
        "its value. What else could carry the temperature into the graph?",
    )
    served = (run.calls["served_by"] != "eager").sum()
    require(served >= len(results), f"only {served} of the five calls ran the graph.")
    torch.compiler.reset()
    with torch.compiler.set_stance(force_backend=_returning_zeros):
        without_the_graph = probabilities(logits.clone(), _TEMPERATURES[0])
    torch.compiler.reset()
    require(
        not _is_close(without_the_graph, results[0]),
        "the result ignores the graph's output.",
    )
    return "five temperatures, and one compile."


def _returning_zeros(
    graph: Callable[..., Any], _examples: object
) -> Callable[..., Any]:
    return lambda *inputs: [output * 0 for output in graph(*inputs)]


@checker("give a list of whole numbers, such as [16, 32].")
def check_compile_sizes(compile_sizes: Iterable[int]) -> str:
    """Lesson 2: the faulty cache is written, and no size could be left out."""
    require(is_list_of(int, compile_sizes))
    captured, sizes = [2, 4], list(compile_sizes)
    start = wm.CompileCache(empty_folder(), pending="all_sizes").compile(
        torch.nn.Linear(64, 64, bias=False, device=_DEVICE),
        torch.ones(8, 64, device=_DEVICE),
        compile_sizes=sizes,
        capture_sizes=captured,
    )
    pending = ", ".join(str(size) for size in captured if size not in sizes)
    require(
        start.saved,
        f"nothing was saved. Still pending: {pending}. "
        "What ends the wait for a size?",
    )
    require(len(sizes) <= len(captured), "it is written, but a shorter list will do.")
    return "with every captured size compiled too, the fault hides."


@checker('give a list of names, such as ["seed", "port"].')
def check_key(build: Callable[[Any], Any], needed: Iterable[str]) -> str:
    """Lesson 3: the key holds each setting that changes the graph, and no other."""
    require(isinstance(needed, str) or is_list_of(str, needed))
    names = {needed} if isinstance(needed, str) else set(needed)
    require(names, "the key is empty. Which settings change the operations that run?")
    require(names <= _SETTINGS.keys(), f"the settings are {', '.join(_SETTINGS)}.")
    deciding = _deciding_settings(build)
    for name in _SETTINGS:
        require(
            name in names or name not in deciding,
            f"a setting outside the key changes the graph: {name}. {_HINTS[name]}",
        )
        require(
            name in deciding or name not in names,
            f"{name} leaves the graph as it is. {_HINTS[name]}",
        )
    return "weights are inputs of the graph, so the seed stays out."


@checker("`open_cache(folder)` has to return a wm.CompileCache.")
def check_cache(model: Any, open_cache: Callable[[Path], wm.CompileCache]) -> str:
    """Lesson 4: a start is right for either value, and hits when it returns."""
    folder, x = empty_folder(), torch.linspace(1, 2, 32, device=_DEVICE).reshape(8, 4)
    for number, value in enumerate(["sum", "product"] * 2, 1):
        with mock.patch.dict(os.environ, ACCUMULATE=value):
            start = open_cache(folder).compile(model, x, verify=True)
        described = f"start {number}, with ACCUMULATE={value},"
        require(
            start.equals_eager,
            f"{described} was a wrong hit: both values have the same key. ACCUMULATE "
            "is no field of a config. Which argument puts an environment variable in "
            "the key?",
        )
        require(
            start.hit or number <= 2,
            f"{described} compiled again for nothing. Does it have the same folder "
            "and key as the earlier start with that value?",
        )
    return "each value has an entry of its own, and finds it again."


@cache
def _deciding_settings(build: Callable[[Any], Any]) -> set[str]:
    """Under a key that holds nothing, each of them is a wrong hit."""
    audit = wm.audit(build, _SETTINGS, _OTHER_VALUES, lambda config: None)
    require(set(audit.table["verdict"]) <= {"wrong_hit", "harmless"}, repr(audit))
    return {found.subject for found in audit.findings if found.cause == "wrong_hit"}


def _is_close(result: object, wanted: torch.Tensor) -> bool:
    return (
        isinstance(result, torch.Tensor)
        and result.shape == wanted.shape
        and torch.allclose(result.to(wanted), wanted, atol=1e-5)
    )
