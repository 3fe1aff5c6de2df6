"""The workbench's one place to open anything, compare it with what came before, and keep it."""

from itertools import islice
from pathlib import Path
from typing import NamedTuple

import ipywidgets

from whymiss import loading, views
from whymiss.app.door import reading
from whymiss.app.door.fields import Chosen, FileField
from whymiss.app.door.options import ReplayOptions
from whymiss.app.door.reading import ReadAs
from whymiss.app.exports import Exports
from whymiss.investigation.result import Investigation
from whymiss.prefix.results.replay import Replay
from whymiss.quotes import say
from whymiss.report import Remark, Report, for_showing
from whymiss.results import Result
from whymiss.views.render import controls, jobs, widgets

_INVITATION = (
    "Choose or upload a request log, a torch trace, a server's log, cache folder, KV events or "
    "metrics, or a saved result. A folder, an archive or several files are read as one "
    "investigation. To compare two, open one and then the other."
)
_ALONE = "nothing"
_MOST_KEPT = 5
_FOLDERS = (".", "data", "../data")
_SAMPLE_FOLDERS = ("data/vllm", "../data/vllm")
_SUFFIXES = {".jsonl", ".json", ".log", ".csv", ".parquet", ".tar", ".zip"}
_SUFFIXES |= {".gz", ".tgz", ".bz2", ".xz", ".zst"}
_MOST_SUGGESTED = 50


class _Viewing(NamedTuple):
    name: str
    result: Result
    report: Report


class OpenTab(ipywidgets.VBox):
    def __init__(self) -> None:
        self.result: Result | None = None
        """What is on show."""
        self._kept: list[_Viewing] = []
        self._comparable: list[_Viewing] = []
        self._is_arranging = False
        path = ipywidgets.Combobox(
            description="File",
            placeholder="a file, a folder or an archive",
            options=_nearby(),
            continuous_update=False,
            style={"description_width": "initial"},
            layout={"width": "32em"},
        )
        self.file = FileField(path, self._choose, takes_several=True)
        self.button = ipywidgets.Button(description="Open", button_style="primary")
        self.way = _chooser("Read as")
        self.options = ReplayOptions(self._open)
        self.earlier = _chooser("Compare with")
        self.job = jobs.LongJob()
        self.exports = Exports()
        self.view = ipywidgets.VBox()
        self.button.on_click(lambda _: self._open() if self.way.value else self._choose())
        self.way.observe(lambda _: self._open(), "value")
        self.earlier.observe(lambda _: self._compare(), "index")
        self.file.children = [path, self.button, *self.file.children[1:]]
        self.job.message.observe(self._unfold_named_options, "value")
        choices = [self.file, self.way, self.options, self.earlier]
        super().__init__([*choices, self.job, self.exports, self.view])
        self._choose()

    def _choose(self) -> None:
        """Take what the field holds now. The last result goes at once, being another file's."""
        self.job.cancel()
        self._clear()
        controls.put(self.job.message, Remark(_INVITATION, "empty"))
        ways: list[ReadAs] = []
        with controls.reporting_errors(self.job.message):
            ways = reading.ways_to_read(chosen) if (chosen := self.file.chosen) else []
        self._offer(self.way, ways)
        controls.reveal(self.options, False)
        self.options.fit(None)
        self._open()

    def _open(self) -> None:
        chosen, way = self.file.chosen, self.way.value
        if self._is_arranging or not chosen or not way:
            return
        self._clear()
        # An investigation's options show once it is known to hold requests, or if any is set.
        is_set = way == ReadAs.EVIDENCE and bool(self.options.summary())
        controls.reveal(self.options, way == ReadAs.REQUESTS or is_set)
        self.job.start(
            f"Opening {chosen.name}", lambda say: self._read(chosen, way, say), self._keep
        )

    def _read(self, chosen: Chosen, way: ReadAs, tell: jobs.Say) -> _Viewing:
        has_options = way != ReadAs.ITSELF
        summary = self.options.summary() if has_options else ""
        result = reading.read(chosen, way, self.options.arguments() if has_options else {}, tell)
        result._origin = say("{}, with {}", chosen.title, summary) if summary else chosen.title
        return _Viewing(chosen.name, result, _worked_out(result, tell))

    def _keep(self, opened: _Viewing) -> None:
        result = opened.result
        self._comparable = [one for one in self._kept if one.result._diffs_with(result)]
        labels = [f"{for_showing(one.result._origin)}" for one in self._comparable]
        self._offer(self.earlier, [_ALONE, *labels])
        others = (one for one in self._kept if one.result._origin != result._origin)
        self._kept = [opened, *islice(others, _MOST_KEPT - 1)]
        replay = result.replay if isinstance(result, Investigation) else result
        if isinstance(replay, Replay) and self.way.value != ReadAs.ITSELF:
            self.options.fit(replay)
            controls.reveal(self.options, True)
        self._show(opened)

    def _compare(self) -> None:
        if self._is_arranging:
            return
        latest = self._kept[0]
        if not self.earlier.index:
            self.job.cancel()
            self._show(latest)
            return
        earlier = self._comparable[self.earlier.index - 1]

        def compare(tell: jobs.Say) -> _Viewing:
            result = loading.diff(earlier.result, latest.result)
            result._origin = say("From {} to {}", earlier.result._origin, latest.result._origin)
            return _Viewing("comparison", result, _worked_out(result, tell))

        self._hide_result()
        self.job.start("Comparing", compare, self._show)

    def _show(self, opened: _Viewing) -> None:
        self.result = opened.result
        self.exports.offer(opened.result, opened.name)
        controls.replace(self.view, widgets.render(opened.report))

    def _hide_result(self) -> None:
        self.result = None
        self.exports.offer(None)
        controls.replace(self.view)

    def _clear(self) -> None:
        self._hide_result()
        self._offer(self.earlier, [])

    def _unfold_named_options(self, _change: object) -> None:
        self.options.unfold_if_named(self.job.message.value)

    def _offer(self, chooser: ipywidgets.Dropdown, choices: list[str] | list[ReadAs]) -> None:
        """List some choices and take the first. A list of one is no choice, and stays hidden."""
        self._is_arranging = True
        chooser.options = choices
        chooser.index = 0 if choices else None
        self._is_arranging = False
        controls.reveal(chooser, len(choices) > 1)


def _worked_out(result: Result, tell: jobs.Say) -> Report:
    tell(lambda: "finding causes")
    report = views.report_of(result)
    tell(lambda: "drawing")
    return widgets.prepared(report)


def _chooser(label: str) -> ipywidgets.Dropdown:
    layout = {"width": "fit-content", "max_width": "100%"}
    return ipywidgets.Dropdown(
        description=label, style={"description_width": "initial"}, layout=layout
    )


def _nearby() -> list[str]:
    """Files to suggest, from beside the notebook and from the samples."""
    found = []
    for folder in map(Path, _FOLDERS):
        paths = (path for path in folder.glob("[!.]*") if path.suffix in _SUFFIXES)
        found += sorted(map(str, islice(paths, _MOST_SUGGESTED)))
    return found + [folder for folder in _SAMPLE_FOLDERS if Path(folder).is_dir()]
