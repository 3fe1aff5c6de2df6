"""The pictures of lessons 1 to 4. Each is drawn from what torch did."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

import whymiss as wm
from course.drawing import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    RED,
    WIDTH,
    Picture,
    choice,
    show,
    slider,
    switch,
)
from course.scratch import empty_folder

Config = dict[str, Any]

_SWEEP = Path(__file__).parents[2] / "data" / "sweep-tiny.json.gz"
_STATES = ["cold", "portable", "disk", "aot", "memory"]
_STAGES = {
    "dynamo": "Dynamo\ntraces",
    "aot_autograd": "AOTAutograd\nsimplifies",
    "inductor": "Inductor\nwrites kernels",
    "cpp": "C++ compiler\nbuilds them",
    "cache_load": "loading from\nthe cache",
}
_CAPTURED = [4, 8, 16]
_CONFIG: Config = {
    "shift": {"amount": 3},
    "gain": None,
    "scale": 1,
    "log_level": "INFO",
}
_CHANGES: dict[str, Config] = {
    "another scale": {"scale": 2},
    "another log level": {"log_level": "DEBUG"},
    "gain in place of shift": {"shift": None, "gain": {"amount": 3}},
}
_POLICIES: dict[str, Config] = {
    "every field": {},
    "all but log_level": {"ignore": ["log_level"]},
    "only shift and gain": {"only": ["shift", "gain"]},
    "only the sections that are set": {"placeholders": False},
}
_CALLS = {"ids": (True, False), "embeddings": (False, True), "both": (True, True)}


def guards_and_graphs() -> None:
    """Lesson 1: a second call meets the guards that the first one left."""
    show(
        draw_guards,
        factor=slider("Second call's factor", range(1, 6), 2),
        rows=slider("Rows of x", range(2, 7), 4),
    )


def draw_guards(factor: int, rows: int) -> Picture:
    def scale(x: torch.Tensor, factor: int) -> torch.Tensor:
        return (x * factor).relu()

    run = _record(scale, [(torch.ones(4, 8), 2), (torch.ones(rows, 8), factor)])
    hit = run.calls["served_by"].iloc[-1] == "memory"
    picture = Picture(230)
    for x, title in [
        (0, "Your call"),
        (200, "Guards"),
        (410, "Graph"),
        (620, "Kernels"),
    ]:
        picture.heading(x, 12, title)
    picture.box(0, 30, 160, 64, f"scale(x, {factor})\nx has shape [{rows}, 8]", BLUE)
    picture.arrow(160, 62, 200, 62)
    for row, entry in enumerate(run.compiles.itertuples()):
        y, fill = 30 + 100 * row, ORANGE if row else GREEN if hit else GREY
        shape = _found(r"size=(\[.*?\])", entry.guards)
        value = _found(r"L\['factor'\] == (\d+)", entry.guards)
        guards = f"x has shape {shape}\nfactor == {value}"
        picture.box(200, y, 170, 64, guards, fill if hit or row else RED)
        constant = _found(r"\* (\d+)", entry.graph)
        picture.box(410, y, 170, 64, f"multiply by {constant}\nrelu", fill)
        picture.box(620, y, 140, 64, "machine code\nfor this graph", fill)
        if hit or row:
            picture.arrow(370, y + 32, 410, y + 32)
            picture.arrow(580, y + 32, 620, y + 32)
    if hit:
        picture.box(200, 130, 560, 64, "no second entry is needed", None)
    else:
        picture.arrow(285, 94, 285, 130)
        picture.text(295, 112, "a guard fails, so Dynamo compiles again")
    picture.legend(
        216,
        {
            GREEN: "reused",
            RED: "failed",
            GREY: "not used",
            ORANGE: "compiled for this call",
        },
    )
    failed = [
        found.subject for found in run.findings if found.cause != "first_compile"
    ]
    names = " and ".join(failed)
    failure = f"guards on {names} fail" if failed[1:] else f"guard on {names} fails"
    picture.caption = (
        "Every guard holds, so the first call's graph runs: a hit."
        if hit
        else f"The {failure}: a miss, and a second graph."
    )
    return picture


def graph_break(
    function: Callable[..., Any], mended: Callable[..., Any], x: torch.Tensor
) -> None:
    """Lesson 1: the graphs of a function that branches, as the calls reach them."""

    def draw(both: bool, mend: bool) -> Picture:
        calls = [(x,), (-x,)] if both else [(x,)]
        return draw_graphs(_record(mended if mend else function, calls))

    show(
        draw,
        both=switch("Call it with -x too", True),
        mend=switch("Use torch.where", False),
    )


def draw_graphs(run: Any) -> Picture:
    first, *rest = (
        "\n".join(
            line.source.strip() for line in run.lines(id).itertuples() if line.nodes
        )
        for id in run.compiles["id"]
    )
    picture = Picture(170)
    picture.heading(0, 46, "Graph 1")
    picture.box(0, 58, 340 if not rest else 200, 64, first, ORANGE)
    if rest:
        picture.arrow(200, 90, 270, 90)
        picture.box(270, 58, 160, 64, "graph break:\nPython takes\nthe branch", BLUE)
        for row, lines in enumerate([*rest, ""][:2]):
            y = 24 + 84 * row
            picture.arrow(430, 90, 520, y + 24)
            if lines:
                picture.heading(520, y - 12, f"Graph {row + 2}")
                picture.box(520, y, 200, 48, lines, ORANGE)
            else:
                picture.box(520, y, 200, 48, "not compiled yet", None)
    picture.caption = f"Graphs compiled: {len(run.compiles)}."
    return picture


def cache_states() -> None:
    """Lesson 2: the stages that a first call runs in each state of the caches."""
    show(draw_cache_states, state=slider("State of the caches", _STATES, "cold"))


def draw_cache_states(state: str) -> Picture:
    table = _saved_sweep()
    picture, cold = Picture(310), table.loc["cold", "seconds"]
    for column, stage in enumerate(_STAGES.values()):
        picture.text(160 + 132 * column, 20, stage, ha="center")
    for row, name in enumerate(_STATES):
        y, chosen = 44 + 32 * row, name == state
        picture.text(0, y + 14, name, weight="bold" if chosen else "normal")
        for column, stage in enumerate(_STAGES):
            x, seconds = 96 + 132 * column, table.loc[name, "phases"].get(stage, 0)
            if seconds:
                picture.box(x, y, 128, 28, _time(seconds), ORANGE if chosen else GREY)
            elif stage == "cache_load":
                picture.box(x, y, 128, 28, "nothing to load", None)
            else:
                picture.box(x, y, 128, 28, "skipped", GREEN if chosen else None)
    total = table.loc[state, "seconds"]
    picture.heading(0, 226, f"The first call in the {state} state: {_time(total)}")
    spent = (WIDTH - 4) * total / cold
    picture.box(0, 242, spent, 28, fill=ORANGE)
    picture.box(spent, 242, WIDTH - 4 - spent, 28, "saved, compared with cold", GREEN)
    picture.legend(
        296,
        {ORANGE: "time spent", GREEN: "time saved", GREY: "time in the other states"},
    )
    picture.caption = (
        f"In the {state} state, the first call took {_time(total)}. "
        "These times were measured on two CPU cores, with a small language model."
    )
    return picture


def padding(lengths: Sequence[int]) -> None:
    """Lesson 2: the sizes to pad to, for any number of graphs."""
    show(
        partial(draw_padding, lengths),
        max_graphs=slider("Graphs allowed", range(1, 9), 6),
    )


def draw_padding(lengths: Sequence[int], max_graphs: int) -> Picture:
    plan = wm.buckets(lengths, max_graphs)
    picture, scale, x = Picture(250), 190 / max(lengths), 0.0
    pitch = (WIDTH - 4) / len(lengths)
    sizes = Counter(min(edge for edge in plan.edges if edge >= n) for n in lengths)
    for edge, count in sorted(sizes.items()):
        picture.box(x, 214 - edge * scale, count * pitch, edge * scale, fill=ORANGE)
        x += count * pitch
        picture.text(x, 205 - edge * scale, str(edge), ha="right", size=12)
    picture.area([214 - n * scale for n in sorted(lengths)], 214, WIDTH - 4, BLUE)
    picture.heading(
        0, 10, f"{len(lengths)} prompts, from the shortest to the longest"
    )
    picture.legend(
        236, {BLUE: "real tokens", ORANGE: "padding, up to the size above it"}
    )
    picture.caption = (
        f"Graphs: {plan.graphs}. Padding is {plan.waste:.0%} of the work."
    )
    return picture


def pending_sizes() -> None:
    """Lesson 2: the sizes that a cache waits for, before and after it compiles."""
    show(
        draw_pending_sizes,
        size=slider("Size to compile", _CAPTURED, 4),
        all_sizes=switch("Wait for the capture sizes too", True),
    )


@cache
def draw_pending_sizes(size: int, all_sizes: bool) -> Picture:
    pending = "all_sizes" if all_sizes else "compile_sizes"
    start = wm.CompileCache(empty_folder(), pending=pending).compile(
        torch.nn.Linear(4, 4, bias=False),
        torch.ones(32, 4),
        compile_sizes=[size],
        capture_sizes=_CAPTURED,
    )
    left = [] if start.saved else start.findings[0].after
    picture = Picture(220)
    for x, title in [(0, "Pending at first"), (220, "The start"), (440, "Then")]:
        picture.heading(x, 12, title)
    for row, each in enumerate(_CAPTURED):
        y, compiled = 30 + 54 * row, each == size
        work = "compiled and captured" if compiled else "only captured"
        picture.box(220, y, 180, 44, f"{each} is {work}", BLUE if compiled else GREY)
        if compiled or each in left:
            picture.box(0, y, 180, 44, f"size {each}", ORANGE)
            picture.arrow(180, y + 22, 220, y + 22)
            picture.arrow(400, y + 22, 440, y + 22)
            fate, fill = ("is done", GREEN) if compiled else ("stays pending", RED)
            picture.box(440, y, 140, 44, f"{each} {fate}", fill)
    picture.arrow(586, 106, 620, 106)
    if start.saved:
        picture.box(
            620, 30, 140, 152, "none is pending:\nthe cache\nis written", GREEN
        )
        picture.caption = "No size is left pending, so the cache is written."
    else:
        picture.box(
            620, 30, 140, 152, "the wait never\nends: nothing\nis written", RED
        )
        waiting = " and ".join(map(str, left))
        picture.caption = f"{waiting} stay pending, so every start is cold."
    picture.legend(206, {ORANGE: "waited for", GREEN: "done", RED: "never done"})
    return picture


def two_keys() -> None:
    """Lesson 3: the keys of two starts, field by field."""
    show(
        draw_two_keys,
        change=choice("The second start has", _CHANGES),
        policy=choice("The key holds", _POLICIES),
    )


def draw_two_keys(change: str, policy: str) -> Picture:
    key = wm.CompileCache(empty_folder(), **_POLICIES[policy]).key
    configs = [_CONFIG, _CONFIG | _CHANGES[change]]
    picture = Picture(210)
    for column, field in enumerate(_CONFIG):
        picture.heading(160 + 124 * column, 14, field, ha="center")
    picture.heading(695, 14, "key", ha="center")
    for row, (name, config) in enumerate(
        zip(["first", "second"], configs, strict=True)
    ):
        y = 30 + 50 * row
        picture.text(0, y + 21, f"{name} start")
        for column, (field, value) in enumerate(config.items()):
            dropped = value is None and "placeholders" in _POLICIES[policy]
            words = str(
                value["amount"] if isinstance(value, dict) else value or "absent"
            )
            if dropped or key(config) == key(config | {field: "another value"}):
                picture.box(
                    100 + 124 * column, y, 120, 42, f"{words}\n(left out)", None
                )
            else:
                changed = configs[0][field] != configs[1][field]
                picture.box(
                    100 + 124 * column, y, 120, 42, words, BLUE if changed else GREY
                )
        picture.arrow(594, y + 21, 630, y + 21)
        picture.box(630, y, 130, 42, key(config)[:10])
    same_key = key(configs[0]) == key(configs[1])
    same_code = _formula(configs[0]) == _formula(configs[1])
    verdict, fill = {
        (True, True): ("hit", GREEN),
        (True, False): ("wrong hit", RED),
        (False, True): ("needless miss", ORANGE),
        (False, False): ("needed miss", GREEN),
    }[same_key, same_code]
    first, second = map(_formula, configs)
    picture.text(100, 152, f"First model: {first}")
    picture.text(348, 152, f"Second model: {second}")
    picture.box(630, 134, 130, 36, verdict, fill)
    picture.legend(
        194, {BLUE: "in the key, and differs", GREY: "in the key", None: "left out"}
    )
    keys = "the same" if same_key else "different"
    picture.caption = f"The keys are {keys}, so the second start is a {verdict}."
    if same_key and not same_code and "placeholders" in _POLICIES[policy]:
        picture.caption += " Each key lists one section of 3, and not which it is."
    return picture


def guard_check(
    model: torch.nn.Module, ids: torch.Tensor, embeds: torch.Tensor
) -> None:
    """Lesson 4: a call meets an artifact that was compiled for ids alone."""
    folders = {guards: empty_folder() for guards in (True, False)}

    def draw(call: str, guards: bool) -> Picture:
        start = wm.CompileCache(folders[guards], guards=guards).compile(
            model, (ids, None)
        )
        has_ids, has_embeds = _CALLS[call]
        result = outcome(
            start, model, ids if has_ids else None, embeds if has_embeds else None
        )
        refused = any(found.cause == "guard_miss" for found in start.findings)
        return draw_guard_check(call, guards, refused, result)

    show(
        draw,
        call=choice("The call passes", _CALLS),
        guards=switch("Keep the guards", True),
    )


def outcome(
    start: Callable[..., Any], model: torch.nn.Module, *arguments: Any
) -> str:
    """Call a compiled model, and say how it compares with the uncompiled one."""
    with torch.no_grad():
        try:
            result = start(*arguments)
        except Exception:
            return "crash"
        return "right" if result.allclose(model(*arguments), atol=1e-5) else "wrong"


def draw_guard_check(call: str, guards: bool, refused: bool, result: str) -> Picture:
    picture = Picture(190)
    picture.box(0, 20, 130, 64, f"a call with\n{call}", BLUE)
    picture.arrow(130, 52, 170, 52)
    if guards:
        words = "guards: are there ids,\nand no embeddings?\n" + (
            "no" if refused else "yes"
        )
        picture.box(170, 20, 180, 64, words, ORANGE if refused else GREEN)
    else:
        picture.box(170, 20, 180, 64, "no guards", None)
    picture.box(
        400,
        20,
        200,
        64,
        "the compiled code,\nwhich looks up the ids",
        None if refused else GREY,
    )
    picture.box(
        400,
        110,
        200,
        64,
        "the uncompiled model,\nwhich is slower",
        GREY if refused else None,
    )
    y = 142 if refused else 52
    picture.arrow(350, 52, 400, y)
    picture.arrow(600, y, 640, y)
    picture.box(
        640, y - 32, 120, 64, result, GREEN if result == "right" else RED, size=15
    )
    ran = "uncompiled model" if refused else "compiled code"
    picture.caption = f"The {ran} ran. Outcome: {result}."
    return picture


def start_times(starts: Mapping[str, Any]) -> Picture:
    """Lesson 3: how long each start took, and whether it was right."""
    picture = Picture(30 * len(starts) + 30)
    scale = 320 / max(start.seconds for start in starts.values())
    for row, (name, start) in enumerate(starts.items()):
        y, width = 4 + 30 * row, start.seconds * scale
        picture.text(0, y + 12, name)
        picture.box(280, y, width, 24, fill=GREEN if start.equals_eager else RED)
        found = "hit" if start.hit else "miss"
        answer = "right" if start.equals_eager else "WRONG"
        picture.text(
            286 + width, y + 12, f"{_time(start.seconds)}: {found}, {answer}"
        )
    picture.legend(
        30 * len(starts) + 18, {GREEN: "right answer", RED: "wrong answer"}
    )
    picture.caption = "The time of each start, and whether its answer was right."
    return picture


def _record(function: Callable[..., Any], calls: list[tuple[Any, ...]]) -> Any:
    torch.compiler.reset()
    compiled = torch.compile(function, backend="eager", dynamic=False)
    with wm.record() as run:
        for arguments in calls:
            compiled(*arguments)
    return run


def _found(pattern: str, text: str) -> str:
    return re.findall(pattern, text)[-1]


def _formula(config: Config) -> str:
    """Write out what lesson 3's model computes from its activation, `a`."""
    shift = f" + {config['shift']['amount']}" if config["shift"] else ""
    gain = f" × {config['gain']['amount']}" if config["gain"] else ""
    return f"a × {config['scale']}{shift}{gain}"


@cache
def _saved_sweep() -> Any:
    return wm.load(_SWEEP).table.drop_duplicates("state").set_index("state")


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 0.1 else f"{seconds * 1000:.2g} ms"
