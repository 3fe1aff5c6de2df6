"""One compile: its inputs and cache results, its guards, its graph, its code and its bytecode."""

from collections.abc import Callable

import ipywidgets
from markupsafe import Markup

from whymiss import prose
from whymiss.compiles import changes, names
from whymiss.compiles.model import Compile
from whymiss.compiles.recording import Recording
from whymiss.errors import WhymissError
from whymiss.views import bytecode, html, palette, widgets

_CACHES = {"aot": "AOTAutograd cache", "fx": "FX graph cache"}
_MOST_INPUTS = 30


def live(recording: Recording, which: str | int) -> ipywidgets.Widget:
    """`which` is an id, or a position where ids repeat. A tab is drawn when it is first opened."""
    position = recording._position(which) if isinstance(which, str) else which
    compiled = recording._trace.compiles[position]
    makers: dict[str, Callable[[], ipywidgets.Widget]] = {
        "Summary": lambda: widgets.text(_summary(compiled)),
        **{title: _lazily(text) for title, text in _texts(compiled).items()},
        "Bytecode": lambda: _bytecode(recording, position),
    }
    return widgets.lazy_tabs(makers)


def still(compiled: Compile, redact: bool) -> Markup:
    texts = {} if redact else _texts(compiled)
    return html.join([_summary(compiled), *(html.fold(t, text()) for t, text in texts.items())])


def _texts(compiled: Compile) -> dict[str, Callable[[], Markup]]:
    def text(content: str, language: str | None, about: str, otherwise: str) -> Markup:
        return html.note(about) + html.code(content, language) if content else html.empty(otherwise)

    return {
        "Guards": lambda: text(
            compiled.guards.strip(),
            None,
            "What Dynamo checks before it reuses this compile.",
            "This attempt made no guards.",
        ),
        "FX graph": lambda: text(
            compiled.graph,
            "python",
            "The tensor operations that Dynamo traced.",
            "This attempt made no graph.",
        ),
        "Generated code": lambda: text(
            "\n\n".join(compiled.code),
            "python",
            "What Inductor wrote for the graph.",
            "Inductor wrote no code for this compile.",
        ),
    }


def _lazily(text: Callable[[], Markup]) -> Callable[[], ipywidgets.Widget]:
    return lambda: widgets.text(text())


def _bytecode(recording: Recording, position: int) -> ipywidgets.Widget:
    try:
        return bytecode.live(recording._bytecode_at(position))
    except WhymissError as error:
        return widgets.text(html.empty(str(error)))


def _summary(compiled: Compile) -> Markup:
    lookups = [
        (
            _CACHES[lookup.cache],
            html.chip(lookup.result, palette.OUTCOMES[lookup.result]),
            html.tag("span.wm-value", lookup.key or lookup.detail),
        )
        for lookup in compiled.lookups
    ]
    phases = [
        (html.chip(*palette.PHASES[phase]), prose.seconds(compiled.phases[phase]))
        for phase in palette.PHASES
        if phase in compiled.phases
    ]
    tensors = sorted(compiled.inputs, key=lambda tensor: tensor.is_weight)
    inputs = [
        (
            names.of_source(tensor.source, compiled),
            changes.shape_text(changes.traced_shape(tensor, compiled)),
            tensor.dtype,
            tensor.device,
        )
        for tensor in tensors[:_MOST_INPUTS]
    ]
    more = len(tensors) - _MOST_INPUTS
    return html.join(
        [
            html.grid(["cache", "result", "key"], lookups)
            if lookups
            else html.note("No disk cache was consulted."),
            html.grid(["phase", "time"], phases) if phases else None,
            html.grid(["input", "shape", "dtype", "device"], inputs) if inputs else None,
            html.note(f"And {prose.count(more, 'more input')}.") if more > 0 else None,
        ]
    )
