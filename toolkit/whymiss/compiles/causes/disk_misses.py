"""Find why a disk cache missed, by comparing the compile with earlier ones."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from whymiss.changes import Aspect, Change, roots
from whymiss.compiles import graphs, guards, names
from whymiss.compiles.causes import cache_keys, differences
from whymiss.compiles.causes.cache_keys import KeyComponent
from whymiss.compiles.model import AHEAD_OF_TIME, Compile
from whymiss.findings import Cause

_MOST_BASELINES = 24

# Components that follow from the graph and its inputs, and so are never the cause themselves.
_DERIVED = {"gm", "example_inputs", "inputs_to_check", "aot_config", "fx_kwargs"}
_DERIVED |= {"user_defined_triton_source", "triton_kernel_source_codes"}
_MODE_BY_COMPONENT = {
    "autocast_state": "autocast",
    "cpp_runtime_thread_count": "num_threads",
    "cuda_matmul_settings": "allow_tf32",
    "default_dtype": "default_dtype",
    "deterministic_algorithms": "deterministic_algorithms",
    "deterministic_algorithms_settings": "deterministic_algorithms",
    "disable_amp": "autocast",
    "grad_enabled": "grad_mode",
}
_VERSIONS = {
    "torch_version": "torch",
    "system_info[device]": "hardware",
    "system_info[version]": "CUDA or Triton",
    "system_info[hash]": "system",
}


class DiskMiss(NamedTuple):
    """The root causes of a miss, the compile that it was compared with, and how the keys differ."""

    changes: list[Change]
    baseline: Compile | None = None
    components: Sequence[KeyComponent] = ()


def has_miss(compiled: Compile) -> bool:
    return any(lookup.result == "miss" for lookup in compiled.lookups)


def find_uncached_reason(compiled: Compile) -> Change | None:
    """Find why a cache was bypassed or off, or why its entry did not load. None if it worked."""
    for lookup in reversed(compiled.lookups):
        if lookup.result == "bypass":
            reason = _stable_reason(lookup.detail) or "no reason given"
            if lookup.status == "hit":  # torch logs an error in loading an entry as a bypass.
                return Change(Cause.LOAD_FAILURE, reason)
            only_aot = lookup.cache == "aot" and compiled.fx_cache in ("hit", "miss")
            return Change(
                Cause.UNCACHED, reason, aspect=Aspect.AOT_BYPASS if only_aot else Aspect.BYPASS
            )
    # With caching off, torch writes no record at all. Making an artifact turns it off on purpose.
    exempt = compiled.error or compiled.unfinished or compiled.id == AHEAD_OF_TIME
    if exempt or not compiled.used_inductor or compiled.fx_cache or compiled.aot_cache == "hit":
        return None
    settings = differences.read_config(compiled, "inductor") | differences.read_config(
        compiled, "compiler"
    )
    if settings.get("force_disable_caches"):
        return Change(
            Cause.UNCACHED, "force_disable_caches", after="True", aspect=Aspect.CACHES_OFF
        )
    if settings.get("fx_graph_cache") is False:
        return Change(Cause.UNCACHED, "fx_graph_cache", after="False", aspect=Aspect.CACHES_OFF)
    if compiled.aot_cache:
        return None  # With bundled_autograd_cache, that entry holds Inductor's output too.
    return Change(Cause.UNCACHED, "caches disabled", aspect=Aspect.CACHES_OFF)


def _stable_reason(detail: str) -> str:
    """Shorten torch's reason for a bypass to words that are the same in every process."""
    reason = re.sub(r"<(?:function|class) '?([\w.<>]+?)'?(?: at 0x\w+)?>(?=\W|$)", r"\1", detail)
    return re.sub(r" at 0x\w+", "", reason.partition("\n")[0])[:200].strip(" .")


def explain_miss(compiled: Compile, candidates: Sequence[Compile]) -> DiskMiss | None:
    """Compare a miss with the nearest of `candidates`. Return None if there are none."""
    distinct = {tuple(lookup.key for lookup in one.lookups): one for one in candidates}
    recent_first = list(distinct.values())[::-1]
    # A compile with the same key or id is likely the nearest, so keep it within _MOST_BASELINES.
    own_keys = {lookup.key for lookup in compiled.lookups if lookup.key}
    recent_first.sort(
        key=lambda one: (own_keys.isdisjoint(k.key for k in one.lookups), one.id != compiled.id)
    )
    comparisons = [_compare(baseline, compiled) for baseline in recent_first[:_MOST_BASELINES]]
    if guard_miss := _find_guard_miss(compiled):
        return DiskMiss([guard_miss], recent_first[0] if recent_first else None)
    return min(comparisons, key=_distance, default=None)


def _distance(miss: DiskMiss) -> tuple[bool, int]:
    vague = any(change.cause in (Cause.GRAPH, Cause.UNKNOWN) for change in miss.changes)
    return vague, 0 if miss.changes[0].cause == Cause.ABSENT else len(miss.changes)


def _compare(before: Compile, after: Compile) -> DiskMiss:
    components = cache_keys.diff_components(before, after)
    found = (
        _version_changes(before, after, components)
        or _absent_entry_changes(before, after)
        or list(_root_changes(before, after, components))
        or _fallback_changes(before, after, components)
    )
    return DiskMiss(found, before, components)


def _version_changes(
    before: Compile, after: Compile, components: list[KeyComponent]
) -> list[Change]:
    """Find a change of release or hardware. It explains every component that changed with it."""
    was, now = before.versions.get("torch"), after.versions.get("torch")
    if was and now and was != now:
        return [Change(Cause.VERSION, "torch", was, now)]
    by_name = {component.name: component for component in components}
    for name, subject in _VERSIONS.items():
        if found := by_name.get(name):
            if subject == "torch":
                return [Change(Cause.VERSION, subject, aspect=Aspect.BUILD)]
            # A GPU appears in the key as soon as the inputs move to one.
            if not any(one.cause == Cause.DEVICE for one in differences.diff_inputs(before, after)):
                return [_cuda_version_change(found) or found.as_change(Cause.VERSION, subject)]
    return []


def _cuda_version_change(component: KeyComponent) -> Change | None:
    """Find a change of CUDA or HIP release, which the key lists after Triton's long hash."""
    for library, label in (("cuda", "CUDA"), ("hip", "HIP")):
        sides = (component.before or "", component.after or "")
        was, now = (re.search(rf"'{library}': '([^']*)'", text) for text in sides)
        if was and now and was[1] != now[1]:
            return Change(Cause.VERSION, label, was[1], now[1])
    return None


def _absent_entry_changes(before: Compile, after: Compile) -> list[Change]:
    """Explain a miss whose key is unchanged, or whose baseline saved no entry."""
    pairs = cache_keys.pair_missed_lookups(before, after)
    for old, new in pairs:
        if old.key and old.key == new.key:
            resized = [tensor.shape for tensor in before.inputs] != [t.shape for t in after.inputs]
            if after.symbols and resized and not new.status:  # Older releases do not say which.
                return [Change(Cause.UNKNOWN, names.whole_function_name(after))]
            trains = any(tensor.requires_grad for tensor in before.inputs)
            lacks_backward = trains and [one.cache for one in before.lookups] == ["aot", "fx"]
            only_aot = after.fx_cache == "hit"
            aspect = Aspect.NO_BACKWARD if only_aot and lacks_backward else None
            return [Change(Cause.ABSENT, new.key, aspect=aspect)]
    never_saved = not any(old.key for old, _ in pairs) and find_uncached_reason(before)
    if never_saved and before.graph == after.graph:
        key = next(lookup.key for lookup in after.lookups if lookup.result == "miss")
        return [Change(Cause.ABSENT, key, aspect=Aspect.NEVER_SAVED)]
    return []


def _root_changes(
    before: Compile, after: Compile, components: list[KeyComponent]
) -> Iterator[Change]:
    """Yield the changes of mode, input, setting and code that no other change explains."""
    modes = _mode_changes(before, after, components)
    inputs = _input_changes(before, after, components)
    found = [*modes, *inputs, *_setting_changes(before, after, components)]
    for root, _ in roots(found, lambda change: differences.find_causing_mode(change, modes)):
        yield root
    # Inputs and most modes alter a graph, so also blame the code only if a source line changed.
    reshaped = inputs or any(mode.subject != "num_threads" for mode in modes)
    if graphs.was_edited(before, after):
        yield Change(Cause.GRAPH, names.whole_function_name(after), aspect=Aspect.EDITED)
    elif graphs.differ(before, after) and not reshaped:
        yield from (
            _value_changes(before, after)
            or differences.diff_configs(before, after, "dynamo")
            or [Change(Cause.GRAPH, names.whole_function_name(after))]
        )


def _value_changes(before: Compile, after: Compile) -> list[Change]:
    """Find the Python values that changed. Of several, any not in the graph's diff is uncertain."""
    found = differences.diff_values(before, after)
    if len(found) < 2:
        return found
    swaps = graphs.swapped_words(before, after)
    shown = [change for change in found if (change.before, change.after) in swaps]
    if shown and swaps <= {(change.before, change.after) for change in shown}:
        return shown
    return [replace(change, is_uncertain=change not in shown) for change in found]


def _mode_changes(before: Compile, after: Compile, components: list[KeyComponent]) -> list[Change]:
    in_key = {
        _MODE_BY_COMPONENT[found.group]: found
        for found in components
        if found.group in _MODE_BY_COMPONENT
    }
    guarded = {found.subject: found for found in differences.diff_modes(before, after)}
    grad_modes = {guards.modes(side.guards).get("grad_mode") for side in (before, after)}
    if "num_threads" not in in_key:
        guarded.pop("num_threads", None)  # Only some keys hold it, and it alters no graph.
    if len(grad_modes) == 1:
        guarded.pop("inference_mode", None)  # On disk it matters only by turning gradients off.
    if any(mode.startswith(("allow_", "cuda_matmul")) for mode in guarded):
        in_key.pop("allow_tf32", None)
    from_key = {mode: found.as_change(Cause.GLOBAL_STATE, mode) for mode, found in in_key.items()}
    return list((from_key | guarded).values())


def _input_changes(before: Compile, after: Compile, components: list[KeyComponent]) -> list[Change]:
    if components and not any(found.group == "example_inputs" for found in components):
        return []  # Dynamo describes tensors that the graph turns out not to use.
    return differences.diff_inputs(before, after)


def _setting_changes(
    before: Compile, after: Compile, components: list[KeyComponent]
) -> list[Change]:
    changed: dict[str, Change] = {}
    for found in components:
        if found.group not in {*_DERIVED, *_MODE_BY_COMPONENT, "system_info", "autograd_config"}:
            name = found.member if "_config" in found.group and found.member else found.group
            changed.setdefault(name, found.as_change(Cause.SETTING, name))
    if len(preset := sorted(changed.keys() & cache_keys.MODE_SETTINGS)) > 1:
        parts = [changed.pop(name) for name in preset]
        was = ", ".join(f"{part.subject}={part.before}" for part in parts)
        now = ", ".join(f"{part.subject}={part.after}" for part in parts)
        changed["mode"] = Change(Cause.SETTING, "mode", was, now, Aspect.MODE_PRESET)
    # AOTAutograd's settings are one pickle in its key, and its key is not always listed.
    in_key = any(found.group == "autograd_config" for found in components)
    listed = all(
        old.components and new.components
        for old, new in cache_keys.pair_missed_lookups(before, after)
    )
    if in_key or not listed:
        changed |= {
            found.subject: found for found in differences.diff_configs(before, after, "functorch")
        }
    return list(changed.values())


def _fallback_changes(
    before: Compile, after: Compile, components: list[KeyComponent]
) -> list[Change]:
    """Explain a miss in which no mode, input, setting or code is known to have changed."""
    function = names.whole_function_name(after)
    old, new = (
        [names.source_name(t.source, side) for t in side.inputs] for side in (before, after)
    )
    if after.fx_cache == "hit" and len(old) == len(new) and old != new:
        renamed = [pair for pair in zip(old, new, strict=True) if pair[0] != pair[1]]
        was, now = (", ".join(side[:4]) for side in zip(*renamed, strict=True))
        return [Change(Cause.NEEDLESS_KEY, "input names", was, now)]
    was_python, now_python = before.versions.get("python"), after.versions.get("python")
    if was_python and now_python and was_python != now_python:
        return [Change(Cause.VERSION, "Python", was_python, now_python)]
    groups = {found.group: found for found in components}
    if "aot_config" in groups and differences.read_config(after, "dynamo").get(
        "caching_precompile"
    ):
        return [Change(Cause.NEEDLESS_KEY, "caching_precompile")]
    if "autograd_config" in groups:
        return [Change(Cause.SETTING, "torch._functorch.config")]
    if groups.keys() & {"gm", "user_defined_triton_source", "triton_kernel_source_codes"}:
        return _value_changes(before, after) or [Change(Cause.GRAPH, function)]
    if found := groups.get("fx_kwargs"):
        return [found.as_change(Cause.SETTING, found.member)]
    return [Change(Cause.UNKNOWN, function)]


def _find_guard_miss(compiled: Compile) -> Change | None:
    """Explain an entry whose key matched, but whose guards on dynamic sizes failed."""
    lookup = next((one for one in compiled.lookups if one.status == "guard_miss"), None)
    if lookup is None:
        return None
    # The condition calls the graph's dynamic sizes t0, t1 and so on.
    by_name = {symbol.name: symbol for symbol in compiled.symbols}
    condition, values = lookup.detail, {}
    for position, symbol_name in enumerate(graphs.symbol_order(compiled)):
        if (symbol := by_name.get(symbol_name)) and f"L['t{position}']" in condition:
            size = names.source_name(symbol.source, compiled)
            condition, values[size] = condition.replace(f"L['t{position}']", size), symbol.value
    out_of_bounds = next(
        (size for size in values if _breaks_a_bound(size, values[size], condition)), None
    )
    size = out_of_bounds or next(iter(values), "")
    subject = re.sub(r"\.(size|stride)\(\).*", "", size) or condition or "shape guards"
    now = ", ".join(f"{size} = {value}" for size, value in values.items())
    return Change(Cause.GUARD_MISS, subject, condition or None, now or None)


def _breaks_a_bound(size: str, value: str, condition: str) -> bool:
    if not re.fullmatch(r"\d{1,18}", value):
        return False
    lower = re.findall(rf"(?:^|and )(\d{{1,18}}) <= {re.escape(size)}(?= and|$)", condition)
    upper = re.findall(rf"(?:^|and ){re.escape(size)} <= (\d{{1,18}})(?= and|$)", condition)
    return any(int(value) < int(n) for n in lower) or any(int(value) > int(n) for n in upper)


class DiskHistory:
    """The compiles whose cache entries a later compile might have found on disk."""

    def __init__(self, earlier_run: list[Compile], this_run: list[Compile]) -> None:
        self._earlier_run = _CompileIndex(earlier_run)
        self._so_far = _CompileIndex([])
        self._whole_run = _CompileIndex(this_run)

    def add(self, compiled: Compile) -> None:
        self._so_far.add(compiled)

    def find_baselines(self, compiled: Compile) -> list[Compile]:
        """Find the compiles that a disk miss can fairly be compared with."""
        if not has_miss(compiled):
            return []
        earlier_run = self._earlier_run.find_related(compiled, across_runs=True)
        # Ranks compile at once, so one cannot have missed another's entry.
        this_run = [
            one
            for one in self._so_far.find_related(compiled, across_runs=False)
            if one.rank == compiled.rank and one.end <= compiled.end
        ]
        ranks_that_hit = [
            one
            for one in self._whole_run.by_id[compiled.id]
            if one.rank != compiled.rank and one.outcome == "hit"
            if one.function == compiled.function
        ]
        same_rank = [one for one in earlier_run if one.rank == compiled.rank]
        return same_rank or earlier_run or this_run or ranks_that_hit


class _CompileIndex:
    def __init__(self, compiles: Iterable[Compile]) -> None:
        self.by_id: defaultdict[str, list[Compile]] = defaultdict(list)
        self._by_name: defaultdict[str, list[Compile]] = defaultdict(list)
        self._by_key: dict[tuple[str, int | None], Compile] = {}
        for compiled in compiles:
            self.add(compiled)

    def add(self, compiled: Compile) -> None:
        if compiled.lookups or compiled.used_inductor:
            self.by_id[compiled.id].append(compiled)
            self._by_name[names.whole_function_name(compiled)].append(compiled)
            for lookup in compiled.lookups:
                self._by_key[lookup.key, compiled.rank] = compiled

    def find_related(self, compiled: Compile, across_runs: bool) -> list[Compile]:
        """Find compiles of the same function or key, or else a renamed copy with the same id."""
        same_name = self._by_name[names.whole_function_name(compiled)]
        found = [one for one in same_name if _is_same_function(one, compiled, across_runs)]
        keys = [(lookup.key, compiled.rank) for lookup in compiled.lookups if lookup.key]
        found += filter(None, map(self._by_key.get, keys))
        return found or [one for one in self.by_id[compiled.id] if graphs.resemble(one, compiled)]


def _is_same_function(one: Compile, other: Compile, across_runs: bool) -> bool:
    """Tell whether two compiles of one name, often just `forward`, are of the same function."""
    if bool(names.resumed(one)) != bool(names.resumed(other)):
        return False
    if len({names.module_class(one), names.module_class(other)} - {""}) > 1:
        return False
    if across_runs:
        return True  # The file may have been edited or moved.
    same_place = (one.file, one.line) == (other.file, other.line)
    edited_cell = names.in_notebook(one.file) and one.file != other.file
    edited_file = one.process != other.process and (one.file, one.id) == (other.file, other.id)
    return one.function == other.function and (same_place or edited_cell or edited_file)
