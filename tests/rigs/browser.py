"""Headless Chromium, for pages on loopback or on disk."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.support import need


@contextmanager
def browser_page(width=1280, height=900):
    """The page's `errors` are those of its scripts, and its `requests` every address that it asked for."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    need(program, "install Chromium, for example with `apt-get install chromium`")
    # No name resolves, so neither a page nor the browser itself reaches another machine.
    flags = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=flags) as browser,
    ):
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(60_000)
        page.errors, page.requests = [], []
        page.on("pageerror", lambda error: page.errors.append(error.message))
        page.on("request", lambda request: page.requests.append(request.url))
        yield page
