"""The explorer in a real browser."""

import os
import shutil
from contextlib import contextmanager
from urllib.parse import urlencode

import pytest

import glassgpt

PATIENCE = 180_000  # milliseconds

SPELLINGS = str.maketrans({" ": "·", "\n": "↵", "\xa0": "\\u{a0}"})
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


class Explorer:
    """A Playwright page, with what the tests often do to it."""

    def __init__(self, page):
        self.page = page

    def __getattr__(self, name):
        return getattr(self.page, name)

    def visit(self, server, text=None, **state):
        self.goto(f"{server.url}/#{urlencode(state if text is None else {'text': text, **state})}")
        self.settle()

    def settle(self):
        self.wait_for_selector("#panels:has(.panel):not(:has([aria-busy=true]))")

    def enter(self, selector, value):
        self.locator(selector).first.fill(str(value))
        self.settle()

    def act(self, selector, **options):
        self.locator(selector).first.click(**options)
        self.settle()

    def pick(self, spelling):
        """Click the bar of a token."""
        self.locator(".bars button").filter(has=self.get_by_text(spelling, exact=True)).first.click()
        self.settle()

    def reload_once_saved(self, part):
        """The address is written a moment after a change."""
        self.wait_for_url(lambda url: part in url, wait_until="commit")
        self.reload()
        self.settle()

    def texts(self, selector):
        return self.locator(selector).all_text_contents()

    def ids(self, panel=0):
        return [int(text) for text in self.texts(f".panel:nth-child({panel + 1}) .chip small")]

    def assert_shares(self, selector, values):
        """The page rounds to a tenth of a percent, and shows anything smaller as <0.1%."""
        shown = [float(text.strip("<% →")) / 100 for text in self.texts(selector)]
        assert shown == pytest.approx([0.001 if 0 < value < 0.0005 else value for value in values], abs=0.00052)

    def assert_cells(self, selector, values):
        titles = self.eval_on_selector_all(f"{selector} .cells i", "cells => cells.map((cell) => cell.title)")
        assert [float(title.replace("−", "-")) for title in titles] == pytest.approx(values.ravel(), abs=0.0052)

    def assert_shows(self, lm, prompt, panel=0):
        top, scope = lm.predict(prompt).top, f".panel:nth-child({panel + 1})"
        assert self.ids(panel) == lm.window(prompt)[0]
        assert self.texts(f"{scope} .bars .name") == [one.text.translate(SPELLINGS) for one in top]
        self.assert_shares(f"{scope} .bars .value", [one.probability for one in top])


@pytest.fixture(scope="session")
def find_browser():
    def find(*names):
        if executable := next(filter(None, map(shutil.which, names)), None):
            return executable
        return (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"there is no {names[0]} on PATH")

    return find


@pytest.fixture(scope="module")
def browser(find_browser, tiny):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE)
    tiny.warm_up()  # any compiling is done before a page waits for it
    executable = find_browser("chromium", "chromium-browser")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=executable, args=QUIET) as browser:
        yield browser


@contextmanager
def opened(browser, **options):
    """Fails the test if a script throws, an alert opens or a request leaves the server."""
    with browser.new_context(**options) as context:
        context.set_default_timeout(PATIENCE)
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith("http://127.0.0.1:") or problems.append(request.url))
        yield Explorer(page)
    assert problems == []


@pytest.fixture
def page(browser):
    with opened(browser, viewport={"width": 1280, "height": 900}) as explorer:
        yield explorer


@pytest.fixture
def phone(browser):
    with opened(browser, viewport={"width": 390, "height": 700}, has_touch=True, is_mobile=True) as explorer:
        yield explorer


@pytest.fixture(scope="module")
def gpt2():
    lm = glassgpt.load("gpt2", drafts=False)  # a draft model would take longer to make than these tests to run
    lm.warm_up()
    return lm


@pytest.fixture(scope="module")
def gpt2_server(serve, gpt2):
    return serve({"gpt2": gpt2})


@pytest.fixture(scope="module")
def tiny_server(serve, tiny):
    return serve({"tiny": tiny})
