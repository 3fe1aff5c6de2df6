"""What `what_if` forecasts for a start of distilgpt2, against its pastes in new processes.

    python -m tests.benchmarks.faster_start

Each process has an empty temporary folder, as on a new machine. Only its working folder lasts.
"""

import os
import subprocess
import sys
import tempfile

LOAD = """
import time, torch, transformers
torch.set_grad_enabled(False)
model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
model.config.use_cache = False
inputs = (torch.arange(32)[None],)
"""
COMPILE = "model = torch.compile(model)"


def start(paste, folder):
    """Time a paste and the first call. A paste that replaces `torch.compile` says so."""
    before, _, after = paste.partition("# After warming up:")
    steps = [before, "" if "In place of" in paste else COMPILE, "model(*inputs)"]
    code = [
        LOAD,
        "began = time.perf_counter()",
        *steps,
        "print(time.perf_counter() - began)",
        after,
    ]
    with tempfile.TemporaryDirectory() as machine:
        variables = {**os.environ, "TMPDIR": machine, "TORCHINDUCTOR_CACHE_DIR": f"{machine}/cache"}
        command = [sys.executable, "-c", "\n".join(code)]
        return float(subprocess.check_output(command, cwd=folder, env=variables))


def main():
    import whymiss as wm

    names = {}
    exec(LOAD + COMPILE, names)
    model, inputs = names["model"], names["inputs"]
    trials = wm.record(lambda: model(*inputs).logits).what_if()
    print(trials, flush=True)
    offered = ["", *(code for _, code in trials.attrs["pastes"])]
    for way in trials.attrs["starts"]:
        if way["paste"] in offered and not way["error"]:
            with tempfile.TemporaryDirectory() as folder:
                for which in ("first", "later") if way["paste"] else ("first",):
                    forecast, seconds = way[f"{which}_seconds"], start(way["paste"], folder)
                    print(
                        f"{way['way']}, {which}: forecast {forecast:.1f} s, took {seconds:.1f} s",
                        flush=True,
                    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as tempfile.tempdir:
        os.environ["TMPDIR"] = tempfile.tempdir
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{tempfile.tempdir}/cache"
        main()
