"""A saved replay opens with the same requests, and its size follows its log's."""

import json
import random
import tracemalloc

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import whymiss as wm
from tests.prefix.traffic import chat, replayed
from tests.rendering import as_json
from whymiss.prefix.requests import sharing
from whymiss.prefix.requests.packing import pack


def sentences(seed, words=70):
    chance = random.Random(seed)
    while True:
        yield " ".join("".join(chance.choices("abcdefghijklmnop", k=6)) for _ in range(words))


def sharegpt(turns, said):
    return [
        {"conversations": [{"from": who, "value": next(said)} for who in ["human", "gpt"] * turns]}
    ]


def transcript(turns, said):
    messages = [{"role": who, "content": next(said)} for who in ["user", "assistant"] * turns]
    tools = [{"type": "function", "function": {"name": "f", "description": next(said)}}]
    return [{"messages": messages, "tools": tools}]


def pairs(turns, said):
    system, history = next(said), [next(said) for _ in range(2 * turns)]
    return [chat(system, *history[: 2 * n + 1], reply=history[2 * n + 1]) for n in range(turns)]


def completions(turns, said):
    return [{"prompt": next(said), "cache_salt": str(n % 2)} for n in range(turns)]


def token_ids(turns, said):
    return [{"prompt_token_ids": list(next(said).encode())} for _ in range(turns)]


def hashes(turns, _):
    return [
        {
            "timestamp": n,
            "input_length": 1100,
            "output_length": 9,
            "hash_ids": [0, n // 3 + 1, n + 999],
        }
        for n in range(10 * turns)
    ]


FORMS = [sharegpt, transcript, pairs, completions, token_ids, hashes]


def contents(replay):
    return [
        (
            one.ids().tolist(),
            repr(msgspec.structs.replace(one, tokens=b"", last_id=None, body=None)),
        )
        for one in replay._analysis.simulation.log.requests
    ]


@given(st.lists(st.lists(st.integers(0, 2), max_size=6), max_size=12))
def test_shared_prefixes_are_stored_once_and_round_trip(sequences):
    paths, holders = sharing.build_paths([*map(pack, sequences)], [*map(len, sequences)])
    own = b"".join(sharing.own_ids(paths))
    nodes = {tuple(ids[: end + 1]) for ids in sequences for end in range(len(ids))}
    assert len(own) == 4 * len(nodes)
    again = sharing.rebuild_paths(
        [(one.parent, one.shared, len(one.ids) // 4) for one in paths], own
    )
    for ids, holder in zip(sequences, holders, strict=True):
        assert again[holder].startswith(pack(ids))


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(*[st.lists(st.integers(0, 1), min_size=n, max_size=9) for n in (1, 0)]),
        min_size=1,
        max_size=9,
    ),
    st.sampled_from([None, 12]),
)
def test_any_token_ids_open_with_the_same_counts_and_hashes(tmp_path_factory, calls, blocks):
    rows = [{"prompt_token_ids": prompt, "output_token_ids": output} for prompt, output in calls]
    replay = wm.replay(rows, 2, blocks)
    reopened = wm.load(replay.save(tmp_path_factory.mktemp("ids") / "saved.json"))
    assert contents(reopened) == contents(replay)
    assert as_json(reopened) == as_json(replay)
    for name in replay.requests.id:
        assert reopened.block_hashes(name) == replay.block_hashes(name)
        assert as_json(reopened.explain(name)) == as_json(replay.explain(name))


@pytest.mark.parametrize("tokenizer", ["words", "bytes"])
@pytest.mark.parametrize("form", FORMS)
def test_each_log_form_reopens_intact_from_at_most_twice_its_size(form, tokenizer, tmp_path):
    rows = form(12 if form is pairs else 40, sentences(0))
    (log := tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    replay = wm.replay(log, tokenizer=tokenizer)
    reopened = wm.load(path := replay.save(tmp_path / "saved.json"))
    assert contents(reopened) == contents(replay)
    assert as_json(reopened) == as_json(replay)
    assert path.stat().st_size < 2 * log.stat().st_size


@pytest.mark.parametrize("unshared_bytes", [0, sharing.UNSHARED_BYTES])
def test_a_reopened_conversation_holds_its_tokens_and_messages_once(
    unshared_bytes, tmp_path, monkeypatch
):
    monkeypatch.setattr(sharing, "UNSHARED_BYTES", unshared_bytes)
    replay = replayed(transcript(30, sentences(1)))
    for request in replay._analysis.simulation.log.requests:
        request.settings = {"tool_choice": "auto"}
    reopened = wm.load(replay.save(tmp_path / "saved.json"))
    assert contents(reopened) == contents(replay)
    requests = reopened._analysis.simulation.log.requests
    assert len({id(sharing.backing_bytes(one.tokens)) for one in requests}) == 1
    assert len({id(message) for one in requests for message in one.chat.messages}) == 59
    assert len({(id(one.chat.tools), id(one.settings)) for one in requests}) == 1


def test_saving_takes_memory_in_step_with_the_turns(tmp_path):
    def peak(turns):
        replay = replayed(sharegpt(turns, sentences(2)))
        replay.plan()
        tracemalloc.start()
        replay.save(tmp_path / "saved.json")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(80) < 5 * peak(20)


@pytest.mark.parametrize("field", ["tables", "tokens"])
def test_compressed_data_that_is_cut_or_altered_is_refused(field, tmp_path):
    path = replayed(pairs(3, sentences(3))).save(tmp_path / "saved.json")
    document = json.loads(path.read_text())
    whole = document["data"][field]
    for damaged in (whole[:80], whole[:80] + "AAAA" + whole[84:]):
        document["data"][field] = damaged
        with pytest.raises(wm.WhymissError, match="the saved result is damaged"):
            wm.load(json.dumps(document))
