"""Folders that real Inductor filled. The graphs are matrix products, which need no C++."""

import shutil
from contextlib import nullcontext
from itertools import count

import pytest
import torch
from torch._inductor import config as inductor

import whymiss as wm
from tests.runtime import quick

pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def square(x):
    return x @ x


def cube(x):
    return x @ x @ x


def project(x, weight):
    return x @ weight


@pytest.fixture
def filled(tmp_path, monkeypatch):
    """Runs a function against a cache folder, by default a new one. It gives both."""
    numbers = count()

    def fill(function, *inputs, under=nullcontext, folder=None, **options):
        folder = folder or tmp_path / f"cache{next(numbers)}"
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(folder))
        torch.compiler.reset()
        with inductor.patch({"cpp.vec_isa_ok": False}), under(), wm.record() as run:
            output = torch.compile(function, **options)(*inputs or [torch.ones(4, 4)])
            if output.requires_grad:
                output.backward(torch.ones_like(output))
        return folder, run

    return fill


def gists(result):
    return [(one.cause, one.subject, one.before, one.after) for one in result.findings]


def words(result):
    return [(one.cause, one.subject, one.summary) for one in result.findings]


def test_a_folder_gives_the_causes_and_the_words_that_its_run_gives(filled):
    folder, run = filled(square)
    changes = {
        "shape": filled(square, torch.ones(6, 6)),
        "setting": filled(square, under=lambda: inductor.patch(epilogue_fusion=False)),
    }
    for cause, (other_folder, other_run) in changes.items():
        expected = words(wm.diff(run, other_run))
        assert [one[0] for one in expected] == [cause]
        assert words(wm.diff(folder, other_run)) == expected
        assert words(wm.diff(run, other_folder)) == expected
        assert [one.cause for one in wm.diff(folder, other_folder).findings] == [cause]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("x", "options"),
    [
        (torch.ones(4, 4, dtype=torch.float64), {}),
        (torch.ones(4, 4).T, {}),
        (torch.ones(4, 4), {"dynamic": True}),
        (torch.ones(4, 4), {"under": lambda: torch.autocast("cpu")}),
    ],
    ids=["dtype", "stride", "dynamic", "autocast"],
)
def test_inputs_and_modes_are_named_as_between_runs(filled, x, options):
    with quick.workers():
        folder, run = filled(square)
        other_folder, other_run = filled(square, x, **options)
    assert gists(wm.diff(folder, other_run)) == gists(wm.diff(run, other_run)) != []
    assert gists(wm.diff(other_folder, run)) == gists(wm.diff(other_run, run))


def test_what_the_run_itself_wrote_is_not_taken_for_what_it_missed(filled):
    folder, _ = filled(square)
    _, resized = filled(square, torch.ones(6, 6), folder=folder)
    compared = wm.diff(folder, resized)
    assert gists(compared) == [("shape", "x", (4, 4), (6, 6))]
    assert "Left out 1 entry that the run itself wrote" in compared.notes[0]
    _, warm = filled(square, folder=folder)
    assert wm.diff(folder, warm).findings == []


@pytest.mark.slow
def test_a_run_that_looked_elsewhere_finds_its_key_absent_and_other_code_is_new(filled):
    folder, _ = filled(square)
    assert [one.cause for one in wm.diff(folder, filled(square)[1]).findings] == ["absent"]
    other = wm.diff(folder, filled(cube, torch.ones(6, 6))[1])
    assert gists(other) == [("first_compile", "cube", None, None)]


@pytest.mark.slow
def test_a_backward_graph_follows_its_forward(filled):
    inputs = torch.ones(2, 4), torch.ones(4, 4, requires_grad=True)
    folder, _ = filled(project, *inputs, under=torch.no_grad)
    trained, run = filled(project, *inputs)
    assert sorted(wm.load(trained).entries.kind) == ["backward", "forward"]
    for after in (run, trained):
        compared = wm.diff(folder, after)
        assert gists(compared) == [("global_state", "grad_mode", False, True)]
        assert sorted(compared.table.status) == ["follows its forward", "other key"]


@pytest.mark.slow
def test_an_entry_for_other_sizes_is_a_guard_miss(filled, tmp_path):
    def rows(x, weight):
        return (x @ weight).sum(0)

    with quick.workers():
        folder, _ = filled(rows, torch.ones(16, 4), torch.ones(4, 4), dynamic=True)
        copy = shutil.copytree(folder, tmp_path / "copy")
        _, run = filled(rows, torch.ones(100_000, 4), torch.ones(4, 4), dynamic=True, folder=folder)
    assert wm.load(folder).entries.key.nunique() == 1
    assert words(wm.diff(copy, run)) == words(run)
    assert [one.cause for one in wm.diff(copy, folder).findings] == ["guard_miss"]


@pytest.mark.slow
def test_real_kernels_are_reported_as_built_or_lost(filled):
    with quick.workers():
        folder, _ = filled(lambda x: (x * 3).cos())
    assert list(wm.load(folder).entries.kernels) == ["built"]
    for library in folder.rglob("*.so"):
        library.unlink()
    assert list(wm.load(folder).entries.kernels) == ["lost"]


@pytest.mark.slow
def test_caches_that_are_off_are_named(filled):
    folder, _ = filled(square)
    _, run = filled(square, under=lambda: inductor.patch(fx_graph_cache=False))
    compared = wm.diff(folder, run)
    assert [one.cause for one in compared.findings] == ["uncached"]
    assert "no Inductor key for 1 compile" in compared.notes[0]
