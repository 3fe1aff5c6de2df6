"""The checkers of lessons 5 to 8. Each replays the answer, and none holds one."""

import difflib
import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import whymiss as wm
from course import bookshop
from course.verdicts import NotYet, checker, is_list_of, require

_UNAVOIDABLE = ("new", "block_boundary")
_FIXED_BY_THE_MODEL = {"groups", "model", "block_size"}


@checker('give a list of the six names, such as ["fox 1", "sea 1", ...].')
def check_order(prompts: Mapping[str, str], order: Iterable[str]) -> str:
    """Lesson 5: in a pool of eight, an order hits all that it would with no limit."""
    require(is_list_of(str, order))
    names = list(order)
    require(sorted(names) == sorted(prompts), "use each of the six names once.")
    rows = [{"id": name, "prompt": prompts[name]} for name in names]
    tight, roomy = (
        wm.replay(rows, tokenizer="words", block_size=4, num_blocks=pool)
        for pool in (8, None)
    )
    hit, possible = _hits(tight), _hits(roomy)
    lost = tight.requests["cached_tokens"] < roomy.requests["cached_tokens"]
    require(
        hit == possible,
        f"{hit} of a possible {possible} tokens hit. These came too late: "
        f"{', '.join(tight.requests['id'][lost])}. How many other prompts can the "
        "pool take before it evicts one?",
    )
    return f"all {possible} tokens hit."


@checker("`salt_for(step, user)` has to return some text.")
def check_salts(salt_for: Callable[[int, str], object]) -> str:
    """Lesson 6: no hit is wrong, and the users of each step share blocks."""
    rows = [
        {
            "id": f"step {step}, {user}",
            "prompt": "You are a careful assistant. What is in the box?",
            "lora_name": "policy",
            "weights_version": step,
            "cache_salt": None
            if (salt := salt_for(step, user)) is None
            else str(salt),
        }
        for step in range(1, 121)
        for user in ("Ann", "Bo", "Cy")
    ]
    replay = wm.replay(rows, tokenizer="bytes", block_size=16)
    for found in replay.findings:
        if found.cause == "wrong_hit":
            raise NotYet(
                f"at {found.where[0]} reused blocks that other weights "
                "had computed. The salt has to change whenever the weights do."
            )
    require(
        list(replay.requests["cached_tokens"] > 0) == [False, True, True] * 120,
        "it is safe, but the requests of one step no longer share their blocks.",
    )
    return "the salt now stands for the version of the weights."


@checker("`my_client(history, question, clock)` has to return `body(...)`.")
def check_client(client: bookshop.Client) -> str:
    """Lesson 7: no fault is left, and the model is still told everything."""
    turns = list(bookshop.turns(client))
    replay = wm.replay(bookshop.as_log(turns), tokenizer="words", block_size=16)
    for found in replay.findings:
        require(found.cause in _UNAVOIDABLE, f"[{found.cause}] {found.summary}")
    for turn in turns:
        _require_all_is_told(turn)
    require(replay.hit_rate > 0.85, f"only {replay.hit_rate:.0%} of the tokens hit.")
    return f"no fault is left, and {replay.hit_rate:.0%} of the tokens hit."


@checker('give a dict of arguments, such as {"max_num_batched_tokens": 64}.')
def check_server(requests: list[dict[str, Any]], options: Mapping[str, Any]) -> str:
    """Lesson 8: a recurrent model hits as full attention does, in long steps."""
    require(isinstance(options, Mapping))
    known = list(inspect.signature(wm.Server).parameters)
    for name in options:
        (closest,) = difflib.get_close_matches(str(name), known, 1, cutoff=0)
        require(name in known, f"wm.Server has no {name}. Did you mean {closest}?")
    require(
        _FIXED_BY_THE_MODEL.isdisjoint(options),
        "the model and its block size have to stay as they are.",
    )
    server = wm.Server(["full", "recurrent"], block_size=32, **options)
    recurrent, full = (
        wm.replay(requests, tokenizer="words", server=each)
        for each in (server, wm.Server(block_size=32))
    )
    hit, possible = _hits(recurrent), _hits(full)
    longest, shared = (
        each.requests["cached_tokens"].max() for each in (recurrent, full)
    )
    if hit:
        hint = f"The longest hit ends at token {longest}, and a document at {shared}."
    elif "prefix_cache_retention_interval" in options:
        hint = "A state exists only where a step ends. Does one end at a checkpoint?"
    else:
        hint = "Which setting asks vLLM to keep checkpoints inside a prompt?"
    require(
        hit >= possible,
        f"{hit:,} tokens hit, and {possible:,} with full attention. {hint}",
    )
    require(
        server.max_num_batched_tokens >= shared, "it hits, but steps could be longer."
    )
    return "a step ends where the document does, and its state is kept."


def _hits(replay: Any) -> int:
    return int(replay.requests["cached_tokens"].sum())


def _require_all_is_told(turn: bookshop.Turn) -> None:
    text = "\n".join(map(_text, turn.body["messages"]))
    needs = f"in request {turn.id}, the model needs"
    require(bookshop.POLICY in text, f"{needs} the shop's instructions.")
    conversation = ".*".join(map(re.escape, turn.said))
    require(re.search(conversation, text, re.S), f"{needs} the whole conversation.")
    require(re.findall(r"\d\d:\d\d", text)[-1:] == [turn.clock], f"{needs} the time.")
    tools = turn.body.get("tools") or []
    require(
        _unordered(tools) == _unordered(bookshop.TOOLS), f"{needs} all four tools."
    )


def _text(message: bookshop.Message) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(part.get("text", "") for part in content)


def _unordered(tools: Iterable[object]) -> list[str]:
    return sorted(json.dumps(tool, sort_keys=True) for tool in tools)
