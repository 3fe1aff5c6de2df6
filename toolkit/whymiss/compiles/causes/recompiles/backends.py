"""Which argument of torch.compile differs, when a guard says only that the backend does."""

import re

from whymiss.changes import Change, differing
from whymiss.compiles.causes import key_components, settings
from whymiss.compiles.model import Compile
from whymiss.findings import Cause

_BACKEND = re.compile(r"(?:Cached|New) backend: (.+?) \(id=")
_ARGUMENT = re.compile(r"(compiler|dynamic)=('[^']*'|\w+)")
_INDUCTOR = "'inductor'"
_TUNED = frozenset({"max_autotune", "coordinate_descent_tuning"})
# The settings of Inductor that each `mode=` turns on.
_MODES = {
    frozenset[str](): "'default'",
    frozenset({"triton.cudagraphs"}): "'reduce-overhead'",
    _TUNED: "'max-autotune-no-cudagraphs'",
    _TUNED | {"triton.cudagraphs"}: "'max-autotune'",
}
MODE_SETTINGS = frozenset[str]().union(*_MODES)


def change(guard: str, before: Compile, after: Compile) -> Change:
    described = [_arguments(text) for text in _BACKEND.findall(guard)]
    cached, wanted = described if len(described) == 2 else ({}, {})  # torch 2.11 describes neither.
    for name, was, now in differing(cached, wanted, in_both=True):
        return Change(Cause.SETTING, name, was, now, "option")
    old, new = _inductor_settings(before), _inductor_settings(after)
    changed = list(differing(old, new, in_both=True))
    modes = [
        _MODES.get(frozenset(n for n in MODE_SETTINGS if side.get(n) == "True"))
        for side in (old, new)
    ]
    if changed and all(modes) and modes[0] != modes[1]:
        return Change(Cause.SETTING, "mode", modes[0], modes[1], "option")
    for name, was, now in changed:
        return Change(Cause.SETTING, name, was, now, "inductor_option")
    was_dynamic, now_dynamic = settings.dynamic_option(before), settings.dynamic_option(after)
    if was_dynamic and now_dynamic and was_dynamic != now_dynamic:
        return Change(Cause.SETTING, "dynamic", was_dynamic, now_dynamic, "option")
    is_custom = cached.get("backend", _INDUCTOR) != _INDUCTOR
    return Change(Cause.SETTING, "backend", aspect="new_backend" if is_custom else "backend")


def _arguments(description: str) -> dict[str, str]:
    if description.startswith("_TorchCompileInductorWrapper"):
        return {"backend": _INDUCTOR}
    found = dict(_ARGUMENT.findall(description))
    return {"backend": found.pop("compiler", description), **found}


def _inductor_settings(compiled: Compile) -> dict[str, str]:
    """Inductor's settings as the key lists them. Unlike the logged config, it has the options."""
    return {
        name.partition("[")[2].removesuffix("]"): text
        for name, text in key_components.texts(compiled).items()
        if name.startswith("inductor_config[") and " at 0x" not in text
    }
