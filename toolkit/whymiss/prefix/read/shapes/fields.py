"""`fields=`: the user's word on where a row holds something."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from whymiss import prose
from whymiss.errors import WhymissError, check_choice
from whymiss.prefix.read.exchange import Labels
from whymiss.prefix.read.shapes import wrapping
from whymiss.prefix.read.shapes.survey import Spot
from whymiss.prefix.read.values import Row, plain_name

PROMPTS = ("messages", "prompt", "prompt_token_ids", "hash_ids")
COUNTS = ("cached_tokens", "prompt_tokens")
_NAMES = {
    **{name: name for name in (*PROMPTS, *COUNTS, *Labels.__struct_fields__)},
    **{name: name for name in ("request", "response", "usage", "tools", "system", "status")},
    **{name: name for name in ("path", "duration", "output_token_ids", "input_length")},
    **dict.fromkeys(("timestamp", "time", "start_time", "start"), "start"),
    **dict.fromkeys(("end_time", "end"), "end"),
    **dict.fromkeys(("latency", "duration_s"), "duration"),
    **dict.fromkeys(("session", "conversation", "conversation_id", "thread"), "session_id"),
    **dict.fromkeys(("reply", "output", "completion"), "response"),
    **dict.fromkeys(("input", "text"), "prompt"),
    "duration_ms": "duration",
    "body": "request",
    "lora": "adapter",
    "salt": "cache_salt",
}
_MOST_KEYS_SHOWN = 12


class NamedFields:
    def __init__(self, given: Mapping[str, str] | None) -> None:
        if given is not None and not isinstance(given, Mapping):
            raise WhymissError('fields must map names to paths, as in {"replica": "upstream.pod"}.')
        self._paths: dict[str, tuple[str, str, list[str]]] = {}
        self._met: set[str] = set()
        self._keys = ""
        for name, path in (given or {}).items():
            check_choice("A name in fields", name, sorted(_NAMES))
            if not isinstance(path, str) or not (steps := re.findall(r"[^.\[\]]+", path)):
                raise WhymissError(f"fields[{name!r}] must be a path such as 'a.b[0].c'.")
            if _NAMES[name] in self._paths:
                raise WhymissError(f"fields has both {self._paths[_NAMES[name]][0]} and {name}.")
            self._paths[_NAMES[name]] = name, path, steps

    def __bool__(self) -> bool:
        return bool(self._paths)

    def __contains__(self, fact: str) -> bool:
        return fact in self._paths

    @property
    def names_the_prompt(self) -> bool:
        return any(name in self._paths for name in ("request", *PROMPTS))

    @property
    def columns(self) -> set[str]:
        """The columns of a table that the paths start in."""
        paths = self._paths.values()
        return {plain_name(name) for _, path, steps in paths for name in (path, steps[0])}

    def found_in(self, record: Row) -> dict[str, Spot]:
        self._keys = self._keys or keys_of(record)
        found = {}
        for fact, (name, path, steps) in self._paths.items():
            value = wrapping.at(record, steps)
            if (value := record.get(plain_name(path)) if value is None else value) is not None:
                # The unit of a duration is in either name, and is otherwise the second.
                unit = f"{plain_name(steps[-1])}_ms" if name == "duration_ms" else steps[-1]
                found[fact] = Spot(value, plain_name(unit), path, record, ())
        self._met.update(found)
        return found

    def missing_prompt(self, record: Row) -> str | None:
        """Why a record is not a request, if `fields` said where one would be."""
        for fact in (*PROMPTS, "request"):
            if fact in self._paths:
                name, path, _ = self._paths[fact]
                return f"has no {name} at {path}, as fields says. It has {keys_of(record)}."
        return None

    def check_all_were_met(self) -> None:
        for fact, (name, path, _) in self._paths.items():
            if fact not in self._met and self._keys:
                raise WhymissError(
                    f"No row has {path}, which fields gives for {name}. The first has {self._keys}."
                )


def refusal(record: Row) -> str:
    """Why a record is not a request, and what to pass if it is."""
    leaves = list(_leaves(record, ""))
    sized = [
        (len(str(value)), path, value) for path, value in leaves if isinstance(value, str | list)
    ]
    _, path, value = max(sized, key=lambda leaf: leaf[0], default=(0, "PATH", ""))
    is_ids = isinstance(value, list) and all(isinstance(item, int) for item in value)
    name = "prompt" if isinstance(value, str) or is_ids else "messages"
    return (
        f"is not a request: it has {keys_of(record)}, and none of them looks like messages, a "
        f'prompt or token ids. Say where they are, as in fields={{"{name}": "{path}"}} '
        f"(--field {name}={path})."
    )


def keys_of(record: Row) -> str:
    paths = (prose.shorten(path, 60) for path, _ in _leaves(record, ""))
    return prose.listing(paths, _MOST_KEYS_SHOWN) or "no keys"


def _leaves(holder: Row, prefix: str, depth: int = 0) -> Iterator[tuple[str, Any]]:
    for key, given in holder.items():
        value = wrapping.opened(given)
        if isinstance(value, dict) and value and depth < 4:
            yield from _leaves(value, f"{prefix}{key}.", depth + 1)
        else:
            yield f"{prefix}{key}", value
