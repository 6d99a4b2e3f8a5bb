import pytest
from playwright.sync_api import expect

from tests.service.console.browser import chromium, watched_page

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def page(browser, server):
    with watched_page(browser, server.url) as opened:
        yield opened
