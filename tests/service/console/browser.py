"""The installed Chromium, kept from calling anything but the page's server."""

import re
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

from tests.missing import missing

QUIET = ["--disable-quic", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
MARKUP = "<img src=x onerror=alert(1)><b>bold</b> & \"'"


@contextmanager
def chromium():
    if not (program := next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)):
        missing("needs a browser: `chromium` is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@contextmanager
def watched_page(browser, url, **options):
    """A page that must raise no error, and ask for nothing outside `url` nor with a key in the address."""
    page, faults, asked = browser.new_page(**options), [], []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: faults.append(line.text) if re.search("Security Policy|NaN", line.text) else None)
    page.on("request", lambda request: asked.append(request.url))
    try:
        yield page
    finally:
        page.close()
    assert not faults
    assert all(each.startswith(f"{url}/") and "tml-" not in each for each in asked)


def stop_the_clock(page):
    """Before it loads. Its timers then fire only in `page.clock.run_for`."""
    page.clock.install(time=0)
    page.clock.pause_at(3600)


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def card(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title, exact=True))


def hint(page, chart, text):
    """The figure that a chart gives for the point whose hint has this text."""
    title = page.get_by_role("img", name=chart).locator("title", has_text=text)
    return float(title.text_content().split()[-1].rstrip("%"))


def sign_in(page, url, key):
    page.goto(url)
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Sign in").click()
