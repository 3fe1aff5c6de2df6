import msgspec
import pytest
from hypothesis import given

import whymiss as wm
from tests.deployments.kv_events import (
    CAPTURES,
    EVENTS,
    actual_blocks,
    as_lines,
    expected_blocks,
    message,
    recorded,
    removed,
    stored,
)
from tests.mutation import mutations, read_with
from tests.paths import SAMPLES
from whymiss.deployments.events import capture as captures
from whymiss.deployments.events import pools, stream

CLEARED = {"type": "AllBlocksCleared"}


@pytest.fixture
def load(tmp_path):
    def load(*messages):
        (path := tmp_path / "frames.jsonl").write_bytes(as_lines(messages))
        return wm.load(path)

    return load


def held(capture, *columns):
    rows = capture.blocks[["hash", *columns]].values
    return sorted((int(block, 16), *rest) if rest else int(block, 16) for block, *rest in rows)


@pytest.mark.parametrize("name", CAPTURES)
def test_rebuilt_blocks_agree_with_the_decoded_events(name, tmp_path):
    capture = wm.load(EVENTS / f"{name}.jsonl.gz")
    assert actual_blocks(capture) == expected_blocks(name) != {}
    assert (capture.complete, capture.notes) == (True, [])
    assert capture.tree().table["cached_blocks"].sum() == len(capture.blocks)
    assert capture.save(tmp_path / "again.jsonl").read_bytes() == as_lines(recorded(name))


def test_copies_are_counted(load):
    twice = [message(0, stored(1, 2), stored(2, parent=1))]
    assert held(load(*twice), "copies") == [(1, 1), (2, 2)]
    assert held(load(*twice, message(1, removed(2))), "copies") == [(1, 1), (2, 1)]
    assert held(load(*twice, message(1, removed(2), removed(2)))) == [1]


def test_a_hit_that_is_reported_as_stored_is_no_copy(load):
    first, hit = message(0, stored(1, 2)), message(1, stored(1, 2), stored(3, parent=2))
    short_hit = message(2, stored(1))
    capture = load(first, hit, short_hit)
    assert held(capture, "copies") == [(1, 1), (2, 1), (3, 1)]
    assert "kv_cache_report_mode" in capture.notes[0]
    assert held(load(first, hit, short_hit, message(3, removed(3, 2, 1)))) == []


def test_a_second_removal_shows_that_repeats_are_copies(load):
    twice = [stored(1, 2), stored(1, 2)]
    capture = load(message(0, *twice, removed(2, 1), removed(2, 1)), message(1, *twice))
    assert held(capture, "copies") == [(1, 2), (2, 2)]
    assert (capture.complete, capture.notes) == (True, [])


def test_ranks_groups_media_and_topics_are_kept_apart(load):
    capture = load(
        message(0, stored(1), stored(1, group_idx=1), stored(1, medium="CPU")),
        message(0, stored(1), rank=1),
        message(0, stored(1), topic=b"other"),
        message(1, removed(1)),
        message(1, CLEARED, topic=b"other"),
    )
    places = held(capture, "rank", "group", "medium", "copies")
    assert places == [(1, 0, 0, "CPU", 1), (1, 0, 1, "GPU", 1), (1, 1, 0, "GPU", 1)]
    assert capture.complete


def test_joining_mid_stream_is_incomplete_until_a_reset(load):
    late = message(7, removed(9), stored(3, parent=2))
    capture = load(late)
    assert (held(capture), capture.complete) == ([3], False)
    assert "mid-stream" in capture.notes[0]
    assert len(capture.tree().table) == 1
    assert load(late, message(8, CLEARED, stored(4))).complete


def test_a_gap_is_reported_and_order_and_repeats_do_not_matter(load):
    first, second, third = message(0, stored(1)), message(1, removed(1)), message(2, stored(1))
    assert "a gap of 1 message" in load(first, third).notes[0]
    shuffled = load(first, third, second, third, first)
    assert (held(shuffled, "copies"), shuffled.complete) == ([(1, 1)], True)


def test_a_restart_empties_the_pool(load):
    capture = load(message(0, stored(1)), message(1, stored(2)), message(0, stored(3), at=50))
    assert (held(capture), capture.complete) == ([3], True)
    assert "restarted" in capture.notes[0]


def test_unknown_events_and_fields_are_skipped(load):
    capture = load(message(0, {"type": "BlockMoved"}, stored(1, session_id="s")))
    assert held(capture) == [1]
    assert "1 event of an unknown kind" in capture.notes[0]


def test_sglang_has_signed_hashes_and_other_trailing_fields(load):
    event = ["BlockStored", [-1], None, [5, 6], 2, None, "GPU", {"cache_salt": "s"}]
    assert actual_blocks(load(message(0, event))) == {"f" * 16: (None, None, 1, (5, 6))}


def test_lines_pasted_from_a_json_array_read_the_same():
    lines = as_lines(recorded("0.35-tiny")).decode().splitlines()
    pasted = wm.load("```json\n[\n" + ",\n".join(lines) + "\n]\n```")
    assert (actual_blocks(pasted), pasted.notes) == (expected_blocks("0.35-tiny"), [])


def test_a_cut_last_line_is_named(tmp_path):
    (path := tmp_path / "cut.jsonl").write_bytes(as_lines(recorded("0.35-tiny"))[:-30])
    capture = wm.load(path)
    assert (capture.messages, capture.complete) == (22, False)
    assert any("line 23" in note for note in capture.notes)


def test_findings_count_what_was_computed_twice(load):
    same = [7, 7, 8, 8]
    capture = load(
        message(0, stored(1, 2, tokens=same), removed(2), stored(2, parent=1, tokens=same[2:])),
        message(1, stored(3, 4, tokens=same, lora_name="sql", extra_keys=[["sql"], ["sql"]])),
        message(2, stored(5, tokens=same[:2], extra_keys=[["sql"]])),
        message(0, stored(1, 2, tokens=same), CLEARED, stored(1, tokens=same[:2]), rank=1),
    )
    costs = {finding.cause: finding.cost for finding in capture.findings}
    assert costs == {"adapter": 4, "evicted": 2, "salt": 2, "reset": 2, "other_replica": 2}


def test_another_seed_is_distinguished_from_another_hash_encoding():
    names = ("0.35-tiny", "0.35-tiny_bytes_hashes")
    assert wm.diff(*(EVENTS / f"{name}.jsonl.gz" for name in names)).findings == []


def test_another_seed_shows_in_the_first_block(load):
    one, other = (load(message(0, stored(block, tokens=[7, 7]))) for block in (1, 2))
    (finding,) = wm.diff(one, other).findings
    assert "PYTHONHASHSEED" in finding.subject


def test_memory_stays_bounded(load, monkeypatch):
    monkeypatch.setattr(pools, "MAX_BLOCKS", 50)
    monkeypatch.setattr(pools, "REMEMBERED_EVICTIONS", 10)
    monkeypatch.setattr(stream, "MAX_KEPT_BYTES", 5_000)
    capture = load(*(message(n, stored(2 * n, 2 * n + 1), removed(2 * n)) for n in range(500)))
    (pool,) = capture._analysis._stream.pools.by_id.values()
    assert len(pool.live) <= 50
    assert len(pool.evicted) <= 20
    assert len(capture._analysis._stream.kept) < 20
    assert not capture.complete


def test_a_redacted_report_has_no_tokens_or_salts(load, tmp_path):
    capture = load(message(0, stored(1, tokens=[987654, 987655], extra_keys=[["tenant-x"]])))
    assert "987654" in capture.to_html(tmp_path / "full.html").read_text()
    redacted = capture.to_html(tmp_path / "safe.html", redact=True).read_text()
    assert "987654" not in redacted
    assert "tenant-x" not in redacted


def assert_consistent_or_refused(path, data):
    path.write_bytes(data)
    try:
        capture = read_with(captures, path)
    except wm.WhymissError as error:
        assert path.name in str(error)
    else:
        assert (capture.blocks["copies"] >= 1).all()
        assert capture.tree().table["cached_blocks"].sum() <= len(capture.blocks)
        assert repr(capture) + repr(capture.tree())


@given(mutations((SAMPLES / "vllm" / "kv-events.jsonl").read_bytes()[:5000]))
def test_a_damaged_file_gives_a_result_or_an_error(tmp_path_factory, data):
    assert_consistent_or_refused(tmp_path_factory.getbasetemp() / "mutated.jsonl", data)


EVERY_KIND = [stored(1, 2, lora_name="a", extra_keys=[["a", ["m", 1]], None]), removed(2), CLEARED]


@given(mutations(msgspec.msgpack.encode([1.0, EVERY_KIND[::-1], 0])))
def test_a_damaged_payload_gives_a_result_or_an_error(tmp_path_factory, payload):
    lines = as_lines([[b"", bytes(8), payload]])
    assert_consistent_or_refused(tmp_path_factory.getbasetemp() / "payload.jsonl", lines)
