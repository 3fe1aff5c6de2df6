"""Properties of the pool and the causes, on small logs that collide as often as they can."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import whymiss as wm
from tests.prefix.traffic import alarms, ids

_tokens = st.lists(st.integers(0, 1), max_size=14)
_requests = st.fixed_dictionaries(
    {
        "prompt_token_ids": _tokens.map(lambda tokens: [0, *sorted(tokens[:8]), *tokens[8:]]),
        "output_token_ids": _tokens.map(lambda tokens: sorted(tokens[:8])),
        "lora_name": st.sampled_from([None, None, "a"]),
        "cache_salt": st.sampled_from([None, None, None, "s"]),
    }
)
_rows = st.tuples(_requests, st.integers(0, 15)).map(
    lambda pair: pair[0] if pair[1] < 15 else {"op": "reset"}
)
logs = st.lists(_rows, min_size=8).filter(lambda rows: any("op" not in row for row in rows))
releases = st.sampled_from(["vllm-0.35", "vllm-0.20", "vllm-0.11"])


def plain_pool(rows, size, num_blocks, partial_first):
    """vLLM's rules with an object per block. Yields each request's cached tokens and evictions."""
    queue, key_of, copies = list(range(1, num_blocks)), {}, {}
    for row in rows:
        if "op" in row:
            key_of, copies = {}, {}
            continue
        prompt = row["prompt_token_ids"]
        if len(prompt) > len(queue) * size:
            yield 0, 0
            continue
        tokens = (prompt + row["output_token_ids"][:-1])[: len(queue) * size]
        ends = range(size, len(tokens) + 1, size)
        keys = [(row["lora_name"], row["cache_salt"], *tokens[:end]) for end in ends]
        held, evicted = [], 0
        for key in keys[: (len(prompt) - 1) // size]:
            if not copies.get(key):
                break
            held.append(copies[key][0])
            queue.remove(held[-1])
        cached = len(held) * size
        while len(held) * size < len(tokens):
            block = queue.pop(0)
            if block in key_of:
                copies[key_of.pop(block)].remove(block)
                evicted += 1
            if len(held) < len(keys):
                key_of[block] = keys[len(held)]
                copies.setdefault(key_of[block], []).append(block)
            held.append(block)
        for block in reversed(held):
            queue.insert(0 if partial_first and block not in key_of else len(queue), block)
        yield cached, evicted


@settings(max_examples=300)
@given(logs, st.integers(1, 4), st.integers(2, 24), releases)
def test_the_pool_agrees_with_a_plain_model(rows, size, num_blocks, release):
    table = wm.replay(rows, size, num_blocks, release).requests
    expected = list(plain_pool(rows, size, num_blocks, release == "vllm-0.35"))
    assert list(zip(table.cached_tokens, table.evicted_blocks, strict=True)) == expected


@given(logs, st.integers(1, 4), st.integers(2, 24), releases, st.integers(1, 3))
def test_causes_sum_to_the_missed_tokens(rows, size, num_blocks, release, replicas):
    replay = wm.replay(rows, size, num_blocks, release, replicas=replicas)
    table = replay.requests.set_index("id")
    missed = table.prompt_tokens - table.cached_tokens
    assert replay.misses.groupby("id").tokens.sum().to_dict() == missed.to_dict()
    assert (replay.misses.tokens > 0).all()
    assert sum(found.cost for found in replay.findings) == missed.sum()
    assert replay.tree().table.cached_blocks.sum() < num_blocks * replicas
    assert replay.what_if().saved_tokens.is_monotonic_decreasing


@settings(max_examples=150)
@given(logs, st.integers(2, 4), st.integers(13, 20), releases, st.integers(1, 2))
def test_the_advised_pool_keeps_every_block(rows, size, num_blocks, release, replicas):
    small = wm.replay(rows, size, num_blocks, release, replicas=replicas)
    unbounded = wm.replay(rows, size, None, release, replicas=replicas)
    lost = (unbounded.requests.cached_tokens - small.requests.cached_tokens).sum()
    evicted = [found for found in small.findings if found.cause == "evicted"]
    assert sum(found.cost for found in evicted) == lost
    for found in evicted:
        grown = wm.replay(rows, size, found.after, release, replicas=replicas)
        assert grown.hit_rate == unbounded.hit_rate


@settings(max_examples=50)
@given(logs, st.integers(1, 4), releases, st.integers(1, 2))
def test_the_largest_pool_of_capacity_never_evicts(rows, size, release, replicas):
    blocks, rate = wm.replay(rows, size, None, release, replicas=replicas).capacity().iloc[-1]
    assert wm.replay(rows, size, int(blocks), release, replicas=replicas).hit_rate == rate


def test_eviction_names_the_request_that_did_it():
    rows = [{"id": name, "prompt_token_ids": ids(name[0], 33)} for name in ("a1", "b", "c", "a2")]
    [evicted] = [found for found in wm.replay(rows, 16, 6).findings if found.cause == "evicted"]
    assert "used by request a1, pushed out by c and needed by a2" in evicted.summary
    assert (evicted.cost, evicted.after) == (32, 8)


def test_a_prompt_that_does_not_fit_changes_nothing():
    rows = [{"prompt_token_ids": ids(0, length)} for length in (20, 100, 20)]
    replay = wm.replay(rows, 16, 4)
    assert replay.requests.cached_tokens.tolist() == [0, 0, 16]
    assert alarms(replay) == [("rejected", "num_blocks")]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"block_size": 0}, "block_size must be"),
        ({"block_size": 1.5}, "block_size must be"),
        ({"num_blocks": 1}, "num_blocks must be"),
        ({"replicas": 0}, "replicas must be"),
        ({"routing": "round-robin"}, "Did you mean 'round_robin'"),
        ({"rules": "vllm-0.99"}, "rules must be one of"),
        ({"tokenizer": 3}, "tokenizer must be"),
        ({"adapters": ["sql"]}, "adapters must map"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(wm.WhymissError, match=message):
        wm.replay([{"prompt_token_ids": [1]}], **options)
