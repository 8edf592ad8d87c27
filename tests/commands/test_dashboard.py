import json
import re

import pytest

from optimum.attune.benchmarking.dashboard import data, folder
from tests.benchmarking.dashboard.synthetic import make_run, save

PLAIN = {"benchmarks": [{"name": "test_sort", "stats": {"data": [0.5, 0.25, 0.75]}}]}


@pytest.fixture
def results(tmp_path):
    return save([make_run(0), make_run(1)], tmp_path / "results")


def embedded(page):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page.read_text(encoding="utf-8"))[1])


def test_stored_and_plain_files_are_read_and_damaged_ones_named(cli, results, tmp_path):
    (results / "plain.JSON").write_bytes(json.dumps(PLAIN, indent=1).replace("\n", "\r\n").encode("utf-8-sig"))
    (results / "cut.json").write_text('{"benchmarks": [')
    (results / "gone.json").symlink_to("nowhere")
    (results / "notes.txt").write_text("not results")
    page = tmp_path / "new" / "page.html"

    outcome = cli("dashboard", results, "-o", page)

    assert outcome.code == 0
    assert "skipped cut.json: not valid JSON" in outcome.err
    content = embedded(page)
    assert [problem.partition(":")[0] for problem in content["skipped"]] == ["cut.json", "gone.json"]
    assert [len(setup["runs"]) for setup in content["setups"]] == [2, 1]
    (rival,) = content["setups"][1]["cases"][0]["rivals"]
    assert (rival["q1"], rival["median"], rival["q3"]) == ([0.375], [0.5], [0.625])
    assert str(tmp_path) not in page.read_text(encoding="utf-8")


def test_without_results_the_last_page_is_kept(cli, tmp_path):
    page = tmp_path / "page.html"
    page.write_text("the last page")
    assert "holds no usable benchmark results" in cli("dashboard", tmp_path, "-o", page).error
    assert "is not a folder" in cli("dashboard", tmp_path / "absent", "-o", page).error
    assert page.read_text() == "the last page"


def test_results_are_never_overwritten(cli, results):
    for output in (results, next(results.rglob("*.json"))):
        assert "--output must name an HTML file" in cli("dashboard", results, "-o", output).error


@pytest.mark.parametrize(("module", "limit"), [(folder, "MAX_FILES"), (data, "MAX_POINTS")])
def test_size_limits_are_stated(cli, results, tmp_path, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 1)
    assert "the limit of 1" in cli("dashboard", results, "-o", tmp_path / "page.html").error
