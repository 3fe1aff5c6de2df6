"""Find hooks that a graph leaves out, because they were added after it was compiled."""

from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from whymiss.compiles.model import EVERY_MODULE
from whymiss.runtime.internals import entries


@dataclass
class _Inlined:
    modules: dict[str, ref[torch.nn.Module]]
    state: tuple[int, int] = (0, 0)
    """At the last look, how many hooks had ever been registered, and how many were global."""
    ignores_global: bool = False
    hooked: tuple[str, ...] = ()


class HookWatch:
    """Checks a graph's modules for hooks, and again only if one was registered or found."""

    def __init__(self) -> None:
        self._by_callable: WeakKeyDictionary[Any, WeakKeyDictionary[Any, _Inlined]]
        self._by_callable = WeakKeyDictionary()

    def ignored(
        self, entry: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[str, ...]:
        """Return the names of the modules whose hooks did not run when `entry` served a call."""
        if not (registered := entries.hooks_registered()):
            return ()
        owner = getattr(function, "__self__", function)
        try:
            by_guards = self._by_callable.setdefault(owner, WeakKeyDictionary())
            inlined = by_guards.get(entry.guard_manager)
        except TypeError:  # It cannot be hashed, or be referred to weakly.
            return ()
        if inlined is None:
            modules = entries.inlined_modules(entry, function, args, kwargs)
            inlined = _Inlined({source: ref(module) for source, module in modules})
            by_guards[entry.guard_manager] = inlined
        state = registered, entries.count_global_hooks()
        if inlined.state != state:
            inlined.ignores_global = bool(inlined.modules) and entries.ignores_global_hooks(entry)
        if inlined.hooked or inlined.state != state:
            inlined.state = state
            inlined.hooked = tuple(
                source
                for source, reference in inlined.modules.items()
                if (module := reference()) is not None and entries.has_hooks(module)
            )
        return (EVERY_MODULE,) if inlined.ignores_global else inlined.hooked
