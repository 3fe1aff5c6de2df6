"""Every result that is plain evidence is saved, and opens whole."""

import json
import warnings
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import whymiss as wm
from tests import samples
from tests.paths import FIXTURES
from tests.prefix.traffic import chat, replayed, text
from tests.rendering import as_json
from whymiss import files, saved
from whymiss.errors import HoldsPromptsWarning
from whymiss.formats import SAVED_KINDS

SAVABLE = [*samples.FILES, *samples.PAIRS, *samples.MADE]
KEPT = sorted((FIXTURES / "saved").glob("*-v?.json.gz"))


def reordered(value):
    if isinstance(value, dict):
        return {key: reordered(value[key]) for key in reversed(value)}
    return [*map(reordered, value)] if isinstance(value, list) else value


@pytest.mark.parametrize("kind", SAVABLE)
def test_a_result_opens_as_it_was_saved(kind, tmp_path):
    result = samples.sample(kind)
    reopened = wm.load(result.save(tmp_path / "saved.json"))
    assert type(reopened) is type(result)
    assert as_json(reopened) == as_json(result)
    assert (
        reopened.save(tmp_path / "again.json").read_bytes()
        == (tmp_path / "saved.json").read_bytes()
    )


@pytest.mark.parametrize("kind", ["recording", "replay", "start-up log", "metrics", "replays"])
def test_a_tool_may_reorder_the_keys(kind, tmp_path):
    result = samples.sample(kind)
    document = json.loads(result.save(tmp_path / "saved.json").read_text())
    (path := tmp_path / "tidied.json").write_text(json.dumps(reordered(document), indent=1))
    assert repr(wm.load(path)) == repr(result)


def test_a_saved_replay_keeps_its_text_its_fixes_and_its_server(tmp_path):
    def tool(*names):
        return {"function": {"name": "f", "parameters": dict.fromkeys(names, text("p", 30))}}

    orders = ["ab", "ba", "ab", "ba"]
    rows = [
        chat(f"é 中 {text(0, 40)}", text(n, 30), tools=[tool(*keys)])
        for n, keys in enumerate(orders)
    ]
    replay = replayed(rows, num_blocks=40, rules=wm.Rules("vllm-0.20", seed=3), replicas=1)
    reopened = wm.load(replay.save(tmp_path / "replay.json.gz"))
    assert "reordered" in [found.cause for found in reopened.findings]
    assert reopened.findings == replay.findings
    assert reopened.what_if().equals(replay.what_if())
    assert reopened.explain("1").spans.equals(replay.explain("1").spans)
    assert reopened.block_hashes("1") == replay.block_hashes("1")
    assert reopened.capacity().equals(replay.capacity())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "google-t5/t5-small"])
def test_a_saved_replay_decodes_as_its_tokenizer_did(name, tmp_path):
    rows = [{"prompt": f"It is 10:0{n}. Ünïcödé 🙂 中文 {text(0, 60)}"} for n in range(3)]
    replay = replayed(rows, tokenizer=name)
    reopened = wm.load(replay.save(tmp_path / "replay.json"))
    assert reopened.findings == replay.findings
    assert reopened.explain("1").spans.equals(replay.explain("1").spans)


@pytest.mark.parametrize("kind", SAVABLE)
def test_saving_says_when_the_file_holds_prompts(kind, tmp_path):
    result = samples.sample(kind)
    with warnings.catch_warnings(record=True, action="always") as said:
        result.save(tmp_path / "saved.json")
    holds_prompts = kind.startswith(("replay", "capture"))
    assert [warning.category for warning in said] == [HoldsPromptsWarning] * holds_prompts


@pytest.mark.parametrize("kind", samples.PARTS)
def test_a_part_of_a_result_says_what_to_save(kind, tmp_path):
    with pytest.raises(wm.WhymissError, match="Save what it came from"):
        samples.sample(kind).save(tmp_path / "saved.json")


def test_a_sample_of_every_kind_is_kept():
    documents = [json.loads(files.read_text(path)) for path in KEPT]
    # A capture is saved as its messages, and a sweep's sample has a folder of its own.
    for version in range(1, saved.VERSION + 1):
        kinds = {one["kind"] for one in documents if one["version"] == version}
        assert kinds | {"capture", "sweep"} == {*SAVED_KINDS, "investigation", "comparison"}


@pytest.mark.parametrize(
    "old", sorted((FIXTURES / "saved").glob("*-v1.json.gz")), ids=lambda one: one.name
)
def test_format_1_opens_as_format_2_does(old, tmp_path):
    result = wm.load(old)
    for new in (old.with_name(old.name.replace("v1", "v2")), result.save(tmp_path / "new.json")):
        assert as_json(wm.load(new)) == as_json(result)


@pytest.mark.parametrize(
    ("kind", "subjects"),
    [
        ("audit", {"scale", "log_level"}),
        ("buckets", {"f"}),
        ("cache_folder", {"config.scale"}),
        ("comparison", {"max_num_seqs"}),
        ("generation", {"b and a", "prompt", "block_size"}),
        ("inductor_cache", {"built C++ kernels"}),
        ("investigation", {"env.VLLM_ENGINE_READY_TIMEOUT_S"}),
        ("metrics", set()),
        ("replay", {"messages[0].content", "model", "prompt", "block_size"}),
        ("startup_log", {"backbone"}),
    ],
)
def test_the_kept_samples_open(kind, subjects):
    result = wm.load(FIXTURES / "saved" / f"{kind}-v1.json.gz")
    assert {found.subject for found in result.findings} >= subjects
    assert repr(result)


def paths(value, path=()):
    yield path
    items = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value[:3])
        if isinstance(value, list)
        else ()
    )
    for key, item in items:
        yield from paths(item, (*path, key))


@pytest.mark.parametrize(
    "path", [one for one in KEPT if "recording" not in one.name], ids=lambda one: one.name
)
@settings(max_examples=25)
@given(data=st.data())
def test_a_damaged_field_gives_a_result_or_a_clear_error(path, data):
    document = json.loads(files.read_text(path))
    *way, last = data.draw(st.sampled_from([*paths(document["data"], ("data",))]))
    holder = document
    for key in way:
        holder = holder[key]
    holder[last] = data.draw(st.sampled_from([None, 0, -1, 10**9, "", "x", [], {}]))
    with suppress(wm.WhymissError):
        assert as_json(wm.load(json.dumps(document)))
