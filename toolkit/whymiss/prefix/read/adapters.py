"""Works out which model and adapter each request ran on, when a body names only a `model`."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from whymiss import files, prose
from whymiss.errors import WhymissError
from whymiss.findings import grouped
from whymiss.prefix.read.calls import AdapterLoad, Labels
from whymiss.prefix.read.values import as_text
from whymiss.prefix.requests.model import Adapter, Request
from whymiss.sensitive import Sensitive, fill

_Names = tuple[str | None, str | None]


class ModelUse(NamedTuple):
    """Pairs a request with the model that it asked for and the one that answered."""

    request: Request
    asked: str | None
    served: str | None
    """The model that the reply names."""


class Adapters:
    """Collects a log's model names and adapter loads, and assigns each request its weights."""

    def __init__(self, paths: Mapping[str, object] | None, base_model: str | None) -> None:
        if paths is not None and not isinstance(paths, Mapping):
            raise WhymissError(
                'must map names to paths, as in {"sql": "adapters/sql"}.', option="adapters"
            )
        self.events: list[ModelUse | AdapterLoad] = []
        self.aliases: Sequence[str] = ()
        """The names of the base model, if a server's log gives them."""
        self.share_a_pool = False
        """Whether the requests went to one server, on which all but one model are adapters."""
        self._listed = paths is not None
        self._paths = {name: str(path) for name, path in (paths or {}).items()}
        self._base_model = base_model
        self._named: dict[object, Adapter] = {}
        self._ids: dict[str, int] = {}
        self._assumed: list[str] = []

    def named_by(self, labels: Labels) -> Adapter | None:
        """Return the adapter of a row that names one outright, if only by its path or its id."""
        lora = labels.lora_request or labels
        number, path = lora.lora_int_id, lora.lora_path
        name = lora.lora_name or as_text(labels.adapter) or path or (number and f"lora-{number}")
        if not name:
            return None
        if (adapter := self._named.get((name, number, path))) is None:
            usual = self._ids.setdefault(name, len(self._ids) + 1)
            where = files.well_formed(path or self._path(name))
            adapter = Adapter(files.well_formed(name), usual if number is None else number, where)
            self._named[name, number, path] = adapter
        return adapter._replace(reloads=labels.lora_reloads) if labels.lora_reloads else adapter

    def assign(self, requests: list[Request], tokenizer_name: str) -> list[str]:
        """Give each request that named a model its adapter or base, and return what was assumed."""
        known = {one.lora_name for one in self.events if isinstance(one, AdapterLoad)}
        known |= self._paths.keys() | self._ids.keys()
        uses = [one for one in self.events if isinstance(one, ModelUse)]
        served = _served_models({one[1:] for one in uses})

        def model_of(use: ModelUse) -> str | None:
            if use.request.adapter or use.request.base_model == (name := use.asked or use.served):
                return None
            if name not in known and self._base_model is None:
                name = served[use[1:]]
            return name and files.well_formed(self.aliases[0] if name in self.aliases else name)

        models = list(dict.fromkeys(filter(None, map(model_of, uses))))
        # vLLM's reply names the model that was asked for, and counts no cache writes.
        is_hosted = any(all(pair) and pair[0] != pair[1] for pair in served)
        is_hosted |= any(request.observed_written for request in requests)
        others = [model for model in models if model not in known]
        bases, guessed = self._bases(others, tokenizer_name, is_hosted)
        ids = count(len(self._ids) + 1)
        loaded: dict[str, Adapter] = {}
        reloads: dict[str, int] = {}
        for event in self.events:
            if isinstance(event, AdapterLoad):
                name, path = event.lora_name, event.lora_path
                earlier = loaded.get(name) if event.load_inplace else None
                reloads[path] = reloads.get(path, 0) + bool(earlier and earlier.path == path)
                number = earlier.id if earlier else next(ids)
                loaded[name] = Adapter(name, number, path, reloads[path])
            elif (model := model_of(event)) in bases:
                event.request.base_model = model
            elif model:
                if model not in loaded:
                    loaded[model] = Adapter(model, next(ids), self._path(model))
                event.request.adapter = loaded[model]
        # An adapter, and a request that names no model, is taken to run on the first.
        in_use = list(dict.fromkeys(filter(None, [*bases, *(one.base_model for one in requests)])))
        for request in requests if in_use else ():
            request.base_model = request.base_model or in_use[0] if len(in_use) > 1 else None
        return self._notes(models, in_use, guessed)

    def _notes(self, models: list[str], bases: list[str], guessed: bool) -> list[str]:
        def names(items: Iterable[str]) -> Sensitive:
            return Sensitive(prose.listing(map(repr, items)))

        notes = []
        if models and self._base_model not in (None, *models):
            sentence = "No request names base_model={}, so {} ran as adapters."
            notes.append(fill(sentence, Sensitive(repr(self._base_model)), names(models)))
        if len(bases) > 1:
            sentence = "Took {} for different base models, each with its own cache. "
            notes.append(
                fill(sentence + "Pass base_model= if the rest are adapters.", names(bases))
            )
        elif guessed and len(models) > 1:
            sentence = (
                "Assumed that {} is the base model, and that every other model is a LoRA adapter. "
                "Pass base_model= or adapters= to say otherwise."
            )
            notes.append(fill(sentence, names(bases)))
        if self._assumed:
            sentence = (
                "The log does not say where {} first came from, so the path is assumed to be "
                "adapters/NAME. Pass adapters= to give it."
            )
            notes.append(fill(sentence, Sensitive(prose.listing(dict.fromkeys(self._assumed)))))
        return notes

    def _bases(self, names: list[str], tokenizer: str, is_hosted: bool) -> tuple[list[str], bool]:
        """Pick the base models among names that are no known adapter's. Say if it is a guess."""
        if self._base_model is not None:
            return [self._base_model], False
        if self.aliases and self.share_a_pool:
            return [self.aliases[0]], False
        if self._listed or self.aliases or (is_hosted and not self.share_a_pool):
            return names, False
        own = ("base", tokenizer.rstrip("/").rpartition("/")[2])
        likely = [name for name in names if name in own] or [name for name in names if "/" in name]
        if len(likely) == 1 or self.share_a_pool:
            return (likely or names)[:1], True
        return names, False

    def _path(self, name: str) -> str:
        if name not in self._paths:
            self._assumed.append(name)
        return self._paths.get(name, f"adapters/{name}")


def _served_models(pairs: set[_Names]) -> dict[_Names, str | None]:
    """Name the model behind each pair of the name that was asked for and the one in the reply.

    A reply may give the version, or a router's choice. A gateway's may give only its own alias.
    """
    replies = grouped((pair for pair in pairs if pair[1]), lambda pair: pair[0])
    models = {}
    for asked, served in pairs:
        names = [str(name) for _, name in replies[asked]]
        is_version = len(names) == 1 and (asked or "") in names[0]
        models[asked, served] = names[0] if is_version else (len(names) > 1 and served) or asked
    return models
