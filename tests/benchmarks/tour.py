"""How long the tour takes in JupyterLab: to its first picture, its end, and the workbench's sweep.

python -m tests.benchmarks.tour
"""

import re
import tempfile
import time
from pathlib import Path

from playwright.sync_api import expect

from tests.browser.chromium import offline_page
from tests.browser.lab import MINUTE, serving

PATIENCE = 10 * MINUTE


def main():
    with (
        tempfile.TemporaryDirectory() as scratch,
        serving(Path(scratch)) as lab,
        offline_page() as (page, errors, _),
    ):
        tour = lab.open(page, "notebooks/00-tour.ipynb")
        start = time.perf_counter()

        def report(event):
            print(f"{event}: {time.perf_counter() - start:.1f} s after Run All")

        tour.run_all(wait=False)
        tree = page.locator(".wm-live .wm-tree-port canvas").first
        expect(tree).to_have_attribute("data-view", re.compile("rows"), timeout=PATIENCE)
        report("the first picture")
        workbench = tour.output(tour.index_of("workbench"))
        workbench.get_by_role("tab", name="Compile").click(timeout=PATIENCE)
        run = workbench.get_by_role("button", name=re.compile(r"Run$"))
        expect(run).to_be_enabled(timeout=PATIENCE)
        report("the last cell")
        run.click()
        expect(workbench.locator("img.wm-figure")).to_be_visible(timeout=PATIENCE)
        expect(run).to_be_enabled(timeout=PATIENCE)
        report("the workbench's sweep")
        assert not errors and not tour.errors()
        lab.stop_kernels()


if __name__ == "__main__":
    main()
