"""How soon the explorer shows in JupyterLab, how quickly it answers, and how large its report is.

    python -m tests.benchmarks.explorer [FOLDER FOR SCREENSHOTS]

distilgpt2 is compiled by Inductor. The 32-layer Llama is narrow, and uses `aot_eager`.
"""

import re
import statistics
import sys
import tempfile
from pathlib import Path

from tests.browser.chromium import offline_page
from tests.browser.lab import MINUTE, serving
from tests.paths import ROOT

SET_UP = f"""
import os, sys, tempfile, time
os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=".")
sys.path.append({str(ROOT)!r})
import torch, transformers, whymiss as wm
from tests.runtime.explored import language_model
"""
MODELS = {
    "distilgpt2": "transformers.AutoModelForCausalLM.from_pretrained('distilbert/distilgpt2')",
    "32-layer Llama": "language_model('llama', 32), backend='aot_eager'",
}
RECORD = """
model = torch.compile({model})
with torch.no_grad(), wm.record() as run:
    model(torch.arange(8)[None])
    ended = time.time()
display(run)
"""
REPORT = "print('ended', ended, 'size', run.to_html('report.html').stat().st_size)"
SHOWN_AT = """() => new Promise((done) => new MutationObserver(() => {
  if (document.querySelector(".wm-x-line[data-line]")) done(Date.now() / 1000);
}).observe(document.body, { childList: true, subtree: true }))"""
# The second frame starts once the first has been painted.
CLICK = """async (element) => {
  const began = performance.now();
  element.click();
  for (const _ of [0, 1]) await new Promise(requestAnimationFrame);
  return performance.now() - began;
}"""


def measure(lab, page, name, pictures):
    notebook = lab.new(page, SET_UP, RECORD.format(model=MODELS[name]), REPORT)
    notebook.run(0)
    notebook.run(1, wait=False)
    page.set_default_timeout(10 * MINUTE)
    shown = page.evaluate(SHOWN_AT)
    clicks = []
    for tab in ("Guards", "Graph", "ATen", "Kernels", "Time"):
        page.get_by_role("tab", name=tab, exact=True).click()
        lines = page.locator(".wm-x-line[data-line]:not(.wm-x-untraced)").all()
        clicks += [line.evaluate(CLICK) for line in lines[:: len(lines) // 10]]
        if pictures:
            page.screenshot(path=pictures / f"{name} {tab}.png")
    notebook.run(2)
    ended, size = map(float, re.findall(r"\d[\d.]+", notebook.output(2).inner_text()))
    print(
        f"{name}: on screen after {shown - ended:.2f} s; a selection takes "
        f"{statistics.median(clicks):.0f} ms, at most {max(clicks):.0f}; report {size / 1e6:.1f} MB"
    )
    lab.stop_kernels()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, serving(Path(scratch)) as server:
        for model in MODELS:
            with offline_page(1366, 768) as (blank, _, _):
                measure(server, blank, model, Path(sys.argv[1]) if sys.argv[1:] else None)
