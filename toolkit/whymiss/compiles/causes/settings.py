"""torch's settings at the time of a compile, and the ways that they turn caching off."""

import json
from functools import lru_cache
from typing import Any

from whymiss.changes import Change, differing
from whymiss.compiles.model import AHEAD_OF_TIME, Compile
from whymiss.findings import Cause


def uncached(compiled: Compile) -> Change | None:
    """The reason that a cache was bypassed or off, or that its entry did not load, if one was."""
    for lookup in reversed(compiled.lookups):
        if lookup.result == "bypass":
            reason = lookup.detail.partition("\n")[0][:200].strip(" .") or "no reason given"
            if lookup.status == "hit":  # torch logs an error in loading an entry as a bypass.
                return Change(Cause.LOAD_FAILURE, reason)
            only_aot = lookup.cache == "aot" and compiled.fx_cache in ("hit", "miss")
            return Change(Cause.UNCACHED, reason, aspect="aot_bypass" if only_aot else "bypass")
    # With caching off, torch writes no record at all. Making an artifact turns it off on purpose.
    exempt = compiled.error or compiled.unfinished or compiled.id == AHEAD_OF_TIME
    if exempt or not compiled.used_inductor or compiled.fx_cache or compiled.aot_cache == "hit":
        return None
    settings = _settings(compiled, "inductor") | _settings(compiled, "compiler")
    if settings.get("force_disable_caches"):
        return Change(Cause.UNCACHED, "force_disable_caches", after="True", aspect="off")
    if settings.get("fx_graph_cache") is False:
        return Change(Cause.UNCACHED, "fx_graph_cache", after="False", aspect="off")
    if compiled.aot_cache:
        return None  # With bundled_autograd_cache, that entry holds Inductor's output too.
    return Change(Cause.UNCACHED, "caches disabled", aspect="off")


def dynamic_option(compiled: Compile) -> str | None:
    """What `dynamic=` was, from the two settings that it stands for, if they were logged."""
    dynamo = _settings(compiled, "dynamo")
    if "assume_static_by_default" not in dynamo:
        return None
    if not dynamo["assume_static_by_default"]:
        return "True"
    return "None" if dynamo.get("automatic_dynamic_shapes") else "False"


def differences(before: Compile, after: Compile, module: str) -> list[Change]:
    old, new = _settings(before, module), _settings(after, module)
    return [
        Change(Cause.SETTING, name, str(was), str(now), f"{module}_config")
        for name, was, now in differing(old, new, in_both=True)
        # Lists are sets in no fixed order, and strings are mostly paths.
        if isinstance(now, int | float)
    ]


def _settings(compiled: Compile, module: str) -> dict[str, Any]:
    return _parsed(compiled.configs.get(module, "{}"))


@lru_cache(maxsize=16)
def _parsed(config: str) -> dict[str, Any]:
    try:
        settings = json.loads(config)
    except (ValueError, RecursionError):
        return {}
    return settings if isinstance(settings, dict) else {}
