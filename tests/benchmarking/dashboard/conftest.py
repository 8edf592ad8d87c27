import shutil

import pytest

from optimum.attune.benchmarking.dashboard.data import page_data
from optimum.attune.benchmarking.dashboard.page import render

from .synthetic import RUNS

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="driving a browser needs the dev extra")
    if BROWSER is None:
        pytest.skip("needs Chromium on the PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=BROWSER, args=["--disable-gpu"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page offline. It must log nothing, raise nothing and ask for no other file."""
    events, contexts = [], []

    def open_page(runs=RUNS, skipped=(), address="", matrices=(), repository=None, **options):
        file = tmp_path / "page.html"
        file.write_text(render(page_data(runs, list(skipped), matrices, repository=repository)), encoding="utf-8")
        contexts.append(browser.new_context(offline=True, **{"viewport": {"width": 1280, "height": 900}, **options}))
        page = contexts[-1].new_page()
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda payload: events.append(payload))
        page.on("request", lambda request: request.is_navigation_request() or events.append(request.url))
        page.goto(file.as_uri() + address)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert events == []
