import json
import os
import pty
import subprocess
import sys

import pytest

import whymiss as wm
from tests.paths import FIXTURES, SAMPLES
from whymiss.cli.lab import copy_starter_files

TRACES = FIXTURES / "traces" / "2.13"


def whymiss(*arguments, **options):
    command = [sys.executable, "-m", "whymiss", *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


def test_explain_prints_findings_and_fails_on_a_cause():
    ended = whymiss("explain", TRACES / "recompiles.log.gz", "--fail-on", "dtype")
    assert ended.returncode == 1
    assert "[dtype] x" in ended.stdout
    assert "failing on dtype" in ended.stderr


def test_a_terminal_gets_with_all_what_a_pipe_gets():
    def in_a_terminal(*arguments):
        screen, terminal = pty.openpty()
        subprocess.run([sys.executable, "-m", "whymiss", *arguments], stdout=terminal, check=True)
        shown = os.read(screen, 1 << 16).decode()
        for end in (screen, terminal):
            os.close(end)
        return shown.splitlines()

    command = "explain", SAMPLES / "vllm"
    assert in_a_terminal(*command)[-1] == "Add --all for more."
    assert in_a_terminal(*command, "--all") == whymiss(*command).stdout.splitlines()


def test_diff_gives_json_and_a_report(tmp_path):
    paths = TRACES / "cold.log.gz", TRACES / "change_shape.log.gz"
    ended = whymiss("diff", *paths, "--json", "--fail-on", "dtype", "--html", tmp_path / "r.html")
    assert ended.returncode == 0
    (found,) = json.loads(ended.stdout)["findings"]
    assert (found["cause"], found["subject"], found["after"]) == ("shape", "x", [8, 16])
    assert "The shape of x changed" in (tmp_path / "r.html").read_text()


def test_bad_input_is_one_line_and_status_2():
    ended = whymiss("explain", "nowhere.log")
    assert ended.returncode == 2
    assert ended.stderr == "whymiss: nowhere.log: cannot be read: No such file or directory.\n"


def test_run_passes_arguments_keeps_json_clean_and_reports_a_failed_script(tmp_path):
    (tmp_path / "helper.py").write_text("def f(x):\n    return x + 1\n")
    (tmp_path / "script.py").write_text(
        "import sys, torch, helper\n"
        "if __name__ == '__main__':\n"
        "    print('arguments', sys.argv[1:])\n"
        "    for size in (2, 3):\n"
        "        torch.compile(helper.f, backend='eager')(torch.ones(size))\n"
        "    sys.exit(7)\n"
    )
    ended = whymiss("run", tmp_path / "script.py", "--lr", "3", "--json", "--", "--json")
    assert ended.returncode == 7
    assert "arguments ['--lr', '3', '--json']" in ended.stderr
    assert "shape" in [found["cause"] for found in json.loads(ended.stdout)["findings"]]


@pytest.mark.slow
def test_the_cache_hit_in_a_new_process_and_starting_is_still_slow(tmp_path, empty_disk_cache):
    script = tmp_path / "script.py"
    script.write_text("import torch\ntorch.compile(lambda x: x @ x @ x)(torch.ones(4, 4))\n")
    for name in ("first.json", "second.json"):
        ended = whymiss("run", script, "--save", name, cwd=tmp_path)
        assert ended.returncode == 0, ended.stderr
    assert "No miss" in ended.stdout
    assert "Dynamo tracing" in " ".join(ended.stdout.split())
    assert wm.diff(tmp_path / "first.json", tmp_path / "second.json").findings == []


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_real_trace_from_a_process_that_forks(tmp_path):
    script = (
        "import os, torch\n"
        "f = torch.compile(lambda x: x + 1, backend='eager')\n"
        "f(torch.ones(2))\n"
        "child = os.fork()\n"
        "f(torch.ones(2).double() if child else torch.ones(3))\n"
        "os.waitpid(child, 0) if child else os._exit(0)\n"
    )
    environment = os.environ | {"TORCH_TRACE": str(tmp_path), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=300)
    run = wm.load(tmp_path)
    assert sorted(run.compiles.id) == ["0/0", "0/1", "0/1"]
    assert run.compiles.process.nunique() == 2
    assert {found.cause for found in run.findings} == {"first_compile", "shape", "dtype"}


def test_lab_copies_what_is_missing_and_keeps_edits(tmp_path):
    copy_starter_files(tmp_path)
    tour, sample = tmp_path / "notebooks" / "00-tour.ipynb", tmp_path / "data" / "multi-lora.jsonl"
    tour.write_text("my edits")
    sample.unlink()
    copy_starter_files(tmp_path)
    assert tour.read_text() == "my edits"
    assert sample.exists()


def test_options_that_would_do_nothing_say_so(tmp_path):
    ended = whymiss("explain", TRACES / "cold.log.gz", "--redact")
    assert (ended.returncode, ended.stdout) == (2, "")
    (script := tmp_path / "empty.py").touch()
    assert "Did you mean --fail-on?" in whymiss("run", script, "--failon", "shape").stderr


@pytest.mark.parametrize("options", [["--redact"], ["--save", "."], ["--html", "script.py/a.html"]])
def test_run_refuses_a_bad_option_before_the_script_starts(options, tmp_path):
    (tmp_path / "script.py").write_text("print('started')\n")
    ended = whymiss("run", "script.py", *options, cwd=tmp_path)
    assert (ended.returncode, ended.stdout) == (2, "")


def test_run_prints_its_findings_even_if_saving_fails_afterwards(tmp_path):
    (tmp_path / "script.py").write_text("import os\nos.mkdir('run.json')\n")
    ended = whymiss("run", "script.py", "--save", "run.json", cwd=tmp_path)
    assert (ended.returncode, "Nothing compiled" in ended.stdout) == (2, True)
