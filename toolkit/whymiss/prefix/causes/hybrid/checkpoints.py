"""The words for `no_checkpoint`: where a prefix matched, where it could resume, and why."""

from typing import Any

from whymiss.prefix.cache.history import NearMiss
from whymiss.prefix.cache.server import RECURRENT, Server
from whymiss.prefix.causes.diagnosis import Diagnosis


def lacking_group(diagnosis: Diagnosis, index: int) -> str | None:
    """The kind of group that kept nothing where this request's prefix ended."""
    near = diagnosis.near_miss(index)
    return near.lacking if near else None


def words(diagnosis: Diagnosis, indexes: list[int], share: str) -> dict[str, Any]:
    """A finding's fields for requests that one kind of group failed. The costliest is described."""
    setup, requests = diagnosis.simulation.setup, diagnosis.log.requests
    server, size = setup.server or Server(), setup.block_size
    misses = {index: near for index in indexes if (near := diagnosis.near_miss(index))}
    index, near = max(misses.items(), key=lambda pair: pair[1].matched - pair[1].kept)
    thing = "recurrent state" if near.lacking == RECURRENT else "window"

    def is_in_reply(one: NearMiss) -> bool:
        return one.matched * size > requests[one.matched_maker].prompt_length

    nearest = f"was token {near.kept * size:,}" if near.kept else "was the prompt's start"
    part = "reply" if is_in_reply(near) else "prompt"
    summary = (
        f"{share} matched a prefix at whose end no {thing} had been kept. Request "
        f"{requests[index].id} matched {near.matched * size:,} tokens, and the nearest point to "
        f"resume from {nearest}. The match ends inside the {part} of "
        f"{requests[near.matched_maker].id}, and {_rule(server, near.lacking)}"
    )
    if 0 < (replies := sum(map(is_in_reply, misses.values()))) < len(misses):
        summary += f" It ends inside a reply for {replies:,} of them, and a prompt for the rest."
    return {
        "subject": near.lacking,
        "summary": summary,
        "advice": _advice(server, near.lacking, has_branches=replies < len(misses)),
        "before": near.kept * size,
        "after": near.matched * size,
    }


def _rule(server: Server, kind: str | None) -> str:
    interval = server.prefix_cache_retention_interval
    if kind == RECURRENT and (interval is None or interval == server.block_size):
        return "a state exists only where a step ends. None ended there."
    places = ["at a prompt's end"]
    if kind == RECURRENT:
        places.append("at a reply's last full block")
    if interval:
        where = " if a step ends there" if kind == RECURRENT else ""
        places.append(f"every {interval:,} tokens{where}")
    if len(set(server.groups)) > 1:
        places.append("where it has seen a shared prefix missed")
    listed = " and ".join(filter(None, (", ".join(places[:-1]), places[-1])))
    return f"vLLM keeps one only {listed}."


def _advice(server: Server, kind: str | None, *, has_branches: bool) -> str:
    advice = "Keep more of them with --prefix-cache-retention-interval, which takes more blocks."
    if kind == RECURRENT:
        advice += " A state is left only where a step ends, so lower --max-num-batched-tokens too."
    if has_branches:
        advice += " Or send a shared prefix once on its own, so that a prompt ends there."
    return advice
