"""A change as a clause, such as "the shape of x changed from (2,) to (3,)"."""

from collections.abc import Sequence
from typing import Any

from whymiss import credentials, prose, quotes
from whymiss.changes import Change
from whymiss.compiles.causes.differences import TENSOR_CAUSES
from whymiss.findings import Cause
from whymiss.quotes import Quote, say

_NOUNS = {
    "length": "the length of {}",
    "type": "the type of {}",
    "iterator": "the state of the iterator {}",
    "keys": "the keys of {}, or their order,",
    "preset": "torch.compile's {}",
    "option": "the {} given to torch.compile",
    "inductor_option": "Inductor's option {}",
    "kv_grows": "the length of {} (the KV cache)",
    "kv_resized": "the size of {} (the KV cache)",
}


def subject(change: Change) -> str:
    """What changed. torch's reason for a bypass may quote anything, and a name may hold keys."""
    if change.cause in (Cause.UNCACHED, Cause.LOAD_FAILURE) and change.aspect != "off":
        return Quote(change.subject)
    return quotes.expression(change.subject)


def values(changes: Sequence[Change]) -> list[str]:
    """Each value that a name took, in order."""
    sides = (value for change in changes for value in (change.before, change.after))
    return list(dict.fromkeys(value for value in sides if value is not None))


def what_changed(changes: Sequence[Change]) -> str:
    """One clause for the changes of one name."""
    change = changes[0]
    taken = [shown(change, value) for value in values(changes)]
    if len(taken) > 2:
        verb = say("took {} values ({})", len(taken), prose.listing(taken, most=10))
    elif change.before and len(taken) == 2:
        verb = say("changed from {} to {}", *taken)
    elif change.before and not change.after:
        verb = "is no longer " + taken[0]
    else:
        verb = "changed to " + taken[-1] if taken and not change.before else "changed"
    others = {name for one in changes for name in (one.subject, *one.likewise)} - {change.subject}
    alike = f", as did {prose.count(len(others), 'other input')}" if others else ""
    return say("{} {}{}", _noun(change), verb, alike)


def shown(change: Change, value: str) -> str:
    """One of a change's values, for a sentence. Shapes, dtypes, modes and lengths are public."""
    text = prose.shorten(without_credential(change, value), 60)
    if change.cause in (*TENSOR_CAUSES, Cause.GLOBAL_STATE) or change.aspect in ("length", "type"):
        return text
    return quotes.value(text, numbers_are_public=change.cause != Cause.VALUE)


def without_credential(change: Change, value: str | None) -> Any:
    """A value, hidden if it is a string and its name is that of a credential."""
    is_string = value is not None and value.startswith(("'", '"'))
    return credentials.hidden(value, change.subject) if is_string else value


def _noun(change: Change) -> str:
    name = subject(change)
    if change.aspect == "rank" and (change.before or "").isdecimal():  # A log gives no shapes.
        return "the number of dimensions of " + name
    if change.aspect in _NOUNS:
        return say(_NOUNS[change.aspect], name)
    if change.aspect.startswith("dim "):
        return f"{change.aspect} of the {change.cause} of " + name
    if change.cause in TENSOR_CAUSES:
        return f"the {change.cause} of " + name
    kind = {Cause.GLOBAL_STATE: "the mode ", Cause.SETTING: "the setting "}.get(change.cause, "")
    return kind + name
