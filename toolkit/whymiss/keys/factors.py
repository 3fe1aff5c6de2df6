"""Flattens and compares the factors of compile-cache keys, from `cache_key_factors.json`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from whymiss import files
from whymiss.changes import UNSET, Change, between, fingerprint, leaves, roots
from whymiss.errors import WhymissError
from whymiss.findings import Cause

Factors = Mapping[str, Any]

GROUPS = ("env", "config", "code", "compiler")
VLLM_VERSION = "config.version"
TRACED_FILES = "code.files"
FILE_LOCATION = "code.files.path"

_INDUCTOR_PARTS = ("system", "torch", "inductor_config", "functorch_config")
_CLASS_NAME = re.compile(r"(?:\w+\.)+[A-Z]\w*")
_AOT_SETTINGS = ("*.functorch_config.*autograd_cache*", "*.force_non_lazy_backward_lowering")
_GRAPH_SIZES = ("*cudagraph_capture_size*", "*.compile_ranges_*")

# A change on the left brings about those on the right, which are then no findings of their own.
_CONSEQUENCES = {
    VLLM_VERSION: ("code", "code.*", "env.VLLM_BUILD_*", "env.VLLM_IMAGE_TAG", "*._impls.*"),
    "compiler.torch": ("compiler.*_config.*", "code.files.*/torch/*"),
    "config.model.model": ("config.model.hf_*config*", TRACED_FILES, *_AOT_SETTINGS),
    "*.transformers_version": ("code.files.*/transformers/*",),
    "env.VLLM_USE_AOT_COMPILE": ("env.VLLM_USE_MEGA_AOT_ARTIFACT", *_AOT_SETTINGS),
    "env.VLLM_USE_MEGA_AOT_ARTIFACT": _AOT_SETTINGS,
    "*.bundled_autograd_cache": _AOT_SETTINGS,
    "*max_num_batched_tokens": _GRAPH_SIZES,
    "*max_num_seqs": _GRAPH_SIZES[:1],
    "*.cudagraph_capture_sizes": ("*.max_cudagraph_capture_size",),
    "*_parallel_size": ("*.world_size",),
    "config.model.dtype": ("*.lora_dtype", "config.model.hf_*config.*dtype"),
    "compiler.system.device*": ("compiler.system.*",),
}

_NAMES_A_HOST = re.compile(r"(?:^|[._])(?:host|hostname|ips?|addr|address|port|node_name)$", re.I)
_ADDRESS = re.compile(
    r"(?<![\w.])(?:(?:25[0-5]|2[0-4]\d|1?\d?\d)\.){3}\d{1,3}(?![\w.])"
    r"|^\[?(?:[0-9a-f]{0,4}:){3,7}[0-9a-f]{1,4}\]?(?::\d+)?$"
    r"|\.(?:svc|cluster\.local|internal)\b"
    r"|^(?:tcp|ipc)://",
    re.I,
)
_HOME = re.compile(r"/(?:home|Users)/")
_UUID = re.compile(r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.I)


def flatten(factors: Factors) -> dict[str, Any]:
    """Map dotted names to factors. A group's hash is left out unless it is all there is."""
    return dict(leaves(_readable(factors, _itemised_groups(factors))))


def changes(before: Factors, after: Factors) -> list[Change]:
    """List each factor that differs. A group known only by its hash is named as the group."""
    listed = _itemised_groups(before) & _itemised_groups(after)
    old, new = _readable(before, listed), _readable(after, listed)
    for name in [name for name in old if name in new and old[name] is new[name]]:
        del old[name], new[name]
    in_files = list(_file_changes(_take_files(old), _take_files(new)))
    found = [*between(old, new), *in_files] or list(_spelling_changes(before, after, listed))
    # A text model's hf_text_config is its hf_config over again.
    seen = {(change.subject, fingerprint([change.before, change.after])) for change in found}
    return [
        change
        for change in found
        if (twin := change.subject.replace(".hf_text_config", ".hf_config")) == change.subject
        or (twin, fingerprint([change.before, change.after])) not in seen
    ]


def root_causes(found: Sequence[Change]) -> list[tuple[Change, list[Change]]]:
    """List the changes that no other change explains, each with its consequences."""
    explains = [change for change in found if _consequences(change)]
    # Which files Dynamo traces depends on the code and the configuration.
    steer_tracing = [
        change
        for change in found
        if change.subject.startswith((f"{TRACED_FILES}.", "config."))
        and change.subject != FILE_LOCATION
    ]

    def cause_of(change: Change) -> Change | None:
        causes = [other for other in explains if _explains(other, change)]
        if change.subject == TRACED_FILES:
            causes += steer_tracing
        return causes[0] if causes else None

    return roots(found, cause_of)


def nearest(factors: Factors, candidates: Sequence[Factors]) -> int:
    """Return the index of the candidate that differs in the fewest causes."""

    def distance(index: int) -> tuple[int, int]:
        found = changes(candidates[index], factors)
        return len(root_causes(found)), len(found)

    return min(range(len(candidates)), key=distance)


def _spelling_changes(before: Factors, after: Factors, listed: set[str]) -> Iterator[Change]:
    """Yield changes of spelling or order alone, which matter because vLLM hashes text."""
    for group in sorted(listed):
        yield from between(before[group], after[group], group)


def _itemised_groups(factors: Factors) -> set[str]:
    return {group for group in GROUPS if isinstance(factors.get(group), dict | list)}


def _readable(factors: Factors, listed: set[str]) -> dict[str, Any]:
    hashes = [f"{group}_hash" for group in GROUPS]
    tree = {
        name: _readable_group(_Group(name, repr(value), value))
        for name, value in factors.items()
        if name in listed or name not in (*GROUPS, *hashes)
    }
    for group, name in zip(GROUPS, hashes, strict=True):
        if group not in listed and name in factors:
            tree[group] = str(factors[name])
    return tree


@dataclass(frozen=True)
class _Group:
    """Holds a group of factors, and compares by how it is spelled."""

    name: str
    spelling: str
    value: Any = field(compare=False)


@lru_cache(maxsize=1024)
def _readable_group(group: _Group) -> Any:
    """Make a group readable, once for all the entries that share it. Never change the result."""
    if group.name == "compiler":
        return _compiler(group.value)
    tree = _denormalise(group.value)
    hashed = _file_hashes(group.value) if group.name == "code" else None
    return tree if hashed is None else {**tree, "files": hashed}


def _compiler(group: Any) -> Any:
    """Name the four parts of Inductor's factors, which vLLM keeps as a list."""
    parts = group.get("inductor") if isinstance(group, dict) else None
    if not isinstance(parts, list) or not 2 <= len(parts) <= len(_INDUCTOR_PARTS):
        return _denormalise(group)
    named = dict(zip(_INDUCTOR_PARTS, map(_denormalise, parts), strict=False))
    if isinstance(named["system"], dict) and len(named["system"]) > 1:
        named["system"].pop("hash", None)  # It is derived from the rest.
    return {key: _denormalise(value) for key, value in group.items() if key != "inductor"} | named


def _file_hashes(group: Any) -> dict[str, str] | None:
    try:
        return {str(file["path"]): str(file["hash"]) for file in group["files"]}
    except (KeyError, TypeError):
        return None


def _denormalise(value: Any, depth: int = 0) -> Any:
    """Undo vLLM's normalisation: JSON in strings, mappings as pairs, classes as tagged lists."""
    if depth > files.MAX_NESTING:
        return fingerprint(value)
    match value:
        case dict():
            return {str(key): _denormalise(item, depth + 1) for key, item in value.items()}
        case str() if value.lstrip().startswith(("{", "[")):
            try:
                return _denormalise(files.parse_json(value, "a factor"), depth + 1)
            except WhymissError:
                return value
        case [str() as name, inner] if _names_a_class(name) and not _names_a_class(inner):
            return _denormalise(inner, depth + 1)
        case [_, *_] if _is_pairs(value):
            return _denormalise(dict(value), depth + 1)
        case [_, *_] if all(isinstance(item, dict) for item in value):
            return _denormalise(dict(enumerate(value)), depth + 1)
    return value


def _names_a_class(value: Any) -> bool:
    return isinstance(value, str) and _CLASS_NAME.fullmatch(value) is not None


def _is_pairs(items: Sequence[Any]) -> bool:
    keys = {
        item[0]
        for item in items
        if isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str)
    }
    return len(keys) == len(items)


def _take_files(tree: dict[str, Any]) -> dict[str, str]:
    code = tree.get("code")
    if isinstance(code, dict) and isinstance(code.get("files"), dict):
        tree["code"] = {name: value for name, value in code.items() if name != "files"}
        return dict(code["files"])
    return {}


def _file_changes(before: dict[str, str], after: dict[str, str]) -> Iterator[Change]:
    """Yield a change for each edited file, one for all moves, and one for all added or lost."""
    gone, new = before.keys() - after.keys(), after.keys() - before.keys()
    by_name = defaultdict(list)
    for path in sorted(new):
        by_name[path.rpartition("/")[2]].append(path)
    now_at, moved = {path: path for path in before.keys() & after.keys()}, []
    for path in sorted(gone):
        namesakes = by_name[path.rpartition("/")[2]]
        moves = [(prefix, to) for to in namesakes if (prefix := moved_prefix(path, to))]
        if moves:
            prefix, to = min(moves, key=lambda move: len(move[0][0]))
            # Two packages may each have a utils.py.
            if before[path] == after[to] or path.count("/") - prefix[0].count("/") > 1:
                now_at[path] = to
                namesakes.remove(to)
                moved.append((path, to))
    if moved:
        yield Change(Cause.SETTING, FILE_LOCATION, *moved[0])
    for path, to in sorted(now_at.items()):
        if before[path] != after[to]:
            yield Change(Cause.GRAPH, f"{TRACED_FILES}.{to}", before[path], after[to])
    dropped, added = sorted(gone - now_at.keys()), sorted(new - set(now_at.values()))
    if dropped or added:
        yield Change(Cause.GRAPH, TRACED_FILES, dropped or UNSET, added or UNSET)


def _consequences(change: Change) -> list[str]:
    return [
        pattern
        for cause, patterns in _CONSEQUENCES.items()
        if fnmatchcase(change.subject, cause)
        for pattern in patterns
    ]


def _explains(cause: Change, change: Change) -> bool:
    if cause is change:
        return False
    if cause.subject == VLLM_VERSION and change.comes_or_goes:  # Releases add and drop settings.
        return True
    if cause.subject == "config.model.model" and moved_prefix(cause.before, cause.after):
        return change.subject.endswith("._name_or_path")
    return any(fnmatchcase(change.subject, pattern) for pattern in _consequences(cause))


def moved_prefix(before: Any, after: Any) -> tuple[str, str] | None:
    """Return the two roots if both values are the same path under different roots."""
    if not (isinstance(before, str) and isinstance(after, str)) or before == after:
        return None
    old, new = before.split("/"), after.split("/")
    shared = 0
    while shared < min(len(old), len(new)) and old[-1 - shared] == new[-1 - shared]:
        shared += 1
    if not shared or shared >= min(len(old), len(new)) or not any(old[-shared:]):
        return None
    rooted = any(path.startswith(("/", "~", "<")) for path in (before, after))
    return ("/".join(old[:-shared]) or "/", "/".join(new[:-shared]) or "/") if rooted else None


def looks_specific_to_a_host(change: Change) -> bool:
    if moved_prefix(change.before, change.after) or _NAMES_A_HOST.search(change.subject):
        return True
    return any(names_a_host(change.subject, value) for value in (change.before, change.after))


def names_a_host(name: str, value: Any) -> bool:
    """Tell whether a value holds an address, a random id or someone's home folder."""
    if not isinstance(value, str) or "version" in name.lower():  # 12.4.1.3 is no address.
        return False
    local = value.startswith(("127.", "0.0.0.0"))
    return not local and bool(_ADDRESS.search(value) or _UUID.search(value) or _HOME.match(value))
