from unittest import mock

from tests.notebooks.claims import claim

ATTEMPTS = {
    'order = ["pie 2", "pie 1", "fox 1", "fox 2", "sea 1", "sea 2"]': "Right",
    'order = ["fox 1"] * 6': "Not yet: each of the six names once",
    'order = ["fox 1", "fox 2"]': "Not yet: each of the six names once",
    'order = ["fox 1", "sea 1", "sea 2", "pie 1", "pie 2", "fox 2"]': "Not yet: too late: fox 2.",
}


@claim(
    "story",
    "`dog` finds twelve, and `one` finds none.",
    "`cat` and `dog` share the top row",
    "you will find two hashes",
)
def a_first_word_changes_every_block(told, cached):
    assert told.block_hashes("cat") == told.block_hashes("dog")
    assert cached(told) == {"cat": 0, "dog": 12, "one": 0}
    assert set(told.block_hashes("cat")).isdisjoint(told.block_hashes("one"))


@claim("hashers", "over 200 times as many bytes to hash, and `chained` 16 times")
def only_the_chain_is_linear(whole_prefix, chained, tokens, pickle):
    def growth(hasher):
        return bytes_hashed(hasher, 32_000) / bytes_hashed(hasher, 2_000)

    def bytes_hashed(hasher, length):
        sizes = []
        counting = {"digest": lambda value: sizes.append(len(pickle.dumps(value)))}
        with mock.patch.dict(hasher.__globals__, counting):
            hasher(tokens[:length])
        return sum(sizes)

    assert growth(whole_prefix) > 200 and round(growth(chained)) == 16


@claim("real-hashes", "They give the very hashes that vLLM 0.35 does")
def the_chain_is_vllms(hashes):
    assert len(hashes) == 4 and list(hashes["computed here"]) == list(hashes["recorded from vLLM"])


@claim("boundaries", "Four and eight.")
def the_last_token_is_computed(twice, cached):
    assert cached(twice) == {"eight": 0, "eight again": 4, "nine": 0, "nine again": 8}


@claim("large-blocks", "Not one token hits")
def large_blocks_hit_nothing(large, shown):
    assert large.hit_rate == 0 and shown == "0 tokens hit."


@claim("small-blocks", "Every request but the first now hits all 240 shared tokens.")
def small_blocks_hit(small, cached, shown):
    assert "16-token blocks" in shown
    assert list(cached(small).values()) == [0] + [240] * 19


@claim("eviction", "Nothing hits.")
def a_cycle_evicts_everything(tight):
    assert tight.hit_rate == 0


@claim("capacity", "With eleven blocks, three more than", "every full block of the second round")
def eleven_blocks_are_the_fewest_that_do(evicted, serve, rounds, cached):
    hits = {pool: sum(cached(serve(rounds, num_blocks=pool)).values()) for pool in (10, 11)}
    assert evicted.after == 8 + 3 and hits[10] < hits[11] == 36
