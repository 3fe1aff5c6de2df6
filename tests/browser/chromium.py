"""The system's Chromium, with nothing but loopback in reach."""

import os
import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

NAMES = ("chromium", "chromium-browser", "google-chrome")
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--disable-gpu",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
ELSEWHERE = re.compile(r"^(https?|wss?)://(?!127\.0\.0\.1[:/])")
PATIENCE = 90_000


def executable():
    return os.environ.get("WHYMISS_CHROMIUM") or next(filter(None, map(shutil.which, NAMES)), None)


@contextmanager
def offline_page(width=900, height=1400):
    """A page, the errors that its scripts raised, and the outside addresses that it asked for."""
    errors, blocked = [], []

    def block(route):
        blocked.append(route.request.url)
        route.abort()

    expect.set_options(timeout=PATIENCE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable(), args=QUIET)
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(PATIENCE)
        page.route(ELSEWHERE, block)
        page.on("pageerror", lambda error: errors.append(str(error)))
        try:
            yield page, errors, blocked
        finally:
            browser.close()
