"""Which keys let a request reuse blocks that were not computed for it."""

import pytest

import whymiss as wm
from tests.prefix.traffic import alarms, chat, ids, replayed, text

PROMPT = ids("prompt", 65)
BLUE = {"lora_name": "blue", "lora_int_id": 1, "lora_path": "v1"}


def outcome(first, second, rules):
    rows = [{"prompt_token_ids": PROMPT} | each for each in (first, second)]
    replay = wm.replay(rows, 16, rules=rules)
    wrong = replay.findings[0].cause == "wrong_hit"
    assert replay.tree().table.wrong_hit.any() == wrong
    return "wrong" if wrong else "hit" if replay.requests.cached_tokens[1] == 64 else "miss"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({}, ["hit", "hit", "hit", "hit"]),
        (
            {"lora_name": "red", "lora_int_id": 2, "lora_path": "r"},
            ["wrong", "miss", "miss", "miss"],
        ),
        ({"lora_name": "red", "lora_path": "r"}, ["wrong", "wrong", "miss", "miss"]),
        ({"lora_int_id": 2, "lora_path": "v2"}, ["wrong", "miss", "wrong", "miss"]),
        ({"lora_int_id": 2}, ["hit", "miss", "hit", "hit"]),
        ({"lora_path": "v1/"}, ["hit", "hit", "hit", "miss"]),
        ({"lora_name": "alias"}, ["hit", "hit", "miss", "miss"]),
        ({"weights_version": 2}, ["wrong", "wrong", "wrong", "wrong"]),
    ],
)
def test_each_way_to_key_an_adapter(change, expected):
    keys = ("none", "id", "name", "name_and_path")
    assert [outcome(BLUE, BLUE | change, wm.Rules(adapter=key)) for key in keys] == expected


def test_no_adapter_is_not_adapter_zero():
    assert outcome({}, BLUE | {"lora_int_id": 0}, "vllm-0.11") == "miss"


def test_the_prompt_adapter_is_keyed_only_on_request():
    pair = {"prompt_adapter_id": 0}, {}
    assert outcome(*pair, wm.Rules()) == "wrong"
    assert outcome(*pair, wm.Rules(prompt_adapter=True)) == "miss"


def test_an_untagged_salt_passes_for_an_adapter_in_one_block():
    rows = [{"prompt_token_ids": PROMPT} | each for each in (BLUE, {"cache_salt": "blue"})]
    wrong = wm.replay(rows, 16, rules="vllm-0.20").findings[0]
    assert (wrong.cause, wrong.cost, wrong.where) == ("wrong_hit", 16, ("1",))
    assert outcome(BLUE, {"cache_salt": "blue"}, "vllm-0.35") == "miss"


@pytest.mark.parametrize(
    ("rules", "second", "advice", "followed"),
    [
        (wm.Rules(adapter="none"), {"lora_name": "red"}, "own cache_salt", {"cache_salt": "red"}),
        ("vllm-0.11", BLUE | {"lora_path": "v2"}, "own id", {"lora_int_id": 2}),
        ("vllm-0.20", BLUE | {"lora_path": "v2"}, "own name", {"lora_name": "blue-2"}),
        ("vllm-0.20", {"cache_salt": "blue"}, "start every salt", {"cache_salt": "salt:blue"}),
    ],
)
def test_following_the_advice_removes_a_wrong_hit_under_the_same_rules(
    rules, second, advice, followed
):
    rows = [{"prompt_token_ids": PROMPT} | each for each in (BLUE, second)]
    assert advice in wm.replay(rows, 16, rules=rules).findings[0].advice
    assert outcome(BLUE, second | followed, rules) == "miss"


def test_a_hit_is_wrong_from_the_first_block_of_another_image():
    rows = [
        {"prompt_token_ids": PROMPT, "mm": [{"identifier": name, "offset": 20, "length": 8}]}
        for name in ("cat", "dog")
    ]
    wrong = wm.replay(rows, 16, rules=wm.Rules(media=False)).findings[0]
    assert (wrong.cause, wrong.subject, wrong.cost) == ("wrong_hit", "mm", 48)
    assert alarms(wm.replay(rows, 16)) == [("media", "mm")]


@pytest.mark.parametrize(("in_place", "expected"), [(True, [("wrong_hit", "sql")]), (False, [])])
def test_weights_replaced_in_place_are_a_wrong_hit(in_place, expected):
    ask = chat(text(0, 50), "Hello", model="sql")
    body = {"lora_name": "sql", "lora_path": "here", "load_inplace": in_place}
    rows = [ask, {"path": "/v1/load_lora_adapter", "request": body}, ask]
    assert alarms(replayed(rows, adapters={"sql": "here"})) == expected


def test_the_nearest_difference_in_keys_is_blamed():
    keys = [{}, BLUE | {"cache_salt": "a"}, BLUE | {"cache_salt": "b"}]
    misses = wm.replay([{"prompt_token_ids": PROMPT} | each for each in keys], 16).misses
    assert misses[misses.tokens == 64].cause.tolist() == ["adapter", "salt"]


def test_an_unknown_key_is_refused():
    with pytest.raises(wm.WhymissError, match="adapter must be one of"):
        wm.Rules(adapter="path")
