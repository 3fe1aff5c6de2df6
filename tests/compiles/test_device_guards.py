"""Guards and key components that only a machine with GPUs makes, in the words of torch's source."""

import pytest

import whymiss as wm
from whymiss.compiles.causes import disk_misses
from whymiss.compiles.model import Compile, Lookup


def explained(guard):
    log = f"Recompiling function step in /srv/train.py:7\n    - 0/0: {guard}\n"
    (found,) = wm.load(log).findings
    return found.cause, found.subject, found.before, found.after


def test_another_gpu():
    guard = "tensor 'x' Tensor device index mismatch. Expected device index to be 0, actual 1"
    assert explained(guard) == ("device", "x", "index 0", "index 1")


def test_another_stream():
    guard = "___get_current_stream(torch.device('cuda', 0)) == <torch.cuda.Stream device=cuda:0>"
    assert explained(guard)[:2] == ("global_state", "stream")


TRITON = "3.6.0" + "0123456789abcdef" * 20


@pytest.mark.parametrize(
    ("name", "texts", "expected"),
    [
        (
            "system_info[version]",
            [str({"triton": TRITON, "cuda": release}) for release in ("12.8", "13.0")],
            ("version", "CUDA", "12.8", "13.0"),
        ),
        (
            "inductor_config_comms[reorder_sink_verbose_logging]",
            ["False", "True"],
            ("setting", "reorder_sink_verbose_logging", "False", "True"),
        ),
    ],
)
def test_a_changed_component_is_named_with_its_values(name, texts, expected):
    before, after = (
        Compile("0/0", lookups=[Lookup("fx", "miss", f"key{n}", (f"[hash{n}] {name}: {text}",))])
        for n, text in enumerate(texts)
    )
    (change,) = disk_misses.explain_miss(after, [before]).changes
    assert (change.cause, change.subject, change.before, change.after) == expected
