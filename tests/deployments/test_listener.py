import math
import threading
from contextlib import contextmanager

import pytest
import zmq

import whymiss as wm
from tests.deployments.kv_events import (
    Publisher,
    actual_blocks,
    expected_blocks,
    message,
    recorded,
    stored,
    until,
)
from whymiss.deployments.events import listener as listening
from whymiss.deployments.events.stream import Stream

NAME = "0.35-evictions"


@pytest.fixture(autouse=True)
def no_timeouts(monkeypatch):
    """Always ask for a replay and always wait for it, so that no outcome depends on the clock."""
    monkeypatch.setattr(listening, "QUIET_SECONDS", -1)
    monkeypatch.setattr(listening, "REPLAY_TIMEOUT_SECONDS", math.inf)


@contextmanager
def subscribed(vllm, replay):
    """A stream, and a function that serves it at a given time. There is no thread to race with."""
    context, stream = zmq.Context(), Stream()
    subscription = listening.Subscription(context, vllm.endpoint, False, replay, "")
    vllm.wait_for_a_subscriber()

    def serve(now=0):
        subscription.serve(stream, now)
        return stream

    try:
        yield serve
    finally:
        context.destroy(linger=0)


@pytest.mark.parametrize("name", ["0.35-evictions", "0.20-evictions", "0.11-evictions"])
def test_lost_and_malformed_messages_are_recovered(name, tmp_path):
    messages = recorded(name)
    lost = {0, 1, 10, 11, 12, 40, len(messages) - 1}
    with (
        Publisher(replies_have_topics=name == NAME) as vllm,
        wm.listen(vllm.endpoint, replay=vllm.replay) as listener,
    ):
        vllm.wait_for_a_subscriber()
        for number, frames in enumerate(messages):
            if number == 20:
                vllm.socket.send_multipart([*frames[:2], b"\xc1 not msgpack"])
            vllm.send(frames, lost=number in lost or number == 20)
        until(lambda: listener.messages == len(messages) and listener.notes)
        assert actual_blocks(listener) == expected_blocks(name)
        assert listener.complete
        assert ["1 malformed message" in note for note in listener.notes] == [True]
    assert actual_blocks(wm.load(listener.save(tmp_path / "saved.jsonl"))) == expected_blocks(name)


def test_a_gap_that_opens_while_a_replay_is_on_its_way_is_asked_about_too(monkeypatch):
    monkeypatch.setattr(listening, "QUIET_SECONDS", math.inf)
    asked, may_reply = threading.Event(), threading.Event()
    with Publisher() as vllm, subscribed(vllm, vllm.replay) as serve:
        vllm.before_replying = lambda: (asked.set(), may_reply.wait())
        try:
            for seq in range(3):
                vllm.send(message(seq, stored(seq + 1)), lost=seq == 1)
            until(lambda: serve() and asked.is_set())
            vllm.send(message(3, stored(4)), lost=True)
            vllm.send(message(4, stored(5)))
            until(lambda: serve().last_held((b"kv", 0)) == 4)
        finally:
            may_reply.set()
        until(lambda: serve().applied == 5)
        assert serve().warnings() == []


def test_a_replay_is_awaited_until_its_timeout(monkeypatch):
    monkeypatch.setattr(listening, "REPLAY_TIMEOUT_SECONDS", 2)
    with Publisher() as vllm, subscribed(vllm, "inproc://nobody") as serve:
        vllm.send(message(4, stored(1)))
        until(lambda: serve(now=0).last_held((b"kv", 0)) == 4)
        assert serve(now=2).applied == 0
        serve(now=3)  # The first question may have gone out before the gap showed.
        assert serve(now=6).applied == 1


def test_a_restart_that_comes_back_at_the_expected_number_is_found(tmp_path):
    with Publisher() as vllm, wm.listen(vllm.endpoint, replay=vllm.replay) as listener:
        vllm.wait_for_a_subscriber()
        for seq in range(2):
            vllm.send(message(seq, stored(seq + 1), at=10 + seq))
        until(lambda: listener.messages == 2)
        vllm.buffer = [message(seq, stored(seq + 101), at=50 + seq) for seq in range(2)]
        vllm.send(message(2, stored(103), at=52))
        until(lambda: {int(name, 16) for name in listener.blocks.hash} == {101, 102, 103})
        assert listener.complete
        assert "restarted 1 time" in listener.notes[0]
    assert actual_blocks(wm.load(listener.save(tmp_path / "saved.jsonl"))) == actual_blocks(
        listener
    )


@pytest.mark.parametrize("has_replay", [False, True])
def test_a_dropped_connection_is_checked_or_else_reported(has_replay, monkeypatch):
    monkeypatch.setattr(listening, "QUIET_SECONDS", math.inf)
    with Publisher() as vllm, subscribed(vllm, vllm.replay if has_replay else None) as serve:
        vllm.send(message(0, stored(1), at=10))
        until(lambda: serve().applied == 1)
        vllm.restart()
        until(lambda: serve() and vllm.socket.poll(0))  # It subscribes again only when served.
        vllm.send(message(0, stored(101), at=50), lost=True)
        vllm.send(message(1, stored(102), at=51))
        if has_replay:
            until(lambda: serve().remarks() and not serve().warnings() and serve().applied > 3)
            assert [set(pool.live) for pool in serve().pools.by_id.values()] == [{101, 102}]
        else:
            until(lambda: serve().applied == 2)
            assert "may have restarted" in serve().warnings()[0]


def test_without_a_replay_socket_it_carries_on_and_says_what_is_missing():
    with Publisher() as vllm, wm.listen(vllm.endpoint) as listener:
        vllm.wait_for_a_subscriber()
        vllm.socket.send(b"one frame")
        for seq in (0, 3):
            vllm.send(message(seq, stored(seq + 1)))
        until(lambda: listener.messages == 2)
        assert (len(listener.blocks), listener.complete) == (2, False)
        assert "a gap of 2 messages" in listener.notes[0]


def test_a_gap_older_than_the_replay_buffer_is_reported():
    with Publisher() as vllm, wm.listen(vllm.endpoint, replay=vllm.replay) as listener:
        vllm.wait_for_a_subscriber()
        vllm.send(message(5, stored(1)), lost=True)
        vllm.send(message(6, stored(2)))
        until(lambda: listener.messages == 2)
        assert "mid-stream" in listener.notes[0]


def test_an_unresponsive_replay_socket_does_not_block_later_messages(monkeypatch):
    monkeypatch.setattr(listening, "REPLAY_TIMEOUT_SECONDS", -1)
    with Publisher() as vllm, wm.listen(vllm.endpoint, replay="inproc://nobody") as listener:
        vllm.wait_for_a_subscriber()
        vllm.send(message(4, stored(1)))
        until(lambda: listener.messages == 1)
        assert "does not answer" in listener.notes[-1]


def test_a_bound_listener_releases_its_port_and_thread():
    threads = set(threading.enumerate())
    with wm.listen("tcp://127.0.0.1:*") as listener:
        (endpoint,) = listener.endpoints
        with pytest.raises(wm.WhymissError, match="Cannot bind"):
            wm.listen(endpoint, bind=True)
        with Publisher(connect_to=endpoint) as vllm:
            vllm.wait_for_a_subscriber()
            vllm.send(message(0, stored(1)))
            until(lambda: listener.messages == 1)
    listener.stop()
    assert (listener.running, len(listener.blocks)) == (False, 1)
    assert set(threading.enumerate()) <= threads
    wm.listen(endpoint, bind=True).stop()


def test_each_rank_has_its_own_endpoint_and_numbers():
    with Publisher() as first, Publisher() as second:
        ranks = [first, second]
        with wm.listen(
            [one.endpoint for one in ranks], replay=[one.replay for one in ranks]
        ) as live:
            for rank, vllm in enumerate(ranks):
                vllm.wait_for_a_subscriber()
                vllm.send(message(0, stored(1), rank=rank), lost=True)
                vllm.send(message(1, stored(2, parent=1), rank=rank))
            until(lambda: live.messages == 4)
            assert (sorted(live.blocks["rank"]), live.complete) == ([0, 0, 1, 1], True)


@pytest.mark.parametrize("endpoint", ["localhost:5557", None, [], "nonsense://x"])
def test_a_bad_endpoint_is_refused(endpoint):
    with pytest.raises(wm.WhymissError, match=r"address|Cannot connect"):
        wm.listen(endpoint)
