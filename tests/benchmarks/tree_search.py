"""How long the tree takes to answer a search and to open a request, in JupyterLab.

python -m tests.benchmarks.tree_search [REQUESTS [ADAPTERS]]
"""

import json
import random
import sys
import tempfile
import time
from pathlib import Path

from tests.browser.chromium import offline_page
from tests.browser.lab import MINUTE, serving
from tests.browser.test_tree import Tree
from tests.prefix.traffic import text

_TRIALS = 5


def rows(requests, adapters):
    """Each adapter has its own system prompt, and each request its own question."""
    chance, words = random.Random(0), text("question", 2000).split()
    systems = [text(f"system {number}", 150) for number in range(adapters)]
    for number in range(requests):
        adapter, question = chance.randrange(adapters), " ".join(chance.choices(words, k=30))
        prompt = f"{systems[adapter]} Where is my order {number}? {question}"
        yield {"id": f"r{number}", "lora_name": f"tenant-{adapter}", "prompt": prompt}


def main(requests=100_000, adapters=200):
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(Path(scratch)) as lab,
        offline_page() as (page, errors, _),
    ):
        log = Path(scratch, "log.jsonl")
        log.write_text("".join(f"{json.dumps(row)}\n" for row in rows(requests, adapters)))
        cell = f"import whymiss as wm\nwm.replay({str(log)!r}, 16, tokenizer='words')"
        notebook = lab.new(page, cell)
        notebook.run(0, wait=False)
        Tree(notebook.output(0)).canvas.wait_for(timeout=10 * MINUTE)

        def seconds(typed, shown):
            """Time from a keystroke, with the pause for more typing, until the page has a text."""
            start = time.perf_counter()
            page.get_by_label("Search", exact=True).fill(typed)
            page.wait_for_function(
                "text => document.querySelector('.wm-live').textContent.includes(text)", arg=shown
            )
            return f"{time.perf_counter() - start:.2f}"

        numbers = random.Random(1).sample(range(requests), 2 * _TRIALS + 1)
        phrases = [seconds(f"my order {n}?", f"Request r{n} hit") for n in numbers[_TRIALS:]]
        print(f"the first search, which builds the index: {phrases[0]} s")
        print(f"a phrase, until its request is open: {', '.join(phrases[1:])} s")
        ids = [seconds(f"r{n}", f"Request r{n} hit") for n in numbers[:_TRIALS]]
        print(f"an id, until its request is open: {', '.join(ids)} s")
        print(f"a phrase in every request: {seconds('Where is', f'{requests:,} requests, of')} s")
        lab.stop_kernels()
        assert not errors


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
