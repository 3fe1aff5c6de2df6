"""Offer the samples, and the files beside the notebook, to someone who has chosen nothing yet."""

from collections.abc import Callable
from itertools import islice
from pathlib import Path

import ipywidgets

from whymiss.render import controls
from whymiss.report import Heading, Remark

_PACKAGE = Path(__file__).parents[2]
# A wheel carries the samples inside the package, and a checkout beside it.
_HOMES = (Path("data"), Path("../data"), _PACKAGE / "starter/data", _PACKAGE.parents[1] / "data")
_SAMPLES = {
    "multi-lora.jsonl": ("A request log", "Three adapters share a prompt, and a clock breaks it."),
    "traces/recompiles.log.gz": ("A torch trace", "Why a function compiled more than once."),
    "sweep-tiny.json.gz": ("A sweep", "A first call's time, from each state of the caches."),
    "vllm": ("A vLLM server", "Its logs, cache folder, KV events and metrics, read as one."),
}
_SUFFIXES = {".jsonl", ".json", ".log", ".csv", ".parquet", ".tar", ".zip"}
_SUFFIXES |= {".gz", ".tgz", ".bz2", ".xz", ".zst"}
_MOST_SUGGESTED = 50


def cards(choose: Callable[[str], None]) -> ipywidgets.Widget:
    def card(path: Path, title: str, about: str) -> ipywidgets.Widget:
        button = ipywidgets.Button(description=title, layout={"width": "auto"})
        button.on_click(lambda _: choose(str(path)))
        return ipywidgets.VBox([button, controls.text(Remark(about))]).add_class("wm-sample")

    offered = [card(path, *_SAMPLES[name]) for name, path in _samples().items()]
    return ipywidgets.VBox([controls.text(Heading("Or try a sample")), controls.row(*offered)])


def suggested_paths() -> list[str]:
    found = []
    for folder in map(Path, (".", "data", "../data")):
        paths = (path for path in folder.glob("[!.]*") if path.suffix in _SUFFIXES)
        found += sorted(map(str, islice(paths, _MOST_SUGGESTED)))
    return list(dict.fromkeys([*found, *map(str, _samples().values())]))


def _samples() -> dict[str, Path]:
    homes = (home for home in _HOMES if all((home / name).exists() for name in _SAMPLES))
    return {name: home / name for home in islice(homes, 1) for name in _SAMPLES}
