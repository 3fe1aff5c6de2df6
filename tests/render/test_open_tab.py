"""The workbench's Open tab, driven through its widgets."""

import html
import json
import os
import re
import shutil
import sys
import tarfile
import threading
from types import ModuleType

import ipywidgets
import pytest
from IPython.core.interactiveshell import InteractiveShell

import whymiss as wm
from tests.paths import SAMPLES
from tests.prefix.traffic import ids, text
from tests.rendering import find, markup
from whymiss.app.open_tab.fields import Upload
from whymiss.app.open_tab.tab import OpenTab, ReadAs
from whymiss.prefix.pages import replay as replay_page
from whymiss.render.jobs import LongJob, RunButtons

LOG = SAMPLES / "multi-lora.jsonl"


@pytest.fixture
def tab(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return OpenTab()


def choose(tab, path):
    tab.file.box.value = str(path)
    tab.job.wait()


def set_option(tab, name, value):
    tab.options.boxes[name].value = value
    tab.job.wait()


def press(widget, label):
    (button,) = (one for one in find(widget, ipywidgets.Button) if one.description == label)
    button.click()
    for job in find(widget, LongJob):
        job.wait()


def in_sight(widget):
    if widget.layout.display == "none":
        return set()
    inside = (in_sight(child) for child in getattr(widget, "children", ()))
    return {getattr(widget, "description", "")}.union(*inside)


def write(tmp_path, rows):
    (path := tmp_path / "mine.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def test_only_the_options_that_apply_are_shown(tab, tmp_path):
    assert not {"block_size", "Save report"} & in_sight(tab)
    choose(tab, SAMPLES / "vllm" / "metrics.txt")
    assert {"block_size", "Save report"} & in_sight(tab) == {"Save report"}
    choose(tab, write(tmp_path, [{"hash_ids": [1, 2], "input_length": 1000, "timestamp": 0}]))
    assert {"num_blocks", "order", "server", "max_num_seqs"} <= in_sight(tab)
    assert not {"tokenizer", "chat_template", "adapters", "routing"} & in_sight(tab)
    set_option(tab, "replicas", "2")
    assert "routing" in in_sight(tab)


def test_a_result_names_its_file_and_goes_when_another_is_chosen(tab):
    choose(tab, LOG)
    assert f'"wm-origin">{LOG}<' in markup(tab)
    choose(tab, "nowhere.log")
    assert "nowhere.log: cannot be read" in markup(tab)
    assert "prompt tokens" not in markup(tab)


def test_a_redacted_report_names_its_file_without_the_folders(tab, tmp_path):
    (folder := tmp_path / "acme-merger").mkdir()
    choose(tab, write(folder, [{"prompt_token_ids": [1, 2]}]))
    press(tab, "Open")
    tab.exports.redacted.value = True
    press(tab, "Save report")
    (page,) = tmp_path.glob("*-redacted-report.html")
    assert ".jsonl" in page.read_text() and "acme-merger" not in page.read_text()


def test_two_settings_are_compared_and_the_comparison_is_saved(tab, tmp_path):
    choose(tab, LOG)
    set_option(tab, "key adapters by", "none")
    assert tab.result.findings[0].cause == "wrong_hit"
    tab.earlier.value = str(LOG)
    tab.job.wait()
    press(tab, "Save result")
    press(tab, "Save result")
    assert "It holds prompts" in markup(tab)
    assert len(list(tmp_path.iterdir())) == 2
    assert wm.load("comparison.whymiss.json.gz").table.equals(tab.result.table)
    set_option(tab, "key adapters by", "as the release does")
    assert tab.result.hit_rate == wm.replay(LOG).hit_rate


def test_an_option_that_a_message_names_is_there_to_set(tab, tmp_path):
    choose(tab, write(tmp_path, [{"zebra": {"said": text(0, 200)}}] * 2))
    assert "fields=" in markup(tab)
    assert tab.options.more.selected_index == 0
    for spelling in ('fields={"prompt": "zebra.said"}', "prompt=zebra.said"):
        set_option(tab, "fields", spelling)
        assert tab.result.hit_rate > 0.4
    tab.exports.redacted.value = True
    press(tab, "Save report")
    assert "zebra" not in (tmp_path / "mine-redacted-report.html").read_text()


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("num_blocks", "many", "num_blocks must be a whole number"),
        ("step_seconds", "1s", "step_seconds must be a number"),
        ("retention_interval", "often", "must be a number of tokens"),
        ("adapters", "sql", "adapters takes NAME=PATH"),
    ],
)
def test_a_bad_option_is_named(tab, name, value, problem):
    set_option(tab, name, value)
    choose(tab, LOG)
    assert problem in markup(tab)


def test_a_log_is_replayed_on_a_server(tab):
    set_option(tab, "server", str(SAMPLES / "vllm" / "metrics.txt"))
    set_option(tab, "groups", "full, recurrent")
    choose(tab, LOG)
    assert "Read from the metrics page" in markup(tab)
    assert "Given: groups" in markup(tab)


def test_a_folder_or_an_archive_is_investigated(tab, tmp_path):
    choose(tab, SAMPLES / "vllm" / "torch_compile_cache")
    assert tab.result._analysis.noun == "investigation"
    assert "block_size" not in in_sight(tab)
    tab.mode.value = ReadAs.ITSELF
    tab.job.wait()
    assert tab.result.findings == wm.load(SAMPLES / "vllm" / "torch_compile_cache").findings
    with tarfile.open("all.tgz", "w:gz") as archive:
        archive.add(LOG, LOG.name)
    choose(tab, "all.tgz")
    assert "block_size" in in_sight(tab)
    set_option(tab, "num_blocks", "36")
    assert tab.result.replay.hit_rate == wm.replay(LOG, num_blocks=36).hit_rate


def test_a_pipe_is_refused_rather_than_waited_for(tab):
    os.mkfifo("pipe")
    choose(tab, "pipe")
    assert "neither a file nor a folder" in markup(tab)


def test_replaying_again_leaks_no_widget(tab):
    choose(tab, LOG)
    counts = []
    for _ in range(2):
        press(tab, "Open")
        counts.append(len(ipywidgets.widgets.widget._instances))
    assert counts[0] == counts[1]


def test_an_upload_comes_in_pieces_and_one_too_large_is_refused():
    received, replies = [], []
    upload = Upload(received.extend, takes_several=False)
    upload.send = replies.append

    def send(step, *buffers, **more):
        upload._handle_custom_msg({"step": step, "upload": "a", **more}, buffers)
        return replies[-1]["problem"]

    assert "has room for" in send("begin", names=["a.log"], bytes=2**70)
    send("begin", names=["folder/a.log"], bytes=4)
    for piece in (b"ab", b"cd"):
        send("piece", piece, index=0)
    assert send("end") is None
    assert [(path.name, path.read_bytes()) for path in received] == [("a.log", b"abcd")]


def test_cancel_interrupts_work_that_checks_no_flag():
    job, shown, began, unwound = LongJob(), [], threading.Event(), threading.Event()

    def forever(_say):
        try:
            began.set()
            while True:
                sum(range(100))
        finally:
            unwound.set()

    job.start("Counting", forever, shown.append)
    began.wait()
    assert "Cancel" in in_sight(job)
    press(job, "Cancel")
    assert (unwound.is_set(), shown, "Cancel" in in_sight(job)) == (True, [], False)
    assert "Cancelled." in markup(job)


def test_cancel_calls_the_stop_that_the_work_registered():
    stopped = threading.Event()

    def work():
        buttons.on_cancel(stopped.set)
        stopped.wait(10)

    buttons = RunButtons("Run", work)
    buttons.run_button.click()
    assert (buttons.run_button.disabled, buttons.cancel_button.disabled) == (True, False)
    buttons.cancel_button.click()
    buttons.wait()
    assert stopped.is_set()
    assert "Cancelled" in buttons.status.value
    assert (buttons.run_button.disabled, buttons.cancel_button.disabled) == (False, True)


def test_where_threads_cannot_update_widgets_work_is_done_in_place(monkeypatch):
    monkeypatch.setitem(sys.modules, "google.colab", ModuleType("colab"))
    threads = []
    LongJob().start("Adding", lambda _: 2, lambda _: threads.append(threading.current_thread()))
    assert threads == [threading.current_thread()]


def test_a_large_logs_panels_are_worked_out_in_the_background(tab, tmp_path, monkeypatch):
    monkeypatch.setattr(replay_page, "_MANY_TOKENS", 0)
    choose(tab, write(tmp_path, [{"prompt_token_ids": ids(0, 100)}] * 2))
    (panels,) = find(tab.view, ipywidgets.Accordion)
    panels.selected_index = panels.titles.index("What if")
    (job,) = find(panels, LongJob)
    job.wait()
    assert "use 16-token blocks" in markup(panels)


def test_an_empty_tab_offers_samples_that_open(tab):
    for button in find(tab.samples, ipywidgets.Button):
        press(tab, button.description)
        assert tab.result is not None, markup(tab.job)
    assert "A request log" not in in_sight(tab)


def test_two_uploads_of_one_name_stay_two_results(tab, tmp_path):
    for name in ("cold", "warm"):
        (tmp_path / name).mkdir()
        copy = shutil.copy(
            SAMPLES / "vllm" / "logs" / f"{name}.log", tmp_path / name / "server.log"
        )
        tab.file._take([copy])
        tab.job.wait()
    press(tab, "Open")
    assert tab.exports._code == "wm.load('YOUR_FOLDER/server.log')"
    assert tab.earlier.options == ("nothing", "server.log (1 back)")
    tab.earlier.index = 1
    tab.job.wait()
    expected = wm.diff(tmp_path / "cold/server.log", tmp_path / "warm/server.log")
    assert tab.result.table.equals(expected.table)


def test_a_result_becomes_a_variable_and_its_line_makes_it_again(tab):
    choose(tab, LOG)
    for name, value in {"num_blocks": "36", "key adapters by": "none", "max_loras": "2"}.items():
        set_option(tab, name, value)
    names = InteractiveShell.instance().user_ns
    try:
        names["result"] = "mine"
        press(tab, "Use in Python")
    finally:
        InteractiveShell.clear_instance()
    assert (names["result"], names["result_2"]) == ("mine", tab.result)
    line = html.unescape(re.sub("<[^>]*>", "", tab.exports.job.message.value.partition("<pre")[2]))
    again = eval(line.partition("result_2 = ")[2], {"wm": wm})
    assert again.requests.equals(tab.result.requests)
    assert again.findings == tab.result.findings


def test_a_mistyped_folder_is_called_that(tab, tmp_path):
    set_option(tab, "tokenizer", "./no/such")
    choose(tab, write(tmp_path, [{"prompt": "Hello"}]))
    assert "there is no such folder" in markup(tab)
