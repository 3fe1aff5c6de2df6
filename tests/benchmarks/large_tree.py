"""How long a whole trace takes to open in JupyterLab, and to zoom while the kernel is busy.

python -m tests.benchmarks.large_tree conversation_trace.jsonl.gz [SCREENSHOT.png]
"""

import sys
import tempfile
import time
from pathlib import Path

from playwright.sync_api import expect

from tests.browser.chromium import offline_page
from tests.browser.lab import serving
from tests.browser.test_tree import Tree


def main(trace, screenshot=None):
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(Path(scratch)) as lab,
        offline_page() as (page, errors, _),
    ):
        notebook = lab.new(
            page,
            f"import whymiss as wm\nwm.replay({str(Path(trace).resolve())!r}).tree()",
            "print('busy')\nwhile True:\n    pass",
        )
        output, start = notebook.output(0), time.perf_counter()
        notebook.run(0, wait=False)
        tree = Tree(output)
        rows = len(tree.view["rows"])
        print(
            f"{rows} rows on screen {time.perf_counter() - start:.1f} s after Run, in a new kernel"
        )
        if screenshot:
            output.locator(".wm-live").screenshot(path=screenshot)

        notebook.run(1, wait=False)
        expect(notebook.output(1)).to_contain_text("busy")
        start = time.perf_counter()
        tree.after(output.get_by_label("Zoom in").click)
        print(f"zoomed in {time.perf_counter() - start:.2f} s while the kernel was busy")
        lab.stop_kernels()
        assert not errors


if __name__ == "__main__":
    main(*sys.argv[1:])
