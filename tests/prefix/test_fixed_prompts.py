"""What a fix does to the text itself: what stays and what moves must both read well."""

import json
import random

import pytest

import whymiss as wm
from tests.prefix.traffic import alarms, chat, conversations, replayed, text

RULES = "\n".join(text(("rule", number), 20) for number in range(10))
PASSAGES = [text(("passage", number), 60) for number in range(6)]


def message(role, content):
    return {"role": role, "content": content}


def fixed(rows, at=3):
    """One request as the plan's first fix leaves it."""
    replay = replayed(rows)
    request = replay.edited(replay.plan().fix[:1])._analysis.simulation.log.requests[at]
    return request.text or [part for one in request.chat.messages for part in one.parts]


@pytest.mark.parametrize(
    ("system", "stays", "moves"),
    [
        (f"<env>\nTime: NOW\n</env>\n\n{RULES}", RULES, "<env>\nTime: 10:13\n</env>"),
        (f"<env>\nTime: NOW\n</env>\n{RULES}", f"<env>\n</env>\n{RULES}", "Time: 10:13"),
        (f"## Now\nNOW\n\n{RULES}", RULES, "## Now\n10:13"),
        (f"Be kind. It is NOW. {RULES}", f"Be kind. {RULES}", "It is 10:13."),
        (
            json.dumps({"now": "NOW", "rules": RULES}),
            json.dumps({"rules": RULES}),
            '"now": "10:13"',
        ),
    ],
    ids=["element", "line", "section", "sentence", "member"],
)
def test_a_clock_moves_as_a_whole_unit(system, stays, moves):
    rows = [chat(system.replace("NOW", f"10:{10 + n}"), text(n, 12)) for n in range(6)]
    assert fixed(rows) == [stays, f"{text(3, 12)}\n\n{moves}"]


def test_a_message_of_its_own_moves_whole():
    clocks = [
        chat(f"It is 10:{10 + n}.", message("system", RULES), message("user", "Hi"))
        for n in range(6)
    ]
    assert fixed(clocks) == [RULES, "Hi\n\nIt is 10:13."]
    questions = [chat(None, text(n, 12), message("user", RULES)) for n in range(6)]
    assert fixed(questions) == [f"{RULES}\n\n{text(3, 12)}"]


def test_a_text_prompt_keeps_its_roles():
    prompt = "<|im_start|>system\nTime: 10:{}\n{}<|im_end|>\n<|im_start|>user\n{}<|im_end|>"
    rows = [{"prompt": prompt.format(10 + n, RULES, text(n, 12))} for n in range(6)]
    assert fixed(rows).startswith(f"<|im_start|>system\n{RULES}<|im_end|>")


def test_images_keep_their_captions():
    def parts(n):
        image = {"type": "image_url", "image_url": {"url": f"{n}.png"}}
        return [
            {"type": "text", "text": "Before:"},
            image,
            {"type": "text", "text": "After:"},
            image,
        ]

    _, before, _, after, _, clock = fixed(
        chat(f"It is 10:{10 + n}.\n{RULES}", parts(n)) for n in range(6)
    )
    assert (before, after, clock) == ("Before:", "After:", "It is 10:13.")


def test_no_line_is_taken_out_of_code():
    rows = [
        chat(None, f"Why?\n```\n{text(0, 30)}\nwidth = {n * 137}\n{RULES}\n```") for n in range(6)
    ]
    assert replayed(rows).plan().empty


def as_xml(picked):
    element = '<document index="{}">\n<source>{}.md</source>\n<body>\n{}\n</body>\n</document>'
    listed = (element.format(at + 1, n, PASSAGES[n]) for at, n in enumerate(picked))
    return ["\n".join(["<documents>", *listed, "</documents>"])]


LISTS = {
    "numbered": lambda picked: [
        "\n\n".join(f"[{at + 1}] {PASSAGES[n]}" for at, n in enumerate(picked))
    ],
    "own ids": lambda picked: ["\n\n".join(f"[{n + 11}] {PASSAGES[n]}" for n in picked)],
    "heading": lambda picked: ["Context:\n" + "\n\n".join(PASSAGES[n] for n in picked)],
    "XML": as_xml,
    "JSON": lambda picked: [json.dumps([{"id": n, "text": PASSAGES[n]} for n in picked])],
    "messages": lambda picked: [PASSAGES[n] for n in picked],
}


@pytest.mark.parametrize("form", LISTS)
def test_sorted_passages_read_as_if_the_client_had_sorted_them(form):
    picks = [random.Random(n).sample(range(6), 4) for n in range(20)]
    rows = [
        chat(RULES, *(message("user", one) for one in [*LISTS[form](picked), text(n, 12)]))
        for n, picked in enumerate(picks)
    ]
    assert [cause for cause, _ in alarms(replayed(rows))] == ["reordered"]
    _, *listed, question = fixed(rows)
    order = sorted(picks[3], key=lambda n: "".join(listed).index(PASSAGES[n]))
    assert order != picks[3]
    assert (listed, question) == (LISTS[form](order), text(3, 12))


def test_agents_that_take_turns_over_one_history_are_no_fault():
    rows = conversations(3, 8, lambda _, turn: text(("agent", turn % 2), 30))
    assert alarms(replayed(row | {"session_id": str(n % 3)} for n, row in enumerate(rows))) == []


def test_a_fixed_log_keeps_the_block_size_and_routing_of_its_fix(tmp_path):
    replay = replayed(conversations(5, 4, RULES), block_size=8, replicas=4)
    path = replay.edited(replay.plan()).save(tmp_path / "fixed.jsonl", as_log=True)
    assert wm.replay(path).hit_rate == replay.plan().hit_rate.iloc[-1] > replay.hit_rate
