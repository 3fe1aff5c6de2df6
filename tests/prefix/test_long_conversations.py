"""A conversation's turns get the tokens that each would get alone, for work in step with them."""

import random
import sys

import pytest

import whymiss as wm
from tests.prefix.traffic import text
from whymiss.errors import HoldsPromptsWarning
from whymiss.prefix.requests import chat

_TURN = "<|{{ m.role }}|>{{ m.content }}{{ m.tool_calls | default('') }}\n"
_ASK = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
_LAST_QUESTION = (
    "{% set ns = namespace(last=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
)


def looping(before="", turn=_TURN, after=_ASK):
    return before + "{% for m in messages %}" + turn + "{% endfor %}" + after


LOCAL = {
    "plain": looping(),
    "drops earlier reasoning": looping(
        _LAST_QUESTION, "{% if loop.index0 > ns.last %}{{ m.reasoning }}{% endif %}" + _TURN
    ),
    "puts the rules before the last question": looping(
        _LAST_QUESTION,
        "{{ messages[0].content * (loop.index0 == ns.last) }}" + _TURN,
    ),
    "looks at its neighbour": looping(turn="{{ (loop.previtem | default(m)).role }}" + _TURN),
}
GLOBAL = {
    "numbers its turns": looping(turn="{{ loop.index }}" + _TURN),
    "counts them first": looping("{{ messages | length }}"),
    "counts them last": looping(after="{{ messages | length }}"),
    "keeps the latest": looping(turn="{% if loop.revindex < 12 %}" + _TURN + "{% endif %}"),
    "marks one": looping(turn="{{ 'here' * (loop.index == 41) }}" + _TURN),
    "refuses excerpts": looping(
        f"{{% if messages[2] and messages[2].content != '{text(('answer', 0), 9)}' %}}"
        "{{ raise_exception('A turn is missing.') }}{% endif %}"
    ),
}


def conversation(turns, seed=0):
    """A question now and then, and otherwise calls and their results. Some replies reason."""
    rng, messages = random.Random(seed), [{"role": "system", "content": text("system", 40)}]
    calls = []
    for turn in range(turns):
        results = [{"role": "tool", "content": text((turn, n), 9)} for n in range(len(calls))]
        messages += results or [{"role": "user", "content": text(("question", turn), 9)}]
        function = {"name": "look", "arguments": f'{{"at": {turn}}}'}
        calls = [{"function": function}] * rng.choice([0, 1, 1, 3] if turn > 5 else [0])
        reply = {"role": "assistant", "content": text(("answer", turn), 9), "tool_calls": calls}
        messages.append(reply | ({"reasoning": text(turn, 5)} if rng.random() < 0.4 else {}))
    return [{"history": messages}]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", LOCAL | GLOBAL)
def test_any_template_gives_the_tokens_of_a_full_rendering(name, seed, monkeypatch):
    options = {"tokenizer": "words", "chat_template": (LOCAL | GLOBAL)[name]}
    log = wm.replay(conversation(50, seed), **options)._analysis.simulation.log
    chats = [request.chat for request in log.requests[15:]]
    assert bool(chat.turn_prompts(chats, log.tokenizer)) == (name in LOCAL)

    monkeypatch.setattr(chat, "turn_prompts", lambda *_: {})
    one_by_one = wm.replay(conversation(50, seed), **options)._analysis.simulation.log
    assert log.requests == one_by_one.requests
    assert log.notes == one_by_one.notes
    assert log.requests[-1].tokens.startswith(chat.packed(chats[-1], log.tokenizer)[0])


def calls_made(work):
    count = 0

    def counter(frame, event, argument):
        nonlocal count
        count += 1

    sys.setprofile(counter)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("form", ["one row", "a line for each message"])
def test_ten_times_the_turns_take_about_ten_times_the_calls(form, tmp_path):
    def replay_save_and_load(turns):
        rows = conversation(turns)
        rows = rows if form == "one row" else [{"message": one} for one in rows[0]["history"]]
        replay = wm.replay(rows)
        with pytest.warns(HoldsPromptsWarning):
            path = replay.save(tmp_path / "replay.json")
        assert len(wm.load(path).requests) == turns

    replay_save_and_load(5)
    few, many = (calls_made(lambda n=n: replay_save_and_load(n)) for n in (60, 600))
    assert many < 11 * few
