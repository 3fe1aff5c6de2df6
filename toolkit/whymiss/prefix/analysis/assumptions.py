"""The notes that say what a replay assumed, and what it leaves out."""

from collections.abc import Iterator
from statistics import median

from whymiss.findings import Note, NoteKind
from whymiss.prefix.cache.rules import Rules
from whymiss.prefix.cache.server import RECURRENT, is_hybrid
from whymiss.prefix.cache.simulation import Simulation

_LONG_WAIT_SECONDS = 30
_SMALL_FOR_STATE = 128
_FULL_ONLY = (
    "The replay models full attention only. Sliding-window and hybrid models follow other rules: "
    "for those, pass server=wm.Server(...)."
)
_OVERLAP = (
    "The replay serves one request at a time, and the pool filled. Overlapping requests hit 5 to "
    "10% fewer tokens in a trial. With server= and a time for each request, they overlap here too."
)
_NOT_MODELLED = (
    "Asynchronous scheduling, speculative decoding, prefix_match_unit and offloading are not "
    "modelled."
)


def notes(simulation: Simulation) -> list[Note]:
    """The log's own notes, then the replay's."""
    found = simulation.log.notes
    if simulation.setup.server:
        unseen = Note(
            "The trace has hashes and no text. A reply takes the time and the blocks of its "
            "output_length, but no request can hit it, and whatever follows a divergence is new."
        )
        found = [unseen if note.kind == NoteKind.PROMPTS_ALONE else note for note in found]
    return [*found, *map(Note, limits(simulation))]


def limits(simulation: Simulation) -> Iterator[str]:
    server = simulation.setup.server
    if server is None:
        yield _FULL_ONLY
    else:
        serial = " The log has no times, so requests ran one at a time." * simulation.is_serial
        yield (
            f"Times are modelled, not measured: a step takes {server.step_seconds * 1e3:g} ms, and "
            f"{server.token_seconds * 1e3:g} ms more for each token in it.{serial} {_NOT_MODELLED}"
        )
        yield from _overload(simulation)
    if server and RECURRENT in server.groups and simulation.setup.block_size < _SMALL_FOR_STATE:
        yield (
            f"Blocks hold {simulation.setup.block_size} tokens here. With recurrent state vLLM "
            "usually makes them several hundred, which hits less. Give the server's own "
            "block_size, or model=."
        )
    if is_hybrid(server) and simulation.setup.rules.release != Rules().release:
        yield "The rules for windows and recurrent state are vLLM 0.35's, whatever the release."
    if simulation.is_serial and any(service.evicted_blocks for service in simulation.services):
        yield _OVERLAP


def _overload(simulation: Simulation) -> Iterator[str]:
    scheduled = (service.scheduling for service in simulation.services)
    waits = [one.first_token_seconds for one in scheduled if one and one.first_token_seconds]
    if not simulation.is_serial and waits and median(waits) > _LONG_WAIT_SECONDS:
        yield (
            f"The modelled server falls behind: the median request waits {median(waits):,.0f} s "
            "for its first token. If the real one kept up, give it more replicas or a faster clock."
        )
