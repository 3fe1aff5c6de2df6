import os

import pytest

from tests.browser import chromium
from tests.browser.lab import serving


@pytest.fixture(scope="session")
def needs_chromium():
    if not chromium.executable():
        stop = pytest.fail if os.environ.get("WHYMISS_REQUIRE_BROWSER") else pytest.skip
        stop("Chromium is not on PATH, and WHYMISS_CHROMIUM is not set")


@pytest.fixture
def page(needs_chromium):
    """A blank page. The test fails if a script raises or a request leaves loopback."""
    with chromium.offline_page() as (page, errors, blocked):
        yield page
    assert errors == []
    assert blocked == []


@pytest.fixture(scope="session")
def server(needs_chromium, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture
def lab(server, page):
    """JupyterLab on a copy of notebooks/ and data/: `lab.new(page, "code", "more code")`."""
    yield server
    server.stop_kernels()
