import pytest

import whymiss as wm
from tests.paths import SAMPLES
from tests.prefix.traffic import ids
from whymiss.prefix.analysis.tree import TreeBlock, from_blocks
from whymiss.prefix.requests import tokenizers
from whymiss.render.tree import layout


def fan(count):
    """One shared block, then a branch for each number. Every tenth is asked for three times."""
    numbers = [*range(count), *range(0, count, 10), *range(0, count, 10)]
    return wm.replay([{"prompt_token_ids": ids("root", 4) + ids(n, 9)} for n in numbers], 4)


def test_a_block_has_vllms_hash_and_its_own_history():
    replay = wm.replay(SAMPLES / "multi-lora.jsonl", num_blocks=36)
    tree = replay.tree()
    facts = tree._analysis.block_facts(0, 1)
    assert [facts["parent"], facts["hash"]] == replay.block_hashes("shipping")[:2]
    assert facts["text"] == "and Folio, a small bookshop. Be "
    assert (facts["hits"], facts["evictions"]) == ("2", "1, by clock-2")
    table = tree.table
    assert (table.hits * table.blocks).sum() * 8 == replay.requests.cached_tokens.sum()


def test_a_block_is_described_as_a_request_left_it():
    replay = wm.replay(SAMPLES / "multi-lora.jsonl", num_blocks=36)
    steps = [
        replay.tree()._analysis.block_facts(0, 1, step) for step in range(len(replay.requests))
    ]
    assert (steps[0]["as of"], steps[0]["hits"], steps[0]["evictions"]) == (
        "request shipping",
        "0",
        "0",
    )
    assert (steps[-1]["hits"], steps[-1]["evictions"]) == ("2", "1, by clock-2")


def test_a_block_names_its_adapter_and_who_was_wrongly_served():
    rows = [{"prompt_token_ids": ids(0, 9), "lora_name": name, "id": name} for name in "ab"]
    tree = wm.replay(rows, 4, rules=wm.Rules(adapter="none")).tree()
    assert (
        tree._analysis.block_facts(0, 0)["adapter"],
        tree._analysis.block_facts(0, 0)["wrongly served to"],
    ) == ("a", "b (b)")
    assert "wrongly served to" not in tree._analysis.block_facts(0, 0, 0)


def test_the_closest_request_is_one_whose_blocks_can_be_used():
    replay = wm.replay([{"prompt_token_ids": ids(0, 9), "lora_name": name} for name in "aba"], 4)
    assert [replay.explain(index).closest for index in (1, 2)] == ["0", "0"]
    assert [replay.explain(index)._analysis.other_key for index in (1, 2)] == ["on a", ""]


def test_a_request_points_at_its_blocks_under_another_adapter():
    tree = wm.replay(SAMPLES / "multi-lora.jsonl").tree()
    step = next(step for step in tree._analysis.outline.steps if step.id == "french-returns")
    assert (step.hit, step.twin_blocks) == (3, 5)
    assert tree._analysis.outline.branches[step.branch].lora.name == "french"
    assert tree._analysis.outline.branches[step.twin].lora is None


def test_a_small_tree_has_no_folds():
    rows = layout.rows_of(fan(30).tree()._analysis.outline.branches, 4)
    assert (len(rows), {row.group for row in rows}) == (30, {0})


def test_a_large_tree_shows_what_was_reused_and_folds_the_rest():
    branches = fan(140).tree()._analysis.outline.branches
    rows = layout.rows_of(branches, 4)
    *shown, fold = [row for row in rows if row.group == 0]
    assert [branches[row.branches[-1]].hits for row in shown] == [2] * 14
    assert fold.label == "126 more rows"
    assert [row.label for row in rows if row.group == fold.opens] == [""] * 10 + ["116 more rows"]
    assert sorted(number for row in rows for number in row.branches) == list(range(len(branches)))


def test_a_very_deep_tree_needs_no_recursion():
    blocks = [
        TreeBlock(str(n), str(n - 1) if n else None, None, (), n % 2 == 0) for n in range(3000)
    ]
    assert len(layout.rows_of(from_blocks(blocks, 16).outline.branches, 16)) == 1


def test_a_tree_from_blocks_in_any_order():
    blocks = [
        TreeBlock("c", "b", "sql", [3, 4], cached=False),
        TreeBlock("a", None, "sql", [1]),
        TreeBlock("b", "a", "sql", [2]),
        TreeBlock("z", "unseen", None, [9]),
    ]
    tree = from_blocks(blocks, 16)
    assert tree.table[["start", "blocks", "cached_blocks"]].to_numpy().tolist() == [
        [0, 2, 2],
        [2, 1, 0],
        [0, 1, 1],
    ]
    assert tree.block_facts(1, 2) == {
        "hash": "c",
        "parent": "b",
        "adapter": "sql",
        "text": "3 4",
    }
    assert layout.rows_of(tree.outline.branches, 16)[-1].label == "base model · start not seen"


def test_capacity_is_measured_and_sized_from_the_models_config():
    replay = fan(60)
    config = {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    table = replay.capacity(config | {"hidden_size": 4096})
    assert table.hit_rate.is_monotonic_increasing
    assert table.hit_rate.iloc[0] < table.hit_rate.iloc[-1] == replay.hit_rate
    # Such a model, Llama 3 8B, caches 128 KiB a token.
    assert table.gib.tolist() == pytest.approx((table.num_blocks * 4 / 8192).tolist())
    with pytest.raises(wm.WhymissError, match="has no hidden_size"):
        replay.capacity(config)


def test_an_unknown_id_lists_the_known_ones():
    with pytest.raises(wm.WhymissError, match="The ids are 0, 1, 2"):
        fan(9).explain("x")


@pytest.mark.parametrize("impossible", [-1, 2**32, 2**40])
@pytest.mark.parametrize("name", ["bytes", "words"])
def test_an_invalid_token_id_does_not_affect_the_rest_of_a_block(name, impossible):
    tokenizer = tokenizers.load(name, None)
    before, after = tokenizer.encode("one two "), tokenizer.encode("three")
    blocks = [TreeBlock("a", None, None, before), TreeBlock("b", "a", None, [impossible, *after])]
    tree = from_blocks(blocks, 16, tokenizer)
    assert tree.block_text(0, 0) == "one two "
    assert tree.block_text(0, 1)[1:] == "three"
