"""The pictures of the opening and of lessons 5 to 8. Each is drawn from a replay."""

import re
import textwrap
from functools import cache
from pathlib import Path
from typing import Any

import whymiss as wm
from course import bookshop
from course.drawing import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    PURPLE,
    RED,
    WIDTH,
    Picture,
    choice,
    show,
    slider,
    switch,
    text_box,
)

_LOGS = Path(__file__).parents[2] / "data" / "vllm" / "logs"
_HIT_OR_COMPUTED: dict[str | None, str] = {
    GREEN: "found in the cache",
    ORANGE: "computed",
}
_STORY = "the quick brown fox jumps over the fence and wakes the sleeping cat"
_MOST_TOKENS = 16
_KINDS = {
    "full attention": ("full",),
    "sliding window": ("full", "sliding:64"),
    "recurrent": ("full", "recurrent"),
}
_BLOCK, _DOCUMENT, _QUESTION = 32, 320, 70


def two_caches() -> None:
    """The opening: a server's start, and one request."""
    show(
        draw_two_caches,
        restarted=switch("The server has started before", False),
        shared=slider("Length of the common prefix", range(9), 5),
    )


def draw_two_caches(restarted: bool, shared: int) -> Picture:
    picture = Picture(300)
    total, compiling = _start_seconds("warm" if restarted else "cold")
    scale = (WIDTH - 190) / _start_seconds("cold")[0]
    rest = (total - compiling) * scale
    work = "load the code" if restarted else "compile the model"
    picture.heading(0, 12, f"Once, when the server starts: {total:.0f} s")
    picture.box(0, 30, rest, 46, f"other\n{total - compiling:.0f} s")
    words = f"{work}\n{compiling:.0f} s".replace(" ", "\n", restarted)
    picture.box(
        rest, 30, compiling * scale, 46, words, GREEN if restarted else ORANGE
    )
    picture.box(WIDTH - 140, 30, 140, 46, "compile cache\n(on disk)", BLUE)
    ends = [total * scale + 4, WIDTH - 144]
    tail, head = reversed(ends) if restarted else ends
    picture.arrow(tail, 53, head, 53)

    earlier = [
        "You",
        "are",
        "a",
        "polite",
        "guide",
        "to",
        "Rome",
        "and",
        "its",
        "food",
    ]
    other = [
        "Name",
        "one",
        "good",
        "old",
        "inn",
        "near",
        "the",
        "north",
        "city",
        "gate",
    ]
    prompt = [*earlier[:shared], *other[shared:]]
    hit = _cached(_replay([" ".join(earlier), " ".join(prompt)], block_size=1))[1]
    picture.heading(
        0, 112, "For each request: prefill of the prompt, and then the reply"
    )
    for y, name, tokens in [(130, "earlier", earlier), (216, "now", prompt)]:
        picture.text(0, y + 16, name)
        for at, token in enumerate(tokens):
            fill = GREY if tokens is earlier else GREEN if at < hit else ORANGE
            picture.box(60 + 52 * at, y, 52, 32, token, fill)
    picture.box(60, 176, 520, 24, "prefix cache (in the GPU's memory)", BLUE)
    picture.arrow(320, 162, 320, 176)
    for at in range(hit):
        picture.arrow(86 + 52 * at, 200, 86 + 52 * at, 216)
    picture.arrow(582, 232, 618, 232)
    picture.box(WIDTH - 140, 216, 140, 32, "decode the reply", ORANGE)
    picture.legend(280, _HIT_OR_COMPUTED)
    picture.caption = (
        f"The compile cache {'hit' if restarted else 'missed'}, and the start took "
        f"{total:.0f} s. The prefix cache held {hit} of the prompt's "
        f"{len(prompt)} tokens."
    )
    return picture


def hash_chain() -> None:
    """Lesson 5: two prompts as chains of blocks."""
    show(
        draw_hash_chain,
        prompt=text_box("Second prompt", _STORY.replace("fence", "gate")),
        block_size=slider("Block size", range(2, 9), 3),
    )


def draw_hash_chain(prompt: str, block_size: int) -> Picture:
    typed = re.findall(r"\w+|[^\w\s]", prompt)
    rows = [_STORY.split(), typed[:_MOST_TOKENS] or ["…"]]
    replay = _replay([" ".join(row) for row in rows], block_size=block_size)
    hit = _cached(replay)[1]
    picture = Picture(250)
    pitch = WIDTH / -(-max(map(len, rows)) // block_size)
    for number, (name, tokens) in enumerate(
        zip(["First", "Second"], rows, strict=True)
    ):
        y, hashes = 26 + 112 * number, replay.block_hashes(str(number))
        picture.heading(0, y - 14, f"{name} prompt")
        for block, at in enumerate(range(0, len(tokens), block_size)):
            x, width = block * pitch, pitch - 20
            fill = GREEN if number and at < hit else ORANGE
            text = " ".join(tokens[at : at + block_size])
            lines = textwrap.wrap(text, int(width / 7), max_lines=2, placeholder="…")
            picture.box(x, y, width, 44, "\n".join(lines), fill)
            if block < len(hashes):
                picture.box(x, y + 44, width, 24, f"hash {hashes[block][:4]}")
            else:
                picture.box(x, y + 44, width, 24, "no hash", None)
            if 0 < block < len(hashes):
                picture.arrow(x - 20, y + 56, x, y + 56)
    picture.legend(234, _HIT_OR_COMPUTED | {None: "not a full block"})
    picture.caption = f"{hit} of the second prompt's {len(rows[1])} tokens hit."
    if not typed:
        picture.caption = "Type a second prompt."
    elif len(typed) > _MOST_TOKENS:
        picture.caption += f" Only its first {_MOST_TOKENS} tokens were sent."
    return picture


def adapter_tree() -> None:
    """Lesson 6: three requests' blocks, with and without the adapter in the key."""
    show(
        draw_adapter_tree,
        keyed=switch("The adapter is in the key", True),
        first=choice("First to arrive", ["sql", "french"]),
    )


def draw_adapter_tree(keyed: bool, first: str) -> Picture:
    fills = {"sql": BLUE, "french": PURPLE}
    adapters = [first, *(fills.keys() - {first}), first]
    blocks = ["You are a", "careful assistant who", "answers in brief"]
    rows = [
        {"id": str(n), "prompt": " ".join([*blocks, "Go"]), "lora_name": adapter}
        for n, adapter in enumerate(adapters)
    ]
    rules = wm.Rules(adapter="name" if keyed else "none")
    replay = wm.replay(rows, tokenizer="words", block_size=3, rules=rules)
    wrong = {id for f in replay.findings if f.cause == "wrong_hit" for id in f.where}
    picture = Picture(250)
    picture.heading(60, 12, "Blocks in the cache")
    picture.heading(560, 12, "Requests, in order")
    picture.text(0, 118, "start")
    branches: dict[str, float] = {}
    for n, (adapter, hit) in enumerate(zip(adapters, _cached(replay), strict=True)):
        hashes, y = replay.block_hashes(str(n)), 30 + 64 * n
        if hashes[-1] not in branches:
            branches[hashes[-1]] = y
            picture.arrow(34, 118, 60, y + 24)
            for at, (words, hash) in enumerate(zip(blocks, hashes, strict=True)):
                x = 60 + 152 * at
                picture.box(
                    x, y, 138, 48, f"“{words}”\n(hash {hash[:4]})", fills[adapter]
                )
                if at:
                    picture.arrow(x - 14, y + 24, x, y + 24)
        outcome, fill = ("hit", GREEN) if hit else ("miss", ORANGE)
        if str(n) in wrong:
            outcome, fill = "wrong hit", RED
        picture.arrow(502, branches[hashes[-1]] + 24, 560, y + 24)
        picture.box(560, y, 100, 48, f"{n + 1}. {adapter}", fills[adapter])
        picture.box(660, y, 100, 48, outcome, fill)
    picture.legend(234, {fill: f"weights of {name}" for name, fill in fills.items()})
    served = [f"{adapters[int(id)]} was served blocks of {first}" for id in wrong]
    picture.caption = f"The hit rate is {replay.hit_rate:.0%}, and " + (
        f"{served[0]}." if served else "each adapter has blocks of its own."
    )
    return picture


def clock_in_a_prompt() -> None:
    """Lesson 7: two turns of a chat, with the time somewhere in the prompt."""
    show(draw_clock, place=slider("Tokens before the clock", range(0, 401, 20), 200))


def draw_clock(place: int) -> Picture:
    parts = {"instructions": 140, "tools": 100, "conversation so far": 160, "new": 40}
    words = (re.findall("[a-z]+", bookshop.POLICY) * 9)[: sum(parts.values())]
    earlier = [*words[:place], "ten", "sharp", *words[place : -parts["new"]]]
    later = [*words[:place], "half", "past", *words[place:]]
    hit = _cached(_replay([" ".join(earlier), " ".join(later)], block_size=16))[1]
    picture, scale, x = Picture(190), WIDTH / len(later), 0.0
    picture.heading(0, 12, "The prompt of a chat's next turn")
    for name, length in parts.items():
        width = length / len(words) * WIDTH
        picture.box(x, 52, width, 36, name.replace("new", "new\nquestion"))
        x += width
    clock = place / len(words) * WIDTH
    picture.box(clock - 2, 46, 5, 48, fill=RED)
    picture.text(max(clock, 20), 36, "clock", ha="center")
    missed = len(later) - hit
    picture.box(0, 106, hit * scale, 36, f"{hit} tokens", GREEN)
    picture.box(hit * scale, 106, missed * scale, 36, f"{missed} tokens", ORANGE)
    picture.legend(170, _HIT_OR_COMPUTED | {RED: "differs from the last turn"})
    picture.caption = (
        f"With {place} tokens before the clock, {hit} of {len(later)} tokens hit."
    )
    return picture


def resume_points() -> None:
    """Lesson 8: where each kind of model can go on from, after one request."""
    intervals = [("none", 0), *((str(n), n) for n in (64, 128, 192, 256, 320))]
    show(
        draw_resume_points,
        interval=slider("Retention interval", intervals, 0),
        step=slider("Tokens in a step", [64, 128, 192, 256, 320, 512], 512),
    )


def draw_resume_points(interval: int, step: int) -> Picture:
    picture, left = Picture(290), 130
    scale = (WIDTH - left) / (_DOCUMENT + _QUESTION)
    fork = left + _DOCUMENT * scale
    picture.heading(0, 22, "First prompt")
    picture.box(left, 6, fork - left, 32, f"a document of {_DOCUMENT} tokens")
    picture.box(fork, 6, WIDTH - fork, 32, "a question")
    picture.heading(
        0, 60, "A second prompt, with the same document and another question"
    )
    hits = {}
    for row, (name, groups) in enumerate(_KINDS.items()):
        y, points = 96 + 58 * row, _resume_points(groups, interval, step)
        hits[name] = hit = max((n for n in points if n <= _DOCUMENT), default=0)
        edge, missed = left + hit * scale, _DOCUMENT + _QUESTION - hit
        picture.text(0, y + 14, name)
        picture.box(left, y, edge - left, 28, f"{hit} tokens", GREEN)
        picture.box(edge, y, WIDTH - edge, 28, f"{missed} tokens", ORANGE)
        for point in points:
            picture.box(left + point * scale - 6, y - 14, 12, 14, fill=BLUE)
    kept = {BLUE: "a checkpoint, left by the first prompt"}
    picture.legend(270, _HIT_OR_COMPUTED | kept)
    listed = ", ".join(f"{name} {hit}" for name, hit in hits.items())
    picture.caption = f"Tokens of the second prompt that hit: {listed}."
    return picture


@cache
def _resume_points(groups: tuple[str, ...], interval: int, step: int) -> list[int]:
    """Find them from last to first, with prompts that share less and less."""
    options = {"prefix_cache_retention_interval": interval} if len(groups) > 1 else {}
    server = wm.Server(
        list(groups), block_size=_BLOCK, max_num_batched_tokens=step, **options
    )
    first = list(range(1, _DOCUMENT + _QUESTION + 1))
    points, shared = [], len(first)
    while shared > 0:
        rows = [{"prompt": first}, {"prompt": [*first[:shared], 0]}]
        points.append(_cached(wm.replay(rows, server=server))[1])
        shared = points[-1] - _BLOCK
    return [point for point in points if point]


@cache
def _start_seconds(log: str) -> tuple[float, float]:
    """Give the time of a recorded start, and torch.compile's part of it."""
    start = wm.load(_LOGS / f"{log}.log")
    return start.seconds, start.verdicts["seconds"].sum()


def _replay(prompts: list[str], block_size: int) -> Any:
    rows = [{"id": str(n), "prompt": prompt} for n, prompt in enumerate(prompts)]
    return wm.replay(rows, tokenizer="words", block_size=block_size)


def _cached(replay: Any) -> list[int]:
    return replay.requests["cached_tokens"].tolist()
