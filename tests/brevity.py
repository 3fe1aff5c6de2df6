"""How long each sample's text was before reports were folded. Today's may be half as long.

A length counts the characters on show, with each run of spaces as one. It leaves out the picture,
which is a chart, the tree or the explorer, and the unopened options of a list.
"""

from typing import NamedTuple

import whymiss as wm
from tests.paths import SAMPLES


class Lengths(NamedTuple):
    terminal: int
    cell: int
    report: int


ONCE = {
    "multi-lora.jsonl": Lengths(1467, 1389, 2736),
    "support-desk.jsonl": Lengths(1446, 1496, 7693),
    "sweep-tiny.json.gz": Lengths(638, 641, 633),
    "traces/after.log.gz": Lengths(302, 337, 350),
    "traces/before.log.gz": Lengths(302, 337, 350),
    "traces/recompiles.log.gz": Lengths(1865, 1064, 1107),
    "vllm": Lengths(719, 1050, 1050),
    "vllm/kv-events.jsonl": Lengths(450, 527, 527),
    "vllm/logs/cold.log": Lengths(476, 909, 909),
    "vllm/logs/config-changed.log": Lengths(474, 960, 960),
    "vllm/logs/env-changed.log": Lengths(473, 906, 906),
    "vllm/logs/restarts.log": Lengths(756, 1539, 1539),
    "vllm/logs/warm.log": Lengths(151, 601, 601),
    "vllm/metrics.txt": Lengths(194, 259, 259),
    "vllm/torch_compile_cache": Lengths(535, 872, 872),
    "investigate": Lengths(3579, 3571, 3571),
}
"""At commit fd6b512."""


def code(name):
    """Write the Python that opens a sample."""
    function, path = ("investigate", "vllm") if name == "investigate" else ("load", name)
    return f"wm.{function}({str(SAMPLES / path)!r})"


def result(name):
    return eval(code(name), {"wm": wm})


def squeezed(text):
    return " ".join(text.replace("`", "").split())


def missing(result, text):
    """List the sentences of a result that a text lacks."""
    said = [part for found in result.findings for part in (found.summary, found.advice)]
    return [one for one in [*said, *result.notes] if squeezed(one) not in squeezed(text)]
