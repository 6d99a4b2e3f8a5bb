"""The installed Chromium, kept from calling anything but the page's server."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.missing import missing

QUIET = ["--disable-quic", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def chromium():
    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        missing("needs a browser: `chromium` is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


def sign_in(page, url, key):
    page.goto(url)
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Sign in").click()
