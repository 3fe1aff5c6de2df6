"""Folders of evidence, made from the samples."""

import json
import shutil

from tests.paths import FIXTURES
from tests.samples import VLLM

LOGS, CACHE = VLLM / "logs", VLLM / "torch_compile_cache"
MADE_UP = FIXTURES / "deployments" / "made-up"
VARIABLE = "env.VLLM_ENGINE_READY_TIMEOUT_S"
COLD_KEY, CHANGED_KEY = "094695587d", "37a97334e4"


def log(name):
    return (LOGS / f"{name}.log").read_text()


def filled(folder, contents):
    """A folder with these files, each given as text, bytes, rows or a path to copy."""
    for name, content in contents.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = "".join(f"{json.dumps(row)}\n" for row in content)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif content.is_dir():
            shutil.copytree(content, path, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(content, path)
    return folder


def two_starts(folder):
    contents = {"cold.log": log("cold"), "env-changed.log": log("env-changed")}
    return filled(folder, contents | {"torch_compile_cache": CACHE})


def causes(result):
    return [(found.cause, found.subject) for found in result.findings]


def skipped(result):
    return dict(result.files.dropna(subset="skipped")[["file", "skipped"]].values)


def words(result):
    return " ".join(repr(result).split())


def line_at(folder, place):
    name, _, number = place.rpartition(":")
    return (folder / name).read_text().split("\n")[int(number) - 1]
