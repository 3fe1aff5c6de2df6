"""Groups diagnosed spans into findings, and writes the summary and advice for each cause."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import median_high
from typing import Any

from whymiss import prose, sensitive
from whymiss.findings import Cause, Finding
from whymiss.prefix.cache.history import NearMiss
from whymiss.prefix.cache.model_config import RECURRENT
from whymiss.prefix.cache.rules import RELEASES, Rules
from whymiss.prefix.cache.server import Server, is_hybrid
from whymiss.prefix.cache.simulation import Setup
from whymiss.prefix.cache.sizing import SHARE_OF_THE_GAIN
from whymiss.prefix.causes import divergence_wording
from whymiss.prefix.causes.diagnosis import Diagnosis, Span
from whymiss.prefix.causes.divergence import SERVER_SETTINGS, Divergence, Kind
from whymiss.prefix.requests.model import Request
from whymiss.sensitive import Sensitive, fill

_BY_FAR = 1.5

Words = dict[str, Any]
"""The fields of a Finding that depend on its cause."""


@dataclass
class _Losses:
    """Holds the spans that make up one finding."""

    diagnosis: Diagnosis
    spans: dict[int, list[Span]]
    """By request."""

    @property
    def share(self) -> str:
        total = prose.count(len(self.diagnosis.log.requests), "request")
        return f"{len(self.spans):,} of {total}"

    @property
    def pairs(self) -> Iterator[tuple[Request, Request]]:
        """Each request, with the one that had its tokens before."""
        requests = self.diagnosis.log.requests
        return ((requests[index], requests[own[0].earlier]) for index, own in self.spans.items())

    @property
    def divergences(self) -> list[Divergence]:
        return [self.diagnosis.divergences[index] for index in self.spans]

    @cached_property
    def tokens(self) -> list[int]:
        """What each request lost."""
        lost = dict.fromkeys(self.spans, 0)
        for index, own in self.spans.items():
            for span in own:
                lost[index] += span.end - span.start
        return list(lost.values())


def findings(
    diagnosis: Diagnosis, forecast: Callable[[Cause, Kind | None], str | None]
) -> list[Finding]:
    """Make one finding for each cause and subject in a diagnosis.

    `forecast` says what the fix for a cause was measured to gain, or None if it gains nothing.
    """
    topics: defaultdict[tuple[Cause, object], dict[int, list[Span]]] = defaultdict(dict)
    for index, misses in enumerate(diagnosis.misses):
        for span in (*diagnosis.wrong_hits.get(index, ()), *misses):
            by_request = topics[span.cause, _topic(diagnosis, index, span)]
            by_request.setdefault(index, []).append(span)
    findings = []
    for (cause, topic), by_request in topics.items():
        group = _Losses(diagnosis, by_request)
        write = _unlogged if topic is _unlogged else _WRITERS.get(cause, _broken_prefix)
        words = write(group)
        kind = group.divergences[0].fix_kind if write is _broken_prefix else None
        needs_vllm = cause in SERVER_SETTINGS or kind in (Kind.RENDERED, Kind.RETOKENIZED)
        if needs_vllm and diagnosis.may_be_hosted:
            words["advice"] = ""
        elif (gain := forecast(cause, kind)) is not None:
            words["advice"] = f"{words.get('advice', '')} {gain}".strip()
        elif words.pop("advice", ""):
            words["summary"] += " No fix that was replayed saves any of them."
        where = tuple(diagnosis.log.requests[index].id for index in group.spans)
        cost = sum(group.tokens)
        findings.append(Finding(cause=cause, cost=cost, unit="tokens", where=where, **words))
    return findings


def _topic(diagnosis: Diagnosis, index: int, span: Span) -> object:
    """Return the key that separates findings of one cause."""
    current, prior = diagnosis.log.requests[index], diagnosis.log.requests[span.earlier]
    if span.cause == Cause.WRONG_HIT:
        return current.weights == prior.weights
    if span.cause == Cause.ADAPTER:
        return _adapter_field(current, prior)
    if span.cause == Cause.NO_CHECKPOINT:
        return near.lacking if (near := diagnosis.near_miss(index)) else None
    if span.cause in _WRITERS:
        return None
    if span.cause == Cause.UNKNOWN and span.earlier < 0:
        return _unlogged
    # One client bug changes messages[2], then messages[4], and so on, so ignore the index.
    kind, where = diagnosis.divergences[index].kind, diagnosis.divergences[index].field
    stem = re.split(r"[\[.]", where.name)[0]
    if span.cause in (Cause.HISTORY_REWRITTEN, Cause.RETOKENIZED):
        return kind, stem
    if diagnosis.divergences[index].fix_kind != kind:
        return Kind.REWRITTEN, where.role
    if kind in (Kind.TOOLS, Kind.SYSTEM_SWAPPED, Kind.SYSTEM_MERGED):
        return kind
    return kind, where.name if where.role == "system" else (stem, where.role)


def _wrong_hit(group: _Losses) -> Words:
    pairs = list(group.pairs)
    current, prior = pairs[0]
    if current.weights == prior.weights:
        return {
            "subject": _media_field(current),
            "summary": f"{group.share} reused blocks that were computed from another image, or "
            f"from the same one in another place. Request {current.id} took them from "
            f"request {prior.id}.",
            "advice": "Key each block on its media's identifier and offset, as vLLM 0.35 does.",
            "before": _media_names(prior),
            "after": _media_names(current),
        }
    names = dict.fromkeys(each.adapter.name for pair in pairs for each in pair if each.adapter)
    return {
        "subject": prose.listing(names, most=4) or "weights",
        "summary": f"{group.share} reused blocks that other weights had computed, so their "
        + fill("answers may be wrong. Request {} ({}) ", current.id, _weights(current))
        + fill("took them from request {} ({}).", prior.id, _weights(prior)),
        "advice": _wrong_hit_advice(pairs, group.diagnosis.simulation.setup.rules),
        "before": _weights(prior),
        "after": _weights(current),
    }


def _wrong_hit_advice(pairs: list[tuple[Request, Request]], rules: Rules) -> str:
    """Advise a change to something that this release's key really contains."""
    if any(one.adapter == two.adapter or _reloaded(one, two) for one, two in pairs):
        return (
            "The key does not see this change. Load new weights from a new path, or reset the "
            "cache or change the salt when they change."
        )
    if rules.salt and any(one.salt != two.salt for one, two in pairs):
        return (
            "A salt passed for an adapter's name. Tag each part of the key with its kind, as "
            "vLLM 0.35 does. Until then, start every salt with text that no adapter's name has."
        )
    held = rules.adapter or RELEASES[rules.release].adapter_key
    label = held if held in ("id", "name") else "cache_salt"
    return (
        "Key each block on the adapter's name and path, as vLLM 0.35 does. Until then, give each "
        f"set of weights its own {label}."
    )


def _evicted(group: _Losses) -> Words:
    diagnosis = group.diagnosis
    setup, requests = diagnosis.simulation.setup, diagnosis.log.requests
    index, (span, *_) = next(iter(group.spans.items()))
    evictor = diagnosis.evictor(index, span.start // setup.block_size)
    pushed = "pushed out" if evictor is None else f"pushed out by {requests[evictor].id}"
    return {
        "summary": f"{group.share} needed blocks that had been evicted. The first were used by "
        f"request {requests[span.earlier].id}, {pushed} and needed by {requests[index].id}."
        + _evicting_adapter(group),
        **(_memory_at_the_knee if setup.server else _pool_that_keeps_them)(group),
    }


def _pool_that_keeps_them(group: _Losses) -> Words:
    needed = group.diagnosis.ablation.pool_needed
    most = max(needed.values(), default=0)
    half = median_high(needed.get(index, most) for index in group.spans)
    fewer = f", and one of {half:,} would have served half of these requests" * (half < most)
    return {
        "subject": "num_blocks",
        "advice": f"A pool of {most:,} blocks would have kept them all{fewer}.",
        "before": group.diagnosis.simulation.setup.num_blocks,
        "after": most,
    }


def _memory_at_the_knee(group: _Losses) -> Words:
    own, knee = group.diagnosis.sizer.own, group.diagnosis.sizer.knee
    if knee == own:  # A larger pool moves the admissions, and the replay gained nothing by it.
        return {"subject": "num_blocks", "before": own.num_blocks, "after": own.num_blocks}
    is_tier = knee.offload_blocks != own.offload_blocks
    name, memory = ("offload_blocks", "CPU tier") if is_tier else ("num_blocks", "pool")
    return {
        "subject": name,
        "advice": f"A {memory} of {getattr(knee, name):,} blocks gives at least "
        f"{SHARE_OF_THE_GAIN:.0%} of what more memory can gain.",
        "before": getattr(own, name),
        "after": getattr(knee, name),
    }


def _evicting_adapter(group: _Losses) -> str:
    """Name the adapter that evicted by far the most, if most of the loss goes when it does."""
    costs = group.diagnosis.adapter_costs
    if not costs.compete:
        return ""
    lost = Counter[str | None]()
    for index, tokens in zip(group.spans, group.tokens, strict=True):
        lost[costs.names[index]] += tokens
    # What a victim evicts while it computes its lost blocks again is not of its own making.
    size = group.diagnosis.simulation.setup.block_size
    own = Counter({name: n - lost[name] // size for name, n in costs.evicted_blocks.items()})
    [(name, most), (_, next_most)], half = own.most_common(2), lost.total() / 2
    if most < _BY_FAR * next_most or lost[name] >= half:
        return ""
    if (cost := costs.cost_to_others(name)) <= half:
        return ""
    blocks = costs.evicted_blocks[name]
    who = "the base model" if name is None else f"the adapter {name}"
    return (
        f" Requests for {who} made {blocks / costs.evicted_blocks.total():.0%} of all evictions. "
        f"Replayed without them, the others hit {cost:,} more tokens."
    )


def _no_checkpoint(group: _Losses) -> Words:
    """Word a `no_checkpoint` finding, using the costliest request as its example."""
    diagnosis, indexes, share = group.diagnosis, group.spans, group.share
    setup, requests = diagnosis.simulation.setup, diagnosis.log.requests
    server, size = setup.server or Server(), setup.block_size
    misses = {index: near for index in indexes if (near := diagnosis.near_miss(index))}
    index, near = max(misses.items(), key=lambda pair: pair[1].matched - pair[1].kept)
    thing = "recurrent state" if near.lacking == RECURRENT else "window"

    def is_in_reply(one: NearMiss) -> bool:
        return one.matched * size > requests[one.matched_producer].prompt_length

    nearest = f"was token {near.kept * size:,}" if near.kept else "was the prompt's start"
    part = "reply" if is_in_reply(near) else "prompt"
    summary = (
        f"{share} matched a prefix at whose end no {thing} had been kept. Request "
        f"{requests[index].id} matched {near.matched * size:,} tokens, and the nearest point to "
        f"resume from {nearest}. The match ends inside the {part} of "
        f"{requests[near.matched_producer].id}, and {_retention_rule(server, near.lacking)}"
    )
    if 0 < (replies := sum(map(is_in_reply, misses.values()))) < len(misses):
        summary += f" It ends inside a reply for {replies:,} of them, and a prompt for the rest."
    return {
        "subject": near.lacking,
        "summary": summary,
        "advice": _checkpoint_advice(setup, near.lacking, has_branches=replies < len(misses)),
        "before": near.kept * size,
        "after": near.matched * size,
    }


def _retention_rule(server: Server, kind: str | None) -> str:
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
    return f"vLLM keeps one only {prose.listing(places)}."


def _checkpoint_advice(setup: Setup, kind: str | None, *, has_branches: bool) -> str:
    if not RELEASES[setup.rules.release].has_retention_interval:
        return "Send a shared prefix once on its own, so that a prompt ends there." * has_branches
    flag = "--prefix-cache-retention-interval" + " None" * (not setup.takes_an_interval)
    advice = f"Keep more of them with {flag}, which takes more blocks."
    if kind == RECURRENT:
        advice += " A state is left only where a step ends, so lower --max-num-batched-tokens too."
    if has_branches:
        advice += " Or send a shared prefix once on its own, so that a prompt ends there."
    return advice


def _in_flight(group: _Losses) -> Words:
    current, prior = next(group.pairs)
    return {
        "subject": prior.id,
        "summary": f"{group.share} needed blocks that an earlier request had yet to compute. On "
        f"the modelled clock, request {current.id} was admitted while {prior.id} was in flight.",
        "advice": "Send a request after the one whose prompt or reply it repeats has been "
        "answered. If the client did wait, the modelled clock is slower than the server: lower "
        "step_seconds and token_seconds.",
    }


def _drafting(group: _Losses) -> Words:
    setup = group.diagnosis.simulation.setup
    words = {
        "subject": "speculative_config",
        "summary": f"{group.share} recomputed the last cached block of their prefix, "
        f"{setup.block_size:,} tokens, because of speculative decoding. ",
    }
    if RELEASES[setup.rules.release].hashes_next_token:
        words["summary"] += "A block's hash then covers the token after it too, and that differed."
    else:
        words["summary"] += "With EAGLE or MTP, this release drops that block from every hit."
        words["advice"] = "vLLM 0.35 keeps it, if the token after it is shared too."
    return words


def _reset(group: _Losses) -> Words:
    resets = prose.count(len(group.diagnosis.log.resets), "time")
    return {
        "subject": "reset_prefix_cache",
        "summary": f"{group.share} needed blocks that a reset had dropped. The cache was reset "
        f"{resets}.",
        "advice": "Reset only when the weights change.",
    }


def _other_replica(group: _Losses) -> Words:
    setup = group.diagnosis.simulation.setup
    return {
        "subject": "routing",
        "summary": f"{group.share} needed blocks that another of the {setup.replicas} replicas had "
        "computed.",
        "advice": "Send requests that share a prefix to the same replica.",
        "before": setup.routing,
    }


def _adapter(group: _Losses) -> Words:
    current, prior = next(group.pairs)
    subject = _adapter_field(current, prior)
    renamed = subject in ("lora_path", "lora_int_id")
    return {
        "subject": subject,
        "summary": f"{group.share} recomputed text that was cached under another adapter's key. "
        + fill("Request {} ran on {}, ", current.id, _weights(current))
        + fill("and {} on {}.", prior.id, _weights(prior)),
        "advice": f"If the weights are the same, keep {subject} the same too, to the letter."
        if renamed
        else "This is right: other weights give other keys and values. Each adapter needs its own "
        "copy of a shared prompt, so allow for that in the pool.",
        "before": _weights(prior),
        "after": _weights(current),
    }


def _salt(group: _Losses) -> Words:
    salts = Counter(request.salt for request in group.diagnosis.log.requests if request.salt)
    single_use = len(salts) > 2 and 2 * list(salts.values()).count(1) > salts.total()
    current, prior = next(group.pairs)
    return {
        "subject": "cache_salt",
        "summary": f"{group.share} recomputed text that was cached under another salt. The log "
        f"has {prose.count(len(salts), 'salt')} over {prose.count(salts.total(), 'request')}.",
        "advice": "Most salts are used once, which turns the cache off. Use one for each tenant."
        if single_use
        else "This is what a salt is for. Share one among requests that may share a cache.",
        "before": prior.salt,
        "after": current.salt,
    }


def _media(group: _Losses) -> Words:
    current, prior = next(group.pairs)
    return {
        "subject": _media_field(current if current.media else prior),
        "summary": f"{group.share} recomputed tokens that were cached with another image or other "
        "media, and all the text that follows it.",
        "advice": "Put the text that requests share before their media.",
        "before": _media_names(prior),
        "after": _media_names(current),
    }


def _block_boundary(group: _Losses) -> Words:
    size, tokens = group.diagnosis.simulation.setup.block_size, group.tokens
    words = {
        "subject": "block_size",
        "summary": f"{group.share} shared tokens that do not fill a block of {size}, or "
        f"their last block, which is always computed: typically {median_high(tokens):,} each.",
    }
    if sum(tokens) > group.diagnosis.simulation.prompt_tokens / 10 and size > 16:
        words["advice"] = "Use smaller blocks, if the model and the attention backend allow."
    return words


def _new(group: _Losses) -> Words:
    return {
        "subject": "prompt",
        "summary": f"{group.share} had text that was new, which any cache has to compute.",
    }


def _unlogged(group: _Losses) -> Words:
    return {
        "subject": "prompt",
        "summary": f"{group.share} had text that the log leaves out, so it may or may not be new.",
        "advice": "Log whole prompts: turn off the exporter's truncation and redaction.",
    }


def _rejected(group: _Losses) -> Words:
    setup, longest = group.diagnosis.simulation.setup, max(group.tokens)
    needed = group.diagnosis.simulation.blocks_to_run(longest)
    return {
        "subject": "num_blocks",
        "summary": f"{group.share} did not fit in the pool. The longest has {longest:,} tokens.",
        "advice": f"A pool of {needed:,} blocks has room for it."
        if is_hybrid(setup.server)
        else f"The pool needs at least {needed:,} blocks.",
        "before": setup.num_blocks,
        "after": needed,
    }


def _uncached(group: _Losses) -> Words:
    return {
        "subject": "prompt_logprobs",
        "summary": f"{group.share} asked for the prompt's log-probabilities, so vLLM did not look "
        "in the cache.",
        "advice": "Ask for them only where they are used.",
    }


_WRITERS: dict[Cause, Callable[[_Losses], Words]] = {
    Cause.WRONG_HIT: _wrong_hit,
    Cause.EVICTED: _evicted,
    Cause.NO_CHECKPOINT: _no_checkpoint,
    Cause.CONCURRENT: _in_flight,
    Cause.SETTING: _drafting,
    Cause.RESET: _reset,
    Cause.OTHER_REPLICA: _other_replica,
    Cause.ADAPTER: _adapter,
    Cause.SALT: _salt,
    Cause.MEDIA: _media,
    Cause.BLOCK_BOUNDARY: _block_boundary,
    Cause.NEW: _new,
    Cause.REJECTED: _rejected,
    Cause.UNCACHED: _uncached,
}


def _broken_prefix(group: _Losses) -> Words:
    typical = median_high(group.tokens)
    return divergence_wording.words(group.diagnosis, group.divergences, group.share, typical)


def _adapter_field(current: Request, prior: Request) -> str:
    one, two = current.adapter, prior.adapter
    if one == two:
        return "prompt_adapter_id"
    if one and two and one.name == two.name:
        return "lora_path" if one.path != two.path else "lora_int_id"
    return "model" if current.prompt_field == "prompt" else "lora_name"


def _reloaded(current: Request, prior: Request) -> bool:
    one, two = current.adapter, prior.adapter
    return bool(one and two and (one.name, one.path) == (two.name, two.path))


def _weights(request: Request) -> str:
    lora = request.adapter
    words = [lora.name + Sensitive(f" from {lora.path}", "") if lora else "the base model"]
    if lora and lora.reloads:
        words.append(f"reloaded {prose.count(lora.reloads, 'time')}")
    if request.prompt_adapter_id is not None:
        words.append(f"prompt adapter {request.prompt_adapter_id}")
    if request.weights_version is not None:
        words.append("version " + sensitive.value(request.weights_version, numbers_are_public=True))
    return sensitive.joined(", ", words)


def _media_field(request: Request) -> str:
    return "messages" if request.chat else "mm"


def _media_names(request: Request) -> str:
    return prose.listing(f"{item.identifier} at {item.offset}" for item in request.media) or "none"
