"""Finding hooks that a graph leaves out, because they were added after it was compiled."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch

from whymiss.runtime.internals import entries


@dataclass
class _Inlined:
    modules: dict[str, weakref.ref[torch.nn.Module]]
    hooks_registered: int = 0
    hooked: tuple[str, ...] = ()


class HookWatch:
    """Looks at a graph's modules again only when some hook was registered, or one was found."""

    def __init__(self) -> None:
        self._by_callable: weakref.WeakKeyDictionary[Any, dict[str, _Inlined]]
        self._by_callable = weakref.WeakKeyDictionary()

    def ignored(
        self, entry: Any, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[str, ...]:
        """The sources of the modules with hooks that did not run when `entry` served a call."""
        if not (registered := entries.hooks_registered()):
            return ()
        try:
            by_compile = self._by_callable.setdefault(getattr(function, "__self__", function), {})
        except TypeError:  # It cannot be hashed, or be referred to weakly.
            return ()
        if (inlined := by_compile.get(str(entry.compile_id))) is None:
            modules = entries.inlined_modules(entry, function, args, kwargs)
            inlined = _Inlined({source: weakref.ref(module) for source, module in modules})
            by_compile[str(entry.compile_id)] = inlined
        if inlined.hooked or inlined.hooks_registered != registered:
            inlined.hooks_registered = registered
            inlined.hooked = tuple(
                source
                for source, reference in inlined.modules.items()
                if (module := reference()) is not None and entries.has_hooks(module)
            )
        return inlined.hooked

    def forget(self) -> None:
        """Call this after a compile: its id may be one that a reset has freed."""
        self._by_callable.clear()
