"""`replay.find` agrees with a search of each request's whole text."""

import random

import pytest

import whymiss as wm
from tests.paths import SAMPLES
from whymiss.render.tree.outline import Lora


def places(replay, phrase):
    found = replay.find(phrase)
    return dict(zip(found.request, found.token, strict=True))


@pytest.mark.parametrize("seed", range(5))
def test_every_first_place_is_found_however_prompts_share_their_starts(seed):
    chance, prompts = random.Random(seed), [""]
    for _ in range(40):
        start = chance.choice(prompts)[: chance.randrange(150)]
        prompts.append(start + "".join(chance.choices("ab", k=chance.randrange(1, 60))))
    prompts.pop(0)
    rows = [{"prompt": prompt, "lora_name": chance.choice("xy")} for prompt in prompts]
    replay = wm.replay(rows, 4, tokenizer="bytes")
    for _ in range(100):
        prompt = chance.choice(prompts)
        phrase = prompt[chance.randrange(len(prompt)) :][: chance.randrange(1, 70)]
        expected = {str(at): one.find(phrase) for at, one in enumerate(prompts) if phrase in one}
        assert places(replay, phrase.upper()) == expected


def test_a_phrase_is_found_across_blocks_and_in_a_saved_replay(tmp_path):
    replay, phrase = wm.replay(SAMPLES / "multi-lora.jsonl"), "ustomers of Fern and Folio, a sm"
    found = replay.find(phrase)
    assert list(found) == ["request", "token", "adapter"]
    assert found.set_index("request").loc["french-returns"].tolist() == [5, "french"]
    assert wm.load(replay.save(tmp_path / "saved.json")).find(phrase).equals(found)
    assert replay.find("no such words").empty


@pytest.mark.parametrize("tokenizer", ["words", "bytes"])
def test_case_is_ignored_in_any_script_and_a_space_matches_a_newline(tokenizer):
    prompts = ["İlk: Привет,\nΟΔΟΣ", "ilk: привет, οδος"]  # noqa: RUF001
    replay = wm.replay([{"prompt": prompt} for prompt in prompts], 2, tokenizer=tokenizer)
    firsts = {"words": {"0": 2, "1": 2}, "bytes": {"0": 6, "1": 5}}
    assert places(replay, "ПРИВЕТ, Οδος") == firsts[tokenizer]
    assert places(replay, "İLK") == {"0": 0}


def test_the_trees_search_takes_an_adapters_name_or_hash():
    rows = [{"prompt": "hello", "lora_name": name} for name in ("Billing", None, "sql", "Billing")]
    replay = wm.replay(rows)
    adapter = replay._analysis.simulation.log.requests[0].adapter
    for wanted in ("billing", Lora(adapter.name, adapter.path).digest):
        assert replay._analysis.tree.search(wanted).tolist() == [[0, -1], [3, -1]]


def test_a_log_with_no_text_is_searched_by_whole_ids():
    replay = wm.replay([{"prompt_token_ids": ids} for ids in ([112, 13], [7, 12, 13], [12, 130])])
    assert places(replay, "12, 13") == {"1": 1}


def test_the_trees_search_also_takes_an_id_or_a_hash():
    replay = wm.replay(SAMPLES / "multi-lora.jsonl")
    search, index = replay._analysis.tree.search, replay._analysis.index_of("clock-2")
    assert search("clock-2").tolist() == [[index, -1]]
    assert search(replay.block_hashes("clock-2")[2][:12]).tolist() == [[index, 16]]


@pytest.mark.parametrize(
    "options", [{}, {"num_blocks": 14, "replicas": 2}, {"server": wm.Server()}]
)
def test_each_prompts_blocks_are_found_by_their_hashes(options):
    replay = wm.replay(SAMPLES / "multi-lora.jsonl", 8, **options)
    for request in replay.requests.itertuples():
        for block, digest in enumerate(
            replay.block_hashes(request.id)[: request.prompt_tokens // 8]
        ):
            (index, token), *_ = replay._analysis.tree.search(digest[:8]).tolist()
            assert replay.block_hashes(replay.requests.id[index])[block] == digest
            assert token == 8 * block


@pytest.mark.parametrize("text", ["", None, 7])
def test_what_is_no_text_is_refused(text):
    with pytest.raises(wm.WhymissError, match="find takes some text"):
        wm.replay([{"prompt_token_ids": [1, 2]}]).find(text)
