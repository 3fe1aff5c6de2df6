"""Which recurrent states a conversation has outgrown, so that they are evicted first."""

from whymiss.prefix.cache.timed.blocks import BlockPool, Shelf

_FIRST_TURN = -1
_CONTINUED = -2


class TurnStates:
    """Follows chains of requests in which each resumes from the last state of the one before.

    A chain's two newest states stay in the queue as usual, so that its last turn can be retried.
    """

    def __init__(self, pool: BlockPool, shelf: Shelf) -> None:
        self._pool, self._shelf = pool, shelf
        self._before: dict[int, int] = {}
        """For the key of each turn's last state, that of the turn before it, or a mark."""

    def finish(self, resumed_from: int | None, last: int | None, junction: int | None) -> None:
        """Note a finished request, given the keys of the states that it hit and stored."""
        before = self._before
        if junction is not None:
            before.pop(junction, None)  # A shared prefix belongs to no one conversation.
        if last is None or last in (resumed_from, junction):
            return
        if resumed_from is None or resumed_from not in before:
            before[last] = _FIRST_TURN
        elif (outgrown := before[resumed_from]) == _CONTINUED:
            del before[resumed_from]  # A second request from one state shows it to be shared.
            before[last] = _FIRST_TURN
        else:
            before[resumed_from], before[last] = _CONTINUED, resumed_from
            is_in_chain = before.pop(outgrown, _FIRST_TURN) != _FIRST_TURN
            if is_in_chain and (block := self._shelf.oldest[outgrown]):
                self._pool.evict_next(block)
        if len(before) > self._pool.capacity + 1:
            self._before = {key: one for key, one in before.items() if self._shelf.oldest[key]}

    def clear(self) -> None:
        self._before.clear()
