"""Follows a running server's KV events over ZeroMQ, in a background thread."""

import threading
import time
from collections.abc import Sequence
from typing import Any

import zmq

from whymiss import files
from whymiss.deployments.events import wire
from whymiss.deployments.events.capture import CaptureAnalysis
from whymiss.deployments.events.pools import Publisher
from whymiss.deployments.events.stream import Stream
from whymiss.errors import WhymissError
from whymiss.findings import Note

REPLAY_TIMEOUT_SECONDS = 2.0
QUIET_SECONDS = 2.0
"""A lost message only shows when a later one comes. After this long without, ask."""

_POLL_MILLISECONDS = 50
_MESSAGES_PER_TURN = 200

Socket = zmq.Socket[bytes]


def listen(
    endpoint: str | Sequence[str], bind: bool | None, replay: str | Sequence[str] | None, topic: str
) -> "ListenerAnalysis":
    """Open a socket for each endpoint, and start to follow them."""
    endpoints = _addresses("endpoint", endpoint)
    replays = [None] * len(endpoints) if replay is None else _addresses("replay", replay)
    if len(replays) != len(endpoints):
        raise WhymissError(f"replay needs an address for each of the {len(endpoints)} endpoints.")
    context: zmq.Context[Socket] = zmq.Context()
    try:
        sources = [
            Subscription(context, address, "*" in address if bind is None else bind, source, topic)
            for address, source in zip(endpoints, replays, strict=True)
        ]
    except BaseException:
        context.destroy(linger=0)
        raise
    return ListenerAnalysis(context, sources)


class Subscription:
    """Receives one rank's events, and fills gaps from its replay socket if it has one."""

    def __init__(
        self,
        context: zmq.Context[Socket],
        endpoint: str,
        bind: bool,
        replay: str | None,
        topic: str,
    ) -> None:
        self.events = _opened(context, zmq.SUB, endpoint, bind)
        self.events.subscribe(topic)
        self._disconnects = self.events.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self.endpoint = self.events.last_endpoint.decode() if bind else endpoint  # type: ignore[union-attr]
        self.replies = _opened(context, zmq.DEALER, replay, bind=False) if replay else None
        self.replay_is_silent = False
        self._publishers: dict[Publisher, None] = {}
        self._asked_at: float | None = None
        self._heard_at = float("-inf")
        self._held_when_asked: int | None = None
        self._is_checking = False
        """Whether the pending replay request checks for a restart, rather than filling a gap."""

    def serve(self, stream: Stream, now: float) -> None:
        """Give `stream` the messages that have come, and ask the replay socket about any gap."""
        if _waiting(self._disconnects):
            stream.note_disconnect(self._publishers)
            self._is_checking = False  # An answer on its way is from before.
        for frames in _waiting(self.events):
            self._take(stream, frames)
            self._heard_at = now
        if self.replies is None:
            stream.skip_gaps(self._publishers)
            return
        for frames in _waiting(self.replies):
            self._take_reply(stream, frames, now)
        if self._asked_at is not None and now - self._asked_at > REPLAY_TIMEOUT_SECONDS:
            self.replay_is_silent, self._is_checking = True, False
            self._end_replay(stream, now)
        if self._asked_at is None:
            held = stream.last_held(self._publisher)
            may_have_restarted = stream.may_have_restarted(self._publisher)
            self._is_checking = may_have_restarted or (
                held is None and now - self._heard_at > QUIET_SECONDS
            )
            if self._is_checking or held is not None:
                first = stream.begin_check if self._is_checking else stream.expected
                self._ask(self.replies, first(self._publisher))
                self._asked_at, self._held_when_asked = now, held

    @property
    def _publisher(self) -> Publisher | None:
        """The publisher whose events the replay socket resends."""
        return next(iter(self._publishers), None)

    def _take(self, stream: Stream, frames: Sequence[bytes]) -> None:
        if publisher := stream.take(frames):
            self._publishers[publisher] = None

    def _take_reply(self, stream: Stream, frames: Sequence[bytes], now: float) -> None:
        self.replay_is_silent = False
        if frames[-2:-1] == [wire.END_OF_REPLAY]:
            self._end_replay(stream, now)
            return
        self._asked_at = now
        if len(frames) != 3:
            self._take(stream, frames[1:])
        elif self._publisher:  # Older releases send no topic, so a live message must show it first.
            self._take(stream, [self._publisher.topic, *frames[1:]])

    def _end_replay(self, stream: Stream, now: float) -> None:
        """Skip the gaps that the replay did not fill. A later gap gets its own request."""
        if self._publisher and self._is_checking:
            stream.confirm(self._publisher)
        if self._publisher and self._held_when_asked is not None:
            stream.skip_gaps([self._publisher], self._held_when_asked)
            stream.skip_gaps(self._publishers.keys() - {self._publisher})
        self._asked_at, self._held_when_asked, self._heard_at = None, None, now

    @staticmethod
    def _ask(socket: Socket, start: int) -> None:
        try:
            socket.send_multipart([b"", start.to_bytes(wire.SEQUENCE_BYTES)], zmq.NOBLOCK)
        except (zmq.Again, OverflowError):
            return  # The timeout reports it.


class ListenerAnalysis(CaptureAnalysis):
    """Reports a capture that is still growing. Every member gives the current state."""

    def __init__(self, context: zmq.Context[Socket], sources: Sequence[Subscription]) -> None:
        super().__init__(Stream())
        self.endpoints = [source.endpoint for source in sources]
        self._sources = sources
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._follow, args=[context], name="whymiss-listener", daemon=True
        )
        self._thread.start()

    @property
    def running(self) -> bool:
        return self._thread.is_alive()

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join()

    def notes(self) -> list[Note]:
        notes = []
        if any(source.replay_is_silent for source in self._sources):
            notes.append("The replay socket does not answer, so gaps cannot be filled.")
        elif not self.complete and all(source.replies is None for source in self._sources):
            notes.append("To fill gaps, give vLLM a replay_endpoint and pass it as replay.")
        if not self.messages:
            notes.append(
                "Nothing has come yet. vLLM sends events only while it serves. It binds if its "
                "own endpoint has a * or ::, or is ipc://, and connects otherwise, so bind must "
                "be the opposite here."
            )
        return [*super().notes(), *map(Note, notes)]

    def headline(self) -> str:
        state = "Listening to" if self.running else "Stopped listening to"
        return f"{state} {', '.join(self.endpoints)}. {super().headline()}"

    def _follow(self, context: zmq.Context[Socket]) -> None:
        poller = zmq.Poller()
        for source in self._sources:
            for socket in filter(None, (source.events, source.replies)):
                poller.register(socket, zmq.POLLIN)
        try:
            while not self._stopping.is_set():
                poller.poll(_POLL_MILLISECONDS)
                with self._lock:
                    for source in self._sources:
                        source.serve(self._stream, time.monotonic())
        finally:
            with self._lock:
                self._stream.skip_gaps()
            context.destroy(linger=0)


def _addresses(name: str, value: object) -> list[str]:
    addresses: list[Any] = list(value) if isinstance(value, list | tuple) else [value]
    if not addresses or not all(isinstance(one, str) and "://" in one for one in addresses):
        raise WhymissError(
            f"{name} must be a ZeroMQ address such as tcp://HOST:PORT, not {value!r}."
        )
    return addresses


def _opened(context: zmq.Context[Socket], kind: int, address: str, bind: bool) -> Socket:
    socket = context.socket(kind)
    socket.setsockopt(zmq.MAXMSGSIZE, files.MAX_LINE_BYTES)
    socket.setsockopt(zmq.IPV6, "[" in address)
    socket.setsockopt(zmq.SNDHWM, 4)  # Questions must not pile up for a server that is down.
    try:
        (socket.bind if bind else socket.connect)(address)
    except zmq.ZMQError as error:
        verb = "bind" if bind else "connect"
        raise WhymissError(f"Cannot {verb} to {address}: {error.strerror}.") from None
    return socket


def _waiting(socket: Socket) -> list[list[bytes]]:
    messages: list[list[bytes]] = []
    while len(messages) < _MESSAGES_PER_TURN:
        try:
            messages.append(socket.recv_multipart(zmq.NOBLOCK))
        except zmq.Again:
            break
    return messages
