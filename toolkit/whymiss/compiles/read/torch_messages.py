"""Parse the facts that torch gives only in messages meant for people, such as graph breaks."""

import re
from functools import lru_cache
from typing import NamedTuple

from whymiss.compiles.model import GraphBreak, Write

_BREAK_PLACE = re.compile(r"Graph break.* in user code at (.+):(\d+)")
_BREAK_REASON = re.compile(
    r"^(?:Graph Break Reason: |Reason: )?(\S.*)\n(?: +Higher Order Operator: .*\n)? +Explanation:",
    re.M,
)
_OLD_BREAK_REASON = re.compile(r"Reason: (.+)")
_STACK_FRAME = re.compile(r'^ +File "(.*)", line (\d{1,9}), in (\S+)(?:\n {4}(\S.*))?', re.M)
_WRITE = re.compile(r"Mutating object of type (\S+) \(source(?: name)?: (.*)\)")
_LIMIT_REACHED = re.compile(r"Dynamo recompile limit exceeded|(\w+_limit) reached")


class TracebackLine(NamedTuple):
    file: str
    line: int
    function: str
    code: str


def stack(message: str) -> list[TracebackLine]:
    """Parse the frames of the tracebacks in a message, outermost first."""
    frames = _STACK_FRAME.findall(message)
    return [TracebackLine(file, int(line), function, code) for file, line, function, code in frames]


def graph_break(message: str) -> GraphBreak | None:
    if not (place := _BREAK_PLACE.search(message[:2000])):
        return None
    # Dynamo's own traceback follows, and is of no use to the user.
    message = re.split(r"\n(?:Traceback \(most recent call last\)|NoneType: None)", message)[0]
    reason = _BREAK_REASON.search(message) or _OLD_BREAK_REASON.search(message)
    frames = stack(message.rpartition("User code traceback:")[2])
    return GraphBreak(
        file=place[1],
        line=int(place[2][:9]),
        reason=reason[1].strip() if reason else "no reason given",
        message=message.strip(),
        stack=tuple((frame.function, frame.line) for frame in frames),
    )


def recompile_limit(failure: str) -> str:
    """Name the limit that a failure hit, such as `recompile_limit (8)`, or return ''."""
    if not (reached := _LIMIT_REACHED.match(failure)):
        return ""
    kind = re.search(r"Limit type: (\w+)", failure)
    value = re.search(r"currently set to (\d+)", failure)
    name = kind[1] if kind else reached[1] or "recompile_limit"
    return f"{name} ({value[1]})" if value else name


def listed_guards(message: str) -> list[str]:
    """List the failed guards in the error that `error_on_recompile` raises."""
    return re.findall(r"^ *- (!?[\d/]+: .*)", message, re.M)


def writes(message: str) -> list[Write]:
    """Parse Dynamo's list of side effects. Each has a traceback for every line that makes it."""
    found = []
    for part in message.split("=" * 40):
        if written := _WRITE.search(part):
            tracebacks = (re.sub(r"(?m)^ {4}", "", one) for one in part.split("*" * 8))
            lines = dict.fromkeys(map(_line_that_writes, tracebacks))
            found.append(Write(written[2], written[1], "\n".join(lines)))
    return found


def _line_that_writes(traceback: str) -> str:
    callers = (frame for frame in reversed(stack(traceback)) if frame.function != "__setattr__")
    return next((frame.code for frame in callers), "")


def last_line_of_code(message: str) -> str:
    """Return the source line at which a graph broke, from the traceback in Dynamo's message."""
    return next((frame.code for frame in reversed(stack(message)) if frame.code), "")


def hints(message: str) -> list[str]:
    """Return the first line of each of Dynamo's `Hint:` paragraphs."""
    return [hint.strip() for hint in re.findall(r"^ *Hint: (.+)", message, re.M)]


@lru_cache(maxsize=64)
def device_name(description: str) -> str:
    """Shorten `device(type='cuda', index=0)` to `cuda:0`."""
    found = re.fullmatch(r"device\(type='(\w+)'(?:, index=(\d+))?\)", description)
    return ":".join(filter(None, found.groups())) if found else description
