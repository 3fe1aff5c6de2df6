"""An adapter's cost to the others is what they gain when its requests are taken out of the log."""

import pytest

import whymiss as wm
from tests.prefix.traffic import ids
from whymiss.prefix.pages import replay as page


def tenants_and_a_batch(batch="nightly-batch"):
    rows = []
    for turn in range(6):
        for name in ("a", "b", "c"):
            rows.append({"lora_name": name, "prompt_token_ids": ids(name, 400 + 20 * turn)})
        rows.append({"lora_name": batch, "prompt_token_ids": ids(("batch", turn), 1400)})
    return rows


@pytest.mark.parametrize("server", [None, wm.Server()])
def test_the_cost_is_what_a_log_without_the_adapter_gains(server):
    rows = tenants_and_a_batch()
    replay = wm.replay(rows, 16, 120, server=server)
    table = replay.adapters
    assert list(table) == ["adapter", "requests", "prompt_tokens", "hit_rate", "cost_to_others"]
    assert table.requests.tolist() == [6] * 4
    for name, cost in zip(table.adapter, table.cost_to_others, strict=True):
        others = [row for row in rows if row["lora_name"] != name]
        without = wm.replay(others, 16, 120, server=server).requests.cached_tokens.sum()
        assert cost == without - replay.requests.query("adapter != @name").cached_tokens.sum()
    [evicted] = [found for found in replay.findings if found.cause == "evicted"]
    cost = table.set_index("adapter").cost_to_others["nightly-batch"]
    assert cost == evicted.cost
    assert "the adapter nightly-batch" in evicted.summary
    assert f"{cost:,} more tokens" in evicted.summary


def test_the_base_model_has_a_row_and_can_be_named():
    replay = wm.replay(tenants_and_a_batch(None), 16, 120)
    assert replay.adapters.set_index("adapter").cost_to_others.idxmax() == "base model"
    assert any("Requests for the base model" in found.summary for found in replay.findings)


def test_nobody_pays_where_nothing_is_evicted():
    replay = wm.replay(tenants_and_a_batch(), 16, replicas=3)
    assert replay.adapters.cost_to_others.tolist() == [0] * 4


def test_an_adapter_that_evicts_only_itself_is_not_blamed():
    rows = [{"lora_name": "big", "prompt_token_ids": ids(n % 3, 800)} for n in range(9)]
    rows.append({"lora_name": "small", "prompt_token_ids": ids("small", 20)})
    [evicted] = [found for found in wm.replay(rows, 16, 80).findings if found.cause == "evicted"]
    assert "adapter" not in evicted.summary


def test_a_page_of_a_large_log_measures_the_worst_adapter_and_says_so(monkeypatch):
    monkeypatch.setattr(page, "affordable_replays", lambda _: 1)
    [choice] = page.sections(wm.replay(tenants_and_a_batch(), 16, 120)._analysis)[-1:]
    table, remark = dict(choice.options)["Adapters"]()
    assert table.rows[0][0] == "nightly-batch"
    assert [row[-1] == "–" for row in table.rows] == [False, True, True, True]
    assert "1 adapter that evicted the most" in remark.text
