"""The package as users get it: installed outside the checkout, with no extras."""

import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.browser.lab import serving
from tests.paths import ROOT, SAMPLES

pytestmark = [pytest.mark.browser, pytest.mark.slow]


@pytest.fixture(scope="module")
def programs(needs_chromium, tmp_path_factory):
    import torch

    environment = tmp_path_factory.mktemp("venv")
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    # The release that is already here, so that pip does not fetch a newer one.
    pip(environment / "bin", "install", f"torch=={torch.__version__.partition('+')[0]}")
    return environment / "bin"


def pip(programs, *arguments):
    subprocess.run([programs / "pip", *arguments, "--quiet"], check=True)


def wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--outdir", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


def git_url(_folder):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_investigate_works_and_whymiss_lab_opens_a_tour_that_runs(programs, source, page, tmp_path):
    pip(programs, "uninstall", "--yes", "whymiss")
    pip(programs, "install", "--no-compile", source(tmp_path / "dist"))
    samples = shutil.make_archive(tmp_path / "samples", "gztar", SAMPLES / "vllm")
    command = [programs / "whymiss", "investigate", samples, "--html", "report.html"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert "[setting] env.VLLM_ENGINE_READY_TIMEOUT_S" in printed.stdout
    with serving(tmp_path, [programs / "whymiss"]) as lab:
        assert b"00-tour.ipynb" in lab.request("/")
        tour = lab.open(page, "notebooks/00-tour.ipynb")
        tour.run_all()
        assert tour.errors() == []
        expect(page.locator(".wm-live .wm-tree-port canvas")).to_be_visible()
        page.get_by_role("tab", name="As Python").first.click()
        expect(page.get_by_role("group", name="As Python")).to_contain_text("def forward")
        lab.stop_kernels()
    for pattern in ("notebooks/*.ipynb", "notebooks/course/*.py"):
        shipped = {path.name for path in ROOT.glob(pattern)}
        assert {path.name for path in lab.folder.glob(pattern)} == shipped
