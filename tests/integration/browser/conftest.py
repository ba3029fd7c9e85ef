"""Fixtures that open reports in Chromium."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from lmextract.attack import write_report


@pytest.fixture(scope="module")
def browser():
    executable = shutil.which("chromium") or shutil.which("chromium-browser")
    if not executable:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def blank_page(browser):
    """Yield an offline tab. The test fails if a page raises an error, logs, opens a dialog or requests a resource."""
    page = browser.new_page(offline=True)
    unexpected_events = []
    for event_name in ("pageerror", "console", "dialog"):
        page.on(event_name, lambda event: unexpected_events.append(event))
    page.on("request", lambda request: request.is_navigation_request() or unexpected_events.append(request))
    yield page
    page.close()
    assert not unexpected_events


@pytest.fixture
def open_report(blank_page):
    """Return a function that writes the report of a result directory, and opens it in the tab."""

    def open_directory(directory, redact=False):
        blank_page.goto("about:blank")
        blank_page.goto(write_report(directory, redact).absolute().as_uri())
        return blank_page

    return open_directory
