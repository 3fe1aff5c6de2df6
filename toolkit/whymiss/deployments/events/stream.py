"""Putting each publisher's messages in order, and keeping account of what never came."""

import math
from collections import defaultdict, deque
from collections.abc import Container, Sequence
from dataclasses import dataclass, field

from whymiss import files, prose
from whymiss.deployments.events import wire
from whymiss.deployments.events.pools import MAX_BLOCKS, MAX_POOLS, Pools, Publisher
from whymiss.deployments.events.wire import Batch, Cleared, Message
from whymiss.errors import WhymissError

MAX_KEPT_BYTES = 128 * files.MIB
MAX_HELD_BYTES = 64 * files.MIB

_OVERHEAD_BYTES = 250


@dataclass
class _Progress:
    expected: int = 0
    latest_time: float = float("-inf")
    held: dict[int, tuple[Message, Batch]] = field(default_factory=dict)
    """Messages that wait for a gap before them to be filled."""
    missed: int = 0
    """Since the pool was last known to be empty."""
    joined_late: bool = False


class Stream:
    def __init__(self) -> None:
        self.pools = Pools()
        self.kept = deque[Message]()
        """The latest messages, in order, for saving."""
        self.applied = 0
        self.changes = 0
        self.first_error = ""
        self._decoder = wire.Decoder()
        self._progress = defaultdict[Publisher, _Progress](_Progress)
        self._kept_bytes = self._held_bytes = 0
        self._malformed = self._restarts = 0
        self._ends_unreadable = False
        """No later message has come to show whether a malformed one left a gap."""

    def take(self, frames: Sequence[bytes], place: str = "") -> Publisher | None:
        """Apply a message, or hold it behind a gap. Gives its sender, unless it is malformed."""
        if len(frames) != 3 or len(frames[1]) != wire.SEQUENCE_BYTES:
            self.refuse(f"{place}a message is not a topic, a sequence number and a payload.")
            return None
        message, seq = Message(*frames), int.from_bytes(frames[1])
        try:
            batch = self._decoder.batch(message.payload)
        except WhymissError as error:
            self.refuse(f"{place}{error}")
            return None
        publisher = Publisher(message.topic, batch.rank or 0)
        if publisher not in self._progress and len(self._progress) >= MAX_POOLS:
            self.refuse(f"{place}there are more than the limit of {MAX_POOLS:,} topics and ranks.")
            return None
        progress, self._ends_unreadable = self._progress[publisher], False
        if seq < progress.expected or seq in progress.held:
            # A repeat has its old time. A restarted server numbers from 0 again, later.
            if not batch.time > progress.latest_time:
                return publisher
            progress = self._restart(publisher)
        progress.latest_time = max(progress.latest_time, batch.time)
        progress.held[seq] = message, batch
        self._held_bytes += _size(message)
        self._release(publisher)
        if self._held_bytes > MAX_HELD_BYTES:
            self.give_up()
        return publisher

    def refuse(self, reason: str) -> None:
        self._malformed += 1
        self._ends_unreadable = True
        self.changes += 1
        self.first_error = self.first_error or reason

    def expected(self, publisher: Publisher | None) -> int:
        return self._progress[publisher].expected if publisher else 0

    def last_held(self, publisher: Publisher | None) -> int | None:
        """The number of the newest message that waits behind a gap."""
        return max(self._progress[publisher].held, default=None) if publisher else None

    def give_up(self, only: Container[Publisher] | None = None, up_to: float = math.inf) -> None:
        """Stop waiting for what is missing before message `up_to`, and apply what came after it."""
        for publisher, progress in self._progress.items():
            for seq in sorted(progress.held) if only is None or publisher in only else ():
                if progress.expected < seq <= up_to:
                    progress.joined_late |= progress.expected == 0
                    progress.missed += seq - progress.expected if progress.expected else 0
                    progress.expected = seq
                    self._release(publisher)

    def warnings(self) -> list[str]:
        """Why the blocks may not be what the server holds."""
        everyone = self._progress.values()
        missed = sum(one.missed for one in everyone)
        reasons = {
            "the events begin mid-stream, so blocks stored earlier are missing": any(
                one.joined_late for one in everyone
            ),
            f"a gap of {prose.count(missed, 'message')} was not filled, so some blocks may be "
            "missing and others already gone": missed,
            "a gap is waiting to be filled": any(one.held for one in everyone),
            "the last message was malformed": self._ends_unreadable,
            f"it passed the limit of {MAX_BLOCKS:,} blocks": self.pools.overflowed,
            f"{prose.count(self._strays, 'block')} left that no event had stored": self._strays,
        }
        return [f"The tree is incomplete: {reason}." for reason, holds in reasons.items() if holds]

    def remarks(self) -> list[str]:
        remarks = []
        if self._malformed:
            skipped = prose.count(self._malformed, "malformed message")
            remarks.append(f"Skipped {skipped}. The first: {self.first_error}")
        if unknown := self._decoder.unknown_events:
            remarks.append(f"Skipped {prose.count(unknown, 'event')} of an unknown kind.")
        if self._restarts:
            times = prose.count(self._restarts, "time")
            remarks.append(f"The server restarted {times}, which emptied its pool.")
        if len(self.kept) < self.applied:
            remarks.append(f"Only the last {len(self.kept):,} messages are kept for saving.")
        return remarks

    @property
    def _strays(self) -> int:
        """Removals of unknown blocks that no known gap accounts for."""
        explained = any(one.missed or one.joined_late for one in self._progress.values())
        return 0 if explained else self.pools.unknown_removals

    def _restart(self, publisher: Publisher) -> _Progress:
        self.give_up([publisher])
        self.pools.clear(publisher)
        self._restarts += 1
        self._progress[publisher] = _Progress()
        return self._progress[publisher]

    def _release(self, publisher: Publisher) -> None:
        progress = self._progress[publisher]
        self.changes += 1
        while entry := progress.held.pop(progress.expected, None):
            message, batch = entry
            progress.expected += 1
            if (progress.missed or progress.joined_late) and any(map(_is_a_reset, batch.events)):
                progress.missed, progress.joined_late, self.pools.unknown_removals = 0, False, 0
            self.pools.apply(batch.events, publisher)
            self.applied += 1
            self._held_bytes -= _size(message)
            self._keep(message)

    def _keep(self, message: Message) -> None:
        self.kept.append(message)
        self._kept_bytes += _size(message)
        while self._kept_bytes > MAX_KEPT_BYTES:
            self._kept_bytes -= _size(self.kept.popleft())


def _size(message: Message) -> int:
    return len(message.topic) + len(message.payload) + _OVERHEAD_BYTES


def _is_a_reset(event: wire.Event) -> bool:
    return isinstance(event, Cleared)
