"""Working out which model and adapter each request ran on, when a body names only a `model`."""

import re
from collections.abc import Iterable, Mapping
from itertools import count
from typing import NamedTuple

from whymiss import files, prose
from whymiss.errors import WhymissError
from whymiss.prefix.read.exchange import Labels
from whymiss.prefix.read.values import word
from whymiss.prefix.requests.model import Adapter, Request
from whymiss.quotes import Quote, say

_HOSTED = re.compile(
    r"(^|[/.:])(gpt-\d|chatgpt-|o\d($|-)|claude-|gemini-|grok-|deepseek-(chat|rea))"
)
_OPEN_WEIGHTS = re.compile(
    r"[\W_]\d+(\.\d+|x\d+)?[bm]($|[\W_])|(^|/)(deepseek|glm|kimi|minimax|mi[sx]tral|phi|qwen)[-\d]"
)
_TUNED = re.compile(r"lora|adapter|(^|[\W_])(s?ft|dpo|tuned|finetuned?)($|[\W_])")


class _Ask(NamedTuple):
    model: str
    request: Request


class _Load(NamedTuple):
    name: str
    path: str
    in_place: bool


class Adapters:
    def __init__(self, paths: Mapping[str, object] | None, base_model: str | None) -> None:
        if paths is not None and not isinstance(paths, Mapping):
            raise WhymissError('adapters must map names to paths, as in {"sql": "adapters/sql"}.')
        self._listed = paths is not None
        self._paths = {name: str(path) for name, path in (paths or {}).items()}
        self._base_model = base_model
        self._events: list[_Ask | _Load] = []
        self._named: dict[object, Adapter] = {}
        self._ids: dict[str, int] = {}
        self._assumed: list[str] = []

    def of(self, labels: Labels) -> Adapter | None:
        """The adapter of a row that names one outright, if only by its path or its id."""
        lora = labels.lora_request or labels
        number, path = lora.lora_int_id, lora.lora_path
        name = lora.lora_name or word(labels.adapter) or path or (number and f"lora-{number}")
        if not name:
            return None
        if (adapter := self._named.get((name, number, path))) is None:
            usual = self._ids.setdefault(name, len(self._ids) + 1)
            where = files.well_formed(path or self._path(name))
            adapter = Adapter(files.well_formed(name), usual if number is None else number, where)
            self._named[name, number, path] = adapter
        return adapter._replace(reloads=labels.lora_reloads) if labels.lora_reloads else adapter

    def ask_for(self, model: str, request: Request) -> None:
        self._events.append(_Ask(model, request))

    def load(self, name: str, path: str, in_place: bool) -> None:
        self._events.append(_Load(name, path, in_place))

    def settle(self, requests: list[Request], tokenizer_name: str) -> list[str]:
        """Give each request that named a model its adapter or base, and return what was assumed."""
        models = list(dict.fromkeys(ask.model for ask in self._events if isinstance(ask, _Ask)))
        bases, guessed = self._bases(models, tokenizer_name)
        ids = count(len(self._ids) + 1)
        loaded: dict[str, Adapter] = {}
        reloads: dict[str, int] = {}
        for event in self._events:
            if isinstance(event, _Load):
                name, path, in_place = event
                earlier = loaded.get(name) if in_place else None
                reloads[path] = reloads.get(path, 0) + bool(earlier and earlier.path == path)
                number = earlier.id if earlier else next(ids)
                loaded[name] = Adapter(name, number, path, reloads[path])
            elif event.model not in bases:
                if event.model not in loaded:
                    loaded[event.model] = Adapter(event.model, next(ids), self._path(event.model))
                event.request.adapter = loaded[event.model]
            else:
                event.request.base_model = event.model
        # An adapter, and a request that names no model, is taken to run on the first.
        in_use = list(dict.fromkeys(filter(None, [*bases, *(one.base_model for one in requests)])))
        for request in requests if in_use else ():
            request.base_model = request.base_model or in_use[0] if len(in_use) > 1 else None
        return self._notes(models, in_use, guessed)

    def _notes(self, models: list[str], bases: list[str], guessed: bool) -> list[str]:
        def names(items: Iterable[str]) -> Quote:
            return Quote(prose.listing(map(repr, items)))

        notes = []
        if models and self._base_model not in (None, *models):
            sentence = "No request names base_model={}, so {} ran as adapters."
            notes.append(say(sentence, Quote(repr(self._base_model)), names(models)))
        if len(bases) > 1:
            sentence = "Took {} for different base models, each with its own cache"
            if guessed and set(models) - set(bases):
                sentence += ", and every other model for a LoRA adapter of the first"
            advice = ". Pass base_model= if all but one are adapters."
            notes.append(say(sentence + advice, names(bases)))
        elif guessed and len(models) > 1:
            sentence = (
                "Assumed that {} is the base model, and that every other model is a LoRA adapter. "
                "Pass base_model= or adapters= to say otherwise."
            )
            notes.append(say(sentence, names(bases)))
        if self._assumed:
            sentence = (
                "The log does not say where {} first came from, so the path is assumed to be "
                "adapters/NAME. Pass adapters= to give it."
            )
            notes.append(say(sentence, Quote(prose.listing(dict.fromkeys(self._assumed)))))
        return notes

    def _bases(self, models: list[str], tokenizer_name: str) -> tuple[list[str], bool]:
        """The names of the base models, and whether they are a guess."""
        if self._base_model is not None:
            return [self._base_model], False
        known = {event.name for event in self._events if isinstance(event, _Load)}
        known |= self._paths.keys() | self._ids.keys()
        others = [model for model in models if model not in known]
        if self._listed or not others:
            return others, False
        if len(whole := whole_models(others)) > 1:
            return whole, True
        short_name = tokenizer_name.rstrip("/").rpartition("/")[2]
        likely = [model for model in others if model in ("base", short_name) or "/" in model]
        likely.sort(key=lambda model: "/" in model and model not in whole)
        return (likely or whole or others)[:1], True

    def _path(self, name: str) -> str:
        if name not in self._paths:
            self._assumed.append(name)
        return self._paths.get(name, f"adapters/{name}")


def is_hosted(model: str) -> bool:
    """Whether a name is that of a model which only its maker serves."""
    return _HOSTED.search(model.lower()) is not None


def whole_models(names: list[str]) -> list[str]:
    """The names that are plainly a model's: a hosted one's, or with a size or a family in them.

    An adapter is often named for its model, with a word added.
    """
    short = {name: name.lower().rpartition("/")[2] for name in names}
    sized = [
        name
        for name in names
        if _OPEN_WEIGHTS.search(name.lower()) and not _TUNED.search(short[name])
    ]
    stems = {short[name] for name in sized}

    def extends_another(name: str) -> bool:
        cuts = (found.start() for found in re.finditer(r"[\W_](?!(instruct|it|chat)$)", name[:200]))
        return any(name[:cut] in stems for cut in cuts)

    plain = {name for name in sized if not extends_another(short[name])}
    return [name for name in names if name in plain or is_hosted(name)]
