"""Puts each publisher's messages in sequence order, and tracks gaps and restarts."""

import math
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from whymiss import files, prose
from whymiss.deployments.events import wire
from whymiss.deployments.events.pools import MAX_BLOCKS, MAX_POOLS, ObservedPools, Publisher
from whymiss.deployments.events.wire import Batch, Cleared, Frames
from whymiss.errors import WhymissError
from whymiss.sensitive import Sensitive

MAX_KEPT_BYTES = 128 * files.MIB
MAX_HELD_BYTES = 64 * files.MIB

_OVERHEAD_BYTES = 250


@dataclass
class _Progress:
    """Tracks how far one publisher's messages have been applied."""

    expected: int = 0
    latest_time: float = float("-inf")
    held: dict[int, tuple[Frames, Batch]] = field(default_factory=dict)
    """Messages that wait for a gap before them to be filled."""
    missed: int = 0
    """Since the pool was last known to be empty."""
    joined_late: bool = False
    last: tuple[int, float] | None = None
    """The number and time of the last message that was applied."""
    checkpoint: tuple[int, float] | None = None
    """Likewise for the last message that is known to follow no restart."""
    being_checked: tuple[int, float] | None = None
    dropped_after: int | None = None
    """The last message before the connection dropped, until a replay has checked what followed."""

    def is_from_a_later_run(self, seq: int, time: float) -> bool:
        """Tell whether a number seen before is from a restarted server, not a repeat."""
        seen = [(math.inf, self.latest_time), *filter(None, [self.checkpoint])]
        return any(seq <= number and time > then for number, then in seen)

    @property
    def may_have_restarted(self) -> bool:
        return self.dropped_after is not None and self.expected > self.dropped_after + 1


class Stream:
    """Applies KV messages to the pools in order, holding back those that follow a gap."""

    def __init__(self) -> None:
        self.pools = ObservedPools()
        self.kept = deque[Frames]()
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
        """Apply a message, or hold it behind a gap. Return its sender, or None if malformed."""
        if len(frames) != 3 or len(frames[1]) != wire.SEQUENCE_BYTES:
            self.record_malformed(
                f"{place}a message is not a topic, a sequence number and a payload."
            )
            return None
        message, seq = Frames(*frames), int.from_bytes(frames[1])
        try:
            batch = self._decoder.batch(message.payload)
        except WhymissError as error:
            self.record_malformed(f"{place}{error}")
            return None
        publisher = Publisher(message.topic, batch.rank or 0)
        if publisher not in self._progress and len(self._progress) >= MAX_POOLS:
            self.record_malformed(
                f"{place}there are more than the limit of {MAX_POOLS:,} topics and ranks."
            )
            return None
        progress, self._ends_unreadable = self._progress[publisher], False
        if seq < progress.expected or seq in progress.held:
            if not progress.is_from_a_later_run(seq, batch.time):
                return publisher
            progress = self._restart(publisher)
        progress.latest_time = max(progress.latest_time, batch.time)
        progress.held[seq] = message, batch
        self._held_bytes += _size(message)
        self._apply_ready(publisher)
        if self._held_bytes > MAX_HELD_BYTES:
            self.skip_gaps()
        return publisher

    def record_malformed(self, reason: str) -> None:
        self._malformed += 1
        self._ends_unreadable = True
        self.changes += 1
        self.first_error = self.first_error or reason

    def expected(self, publisher: Publisher | None) -> int:
        return self._progress[publisher].expected if publisher else 0

    def begin_check(self, publisher: Publisher | None) -> int:
        """Return the number to replay from, to learn whether the server restarted unseen."""
        if publisher is None:
            return 0
        progress = self._progress[publisher]
        progress.being_checked = progress.last
        return progress.checkpoint[0] if progress.checkpoint else progress.expected

    def confirm(self, publisher: Publisher) -> None:
        """Record that the replay showed no restart among the messages before it began."""
        progress = self._progress[publisher]
        progress.checkpoint = progress.being_checked or progress.checkpoint
        progress.dropped_after = None

    def note_disconnect(self, publishers: Iterable[Publisher]) -> None:
        """Suspect a restart, since a new server may resume at just the expected number."""
        for progress in map(self._progress.__getitem__, publishers):
            if progress.last and progress.dropped_after is None:
                progress.checkpoint, progress.dropped_after = progress.last, progress.last[0]

    def may_have_restarted(self, publisher: Publisher | None) -> bool:
        return publisher is not None and self._progress[publisher].may_have_restarted

    def last_held(self, publisher: Publisher | None) -> int | None:
        """Return the number of the newest message that waits behind a gap."""
        return max(self._progress[publisher].held, default=None) if publisher else None

    def skip_gaps(self, only: Container[Publisher] | None = None, up_to: float = math.inf) -> None:
        """Stop waiting for what is missing before message `up_to`, and apply what came after it."""
        for publisher, progress in self._progress.items():
            for seq in sorted(progress.held) if only is None or publisher in only else ():
                if progress.expected < seq <= up_to:
                    progress.joined_late |= progress.expected == 0
                    progress.missed += seq - progress.expected if progress.expected else 0
                    progress.expected = seq
                    self._apply_ready(publisher)

    def warnings(self) -> list[str]:
        """List the reasons why the blocks may not be what the server holds."""
        everyone = self._progress.values()
        missed = sum(one.missed for one in everyone)
        strays = self._unexplained_removals
        reasons = {
            "the events begin mid-stream, so blocks stored earlier are missing": any(
                one.joined_late for one in everyone
            ),
            f"a gap of {prose.count(missed, 'message')} was not filled, so some blocks may be "
            "missing and others already gone": missed,
            "the connection dropped, so the server may have restarted and lost earlier blocks": any(
                one.may_have_restarted for one in everyone
            ),
            "a gap is waiting to be filled": any(one.held for one in everyone),
            "the last message was malformed": self._ends_unreadable,
            f"it passed the limit of {MAX_BLOCKS:,} blocks": self.pools.overflowed,
            f"{prose.count(strays, 'block')} left that no event had stored": strays,
        }
        return [f"The tree is incomplete: {reason}." for reason, holds in reasons.items() if holds]

    def remarks(self) -> list[str]:
        remarks = []
        if self._malformed:
            skipped = prose.count(self._malformed, "malformed message")
            remarks.append(f"Skipped {skipped}." + Sensitive(f" The first: {self.first_error}", ""))
        if unknown := self._decoder.unknown_events:
            remarks.append(f"Skipped {prose.count(unknown, 'event')} of an unknown kind.")
        if self._restarts:
            times = prose.count(self._restarts, "time")
            remarks.append(f"The server restarted {times}, which emptied its pool.")
        if any(pool.reports_hits for pool in self.pools.by_id.values()):
            remarks.append(
                "Some events repeat the cached start of a prompt. They were taken for hits, which "
                'kv_cache_report_mode="full" reports so, and not for copies.'
            )
        if len(self.kept) < self.applied:
            remarks.append(f"Only the last {len(self.kept):,} messages are kept for saving.")
        return remarks

    @property
    def _unexplained_removals(self) -> int:
        """Removals of unknown blocks that no known gap accounts for."""
        explained = any(one.missed or one.joined_late for one in self._progress.values())
        return 0 if explained else self.pools.unknown_removals

    def _restart(self, publisher: Publisher) -> _Progress:
        self.skip_gaps([publisher])
        self.pools.clear(publisher)
        self._restarts += 1
        self._progress[publisher] = _Progress()
        return self._progress[publisher]

    def _apply_ready(self, publisher: Publisher) -> None:
        progress = self._progress[publisher]
        self.changes += 1
        while entry := progress.held.pop(progress.expected, None):
            message, batch = entry
            progress.last = progress.expected, batch.time
            progress.checkpoint = progress.checkpoint or progress.last
            progress.expected += 1
            is_incomplete = progress.missed or progress.joined_late or progress.may_have_restarted
            if is_incomplete and any(map(_is_a_reset, batch.events)):
                progress.missed, progress.joined_late, progress.dropped_after = 0, False, None
                self.pools.unknown_removals = 0
            self.pools.apply(batch.events, publisher)
            self.applied += 1
            self._held_bytes -= _size(message)
            self._keep(message)

    def _keep(self, message: Frames) -> None:
        self.kept.append(message)
        self._kept_bytes += _size(message)
        while self._kept_bytes > MAX_KEPT_BYTES:
            self._kept_bytes -= _size(self.kept.popleft())


def _size(message: Frames) -> int:
    return len(message.topic) + len(message.payload) + _OVERHEAD_BYTES


def _is_a_reset(event: wire.Event) -> bool:
    return isinstance(event, Cleared)
