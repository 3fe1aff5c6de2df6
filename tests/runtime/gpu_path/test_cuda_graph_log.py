"""Inductor's own messages on CUDA graphs become findings. Its logging runs without a GPU."""

import inspect
import logging
import re

from torch._inductor import cudagraph_trees, cudagraph_utils

import whymiss as wm

[AGAIN] = re.findall(r'"(.* Re-recording .*)"', inspect.getsource(cudagraph_trees))


def test_a_skip_and_a_new_recording_are_findings_with_torchs_reason(tmp_path):
    level = cudagraph_trees.log.level
    with wm.record() as outer, wm.record() as run:
        skip = cudagraph_utils.format_default_skip_message("mutated inputs (1 instances)")
        cudagraph_utils.log_cudagraph_skip_and_bump_counter(skip)
        assert cudagraph_trees.log.isEnabledFor(logging.DEBUG)
        between = ["step"] * (AGAIN.count("%s") - 2)
        cudagraph_trees.log.debug(AGAIN, "0/0", *between, "static input changed")
    skipped, again = wm.load(run.save(tmp_path / "run.json")).findings
    assert "mutated inputs" in skipped.summary
    assert ("static input changed" in again.summary, again.where) == (True, ("0/0",))
    assert outer.findings == run.findings
    assert not wm.diff(run, outer).findings
    assert cudagraph_trees.log.level == level
