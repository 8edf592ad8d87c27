"""The page in a headless browser."""

import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from optimum.attune.benchmarking.matrix import Cell, MatrixRun
from perf.experiment.histories import first_release_runs

from .synthetic import CASES, MATRIX_RUNS, RUNS, commit_of, make_run

playwright = pytest.importorskip("playwright.sync_api", reason="driving a browser needs the dev extra")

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
    assert f"{commit_of(2)[:7]}..{commit_of(3)[:7]} ending with 2026-01-01 Change number 3" in item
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
    runs[1] = replace(runs[1], dirty=True)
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


def focused(page):
    return page.evaluate("document.activeElement.id || document.activeElement.ariaLabel")


def test_the_page_opens_with_three_counts_that_lead_to_sorted_lists(show):
    slowdowns = {"dense: automatic": 3, "padded: automatic": 5, "padded: portable": 1.5}
    runs = [make_run(0, cases=CASES, noise=0.0), make_run(1, slowdowns, cases=CASES, noise=0.0)]
    runs += [make_run(i, hardware="Busy", noise=0.5, rivals={"alone": ("ours", 1.0)}) for i in range(2)]
    page = show(runs, viewport={"width": 1280, "height": 300})
    assert texts(page, "#answer a") == ["3 regressions", "2 cases behind a peer", "1 too noisy to judge"]
    playwright.expect(page.locator("#answer")).to_be_in_viewport(ratio=1)
    assert texts(page, "#regressions li > b") == ["+400.0%", "+200.0%", "+50.0%"]
    assert texts(page, "#behind li > b") == ["0.40×", "0.67×"]
    assert texts(page, "#noisy li button") == ["dense: alone"]
    assert "too noisy to judge" in page.locator("article", has_text="Busy").inner_text()
    assert "unchanged" in page.locator("article", has_text="Test GPU").first.locator("tr").nth(2).inner_text()
    for name in ("regressions", "behind", "noisy", "noisy"):
        page.locator(f"#answer [data-list={name}]").press("Enter")
        playwright.expect(page.locator(f"#{name}")).to_be_focused()
        playwright.expect(page.locator(f"#{name} li").first).to_be_in_viewport()


def test_the_recorded_regressions_are_listed_and_the_moved_peer_is_not(show):
    page = show(first_release_runs())
    names = texts(page, "#regressions li button")
    assert "attention decode B1 Tk32768 D128 eager: automatic" in names
    assert "attention packed B16 T1024 D64 forward+backward: automatic" in names
    assert not any("gsa" in name and "portable" in name for name in names)
    page.get_by_label("Filter benchmarks").fill("decode graph H200")
    assert {"not measured"} == set(texts(page, "article td:nth-child(5)"))


def test_more_memory_is_listed_and_ringed_in_the_memory_chart(show):
    grown = make_run(1)
    rows = (replace(grown.benchmarks[0], peak_memory=2**21), *grown.benchmarks[1:])
    page = show([make_run(0), replace(grown, benchmarks=rows)])
    (item,) = texts(page, "#regressions li")
    assert (item.startswith("+100.0%dense: automatic"), "memory 1.00 MiB → 2.00 MiB" in item) == (True, True)
    assert pixels(page, 0, "--slower") == 0
    page.get_by_role("radiogroup").get_by_text("Memory").click()
    assert pixels(page, 0, "--slower") > 20


def test_a_range_is_blamed_and_any_commit_in_it_can_be_searched(show):
    commits = [{"commit": commit_of(100 + i), "subject": f"Tweak {i} {MARKUP}"} for i in range(34)]
    page = show(repository=SimpleNamespace(between=lambda base, head: commits))
    assert texts(page, "#regressions summary")[0].startswith(f"{commit_of(2)[:7]}..{commit_of(3)[:7]} 34 commits")
    page.locator("#regressions summary").click()
    playwright.expect(page.locator("#regressions details p")).to_have_count(34)
    for words, cases, shown in [
        (commit_of(120)[:7], ["padded"], 3),
        ("tweak 33", ["padded"], 3),
        (commit_of(1), ["dense", "padded"], 1),
    ]:
        page.get_by_label("Filter benchmarks").fill(words)
        assert (titles(page), texts(page, "#answer b")[0]) == (cases, "1" if shown == 3 else "0")
        assert texts(page, ".commit")[0].endswith(f"Change number {shown}")
    assert texts(page, "#found") == [f"1 commit found: {commit_of(1)[:7]} Change number 1"]


def test_a_new_best_peer_is_named_beside_the_old_one(show):
    rivals = {"patched": ("ours", 1.0), "stock": ("peer", 16.0)}
    more = {**rivals, "compiled": ("peer", 1.75)}
    page = show([make_run(0, noise=0.0, rivals=rivals), make_run(1, noise=0.0, rivals=more)], address="#metric=ratio")
    for section in ("#glance", "article"):
        assert all(words in texts(page, section)[0] for words in ("1.75×", "compiled", "before: 16.0× against stock"))
    assert "vs compiled" in texts(page, "article th")
    page.get_by_role("slider").press("Home")
    assert "vs stock" in texts(page, "article th")


def test_back_and_forward_walk_through_the_views(show):
    page = show()
    page.get_by_label("Filter benchmarks").press_sequentially("pad")
    page.get_by_role("radiogroup").get_by_text("Memory").click()
    page.get_by_label("Implementation").select_option("portable")
    page.reload()
    views = [(1, "memory", 4), (1, "", 4), (3, "", 4)]
    for move, (cards, metric, rows) in [*((page.go_back, view) for view in views), (page.go_forward, views[1])]:
        move()
        playwright.expect(page.locator("[name=metric]:checked")).to_have_attribute("value", metric)
        playwright.expect(page.locator("article")).to_have_count(cards)
        playwright.expect(page.locator("article").first.locator(".swatch")).to_have_count(rows)
        assert ("metric=memory" in page.url) == bool(metric)


def test_a_link_to_an_unknown_device_says_so_and_shows_no_other(show):
    page = show(address="#device=<i>Abacus")
    assert page.get_by_role("alert").inner_text().startswith("Unknown device “<i>Abacus”")
    assert titles(page) == []
    page.get_by_label("Device").select_option("")
    assert (len(titles(page)), page.locator("#unknown").is_visible()) == (3, False)
    page.evaluate("location.hash = 'device=Test GPU&metric=heat'")
    playwright.expect(page.get_by_role("alert")).to_have_text(re.compile("^Unknown metric “heat”"))
    assert titles(page) == ["dense", "padded"]


def test_the_keyboard_alone_reaches_a_chart_and_reads_its_values(show):
    page = show(matrices=MATRIX_RUNS)
    page.locator("#regressions li button").press("Enter")
    assert focused(page).startswith("History of padded")
    chart = page.get_by_role("slider").nth(1)
    for key, run, time in [("ArrowLeft", 2, "1.00 ms"), ("End", 5, "4.00 ms"), ("ArrowRight", 5, "4.00 ms")]:
        page.keyboard.press(key)
        assert chart.get_attribute("aria-valuetext").startswith(f"{commit_of(run)[:7]}: automatic {time}, portable")
        assert time in page.locator("article").nth(1).locator("tr").nth(1).inner_text()
    page.keyboard.press("Tab")
    assert focused(page).startswith("History of dense")
    page.locator("#to-matrix").press("Enter")
    assert focused(page) == "matrix"


ON_TOP = """(cell) => {
    const { left, top, width, height } = cell.getBoundingClientRect();
    return cell.contains(document.elementFromPoint(left + width / 2, top + height / 2));
}"""


def test_on_a_phone_the_names_of_rows_and_columns_stay_while_scrolling(show):
    matrix = MatrixRun("cpu", tuple(Cell(f"op {i}", "portable", "float32", "plain", "passed") for i in range(60)))
    runs = [make_run(0, cases=[f"case {i}" for i in range(40)])]
    page = show(runs, matrices=[matrix], viewport={"width": 360, "height": 640})
    page.locator("#glance tr").last.scroll_into_view_if_needed()
    assert page.locator("#glance th", has_text="speed").evaluate(ON_TOP)
    page.locator("#to-matrix").click()
    page.locator("#matrix .card").evaluate("card => card.scrollTo(card.scrollWidth, card.scrollHeight)")
    assert page.locator("#matrix .card").evaluate("card => Math.min(card.scrollLeft, card.scrollTop)") > 300
    assert [cell.evaluate(ON_TOP) for cell in page.get_by_role("rowheader").all()[-2:]] == [True, True]
    assert page.locator("#matrix th p").last.evaluate("name => name.getBoundingClientRect().top") >= 0
    assert page.locator("#matrix th").last.evaluate(ON_TOP)
