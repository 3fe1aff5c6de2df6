"""Pickle the user's objects for a worker, wherever they were defined.

cloudpickle copies what a notebook or a script defines. That is not enough for Dynamo, which
looks a function's globals up in its module and quotes its source, so both travel too.
"""

import io
import linecache
import marshal
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from whymiss.errors import WhymissError


@dataclass(frozen=True, repr=False)
class Payload:
    """Holds the user's objects as bytes, so that an executor's own pickler never sees them."""

    data: bytes
    path: list[str]

    def load(self) -> Any:
        """Unpickle the contents. It adds to `__main__`, so call it only in a worker of ours."""
        sys.path += [folder for folder in self.path if folder not in sys.path]
        unpickler = pickle.Unpickler(io.BytesIO(self.data))
        contents, (definitions, sources) = unpickler.load(), unpickler.load()
        for definition in definitions:
            _install(definition)
        for filename, lines in sources.items():
            linecache.cache[filename] = (0, None, lines, filename)
        return contents


Reducer = Callable[[Any], Any]
"""Gives what `__reduce__` would for an object that needs help, and NotImplemented for others."""


def dump(contents: object, description: str, reducer: Reducer | None = None) -> Payload:
    """Pickle `contents` for a worker. `description` names them if that fails."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, reducer)
    try:
        pickler.dump(contents)
        definitions = list(pickler.definitions)
        files = {item.__code__.co_filename for item in definitions if hasattr(item, "__code__")}
        pickler.dump((definitions, {name: linecache.getlines(name) for name in files}))
    except Exception as error:
        raise WhymissError(
            f"{description} cannot be sent to a worker process: {error}. "
            "Remove that object from it, or from the globals that its code names."
        ) from error
    finally:
        for module in pickler.registered:
            cloudpickle.unregister_pickle_by_value(module)
    return Payload(buffer.getvalue(), list(sys.path))


class _Pickler(cloudpickle.Pickler):
    """Records the functions and classes whose modules a worker could not import."""

    def __init__(self, file: io.BytesIO, reducer: Reducer | None) -> None:
        super().__init__(file)
        self._reducer = reducer
        self.definitions: list[Any] = []
        self.registered: list[ModuleType] = []
        self._importable: dict[str, bool] = {"__main__": False}

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):
            # cloudpickle would drop the file's name, by which Dynamo says where a graph breaks.
            return marshal.loads, (marshal.dumps(obj),)
        if type(obj) is not ModuleType and issubclass(type(obj), ModuleType):
            # cloudpickle takes only plain modules, and torch's config modules are not.
            return import_module, (obj.__name__,)
        reduced = self._reducer(obj) if self._reducer else NotImplemented
        if reduced is not NotImplemented:
            return obj.__qualname__ if self._is_importable_by_name(obj) else reduced
        if isinstance(obj, FunctionType | type) and not self._can_import(_module_name(obj)):
            self.definitions.append(obj)
        return super().reducer_override(obj)

    def _is_importable_by_name(self, obj: Any) -> bool:
        """Return whether importing the function's module gives this same object."""
        if not isinstance(obj, FunctionType) or not self._can_import(obj.__module__ or "__main__"):
            return False
        found: Any = sys.modules.get(obj.__module__)
        for name in obj.__qualname__.split("."):
            found = getattr(found, name, None)
        return found is obj

    def _can_import(self, name: str) -> bool:
        if name not in self._importable:
            package = name.partition(".")[0]
            found = any(finder.find_spec(package, None) for finder in sys.meta_path)
            self._importable[name] = found
            by_value = cloudpickle.list_registry_pickle_by_value()
            if not found and name in sys.modules and name not in by_value:
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self.registered.append(sys.modules[name])
        return self._importable[name]


def _module_name(definition: Any) -> str:
    """Return a definition's module. Its globals decide, as functools.wraps copies `__module__`."""
    namespace = getattr(definition, "__globals__", {})
    return str(namespace.get("__name__") or definition.__module__ or "__main__")


def _install(definition: Any) -> None:
    """Put an unpickled definition and its globals in the module where Dynamo will look."""
    name = _module_name(definition)
    # Importing a dotted name, as Dynamo does, needs its parents.
    for parent in [name.rsplit(".", depth)[0] for depth in range(name.count(".") + 1)]:
        sys.modules.setdefault(parent, ModuleType(parent))
    namespace = vars(sys.modules[name])
    copied = getattr(definition, "__globals__", {})
    namespace.update({key: value for key, value in copied.items() if not key.startswith("__")})
    if definition.__qualname__.isidentifier():
        namespace.setdefault(definition.__qualname__, definition)
