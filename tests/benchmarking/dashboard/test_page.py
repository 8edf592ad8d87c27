"""The page in a headless browser."""

import shutil

import pytest

from optimum.attune.benchmarking.dashboard.data import page_data
from optimum.attune.benchmarking.dashboard.page import render
from optimum.attune.benchmarking.matrix import Cell, MatrixRun

from .synthetic import MATRIX_RUNS, commit_of, make_run

playwright = pytest.importorskip("playwright.sync_api", reason="driving a browser needs the dev extra")
BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
pytestmark = pytest.mark.skipif(BROWSER is None, reason="needs Chromium on the PATH")

CASES = ("dense", "padded")
RUNS = [
    *(make_run(i, {"padded: automatic": 4} if i >= 3 else {}, cases=CASES, noise=0.0) for i in range(6)),
    make_run(0, noise=0.0, hardware="Test CPU", threads=1),
]
MARKUP = "</script><img src=x onerror=alert(1)><!-- $data \"' &amp;"
PIXELS_OF_COLOUR = """(canvas, name) => {
    const hex = getComputedStyle(canvas).getPropertyValue(name).trim().slice(1, 7);
    const wanted = hex.match(/../g).map((pair) => parseInt(pair, 16));
    const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d", { willReadFrequently: true });
    copy.drawImage(canvas, 0, 0);
    const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
    let count = 0;
    for (let i = 0; i < data.length; i += 4) count += wanted.every((value, j) => Math.abs(data[i + j] - value) < 8);
    return count;
}"""


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=BROWSER, args=["--disable-gpu"])


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page offline. It must log nothing, raise nothing and ask for no other file."""
    events, contexts = [], []

    def open_page(runs=RUNS, skipped=(), address="", matrices=(), **options):
        file = tmp_path / "page.html"
        file.write_text(render(page_data(runs, list(skipped), matrices)), encoding="utf-8")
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


def texts(page, selector):
    return page.locator(selector).all_inner_texts()


def titles(page):
    return [title.splitlines()[0] for title in texts(page, "article h3")]


def pixels(page, position, colour):
    return page.locator("article").nth(position).locator("canvas").evaluate(PIXELS_OF_COLOUR, colour)


def test_ratios_and_memory_at_a_glance(show):
    page = show()
    assert texts(page, "#glance td.ratio") == ["2.00×", "0.50×", "2.00×"]
    assert texts(page, "#glance .ratio.slower") == ["0.50×"]
    assert page.locator("#glance tr").nth(1).get_attribute("title") == (
        "automatic: 1.00 ms, 1.00 MiB\nfast peer: 2.00 ms, 2.00 MiB\nat " + commit_of(5)[:7]
    )
    first, second = (card.bounding_box() for card in page.locator("#glance .card").all())
    assert first["y"] == second["y"]

    page.get_by_label("Device").select_option("Test CPU, 1 thread · torch 2.11")
    cells = [text.strip() for text in texts(page, "#glance td:visible")]
    assert cells == ["dense", "fast peer", "", "2.00×", "1.00 ms", "2.00 ms", "1.00 MiB", "2.00 MiB"]


def test_a_difference_within_the_noise_is_not_coloured(show):
    page = show([make_run(0, noise=0.6, rivals={"automatic": ("ours", 1.0), "peer": ("peer", 1.05)})])
    (ratio,) = texts(page, "#glance .ratio.level")
    assert ratio.startswith("~")


def test_the_latest_accelerator_and_cpu_lead_and_older_figures_are_marked(show):
    runs = [make_run(0, hardware="Old GPU"), make_run(1, cases=CASES), make_run(2), RUNS[-1]]
    page = show(runs)
    assert [title[:8] for title in texts(page, "#glance h3")] == ["Test GPU", "Test CPU", "Old GPU "]
    assert [name.split() for name in texts(page, "#glance td:first-child")[:2]] == [["dense"], ["padded", "†"]]


def test_the_rivals_of_a_lone_run_do_not_hide_each_other(show):
    page = show([make_run(0, noise=0.0, rivals={"automatic": ("ours", 1.0), "peer": ("peer", 1.0)})])
    assert min(pixels(page, 0, "--ours"), pixels(page, 0, "--others")) > 20


def test_a_regression_is_listed_and_drawn_with_its_commit(show):
    page = show()
    (item,) = texts(page, "#regressions li")
    assert item.startswith("+300.0%padded: automatic")
    assert f"{commit_of(3)[:7]} 2026-01-01 · Change number 3" in item
    assert pixels(page, 0, "--ours") > 100
    assert pixels(page, 0, "--slower") == 0
    assert pixels(page, 1, "--slower") > 20


def test_pointing_at_a_chart_shows_that_commit(show):
    page = show(address="#search=padded")
    assert "4.00 ms" in texts(page, "article tr")[1]
    page.locator(".u-over").hover(position={"x": 20, "y": 20})
    playwright.expect(page.locator(".commit")).to_contain_text("Change number 0")
    assert "1.00 ms" in texts(page, "article tr")[1]


def test_filters_narrow_every_section_and_survive_a_reload(show):
    page = show()
    assert titles(page) == ["dense", "padded", "dense"]
    page.get_by_label("Regressed only").check()
    assert titles(page) == ["padded"]
    page.get_by_label("Regressed only").uncheck()
    page.get_by_label("Device").select_option("Test CPU, 1 thread · torch 2.11")
    page.get_by_label("Implementation").select_option("portable")
    page.reload()
    assert (titles(page), texts(page, "#glance td.ratio"), texts(page, "#regressions li")) == (["dense"], ["0.67×"], [])
    page.get_by_label("Filter benchmarks").fill("absent")
    assert page.get_by_text("No benchmark matches").is_visible()


@pytest.mark.parametrize(("metric", "shows_peers"), [("Against peer", False), ("Memory", True)])
def test_the_charts_switch_their_measure(show, metric, shows_peers):
    page = show()
    before = page.locator("canvas").first.evaluate("canvas => canvas.toDataURL()")
    page.get_by_role("radiogroup").get_by_text(metric).click()
    assert page.locator("canvas").first.evaluate("canvas => canvas.toDataURL()") != before
    assert (pixels(page, 0, "--others") > 0) == shows_peers


def test_names_from_files_stay_text(show):
    rivals = {MARKUP: ("ours", 1.0), f"{MARKUP} peer": ("peer", 1.0)}
    fields = {"commit": MARKUP, "subject": MARKUP, "hardware": MARKUP, "versions": {MARKUP: MARKUP}}
    runs = [make_run(i, {f"{MARKUP}: {MARKUP}": 1 + i}, cases=[MARKUP], rivals=rivals, **fields) for i in range(2)]
    matrix = MatrixRun(MARKUP, (Cell(*[MARKUP] * 4, "unsupported", MARKUP),), hardware=MARKUP)
    page = show(runs, skipped=[MARKUP], matrices=[matrix])
    assert page.locator("#matrix").text_content().count(MARKUP) == 8
    assert page.locator("img").count() == 0
    for selector in ("#skipped li", "#glance h3", "#glance td", "#regressions li", "article h3", "article td"):
        assert MARKUP in texts(page, selector)[0]


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 340)])
def test_it_follows_the_colour_scheme_and_fits_the_width(show, scheme, width):
    runs = [make_run(0, cases=["unbroken" * 30], subject="long " * 80)]
    page = show(runs, color_scheme=scheme, viewport={"width": width, "height": 1200})
    page.locator("canvas").wait_for()
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    red = page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4))")
    assert (red < 128) == (scheme == "dark")


def test_only_charts_near_the_screen_are_drawn(show):
    page = show([make_run(0, cases=[f"case {number}" for number in range(40)])])
    page.locator("canvas").first.wait_for()
    assert page.locator("canvas").count() < 10
    page.get_by_role("button", name="case 39").click()
    playwright.expect(page.locator("article").last.locator("canvas")).to_be_in_viewport()


@pytest.mark.parametrize("runs", [RUNS, []], ids=["with benchmarks", "alone"])
def test_the_matrix_tells_hardware_from_simulation(show, runs):
    page = show(runs, matrices=MATRIX_RUNS, viewport={"width": 340, "height": 900})
    assert [" ".join(text.split()) for text in texts(page, "#matrix td")] == [
        *("attention", "portable", "passed on hardware", "not run", "not run", "failed 1 of 2"),
        *("attention", "hpu", "unsupported needs hpu tensors", "not run", "not run"),
        "passed in simulation 1 of 2 no soft cap",
    ]
    page.locator("#matrix .failed summary").click()
    assert page.get_by_text("cap, float32: failed (out: 1e-2 > 1e-4)").is_visible()
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    assert not page.locator("#nothing").is_visible()
