"""A credential in a prompt stays hidden where a block, a span or an excerpt cuts it."""

import json
import random
import re
import string

import numpy as np
import pytest

import whymiss as wm
from tests.deployments.kv_events import as_lines, message, stored
from tests.prefix.traffic import chat, replayed, text
from tests.rendering import as_json
from whymiss.prefix.requests import tokenizers

# Any few of these letters in a row come from a secret, since nothing else here has them.
_LEAK = re.compile(r"[QXJZ]{3}")


def secret(seed, length):
    return "".join(random.Random(seed).choices("QXJZ", k=length))


FORMS = {
    "key": lambda n: f"sk-{secret(0, 24)}{secret(n, 24)}",
    "header": lambda n: f"Authorization: Bearer {secret(0, 20)}{secret(n, 40)}\n",
    "assignment": lambda n: f'"api_key": "{secret(0, 20)}{secret(n, 20)}"',
    "login": lambda n: f"postgres://app:{secret(0, 30)}{secret(n, 30)}@db.example/main",
    "long token": lambda n: f"eyJ{secret(0, 40)}.{secret(n, 900)}.{secret(n, 340)}",
    "private key": lambda n: "\n".join(
        ["-----BEGIN PRIVATE KEY-----", *(secret(n + row, 64) for row in range(26)), "-----END"]
    ),
}


def block_texts(tree):
    places = enumerate(tree._analysis.outline.branches)
    return [
        tree._analysis.block_text(n, at)
        for n, branch in places
        for at in range(branch.start, branch.end)
    ]


def outputs_of(replay):
    explained = [replay.explain(name) for name in replay.requests.id]
    return [
        *block_texts(replay.tree()),
        *(repr(vars(found)) for found in replay.findings),
        *(show(result) for result in (replay, *explained) for show in (repr, as_json)),
    ]


def rotating(form):
    return [chat(f"Grüße, 你好. {text(0, 90)} {form(n)} {text(1, 90)}", "hi") for n in (1, 2, 3)]


@pytest.mark.parametrize("form", FORMS)
def test_a_credential_that_breaks_the_prefix_is_in_no_block_span_or_excerpt(form, tokenizer):
    outputs = outputs_of(replayed(rotating(FORMS[form]), tokenizer=tokenizer))
    assert [output for output in outputs if _LEAK.search(output)] == []
    assert any("(hidden)" in output for output in outputs)


@pytest.mark.parametrize(
    "holder",
    [
        {"a": ["--api-key", secret(0, 20)]},
        {"name": "DB_PASSWORD", "value": secret(0, 20)},
        {"api_keys": [secret(0, 20), secret(1, 20)]},
    ],
)
def test_a_credential_in_json_is_hidden_before_a_span_is_shortened(holder, tmp_path):
    prompt = json.dumps({**holder, "rows": [{"n": [n]} for n in range(200)], "end": "." * 300})
    replay = replayed([{"prompt": prompt}], tokenizer="bytes")
    explained = replay.explain(replay.requests.id[0])
    assert not _LEAK.search("".join(explained.spans.text))
    assert not _LEAK.search(repr(explained))
    page = explained.to_html(tmp_path / "report.html").read_text()
    assert not _LEAK.search(page)
    assert "(hidden)" in page


def test_a_credential_stays_hidden_in_a_report_and_after_saving(tmp_path):
    replay = replayed(rotating(FORMS["key"]), tokenizer="bytes")
    with pytest.warns(UserWarning, match="holds prompts"):
        reopened = wm.load(replay.save(tmp_path / "saved.json"))
    page = re.sub(r'src="[^"]*"', "", reopened.to_html(tmp_path / "report.html").read_text())
    assert not _LEAK.search(page)
    assert outputs_of(reopened)[0] == outputs_of(replay)[0] == "system: Grüße,"


@pytest.mark.parametrize("form", FORMS)
def test_a_tree_of_events_hides_one_across_its_branches(form):
    messages = []
    for n in (1, 2):
        tokens = list(f"use {FORMS[form](n)} now and later".encode())
        tokens = tokens[: len(tokens) // 2 * 2]
        hashes = [hash(tuple(tokens[:end])) % 2**63 for end in range(2, len(tokens) + 1, 2)]
        messages.append(message(n - 1, stored(*hashes, tokens=tokens)))
    texts = block_texts(wm.load(as_lines(messages).decode()).tree(tokenizer="bytes"))
    assert not _LEAK.search("".join(texts))
    assert "".join(texts).startswith("use ")
    assert "now and late" in "".join(texts)


def test_every_cut_hides_the_credential_and_nothing_else():
    before, after = f"é {string.ascii_lowercase} password=", f" {string.ascii_lowercase}"
    data = f"{before}{secret(0, 30)}{after}".encode()
    ids, decoder = np.array(list(data), "<u4"), tokenizers.load("bytes", None).masking_decoder
    low, high = len(before.encode()), len(data) - len(after)
    for cut in range(2, len(data)):
        head, tail = decoder.text(ids, 0, cut), decoder.text(ids, cut, len(data))
        assert head + tail == before + "(hidden)" * (2 if low < cut < high else 1) + after
