"""vLLM's faults, each broken and then mended, with a restart between any two starts."""

import shutil
import subprocess
import zipfile
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import pytest

import whymiss as wm
from tests.runtime.compile_cache import restarts
from tests.runtime.compile_cache.restarts import Project, causes


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def filled_once(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("filled"))
    with ThreadPoolExecutor(2) as threads:
        starts = list(threads.map(lambda _: project.start(env=["MY_SWITCH"]), range(2)))
    return project, starts


@pytest.fixture
def filled(filled_once, project):
    """A copy of a cache with one entry, beside a copy of the source, both at new paths."""
    shutil.copytree(filled_once[0].cache, project.cache)
    return project


def start_safely(project, config=None, **options):
    return project.start(config, env=["MY_SWITCH"], **options)


def test_of_two_processes_that_share_a_folder_one_compiles_and_one_loads(filled_once):
    project, starts = filled_once
    assert sorted(start.hit for start in starts) == [False, True]
    assert [start.equals_eager for start in starts] == [True, True]
    assert [entry.name for entry in project.entries()] == [starts[0].key]


def test_a_moved_cache_and_checkout_hit_and_build_no_kernel(filled):
    start = start_safely(filled)
    assert (start.hit, start.equals_eager, start.findings) == (True, True, [])
    with zipfile.ZipFile(next(filled.cache.glob("*/*.zip"))) as archive:
        stored = {name.rpartition("/")[2] for name in archive.namelist() if name.endswith(".so")}
    assert start.built == stored != set()


@pytest.mark.slow
def test_the_wrong_pending_set_keeps_every_start_cold(project):
    sizes = {"compile_sizes": [2], "capture_sizes": [2, 4, 16]}
    for start in [project.start(sizes=sizes, pending="all_sizes") for _ in range(2)]:
        assert (start.hit, start.saved) == (False, False)
        assert causes(start) == [("absent", start.key)]
        assert "4 and 16" in start.findings[0].summary
    assert project.entries() == []

    first, second = project.start(sizes=sizes), project.start(sizes=sizes)
    assert (first.saved, second.hit, second.equals_eager) == (True, True, True)
    assert second.table["size"].tolist() == ["general", "2"]


def test_an_edited_activation_is_a_wrong_hit_without_source_in_the_key(project):
    project.start(source="version", version="1.0")
    project.use("relu")
    stale = project.start(source="version", version="1.0")
    assert (stale.hit, stale.equals_eager) == (True, False)
    assert causes(stale) == [("wrong_hit", "activations.py")]


def test_an_edited_activation_is_a_miss_that_names_the_file(filled):
    filled.use("relu")
    start = start_safely(filled)
    assert (start.hit, start.equals_eager) == (False, True)
    assert causes(start) == [("graph", "activations.py")]


def test_code_edited_after_its_import_is_not_stored_as_the_new_code(project):
    project.start(prepare=restarts.edit_after_import)
    start = project.start()
    assert (start.hit, start.equals_eager) == (False, True)


def test_a_commit_that_touches_nothing_traced_misses_only_under_the_commit_policy(filled):
    def commit(text):
        (filled.source / "README").write_text(text)
        git = ["git", "-C", filled.source, "-c", "user.name=test", "-c", "user.email=test@test"]
        for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", text]):
            subprocess.run([*git, *command], check=True, capture_output=True)

    commit("one")
    filled.start(source="commit")
    assert filled.start(source="commit").hit
    commit("two")
    assert causes(filled.start(source="commit")) == [("needless_key", "code.commit")]
    assert start_safely(filled).hit


@pytest.mark.slow
def test_absent_sections_collide_without_placeholders(project):
    shifted, gained = {"shift": {"amount": 3}, "gain": None}, {"shift": None, "gain": {"amount": 3}}
    project.start(shifted, placeholders=False, guards=False)
    collided = project.start(gained, placeholders=False, guards=False)
    assert (collided.hit, collided.equals_eager) == (True, False)
    assert collided.findings[0].cause == "wrong_hit"
    assert "placeholders=True" in collided.findings[0].advice

    project.start(shifted, guards=False)
    mended = project.start(gained, guards=False)
    assert (mended.hit, mended.equals_eager) == (False, True)


def test_a_new_field_is_a_wrong_hit_under_opt_in(project):
    project.start({"gain": None}, only=["gain"], guards=False)
    start = project.start({"gain": None, "scale": 2}, only=["gain"], guards=False)
    assert (start.hit, start.equals_eager) == (True, False)
    assert causes(start) == [("wrong_hit", "scale")]


def test_a_new_field_is_a_miss_under_opt_out(filled):
    start = start_safely(filled, {"scale": 2})
    assert (start.hit, start.equals_eager) == (False, True)
    assert causes(start) == [("setting", "config.scale")]


def test_a_declared_variable_is_a_miss(filled):
    start = start_safely(filled, prepare=restarts.declare_a_switch)
    assert causes(start) == [("setting", "env.MY_SWITCH")]


@pytest.mark.slow
def test_prompt_embeds_break_a_guardless_artifact_until_they_are_in_the_key(project):
    off, on = {"enable_prompt_embeds": False}, {"enable_prompt_embeds": True}
    project.start(off, ignore=["enable_prompt_embeds"], guards=False)
    broken = project.start(on, ignore=["enable_prompt_embeds"], guards=False)
    assert (broken.hit, broken.equals_eager) == (True, False)
    assert causes(broken) == [("wrong_hit", "enable_prompt_embeds")]
    assert "raised" in broken.findings[0].summary

    project.start(off, guards=False)
    mended = project.start(on, guards=False)
    assert (mended.hit, mended.equals_eager) == (False, True)
    assert causes(mended) == [("setting", "config.enable_prompt_embeds")]


def test_kept_guards_catch_prompt_embeds_and_both_artifacts_stay(filled):
    def start(embeds):
        config = {"enable_prompt_embeds": True} if embeds else {}
        return start_safely(filled, config, ignore=["enable_prompt_embeds"])

    caught = start(True)
    assert (caught.hit, caught.equals_eager) == (False, True)
    assert [found.cause for found in caught.findings] == ["guard_miss"]
    assert "enable_prompt_embeds" in caught.findings[0].advice
    assert start(False).hit
    assert start(True).hit


def test_a_kill_during_the_write_leaves_no_half_entry(project):
    with pytest.raises(BrokenProcessPool):
        project.start(prepare=restarts.die_while_writing)
    assert project.entries() == []
    start = project.start()
    assert causes(start) == [("first_compile", "model.Model")]
    assert list(project.cache.glob(".staging*")) == []


@pytest.mark.parametrize("pattern", ["*/*.zip", "*/*.json"])
def test_a_damaged_entry_is_reported_and_built_again(filled, pattern):
    (file,) = filled.cache.glob(pattern)
    data = bytearray(file.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 8] = b"whatever"
    file.write_bytes(data)
    start = start_safely(filled)
    assert (start.hit, start.saved, start.equals_eager) == (False, True, True)
    assert causes(start) == [("load_failure", "damaged entry")]
    assert start_safely(filled).hit


def test_load_reads_the_factors_and_no_artifact(filled):
    for archive in filled.cache.glob("*/*.zip"):
        archive.write_bytes(b"not an archive")
    assert filled.entries()[0].name in wm.load(filled.cache).entries.to_string()
