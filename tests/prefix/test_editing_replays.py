"""replay.edited and replay.plan, as a user calls them."""

import pytest

import whymiss as wm
from tests.prefix.traffic import alarms, chat, replayed, text

SYSTEM = "\n".join(text(("rule", number), 20) for number in range(10))


def clocked(count=8):
    return [chat(f"It is 10:{10 + n}.\n{SYSTEM}", text(n, 12)) for n in range(count)]


def without_clock(body):
    body["messages"][0]["content"] = body["messages"][0]["content"].partition("\n")[2]
    return body


def test_a_function_is_tried_on_a_copy_of_each_body():
    rows = clocked()
    replay = replayed(rows)
    steady = replayed(chat(SYSTEM, text(n, 12)) for n in range(8))
    assert replay.edited(without_clock).hit_rate == steady.hit_rate
    assert (rows, replay.edited(lambda body: body).hit_rate) == (clocked(), replay.hit_rate)


def test_an_edit_drops_the_servers_figures():
    usage = {"usage": {"prompt_tokens": 240, "cached_tokens": 0}}
    replay = replayed({"request": row, **usage} for row in clocked())
    assert replay.observed_hit_rate == 0
    assert replay.edited(without_clock).observed_hit_rate is None
    assert replay.edited(replay.plan()).observed_hit_rate is None


def test_a_fix_moves_the_whole_sentence_to_the_end_of_the_request():
    replay = replayed(clocked())
    mended = replay.edited("move the volatile text to the end")
    system, question = mended._analysis.simulation.log.requests[2].chat.messages
    assert (system.parts, question.parts) == ([SYSTEM], [f"{text(2, 12)}\n\nIt is 10:12."])
    assert alarms(mended) == []


def test_a_text_prompt_keeps_its_answer_label_at_the_end():
    rows = [{"prompt": f"It is 10:{10 + n}.\n{SYSTEM}\n{text(n, 12)}\nAnswer:"} for n in range(6)]
    replay = replayed(rows)
    mended = replay.edited(replay.plan())
    assert mended._analysis.simulation.log.requests[1].text.endswith("\nAnswer:")
    assert mended.hit_rate > 0.7


@pytest.mark.parametrize(
    ("edit", "message"),
    [("sort the passages", "not among the fixes that apply here: 'move"), (3, "takes a function")],
)
def test_what_is_no_edit_is_refused(edit, message):
    with pytest.raises(wm.WhymissError, match=message):
        replayed(clocked()).edited(edit)


def test_a_saved_replay_keeps_its_plan_but_cannot_be_edited(tmp_path):
    replay = replayed(clocked())
    with pytest.warns(UserWarning, match="prompts"):
        opened = wm.load(replay.save(tmp_path / "replay.json"))
    assert opened.plan().equals(replay.plan())
    with pytest.raises(wm.WhymissError, match="Replay the original log"):
        opened.edited(without_clock)
