"""Find hooks that a graph leaves out, because they were added after it was compiled."""

from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch

from whymiss.compiles.model import EVERY_MODULE
from whymiss.runtime.internals import entries


@dataclass
class _Inlined:
    modules: dict[str, ref[torch.nn.Module]]
    code: ref[CodeType]
    state: tuple[int, int] = (0, 0)
    """At the last look, how many hooks had ever been registered, and how many were global."""
    ignores_global: bool = False
    hooked: tuple[str, ...] = ()


class HookWatch:
    """Checks a graph's modules for hooks, and again only if one was registered or found."""

    def __init__(self) -> None:
        self._by_owner: WeakKeyDictionary[Any, dict[int, _Inlined]]
        self._by_owner = WeakKeyDictionary()

    def ignored(self, frame: FrameType, called: Any) -> tuple[str, ...]:
        """Return the modules whose hooks the graph of a frame leaves out, in a call of `called`."""
        if not (registered := entries.hooks_registered()):
            return ()
        code, variables = frame.f_code, frame.f_locals
        # Copies of a block share a graph, and each has hooks of its own.
        owner = variables.get("self")
        if not issubclass(type(owner), torch.nn.Module):
            owner = getattr(called, "__self__", called)
        try:
            by_code = self._by_owner.setdefault(owner, {})
        except TypeError:  # It cannot be hashed, or be referred to weakly.
            return ()
        inlined = by_code.get(id(code))
        if inlined is None or inlined.code() is not code:
            entry = entries.of_code(code)
            modules = entries.inlined_modules(entry, variables) if entry else ()
            inlined = _Inlined({source: ref(module) for source, module in modules}, ref(code))
            by_code[id(code)] = inlined
        state = registered, entries.count_global_hooks()
        if inlined.state != state and inlined.modules:
            inlined.ignores_global = entries.ignores_global_hooks(entries.of_code(code))
        if inlined.hooked or inlined.state != state:
            inlined.state = state
            inlined.hooked = tuple(
                source
                for source, reference in inlined.modules.items()
                if (module := reference()) is not None and entries.has_hooks(module)
            )
        return (EVERY_MODULE,) if inlined.ignores_global else inlined.hooked
