"""`load` and `diff`: recognise a file by its content, and hand it to its reader."""

import os
from importlib import import_module
from pathlib import Path
from typing import Any

from whymiss import files, prose, saved
from whymiss.errors import WhymissError
from whymiss.results import Comparison, Result

# Modules with `recognises(head)` and `read(path)`, and maybe `recognises_folder(path)`. The
# strictest come first: a server's log can also hold recompile messages and requests.
_READERS = (
    "compiles.trace_file",
    "deployments.captures",
    "deployments.folders",
    "deployments.metrics",
    "deployments.logs",
    "prefix.replay",
    "compiles.recompile_log",
)
# Modules with `reopen(data, path)`, by the kind of result that was saved.
_SAVED_KINDS = {"recording": "compiles.recording", "sweep": "compiles.sweep"}

_READABLE = (
    "a TORCH_TRACE file or folder, TORCH_LOGS=recompiles text, a saved recording or sweep, a "
    "request log, or vLLM's start-up log, compile cache, KV events or metrics"
)


def load(path: files.PathLike) -> Any:
    """Open a trace, a log, a cache folder, an event capture or a saved result.

    Text of several lines, such as a pasted log, is read as if it were a file.
    """
    if not isinstance(path, str | os.PathLike) or path == "":
        raise WhymissError(f"load takes a path, not {prose.shorten(repr(path), 40)}.")
    if isinstance(path, str) and "\n" in path.strip():
        return load_contents("pasted text", path.encode(errors="replace"))
    target = Path(path).expanduser()
    if os.path.isdir(target):  # noqa: PTH112 (Path.is_dir raises on a name that is too long)
        return _load_folder(target)
    head = files.head(target)
    if saved.recognises(head):
        kind, data = saved.read(target)
        if kind not in _SAVED_KINDS:
            raise WhymissError.at(target, None, f"holds a {kind!r}, which this whymiss lacks.")
        return _module(_SAVED_KINDS[kind]).reopen(data, target)
    for reader in map(_module, _READERS):
        if reader.recognises(head):
            return reader.read(target)
    raise WhymissError.at(target, None, f"{_describe(head)}. whymiss reads {_READABLE}.")


def load_contents(name: str, contents: bytes) -> Result:
    """Open what was pasted or uploaded."""
    with files.scratch_copy(name, contents) as path:
        result: Result = load(path)
    return result


def diff(before: files.PathLike | Result, after: files.PathLike | Result) -> Comparison:
    """Say why `after` missed what `before` had cached. Each is a path or a result."""
    old, new = (side if isinstance(side, Result) else load(side) for side in (before, after))
    if old._kind != new._kind:
        raise WhymissError(f"diff needs two of a kind, not a {old._kind} and a {new._kind}.")
    comparison: Comparison = old._diff(new)
    comparison._damage = [*old._warnings(), *new._warnings()]
    return comparison


def _load_folder(folder: Path) -> Any:
    for reader in map(_module, _READERS):
        if hasattr(reader, "recognises_folder") and reader.recognises_folder(folder):
            return reader.read(folder)
    raise WhymissError.at(
        folder,
        None,
        "this folder holds no torch trace and no cache_key_factors.json. TORCH_TRACE must be set "
        "before torch is imported, and something must compile.",
    )


def _describe(head: str) -> str:
    if not head.strip():
        return "the file is empty"
    if "\x00" in head or head.count("\ufffd") > len(head) / 10:
        return "this is not a text file"
    return f"this is not a trace or a log (it starts {prose.shorten(head[:200], 50)!r})"


def _module(name: str) -> Any:
    return import_module(f"whymiss.{name}")
