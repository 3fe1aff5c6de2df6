"""Renders a chat template to the same text as transformers, without its cost in each call."""

import inspect
import json
from collections.abc import Callable
from functools import cache, cached_property
from importlib import import_module
from typing import Any, NoReturn

import jinja2.sandbox

Turn = dict[str, Any]

_PASSED_ON = {"add_generation_prompt", "documents"}
"""The arguments of `apply_chat_template` that only go to the template."""
_MOST_SHAPES = 1_000


@cache
def compiled(template: str) -> jinja2.Template:
    """Compile a template as transformers does. Jinja's own tojson would sort keys."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False} | options
    )
    environment.globals["raise_exception"] = _refuse
    return _with_cached_checks(environment).from_string(template)


def _with_cached_checks(sandbox: Any) -> jinja2.Environment:
    """Copy a sandbox, so that it checks each attribute of each type once and not at each use."""
    copy: jinja2.Environment = sandbox.overlay()
    verdicts: dict[tuple[type, str], bool] = {}

    def is_safe_attribute(owner: object, name: str, value: object) -> bool:
        if (key := (type(owner), name)) not in verdicts:
            verdicts[key] = sandbox.is_safe_attribute(owner, name, value)
        return verdicts[key]

    vars(copy)["is_safe_attribute"] = is_safe_attribute
    return copy


class ChatRenderer:
    """Renders chats without `apply_chat_template`, which copies each message twice.

    That rests on its private names. So the first chat of each shape goes both ways, and if the
    texts differ, all chats of that shape are left to transformers.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._apply = tokenizer.apply_chat_template
        self._agrees: dict[object, bool] = {}
        home = getattr(self._apply, "__module__", None) or ""
        self._is_stock = home.startswith("transformers.tokenization_utils")
        if self._is_stock:
            self._helpers = import_module("transformers.utils.chat_template_utils")
            self._special_tokens = dict(tokenizer.special_tokens_map)
            self._reserved = inspect.signature(self._apply).parameters.keys() - _PASSED_ON
            self._templates: Callable[[str], jinja2.Template] = cache(self._compile)

    def render(self, template: str, turns: list[Turn], tools: object, options: Turn) -> str:
        is_usual = self._is_stock and self._reserved.isdisjoint(options)
        shape = template, tools is None, frozenset(options), frozenset().union(*turns)
        if is_usual and self._agrees.get(shape):
            text = self._directly(template, turns, tools, options)
            if text is not None:
                return text
        arguments = options | {"tools": tools, "chat_template": template, "tokenize": False}
        text = str(self._apply(turns, **arguments))
        if is_usual and shape not in self._agrees and len(self._agrees) < _MOST_SHAPES:
            self._agrees[shape] = text == self._directly(template, turns, tools, options)
        return text

    def _directly(
        self, template: str, turns: list[Turn], tools: object, options: Turn
    ) -> str | None:
        """Render a chat, or return None on any failure, which transformers then reports."""
        if max(map(len, turns), default=0) > 2:  # More than a role and its content.
            if self._drops_nulls:
                turns = [
                    {key: value for key, value in turn.items() if value is not None}
                    for turn in turns
                ]
            turns = getattr(self._helpers, "_alias_reasoning_fields", list)(turns)
        given = {"messages": turns, "tools": tools}
        defaults = {"documents": None, "add_generation_prompt": False}
        try:
            return self._templates(template).render(
                self._special_tokens | defaults | options | given
            )
        except Exception:
            return None

    @cached_property
    def _drops_nulls(self) -> bool:
        """Tell whether this release of transformers removes a message's fields that are None."""
        turn = {"role": "user", "content": "", "name": None}
        counting = "{{ messages[0] | length }}"
        return str(self._apply([turn], chat_template=counting, tokenize=False)) == "2"

    def _compile(self, template: str) -> jinja2.Template:
        sandbox = self._helpers._compile_jinja_template(template).environment
        return _with_cached_checks(sandbox).from_string(template)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)
