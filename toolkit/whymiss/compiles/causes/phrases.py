"""Describe a change in a phrase, such as "the shape of x changed from (2,) to (3,)"."""

from collections.abc import Sequence
from typing import Any

from whymiss import credentials, prose, sensitive
from whymiss.changes import Aspect, Change
from whymiss.compiles import names
from whymiss.compiles.causes.differences import TENSOR_CAUSES
from whymiss.findings import Cause
from whymiss.sensitive import Sensitive, fill

_NOUNS: dict[Aspect | None, str] = {
    Aspect.LENGTH: "the length of {}",
    Aspect.TYPE: "the type of {}",
    Aspect.ITERATOR: "the state of the iterator {}",
    Aspect.KEYS: "the keys of {}, or their order,",
    Aspect.MODE_PRESET: "torch.compile's {}",
    Aspect.COMPILE_OPTION: "the {} given to torch.compile",
    Aspect.INDUCTOR_OPTION: "Inductor's option {}",
    Aspect.KV_GROWS: "the length of {} (the KV cache)",
    Aspect.KV_RESIZED: "the size of {} (the KV cache)",
}


def describe_subject(change: Change) -> str:
    """Return the name of what changed, marked for redaction.

    torch's reason for a bypass may quote anything, and a variable's name may hold dict keys.
    """
    if change.cause in (Cause.UNCACHED, Cause.LOAD_FAILURE) and change.aspect != Aspect.CACHES_OFF:
        return Sensitive(change.subject)
    return sensitive.expression(change.subject.rpartition(names.IN_CLOSURE)[2])


def list_values(changes: Sequence[Change]) -> list[str]:
    """List the distinct values before and after these changes, in order."""
    sides = (value for change in changes for value in (change.before, change.after))
    return list(dict.fromkeys(value for value in sides if value is not None))


def describe_changes(changes: Sequence[Change]) -> str:
    """Describe all the changes of one subject in a single clause."""
    change = changes[0]
    taken = [_describe_value(change, value) for value in list_values(changes)]
    if len(taken) > 2:
        verb = fill("took {} values ({})", len(taken), prose.listing(taken, most=10))
    elif change.before and len(taken) == 2:
        verb = fill("changed from {} to {}", *taken)
    elif change.before and not change.after:
        verb = "is no longer " + taken[0]
    else:
        verb = "changed to " + taken[-1] if taken and not change.before else "changed"
    others = {name for one in changes for name in (one.subject, *one.other_subjects)} - {
        change.subject
    }
    alike = f", as did {prose.count(len(others), 'other input')}" if others else ""
    return fill("{} {}{}", _describe_what(change), verb, alike)


def _describe_value(change: Change, value: str) -> str:
    """Format a value for a sentence. Only shapes, dtypes, modes and lengths survive redaction."""
    text = prose.shorten(hide_credential(change, value), 60)
    if change.cause in (*TENSOR_CAUSES, Cause.GLOBAL_STATE) or change.aspect in (
        Aspect.LENGTH,
        Aspect.TYPE,
    ):
        return text
    return sensitive.value(
        text, numbers_are_public=change.cause not in (Cause.VALUE, Cause.WRONG_HIT)
    )


def hide_credential(change: Change, value: str | None) -> Any:
    """Mask a value if it is a string and the subject's name is that of a credential."""
    is_string = value is not None and value.startswith(("'", '"'))
    return credentials.hidden(value, change.subject) if is_string else value


def _describe_what(change: Change) -> str:
    """Name the property that changed, such as "the length of xs" or "the dtype of x"."""
    name = describe_subject(change)
    if change.aspect == Aspect.RANK and (change.before or "").isdecimal():  # A log gives no shapes.
        return "the number of dimensions of " + name
    if change.aspect in _NOUNS:
        return fill(_NOUNS[change.aspect], name)
    if change.dim is not None:
        return f"dim {change.dim} of the {change.cause} of " + name
    if change.cause in TENSOR_CAUSES:
        return f"the {change.cause} of " + name
    kind = {Cause.GLOBAL_STATE: "the mode ", Cause.SETTING: "the setting "}.get(change.cause, "")
    return kind + name
