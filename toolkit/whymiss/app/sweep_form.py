"""Build the Compile tab's form, and turn its settings into a sweep."""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType
from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython

from whymiss.app import python_line
from whymiss.compiles.results import Recording
from whymiss.compiles.sweeps.measurements import DEFAULT_VARIANT, STATES, Shape, parse_shapes
from whymiss.errors import WhymissError
from whymiss.render import controls
from whymiss.report import Heading
from whymiss.runtime.sweep.request import PRESETS
from whymiss.runtime.sweep.run import SweepRun

INPUTS_EXAMPLE = "torch.randn(shape), torch.ones(shape)"

_MOST_TAKEN = 4
_LABELLED = {"description_width": "4.5em"}
_FITTED = {"description_width": "initial"}


class SweepForm(ipywidgets.VBox):
    def __init__(self) -> None:
        self.model = ipywidgets.Combobox(
            "tiny",
            options=["tiny", "distilbert/distilgpt2"],
            description="Model",
            placeholder="tiny, a variable or a Hugging Face name",
            style=_LABELLED,
            layout={"width": "32em"},
        )
        self.inputs = ipywidgets.Text(
            description="Inputs",
            placeholder=f"guessed, or as in {INPUTS_EXAMPLE}",
            style=_LABELLED,
            layout={"width": "32em"},
        )
        self._variables = _NamePicker("or a variable", self.model)
        self._recordings = _NamePicker("or a recording's calls", self.inputs)
        self.shapes = ipywidgets.Text(
            "1x8, 1x32", description="Shapes", style=_LABELLED, layout={"width": "18em"}
        )
        self.device = ipywidgets.Dropdown(
            options=["auto", "cpu", "cuda"],
            description="Device",
            style=_FITTED,
            layout={"width": "10em"},
        )
        self.dynamic = _checkbox("dynamic shapes", False, "Let the shapes share one graph")
        self.training = _checkbox("training", False, "Time a forward and a backward pass")
        self.states = {state: _checkbox(state, True, about) for state, about in STATES.items()}
        self.variants = {
            name: _checkbox(name, name == DEFAULT_VARIANT, about)
            for name, (_, about) in PRESETS.items()
        }
        super().__init__(
            [
                controls.text(Heading("What to compile")),
                controls.row(self.model, self._variables),
                controls.row(self.inputs, self._recordings),
                controls.row(self.shapes, self.device, self.dynamic, self.training),
                controls.text(Heading("Which caches to start from, and how to compile")),
                controls.row(_label("States"), *self.states.values()),
                controls.row(_label("Variants"), *self.variants.values()),
            ]
        )
        self.refresh()

    def refresh(self) -> None:
        """List the notebook's variables as they are now."""
        self._variables.offer(_model_names())
        self._recordings.offer(_recording_names())

    def run(self) -> SweepRun:
        states = [state for state, box in self.states.items() if box.value]
        variants = {name: PRESETS[name][0] for name, box in self.variants.items() if box.value}
        if not (states and variants):
            raise WhymissError(f"Tick at least one {'variant' if states else 'state'}.")
        model = _resolve_model(self.model.value.strip())
        inputs = self._read_inputs(model)
        return SweepRun(
            model,
            parse_shapes(self.shapes.value),
            states,
            self.device.value,
            inputs,
            self.dynamic.value,
            variants=variants,
            backward=self.training.value,
        )

    def code(self) -> str:
        """Write the call that runs this sweep."""
        name, text = self.model.value.strip(), self.inputs.value.strip()
        options: dict[str, object] = {
            "shapes": parse_shapes(self.shapes.value),
            "states": [state for state, box in self.states.items() if box.value],
            "device": self.device.value,
            "dynamic": self.dynamic.value,
            "backward": self.training.value,
        }
        model = name if isinstance(_resolve_model(name), str) else python_line.Source(name)
        ticked = [variant for variant, box in self.variants.items() if box.value]
        if ticked != [DEFAULT_VARIANT]:
            ways = {variant: PRESETS[variant][0] for variant in ticked}
            options["variants"] = {
                variant: ... if callable(way) else way for variant, way in ways.items()
            }
        if text:
            is_of_shape = re.search(r"\bshape\b", text) and not text.startswith("lambda")
            is_function = text.startswith("lambda") or callable(_resolve_model(text))
            options["inputs"] = python_line.Source(
                text if is_function else f"lambda shape: ({text})" if is_of_shape else "..."
            )
        return python_line.call("sweep", model, **options)

    def doubt(self) -> str:
        """Say how Model was read, where it looks like a mistyped variable."""
        name = self.model.value.strip()
        looks_like_one = all(map(str.isidentifier, name.split("."))) and name != "tiny"
        if looks_like_one and isinstance(_resolve_model(name), str) and not Path(name).exists():
            return f"There is no variable or folder named {name}, so it was tried on Hugging Face. "
        return ""

    def _read_inputs(self, model: object) -> object:
        """Evaluate the Inputs box. If the inputs have their own shapes, put those in Shapes."""
        if not (text := self.inputs.value.strip()):
            return None
        from whymiss.runtime import models

        inputs = models.parse_inputs(text, model, _namespace())
        if inputs.shapes:
            self.shapes.value = _format_shapes(_usable_shapes(self.shapes.value, inputs.shapes))
        return inputs.make


class _NamePicker(ipywidgets.Dropdown):
    """Lists variable names, and copies the chosen one into a text box."""

    def __init__(self, label: str, field: ipywidgets.Text) -> None:
        super().__init__(description=label, style=_FITTED, layout={"width": "20em"})
        self._field = field
        self.observe(self._fill, "value")

    def offer(self, names: list[str]) -> None:
        prompt = "choose…" if names else "none yet"
        self.options = [(prompt, ""), *((name, name) for name in names)]
        self.value, self.disabled = "", not names

    def _fill(self, _change: object) -> None:
        if self.value:
            self._field.value, self.value = self.value, ""


def _usable_shapes(text: str, possible: list[Shape]) -> list[Shape]:
    """Return the typed shapes if all are possible, or else the first few that are."""
    with suppress(WhymissError):
        if set(typed := parse_shapes(text)) <= set(possible):
            return typed
    return possible[:_MOST_TAKEN]


def _format_shapes(shapes: list[Shape]) -> str:
    return ", ".join("x".join(map(str, shape)) for shape in shapes)


def _label(text: str) -> ipywidgets.Label:
    return ipywidgets.Label(text, layout={"width": "4.5em", "justify_content": "flex-end"})


def _checkbox(label: str, value: bool, about: str) -> ipywidgets.Checkbox:
    box = ipywidgets.Checkbox(value, description=label, indent=False, layout={"width": "auto"})
    return controls.with_tooltip(box, about)


def _model_names() -> list[str]:
    """List the notebook's modules, and then the functions that it defines."""
    nn = sys.modules.get("torch.nn")
    functions = _names_where(
        lambda value: type(value) is FunctionType and value.__module__ == "__main__"
    )
    return [
        *_names_where(lambda value: bool(nn and issubclass(type(value), nn.Module))),
        *functions,
    ]


def _recording_names() -> list[str]:
    return _names_where(lambda value: type(value) is Recording)


def _resolve_model(name: str) -> object:
    """Look up a variable such as `net.encoder`, or else return the name itself."""
    first, *path = name.split(".")
    found = _namespace().get(first)
    for part in path:
        found = getattr(found, part, None)
    return found if callable(found) and name != "tiny" else name


def _names_where(matches: Callable[[Any], bool]) -> list[str]:
    return [name for name, value in _namespace().items() if name[:1] != "_" and matches(value)]


def _namespace() -> dict[str, Any]:
    return dict(getattr(get_ipython(), "user_ns", {}))
