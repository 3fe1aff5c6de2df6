"""Working out which adapter each request ran on, when a body names only a `model`."""

from collections.abc import Mapping
from itertools import count
from typing import NamedTuple

from whymiss import files, prose
from whymiss.errors import WhymissError
from whymiss.prefix.requests.model import Adapter, Request


class _Ask(NamedTuple):
    model: str
    request: int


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

    def named(self, name: str, number: int | None, path: str | None) -> Adapter:
        """The adapter of a row that names one outright."""
        if (adapter := self._named.get((name, number, path))) is None:
            usual = self._ids.setdefault(name, len(self._ids) + 1)
            where = files.well_formed(path or self._path(name))
            adapter = Adapter(files.well_formed(name), usual if number is None else number, where)
            self._named[name, number, path] = adapter
        return adapter

    def ask_for(self, model: str, request: int) -> None:
        self._events.append(_Ask(model, request))

    def load(self, name: str, path: str, in_place: bool) -> None:
        self._events.append(_Load(name, path, in_place))

    def settle(self, requests: list[Request], tokenizer_name: str) -> list[str]:
        """Give each request that named a model its adapter, and return what was assumed."""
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
                requests[event.request].adapter = loaded[event.model]

        notes = []
        if models and self._base_model not in (None, *models):
            notes.append(
                f"No request names base_model={self._base_model!r}, so "
                f"{prose.listing(map(repr, models))} ran as adapters."
            )
        if guessed and len(models) > 1:
            notes.append(
                f"Assumed that {prose.listing(map(repr, bases))} is the base model, and that every "
                "other model is a LoRA adapter. Pass base_model= or adapters= to say otherwise."
            )
        if self._assumed:
            notes.append(
                f"The log does not say where {prose.listing(dict.fromkeys(self._assumed))} first "
                "came from, so the path is assumed to be adapters/NAME. Pass adapters= to give it."
            )
        return notes

    def _bases(self, models: list[str], tokenizer_name: str) -> tuple[list[str], bool]:
        """The names of the base model, and whether they are a guess."""
        if self._base_model is not None:
            return [self._base_model], False
        known = {event.name for event in self._events if isinstance(event, _Load)}
        known |= self._paths.keys() | self._ids.keys()
        others = [model for model in models if model not in known]
        if self._listed or not others:
            return others, False
        short_name = tokenizer_name.rstrip("/").rpartition("/")[2]
        likely = [model for model in others if model in ("base", short_name) or "/" in model]
        return (likely or others)[:1], True

    def _path(self, name: str) -> str:
        if name not in self._paths:
            self._assumed.append(name)
        return self._paths.get(name, f"adapters/{name}")
