"""How fast logs of chat text replay beside transformers alone, and how they scale. In CPU time.

    python -m tests.benchmarks.text_replay [FOLDER] [--scale] [--tokenizer NAME]

FOLDER holds agents.jsonl and support.jsonl. Without one, logs of the shapes below are made.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from itertools import accumulate
from pathlib import Path

import whymiss as wm
from tests.benchmarks.replay import last_json
from whymiss.prefix.requests.packing import pack

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}</s>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""For a tokenizer that has no template of its own."""


class Writer:
    """Messages of words from the tokenizer's own vocabulary, as unevenly common as in prose."""

    def __init__(self, tokenizer):
        pieces = (
            tokenizer.decode([number]).strip() for number in range(min(len(tokenizer), 30_000))
        )
        self._words = list(dict.fromkeys(filter(str.isalpha, pieces)))[200:10_200]
        self._weights = list(accumulate(1 / (rank + 1) for rank in range(len(self._words))))
        self.random = random.Random(0)

    def __call__(self, role, length):
        words = self.random.choices(self._words, cum_weights=self._weights, k=length)
        return {"role": role, "content": " ".join(words) + "."}

    def turn(self, history, question, answer):
        """A row of the log. Its question and its answer are added to the history."""
        history += [self("user", question), reply := self("assistant", answer)]
        return {
            "request": {"messages": history[:-1]},
            "response": {"choices": [{"message": reply}]},
        }


def agents(write):
    """Two conversations of 120 turns, each of which resends all before it."""
    system = write("system", 1000)
    for history in ([system], [system]):
        yield from (write.turn(history, 250, 80) for _ in range(120))


def support(write, count=5000):
    """Fifty conversations at a time under five system prompts. Three turns in ten start afresh."""
    systems, desks = [write("system", 600) for _ in range(5)], [[] for _ in range(50)]
    for _ in range(count):
        history = write.random.choice(desks)
        if not history or write.random.random() < 0.3:
            history[:] = [write.random.choice(systems)]
        yield write.turn(history, 40, 120)


def written(path, rows):
    with path.open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


def loaded(name):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, model_max_length=sys.maxsize)
    tokenizer.chat_template = tokenizer.chat_template or CHATML
    # Imports are not timed, on either side.
    hello = [{"role": "user", "content": "Hello"}]
    tokenizer.apply_chat_template(hello)
    with tempfile.TemporaryDirectory() as folder:
        wm.replay([{"messages": hello}], 2, tokenizer="words").to_html(Path(folder, "warm.html"))
    return tokenizer


def timed(work):
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def diagnosed(path, tokenizer):
    replay = wm.replay(path, tokenizer=tokenizer)
    assert replay.findings
    return replay


def compare(path, tokenizer):
    seconds, replay = timed(lambda: diagnosed(path, tokenizer))
    alone = 0
    with path.open() as lines:
        for request in replay._analysis.simulation.log.requests:
            start = time.process_time()
            messages = json.loads(next(lines))["request"]["messages"]
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
            alone += time.process_time() - start
            assert request.ids(0, request.prompt_length).tobytes() == pack(ids)
    estimate, _ = timed(lambda: diagnosed(path, "words"))
    print(
        f"{path.stem}: transformers alone {alone:.2f} s, whymiss with all causes {seconds:.2f} s "
        f'({alone / seconds:.1f}x faster, the same ids), with "words" {estimate:.2f} s'
    )


def scale(folder, name, tokenizer):
    runs = []
    for count in (10_000, 100_000):
        path = written(folder / "day.jsonl", support(Writer(tokenizer), count))
        run = last_json(sys.executable, "-m", __spec__.name, "--alone", path, "--tokenizer", name)
        runs.append(run["causes"] + run["report"])
        print(
            f"{count:,} requests: causes in {run['causes']:.1f} s, a report of "
            f"{run['size'] / 1e6:.1f} MB in {run['report']:.1f} s more, and a peak of "
            f"{run['peak'] / 1e6:.0f} MB above the imports"
        )
    print(f"time grew {runs[1] / runs[0]:.1f}x")


def measure_alone(path, tokenizer):
    """In a process of its own, whose whole peak memory counts."""

    def memory(name):
        return 1024 * int(Path("/proc/self/status").read_text().split(name)[1].split()[0])

    imports = memory("VmRSS:")
    causes, replay = timed(lambda: diagnosed(path, tokenizer))
    report, page = timed(lambda: replay.to_html(path.with_suffix(".html")))
    sizes = {"size": page.stat().st_size, "peak": memory("VmHWM:") - imports}
    print(json.dumps({"causes": causes, "report": report} | sizes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--tokenizer", default=TOKENIZER)
    parser.add_argument("--scale", action="store_true", help="10,000 and 100,000 requests instead")
    parser.add_argument("--alone", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    tokenizer = loaded(arguments.tokenizer)
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.alone:
            measure_alone(arguments.alone, tokenizer)
        elif arguments.scale:
            scale(Path(scratch), arguments.tokenizer, tokenizer)
        else:
            for workload in (agents, support):
                path = (arguments.folder or Path(scratch)) / f"{workload.__name__}.jsonl"
                if not arguments.folder:
                    written(path, workload(Writer(tokenizer)))
                compare(path, tokenizer)


if __name__ == "__main__":
    main()
