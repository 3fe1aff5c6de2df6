"""Recorded KV events, made-up ones, and a publisher that misbehaves on request."""

import base64
import gzip
import json
import threading
import time
from collections import Counter
from contextlib import suppress

import msgspec
import zmq

from tests.paths import FIXTURES

EVENTS = FIXTURES / "deployments" / "events"
CAPTURES = sorted(path.name.split(".decoded")[0] for path in EVENTS.glob("*.decoded.*"))
FRAMES = ("topic", "seq", "payload")


def rows(name):
    return [json.loads(line) for line in gzip.decompress((EVENTS / name).read_bytes()).splitlines()]


def recorded(name):
    return [[base64.b64decode(row[frame]) for frame in FRAMES] for row in rows(f"{name}.jsonl.gz")]


def expected_blocks(name):
    """{hash: (parent, adapter, copies, tokens)}, from the events as plain JSON."""
    order = ["type", "block_hashes", "parent_block_hash", "token_ids", "block_size", "lora_id"]
    copies, details = Counter(), {}

    def spelled(block):
        return block["hex"] if isinstance(block, dict) else block and f"{block:016x}"

    for _, events, *_ in rows(f"{name}.decoded.jsonl.gz"):
        for event in events:
            if isinstance(event, list):
                event = dict(zip([*order, "medium", "lora_name"], event, strict=False))
            hashes = [spelled(block) for block in event.get("block_hashes", [])]
            if event["type"] == "AllBlocksCleared":
                copies.clear()
            elif event["type"] == "BlockRemoved":
                copies.subtract(hashes)
            else:
                copies.update(hashes)
                adapter = event.get("lora_name") or (event["lora_id"] and str(event["lora_id"]))
                parents, size = [spelled(event["parent_block_hash"]), *hashes], event["block_size"]
                for at, block in enumerate(hashes):
                    details[block] = (
                        parents[at],
                        adapter,
                        tuple(event["token_ids"][at * size :][:size]),
                    )
    return {
        block: (*details[block][:2], count, details[block][2]) for block, count in (+copies).items()
    }


def actual_blocks(capture):
    table = capture.blocks[["hash", "parent", "adapter", "copies", "tokens"]].astype(object)
    return {block: tuple(rest) for block, *rest in table.where(table.notna(), None).values}


def stored(*hashes, parent=None, tokens=None, **fields):
    tokens = tokens or [token for block in hashes for token in (block, block)]
    event = {"block_hashes": hashes, "parent_block_hash": parent, "token_ids": tokens}
    return {"type": "BlockStored", **event, "block_size": 2, "medium": "GPU", **fields}


def removed(*hashes, **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": "GPU", **fields}


def message(seq, *events, rank=0, at=None, topic=b"kv"):
    return [topic, seq.to_bytes(8), msgspec.msgpack.encode([float(at or seq), events, rank])]


def as_lines(messages):
    encoded = (dict(zip(FRAMES, one, strict=True)) for one in messages)
    return msgspec.json.Encoder().encode_lines(encoded)


def until(condition):
    """Wait for another thread. The deadline only turns a hang into a failure."""
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)


class Publisher:
    """vLLM's sockets on loopback. What is `sent` can be replayed, even if it was `lost`."""

    def __init__(self, connect_to=None, replies_have_topics=True):
        self.context = zmq.Context()
        self.socket = self.context.socket(zmq.XPUB)
        self.endpoint = self._bound(self.socket) if connect_to is None else connect_to
        if connect_to:
            self.socket.connect(connect_to)
        self.buffer, self._first_frame = [], 0 if replies_have_topics else 1
        self._router, self._closing = self.context.socket(zmq.ROUTER), threading.Event()
        self.replay = self._bound(self._router)
        self.before_replying = lambda: None
        self._thread = threading.Thread(target=self._answer)
        self._thread.start()

    def wait_for_a_subscriber(self):
        assert self.socket.poll(30_000)
        self.socket.recv()

    def restart(self):
        """Close the socket, and come back at the same address with nothing to replay."""
        self.socket.close(linger=0)
        self.socket, self.buffer = self.context.socket(zmq.XPUB), []

        def is_bound():
            with suppress(zmq.ZMQError):
                return self.socket.bind(self.endpoint)

        until(is_bound)

    def send(self, frames, lost=False):
        self.buffer.append(frames)
        if not lost:
            self.socket.send_multipart(frames)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._thread.join()
        self.context.destroy(linger=0)

    def _bound(self, socket):
        return f"tcp://127.0.0.1:{socket.bind_to_random_port('tcp://127.0.0.1')}"

    def _answer(self):
        while not self._closing.is_set():
            if self._router.poll(10):
                client, _, start = self._router.recv_multipart()
                wanted = [frames for frames in list(self.buffer) if frames[1] >= start]
                self.before_replying()
                for frames in [*wanted, [b"", b"\xff" * 8, b""]]:
                    self._router.send_multipart([client, b"", *frames[self._first_frame :]])
