"""The mysteries' evidence and checkers. Reading this gives the answers away."""

import json
import random
import re
import shutil
import textwrap
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import whymiss as wm
from course import bookshop
from course.scratch import empty_folder
from course.verdicts import checker, is_list_of, require

Body = dict[str, Any]

_RECORDED = Path(__file__).parents[2] / "data" / "vllm"
_STARTS = {"start-1.log": "cold", "start-2.log": "warm", "start-3.log": "env-changed"}
_UNAVOIDABLE = {"new", "block_boundary"}
_SHOWN_BY = {
    "evicted": 'Does `plot("capacity")` show a pool that is too small?',
    "other_replica": "This log has one replica.",
    "history_rewritten": "Does any request have a history?",
}
_LOOK_AT = {
    "volatile_text": '`replay.edited(mend).explain("r1")` shows what changes.',
    "reordered": "Compare the keys inside each tool, in `bodies[0]` and `bodies[1]`.",
}


def slow_start() -> Path:
    """Make a folder with the logs of three starts of vLLM, and its compile cache."""
    folder = empty_folder()
    (folder / "logs").mkdir()
    for name, recorded in _STARTS.items():
        shutil.copy(_RECORDED / "logs" / f"{recorded}.log", folder / "logs" / name)
    shutil.copytree(_RECORDED / "torch_compile_cache", folder / "torch_compile_cache")
    return folder


@checker('give `cause` as a name in quotes, and `fix` as a dict such as {"name": 1}.')
def check_slow_start(evidence: Path, cause: str, fix: Mapping[str, Any]) -> str:
    """Confirm that `cause` changed the key, and that `fix` changes it back."""
    require(isinstance(cause, str) and isinstance(fix, Mapping))
    require(cause, "name a factor of the key. The table above shows where to look.")
    starts = wm.investigate(evidence).starts
    first, _, slow = starts.itertuples()
    table = wm.load(evidence / "torch_compile_cache").factors.set_index("factor")
    built, asked = (table[start.entry].astype(str) for start in (first, slow))
    named = _factor(cause, table.index)
    require(
        built[named] != asked[named],
        f"{named} was the same in the first start and the slow one. "
        "Which entry did each of them use?",
    )
    require(fix, "that is the cause. Now say in `fix` what to set at the next start.")
    for name, value in fix.items():
        asked[_factor(name, table.index)] = str(value)
    differing = ", ".join(built.index[built.fillna("") != asked.fillna("")])
    require(not differing, f"the next start would miss: it differs in {differing}.")
    warm = starts.query("verdict == 'hit'").iloc[0]
    return (
        f"the next start has every factor of entry {first.entry}. The start that hit "
        f"it took {warm.seconds:.0f} s, where the slow one took {slow.seconds:.0f} s."
    )


def low_hit_rate() -> Path:
    """Make a folder with the request log of a help desk."""
    chance, rows = random.Random(0), []
    opening, _, rest = bookshop.POLICY.partition(". ")
    for number in range(40):
        ticket = f"Ticket {chance.getrandbits(64):016x}."
        question = " ".join(chance.choices(bookshop.POLICY.split(), k=20))
        messages = [
            {"role": "system", "content": f"{opening}. {ticket} {rest}"},
            {"role": "user", "content": question},
        ]
        tools = [_with_keys_shuffled(tool, chance) for tool in bookshop.TOOLS]
        rows.append(
            {"id": f"r{number}", "request": {"messages": messages, "tools": tools}}
        )
    folder = empty_folder()
    (folder / "requests.jsonl").write_text(
        "".join(f"{json.dumps(row)}\n" for row in rows)
    )
    return folder


@checker("give `causes` as a list of names, and let `mend(body)` return the body.")
def check_low_hit_rate(
    evidence: Path, causes: Iterable[str], mend: Callable[[Body], Body]
) -> str:
    """Confirm each cause, and that `mend` removes them all and takes nothing out."""
    require(is_list_of(str, causes))
    require(causes, "name a cause, as a finding spells it.")
    file = evidence / "requests.jsonl"
    before = wm.replay(file, tokenizer="words", block_size=16)
    real = set(before.plan()["cause"])
    for cause in causes:
        hint = _SHOWN_BY.get(cause, "Which findings could a fix remove?")
        require(cause in real, f"{cause} is not a fault of this log. {hint}")
    require(real <= set(causes), "one fault hides another. What does `plan()` list?")
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    for row in rows:
        told = _all_told(row["request"])
        row["request"] = mend(row["request"])
        require(isinstance(row["request"], dict))
        lost = textwrap.shorten(" ".join(told - _all_told(row["request"])), 60)
        require(not lost, f'request {row["id"]} lost "{lost}". Only move and sort.')
    after = wm.replay(rows, tokenizer="words", block_size=16)
    rates = f"{before.hit_rate:.0%} to {after.hit_rate:.0%}"
    for found in after.findings:
        left = f"the causes are right. `mend` goes from {rates} hits, and leaves"
        hint = _LOOK_AT.get(found.cause, "")
        require(found.cause in _UNAVOIDABLE, f"{left} this: {found.summary} {hint}")
    reachable = before.plan()["hit_rate"].iloc[-1]
    require(
        after.hit_rate > reachable - 0.05,
        f"the hit rate goes from {rates}, and `plan()` reaches {reachable:.0%}.",
    )
    return f"no fault is left, and the hit rate goes from {rates}."


def _factor(name: str, factors: Iterable[str]) -> str:
    """Find a factor by its whole name, or by the last part of it."""
    matching = [each for each in factors if f".{each}".endswith(f".{name}")]
    require(
        matching,
        f"the key has no factor named {name}. Copy a name from "
        '`wm.load(evidence / "torch_compile_cache").varying`.',
    )
    return matching[0]


def _with_keys_shuffled(value: Any, chance: random.Random) -> Any:
    if not isinstance(value, dict):
        return value
    names = chance.sample(list(value), len(value))
    return {name: _with_keys_shuffled(value[name], chance) for name in names}


def _all_told(body: Body) -> Counter[str]:
    """Count a request's words and tools, whatever their order."""
    text = " ".join(message["content"] for message in body["messages"])
    tools = (json.dumps(tool, sort_keys=True) for tool in body.get("tools") or [])
    return Counter([*re.findall(r"\w+", text), *tools])
