"""Open a file, show its result, and compare it with one that was opened earlier."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import NamedTuple

import ipywidgets

from whymiss import api, files, formats, loading, saved
from whymiss.app import python_line
from whymiss.app.exports import Exports
from whymiss.app.open_tab import samples
from whymiss.app.open_tab.fields import FileField, SelectedFile
from whymiss.app.open_tab.options_form import OptionsForm
from whymiss.errors import WhymissError
from whymiss.files import archives
from whymiss.investigation.results import Investigation
from whymiss.prefix.options import ReplayOptions
from whymiss.prefix.read import rows
from whymiss.prefix.results import Replay
from whymiss.render import controls, jobs, kept, widgets
from whymiss.render.jobs import ReportProgress
from whymiss.report import Remark, Report, sanitized
from whymiss.results import AnyResult, analysis_of, report_of
from whymiss.sensitive import fill

_EMPTY_TEXT = (
    "Choose or upload a request log, a torch trace, a server's log, cache folder, KV events or "
    "metrics, or a saved result. A folder, an archive or several files are read as one "
    "investigation. To compare two, open one and then the other."
)
_NO_COMPARISON = "nothing"
_MOST_KEPT = 5


class ReadAs(StrEnum):
    EVIDENCE = "an investigation of all that it holds"
    ITSELF = "one trace, log or cache"
    REQUESTS = "requests to replay"


_FUNCTIONS = {ReadAs.EVIDENCE: "investigate", ReadAs.ITSELF: "load", ReadAs.REQUESTS: "replay"}


class _Opened(NamedTuple):
    name: str
    result: AnyResult
    report: Report
    code: str
    """The Python that makes the result."""
    identity: object = None
    """Equal for two readings of one unchanged file with the same options."""

    @property
    def origin(self) -> str:
        return analysis_of(self.result).origin


class OpenTab(ipywidgets.VBox):
    def __init__(self) -> None:
        self.result: AnyResult | None = None
        """What is on show."""
        self._kept: list[_Opened] = []
        self._comparable: list[_Opened] = []
        self._is_updating = False
        path = ipywidgets.Combobox(
            description="File",
            placeholder="a file, a folder or an archive",
            options=samples.suggested_paths(),
            continuous_update=False,
            style={"description_width": "initial"},
            layout={"width": "32em"},
        )
        self.file = FileField(path, self._choose, takes_several=True)
        self.button = ipywidgets.Button(description="Open", button_style="primary")
        self.mode = _dropdown("Read as")
        self.options = OptionsForm(self._open)
        self.earlier = _dropdown("Compare with")
        self.job = jobs.LongJob()
        self.exports = Exports()
        self.view = ipywidgets.VBox()
        self.samples = samples.cards(lambda chosen: setattr(path, "value", chosen))
        self.button.on_click(lambda _: self._open() if self.mode.value else self._choose())
        self.mode.observe(lambda _: self._open(), "value")
        self.earlier.observe(lambda _: self._compare(), "index")
        self.file.children = [path, self.button, *self.file.children[1:]]
        choices = [self.file, self.mode, self.options, self.earlier]
        super().__init__([*choices, self.job, self.samples, self.exports, self.view])
        self._choose()

    def _choose(self) -> None:
        """Handle a newly selected file: clear the last result, list the read modes, and open it."""
        self.job.cancel()
        self._clear()
        controls.put(self.job.message, Remark(_EMPTY_TEXT, "empty"))
        controls.reveal(self.samples, not self.file.selected)
        modes: list[ReadAs] = []
        with controls.reporting_errors(self.job.message):
            modes = read_modes(selected) if (selected := self.file.selected) else []
        self._offer(self.mode, modes)
        controls.reveal(self.options, False)
        self.options.fit(None)
        self._open()

    def _open(self) -> None:
        selected, mode = self.file.selected, self.mode.value
        if self._is_updating or not selected or not mode:
            return
        self._clear()
        # An investigation's options show once it is known to hold requests, or if any is set.
        is_set = mode == ReadAs.EVIDENCE and bool(self.options.summary())
        controls.reveal(self.options, mode == ReadAs.REQUESTS or is_set)
        self.job.start(
            f"Opening {selected.name}",
            lambda report_progress: self._read(selected, mode, report_progress),
            self._remember,
        )

    def _read(
        self, selected: SelectedFile, mode: ReadAs, report_progress: jobs.ReportProgress
    ) -> _Opened:
        has_options = mode != ReadAs.ITSELF
        summary = self.options.summary() if has_options else ""
        try:
            options = self.options.options() if has_options else ReplayOptions()
            result = _read_file(selected, mode, options, report_progress)
        except WhymissError as error:
            self.options.show_option(error.option)
            raise
        title = selected.title
        analysis_of(result).origin = fill("{}, with {}", title, summary) if summary else title
        code = python_line.call(
            _FUNCTIONS[mode], selected.argument, **python_line.changed_fields(options)
        )
        identity = (selected.path.resolve(), selected.path.stat().st_mtime_ns, mode, options)
        report = _prepare_report(result, report_progress)
        return _Opened(selected.name, result, report, code, identity)

    def _remember(self, opened: _Opened) -> None:
        result = opened.result
        others = [one for one in self._kept if one.identity != opened.identity]
        self._comparable = [
            one for one in others if analysis_of(one.result).compares_with(analysis_of(result))
        ]
        labels = _told_apart([sanitized(one.origin) for one in (opened, *self._comparable)])[1:]
        self._offer(self.earlier, [_NO_COMPARISON, *labels])
        self._kept = [opened, *others[: _MOST_KEPT - 1]]
        replay = result.replay if isinstance(result, Investigation) else result
        if isinstance(replay, Replay) and self.mode.value != ReadAs.ITSELF:
            self.options.fit(analysis_of(replay))
            controls.reveal(self.options, True)
        self._show(opened)

    def _compare(self) -> None:
        if self._is_updating:
            return
        latest = self._kept[0]
        if not self.earlier.index:
            self.job.cancel()
            self._show(latest)
            return
        earlier = self._comparable[self.earlier.index - 1]

        def compare(report_progress: jobs.ReportProgress) -> _Opened:
            result = api.diff(earlier.result, latest.result)
            analysis_of(result).origin = fill("From {} to {}", earlier.origin, latest.origin)
            code = python_line.call("diff", earlier.code, latest.code)
            return _Opened("comparison", result, _prepare_report(result, report_progress), code)

        self._hide_result()
        self.job.start("Comparing", compare, self._show)

    def _show(self, opened: _Opened) -> None:
        self.result = opened.result
        self.exports.offer(opened.result, opened.name, opened.code)
        controls.replace(self.view, view := widgets.render(opened.report))
        kept.mark(view, opened.report)

    def _hide_result(self) -> None:
        self.result = None
        self.exports.offer(None)
        controls.replace(self.view)

    def _clear(self) -> None:
        self._hide_result()
        self._offer(self.earlier, [])

    def _offer(self, chooser: ipywidgets.Dropdown, choices: list[str] | list[ReadAs]) -> None:
        """Set a dropdown's choices and select the first. Hide it if there is only one."""
        self._is_updating = True
        chooser.options = choices
        chooser.index = 0 if choices else None
        self._is_updating = False
        controls.reveal(chooser, len(choices) > 1)


def _told_apart(names: list[str]) -> list[str]:
    """Label results, the latest first. One with a later namesake says how far back it is."""
    return [
        f"{name} ({back} back)" if name in names[:back] else name for back, name in enumerate(names)
    ]


def _prepare_report(result: AnyResult, report_progress: jobs.ReportProgress) -> Report:
    report_progress(lambda: "finding causes")
    report = report_of(result)
    report_progress(lambda: "drawing")
    return widgets.prepared(report)


def _dropdown(label: str) -> ipywidgets.Dropdown:
    layout = {"width": "fit-content", "max_width": "100%"}
    return ipywidgets.Dropdown(
        description=label, style={"description_width": "initial"}, layout=layout
    )


def read_modes(selected: SelectedFile) -> list[ReadAs]:
    """List the ways to read a file, the likeliest first."""
    if files.is_folder(selected.path):
        return list(ReadAs)
    with _open_file(selected, lambda _: None) as source:
        if archives.is_archive(selected.path):
            return [ReadAs.EVIDENCE]
        if saved.recognises(source):
            return [ReadAs.ITSELF]
        kind = loading.format_of(source)
        # Any JSON or table may be a request log, once `fields` says where its prompts are.
        if kind == formats.request_log or (not kind and rows.is_json(source.head)):
            return [ReadAs.REQUESTS]
        if not kind:
            return [ReadAs.ITSELF, ReadAs.REQUESTS]
        if rows.recognises(source):  # A server's log, with its requests in it.
            return list(ReadAs)
        return [ReadAs.ITSELF]


def _read_file(
    selected: SelectedFile, mode: ReadAs, options: ReplayOptions, report_progress: ReportProgress
) -> AnyResult:
    def read_one(given: files.Readable) -> AnyResult:
        return api.replay_with(given, options) if mode == ReadAs.REQUESTS else api.load(given)

    if mode != ReadAs.EVIDENCE and not files.is_folder(selected.path):
        with _open_file(
            selected, report_progress, "replaying" if mode == ReadAs.REQUESTS else "parsing"
        ) as source:
            return read_one(source)
    try:
        if mode == ReadAs.EVIDENCE:
            return api.investigate_with([selected.path], options)
        return read_one(selected.path)
    except WhymissError as error:  # Where an upload lies would mean nothing to its sender.
        raise error.with_name(selected.path, selected.name) from None


@contextmanager
def _open_file(
    selected: SelectedFile, report_progress: ReportProgress, afterwards: str = ""
) -> Iterator[files.Source]:
    """Open a file under the user's own name for it."""
    try:
        # Opening a pipe would wait for a writer, beyond the reach of Cancel.
        if selected.path.exists() and not selected.path.is_file():
            raise WhymissError.at(selected.name, None, "is neither a file nor a folder.")
        file = selected.path.open("rb")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise WhymissError.at(selected.name, None, f"cannot be read: {reason}.") from None
    size = os.fstat(file.fileno()).st_size

    def progress() -> str:
        try:
            done = file.raw.tell()
        except ValueError:  # It has just been closed.
            done = size
        return f"{done / size:.0%} read" if done < size else afterwards

    with file:
        report_progress(progress)
        yield files.Source(selected.name, file, size, selected.path)
