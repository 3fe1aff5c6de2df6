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
        cell = f"import whymiss as wm\nreplay = wm.replay({str(log)!r}, 16, tokenizer='words')"
        numbers = random.Random(1).sample(range(requests), 3 * _TRIALS + 1)
        by_id, by_hash, by_text = numbers[:_TRIALS], numbers[-_TRIALS:], numbers[_TRIALS:-_TRIALS]
        hashes = f"print(*(replay.block_hashes(f'r{{n}}')[-1][:8] for n in {by_hash}))"
        notebook = lab.new(page, cell, hashes, "replay")
        page.set_default_timeout(10 * MINUTE)
        for index in range(3):
            start = time.perf_counter()
            notebook.run(index)
        Tree(notebook.output(2)).canvas.wait_for()
        print(f"from the replay to its tree, with the indexes: {time.perf_counter() - start:.1f} s")

        def seconds(typed, shown):
            """Time from a keystroke, with the pause for more typing, until the page has a text."""
            start = time.perf_counter()
            page.get_by_label("Search", exact=True).fill(typed)
            page.wait_for_function(
                "text => document.querySelector('.wm-live').textContent.includes(text)", arg=shown
            )
            return f"{time.perf_counter() - start:.2f}"

        phrases = [seconds(f"my order {n}?", f"Request r{n} hit") for n in by_text]
        print(f"the first search: {phrases[0]} s")
        print(f"a phrase, until its request is open: {', '.join(phrases[1:])} s")
        ids = [seconds(f"r{n}", f"Request r{n} hit") for n in by_id]
        print(f"an id, until its request is open: {', '.join(ids)} s")
        starts = zip(notebook.output(1).inner_text().split(), by_hash, strict=True)
        blocks = [seconds(start, f"Request r{n} hit") for start, n in starts]
        print(f"a hash, until its request is open: {', '.join(blocks)} s")
        print(f"a phrase in every request: {seconds('Where is', f'{requests:,} requests, of')} s")
        lab.stop_kernels()
        assert not errors


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
