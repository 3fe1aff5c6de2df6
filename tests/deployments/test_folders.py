import copy
import json
import shutil

import pytest
from hypothesis import given

import whymiss as wm
from tests.mutation import mutations
from tests.paths import FIXTURES, SAMPLES
from whymiss import changes
from whymiss.keys import folder_reader
from whymiss.keys.results import CacheFolder

ROOT = SAMPLES / "vllm" / "torch_compile_cache"
BASE = ROOT / "094695587d"
INSIDE = "rank_0_0/backbone/cache_key_factors.json"
FACTORS = json.loads((BASE / INSIDE).read_text())


@pytest.fixture
def entry(tmp_path):
    """Writes an entry whose factors are the recorded ones after `edit`."""

    def entry(edit, factors=FACTORS):
        edit(changed := copy.deepcopy(factors))
        folder = tmp_path / f"{len(list(tmp_path.iterdir())):010x}"
        (folder / INSIDE).parent.mkdir(parents=True)
        (folder / INSIDE).write_text(json.dumps(changed, indent=2, sort_keys=True))
        return folder

    return entry


def causes(result):
    return [(finding.cause, finding.subject) for finding in result.findings]


def edit_hf_config(factors, **values):
    model = factors["config"]["model"]
    for name in ("hf_config", "hf_text_config"):
        model[name] = json.dumps(json.loads(model[name]) | values)


@pytest.mark.parametrize(
    ("after", "subject", "values", "rows"),
    [
        (ROOT / "37a97334e4", "env.VLLM_ENGINE_READY_TIMEOUT_S", (600, 1234), 1),
        (ROOT / "d2b94522a7" / INSIDE, "config.scheduler.max_num_seqs", (4, 8), 1),
        (
            FIXTURES / "deployments/aot-off-factors.json.gz",
            "env.VLLM_USE_AOT_COMPILE",
            (True, False),
            7,
        ),
    ],
)
def test_each_recorded_change_is_named_and_nothing_else(after, subject, values, rows):
    comparison = wm.diff(BASE, after)
    (finding,) = comparison.findings
    assert (finding.cause, finding.subject) == ("setting", subject)
    assert (finding.before, finding.after) == values
    assert len(comparison.table) == rows


def test_the_same_entry_blames_nothing():
    assert wm.diff(BASE, BASE / INSIDE).findings == []


@pytest.mark.parametrize("path", [ROOT, ROOT.parent])
def test_a_root_shows_what_varies(path):
    folder = wm.load(path)
    varying = {"env.VLLM_ENGINE_READY_TIMEOUT_S", "config.scheduler.max_num_seqs"}
    assert len(folder.entries) == 3
    assert (
        set(folder.varying["factor"]) == {finding.subject for finding in folder.findings} == varying
    )


@pytest.mark.parametrize(
    ("edit", "found"),
    [
        (lambda f: edit_hf_config(f, n_layer=7), ("setting", "config.model.hf_config.n_layer")),
        (
            lambda f: edit_hf_config(f, transformers_version="9"),
            ("version", "transformers version"),
        ),
        (
            lambda f: f["config"]["compilation"]["inductor_compile_config"].insert(0, ["a", 1]),
            ("setting", "config.compilation.inductor_compile_config.a"),
        ),
        (
            lambda f: f["config"]["offload"]["uva"][1][0].__setitem__(1, 4.0),
            ("setting", "config.offload.uva.cpu_offload_gb"),
        ),
        (
            lambda f: f["config"]["compilation"]["splitting_ops"].pop(0),
            ("setting", "config.compilation.splitting_ops"),
        ),
        (
            lambda f: f["compiler"]["inductor"][2][2].__setitem__(1, True),
            ("setting", "compiler.inductor_config.aggressive_fusion"),
        ),
        (lambda f: f["config"].update(lora={"a": 1, "b": 2}), ("setting", "config.lora")),
        (
            lambda f: f["compiler"]["inductor"][0][0].__setitem__(1, "0" * 64),
            ("version", "hardware or driver version"),
        ),
        (lambda f: f["env"].update(VERBOSE=0), ("setting", "env.VERBOSE")),
        (lambda f: f["env"].pop("CUDA_HOME"), ("setting", "env.CUDA_HOME")),
        (
            lambda f: f["code"]["files"][0].update(hash="0" * 64),
            ("graph", FACTORS["code"]["files"][0]["path"]),
        ),
        (lambda f: f["code"]["files"].pop(0), ("graph", "code.files")),
    ],
)
def test_one_change_is_found_wherever_it_is_nested(edit, found, entry):
    assert causes(wm.diff(BASE, entry(edit))) == [found]


def test_the_same_values_in_another_order_are_another_key(entry):
    def reorder(factors):
        model = factors["config"]["model"]
        model["hf_config"] = json.dumps(dict(reversed(json.loads(model["hf_config"]).items())))

    assert causes(wm.diff(BASE, entry(reorder))) == [("setting", "config.model.hf_config")]


def test_fields_added_to_an_empty_group_are_named():
    found = changes.between({"config": {}}, {"config": {"scale": 2, "shift": 3}})
    assert [change.subject for change in found] == ["config.scale", "config.shift"]


def test_an_upgrade_is_named_without_its_consequences(entry):
    def upgrade(factors):
        factors["config"]["version"] = "0.36.0"
        factors["env"]["VLLM_NEW"] = True
        factors["compiler"]["inductor"][1] = "f" * 64
        factors["compiler"]["inductor"][2].append(["new_pass", True])
        for file in factors["code"]["files"]:
            file["hash"] = "0"

    found = causes(wm.diff(BASE, entry(upgrade)))
    assert sorted(found) == [("version", "torch version"), ("version", "vLLM version")]


def test_another_gpu_is_one_finding(entry):
    def on(name):
        system = [["device", [["name", name]]], ["hash", name], ["version", [["cuda", "13.0"]]]]
        return entry(lambda factors: factors["compiler"]["inductor"].__setitem__(0, system))

    assert causes(wm.diff(on("A100"), on("H100"))) == [("version", "hardware")]


def test_an_address_looks_specific_to_a_host(entry):
    before, after = (entry(lambda f, n=n: f["env"].update(PEER=f"10.0.0.{n}")) for n in (1, 2))
    (finding,) = wm.diff(before, after).findings
    assert "specific to a host" in finding.summary
    assert "specific" not in wm.diff(BASE, ROOT / "d2b94522a7").findings[0].summary


def test_an_address_is_pointed_out_before_it_has_caused_a_miss(entry):
    assert "env.PEER" in wm.load(entry(lambda f: f["env"].update(PEER="10.0.0.1"))).notes[0]
    assert wm.load(ROOT).notes == []


def test_a_moved_home_is_a_path_prefix_and_no_edit(entry):
    def under(home):
        def move(factors):
            factors["env"]["VLLM_CONFIG_ROOT"] = f"{home}/.config/vllm"
            for file in factors["code"]["files"]:
                file["path"] = file["path"].replace("<SITE>", f"{home}/venv")

        return entry(move)

    comparison = wm.diff(under("/home/build"), under("/home/app"))
    assert causes(comparison) == [
        ("setting", "env.VLLM_CONFIG_ROOT"),
        ("setting", "code.files.path"),
    ]
    assert all("(/home/build to /home/app)" in one.summary for one in comparison.findings)


def test_a_factor_that_is_new_in_every_entry(entry, tmp_path):
    for number in range(5):
        entry(lambda f, n=number: f["config"].update(additional=json.dumps({"worker_id": f"w{n}"})))
    folder = wm.load(tmp_path)
    assert causes(folder) == [("setting", "config.additional.worker_id")]
    assert "can never hit" in folder.findings[0].summary
    assert "5 entries for 1 configuration" in repr(folder)


def test_a_start_is_compared_with_the_nearest_entry(entry):
    def edit(factors):
        factors["config"]["scheduler"].update(max_num_seqs=8, max_num_batched_tokens=1024)
        factors["config"]["compilation"]["compile_ranges_endpoints"] = [1024]

    comparison = wm.diff(ROOT, entry(edit))
    assert causes(comparison) == [("setting", "config.scheduler.max_num_batched_tokens")]
    assert set(comparison.table["before_entry"]) == {"d2b94522a7"}


def test_files_with_only_hashes_name_the_group(entry):
    old = {"env": {"A": 1}, "config_hash": "1", "code_hash": "2", "compiler_hash": "3"}
    before, after = entry(lambda _: None, old), entry(lambda f: f.update(config_hash="4"), old)
    (finding,) = wm.diff(before, after).findings
    assert (finding.cause, finding.subject) == ("unknown", "config")
    assert (finding.before, finding.after) == ("1", "4")


def test_credentials_are_not_shown(entry, tmp_path):
    before, after = (entry(lambda f, n=n: f["env"].update(VLLM_API_KEY=f"sk-{n}")) for n in (1, 2))
    for result in (wm.diff(before, after), wm.load(tmp_path)):
        assert causes(result) == [("setting", "env.VLLM_API_KEY")]
        assert "sk-" not in result.to_html(tmp_path / "report.html").read_text()


def test_the_index_is_never_run_and_a_cache_without_factors_says_so(tmp_path):
    for key in ("aaaaaaaaaa", "bbbbbbbbbb"):
        (rank := tmp_path / key / "rank_0_0").mkdir(parents=True)
        (rank / "vllm_compile_cache.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "torch_aot_compile" / ("c" * 64) / "rank_0_0").mkdir(parents=True)
    folder = wm.load(tmp_path)
    assert [finding.cause for finding in folder.findings] == ["unknown"]
    assert "1 AOT artifact" in folder.notes[0]
    assert causes(wm.diff(tmp_path / "aaaaaaaaaa", tmp_path / "bbbbbbbbbb")) == causes(folder)
    assert not (tmp_path / "ran").exists()


def test_ranks_and_parts_are_one_entry(entry):
    folder = entry(lambda _: None)
    for other in ("rank_1_0/backbone", "rank_0_0/eagle_head"):
        shutil.copytree(folder / "rank_0_0/backbone", folder / other)
    rows = wm.load(folder).entries[["ranks", "parts"]].values.tolist()
    assert rows == [[2, ("backbone", "eagle_head")]]


def test_a_damaged_entry_is_refused_alone_and_noted_among_others(entry, tmp_path):
    entry(lambda _: None)
    (file := entry(lambda _: None) / INSIDE).write_text('{"env": {\n"A": }')
    with pytest.raises(wm.WhymissError, match=r"cache_key_factors\.json, line 2"):
        wm.load(file)
    assert "line 2" in wm.load(tmp_path).notes[0]


SMALL = {
    "env": {"A": "/a/b"},
    "config": {"model": {"hf_config": '{"n": 1}'}, "uva": ["a.B", [["x", 0]]]},
    "code": {"files": FACTORS["code"]["files"][:2]},
    "compiler": {"inductor": [[["hash", "1"]], "2", [["a", 1]], [["b", 2]]]},
}


@given(mutations(json.dumps(SMALL).encode()))
def test_damaged_factors_give_a_result_or_an_error(tmp_path_factory, data):
    root = tmp_path_factory.getbasetemp() / "mutated-cache"
    for name, text in {"a": json.dumps(SMALL).encode(), "b": data}.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        (root / name / "cache_key_factors.json").write_bytes(text)
    folder = folder_reader.read_folder(root, [])
    assert sorted(folder.entries["entry"]) == ["a", "b"]
    assert folder.factors_by_entry["a"] == SMALL
    assert repr(CacheFolder(folder))
    try:
        assert repr(wm.diff(root / "a", CacheFolder(folder_reader.read_folder(root / "b", []))))
    except wm.WhymissError as error:
        assert "cache_key_factors.json" in str(error)


def test_a_login_inside_a_url_is_not_shown(entry):
    def mirror(host):
        return entry(lambda factors: factors["env"].update(MIRROR=f"https://me:hunter2@{host}/x"))

    comparison = wm.diff(mirror("one.example"), mirror("two.example"))
    assert "two.example" in repr(comparison)
    assert "hunter2" not in repr(comparison) + comparison.table.to_string()
