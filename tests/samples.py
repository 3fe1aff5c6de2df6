"""A result of each kind that needs no torch, from the samples in data/."""

import tarfile
import tempfile
from functools import cache
from pathlib import Path

import whymiss as wm
from tests.paths import FIXTURES, SAMPLES

VLLM = SAMPLES / "vllm"
FILES = {
    "recording": SAMPLES / "traces" / "recompiles.log.gz",
    "sweep": SAMPLES / "sweep-tiny.json.gz",
    "replay": SAMPLES / "multi-lora.jsonl",
    "start-up log": VLLM / "logs" / "restarts.log",
    "cache folder": VLLM / "torch_compile_cache",
    "capture": VLLM / "kv-events.jsonl",
    "metrics": VLLM / "metrics.txt",
}
PAIRS = {
    "recordings": (SAMPLES / "traces" / "before.log.gz", SAMPLES / "traces" / "after.log.gz"),
    "sweeps": (FILES["sweep"], FIXTURES / "sweeps" / "tiny.json.gz"),
    "replays": (FILES["replay"], SAMPLES / "support-desk.jsonl"),
    "start-up logs": (VLLM / "logs" / "cold.log", VLLM / "logs" / "config-changed.log"),
    "cache folders": (FILES["cache folder"] / "094695587d", FILES["cache folder"] / "37a97334e4"),
    "captures": (FILES["capture"], FILES["capture"]),
    "metrics pages": (FILES["metrics"], FILES["metrics"]),
}
PARTS = {
    "bytecode": lambda: wm.load(FIXTURES / "saved" / "recording-v1.json.gz").bytecode("0/1"),
    "explanation": lambda: sample("replay").explain("clock-2"),
    "tree": lambda: sample("replay").tree(),
}
MADE = {
    "investigation": lambda: wm.investigate(VLLM / "logs", FILES["cache folder"], FILES["metrics"]),
    "investigations": lambda: wm.diff(*map(wm.investigate, PAIRS["start-up logs"])),
    "buckets": lambda: wm.buckets(FIXTURES / "saved" / "recording-v1.json.gz", max_graphs=1),
    "Inductor cache": lambda: loaded_inductor_cache(),
    "Inductor cache and run": lambda: wm.diff(sample("Inductor cache"), PAIRS["recordings"][1]),
}
KINDS = [*FILES, *PAIRS, *PARTS]


def inductor_cache(root):
    """A real Inductor cache folder, unpacked under `root`."""
    with tarfile.open(FIXTURES / "inductor" / "cache.tar.gz") as archive:
        archive.extractall(root, filter="data")
    return Path(root, "cache")


@cache
def loaded_inductor_cache():
    with tempfile.TemporaryDirectory() as root:
        return wm.load(inductor_cache(root))


def sample(kind):
    if kind in MADE:
        return MADE[kind]()
    if kind in PARTS:
        return PARTS[kind]()
    return wm.diff(*PAIRS[kind]) if kind in PAIRS else wm.load(FILES[kind])


def command(kind):
    """The arguments with which the command line gives the same result."""
    if kind in PAIRS:
        return ["diff", *map(str, PAIRS[kind])]
    return ["explain", str(FILES[kind])]
