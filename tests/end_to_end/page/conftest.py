"""Headless Chromium, for the tests of the page."""

import contextlib
import functools
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if path is None:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("There is no `chromium` on PATH. On Debian: apt-get install chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture(scope="module")
def tab(browser):
    """One tab for each set of options, since a new one starts a process."""
    return functools.cache(lambda **options: browser.new_page(offline=True, **options))


@pytest.fixture
def show(tab, tmp_path):
    """Opens explanations, or a page's source. Afterwards: nothing was fetched, nothing failed."""
    file, requests, errors = tmp_path / "page.html", [], []
    listeners = {
        "request": lambda request: requests.append(request.url),
        "pageerror": lambda error: errors.append(error),
        "console": lambda note: note.type == "error" and errors.append(note.text),
    }
    with contextlib.ExitStack() as cleanup:

        def show(shown, **options):
            if isinstance(shown, str):
                file.write_text(shown, "utf-8")
            else:
                shown.save_html(file)
            page = tab(**options)
            for event, listener in listeners.items():
                page.on(event, listener)
                cleanup.callback(page.remove_listener, event, listener)
            page.goto(file.as_uri())
            return page

        yield show
    assert {url for url in requests if not url.startswith("data:")} == {file.as_uri()}
    assert not errors
